"""Networks and steps that are simple enough to follow on paper."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import tianshou_like as tl
from tests.policy.helpers import BACKENDS, make_raw

UNIT = Box(-1, 1, (1,), np.float32)
LINE = Box(-np.inf, np.inf, (1,), np.float32)
PLANE = Box(-1, 1, (2,), np.float32)
backends = pytest.mark.parametrize("backend", BACKENDS)


def set_outputs(net, values):
    """Let the first layer of an MLP give `values`, whatever its input."""
    with torch.no_grad():
        net.layers[0].weight.zero_()
        net.layers[0].bias.copy_(torch.tensor(values))


def one_step(rew=0.0, terminated=False, **extras):
    """A step at 0 in `UNIT`. Unless it terminates, a time limit ends its episode."""
    zero = np.zeros((1, 1), np.float32)
    flags = {"terminated": np.array([terminated]), "truncated": np.array([not terminated])}
    return tl.Batch(obs=zero, act=zero, rew=np.array([rew]), obs_next=zero, **flags, **extras)


def linear(name, act=PLANE, **settings):
    """A policy on one raw number, with no hidden layer. It stands still unless it is given a rate."""
    return make_raw(name, LINE, act, **{"hidden_sizes": (), "normalize_obs": False, "lr": 0, **settings})


def assign(net, weight, bias):
    with torch.no_grad():
        net.layers[0].weight.copy_(torch.tensor(weight))
        net.layers[0].bias.copy_(torch.tensor(bias))


def bias(net):
    return net.layers[0].bias.tolist()


def steps(act, obs=0.0, rew=0.0, obs_next=0.0, terminated=False, **extras):
    """A row for each of `act`. The other fields have one value for all rows, or one for each."""

    def column(values, dtype):
        return np.broadcast_to(values, len(act)).astype(dtype)

    return tl.Batch(
        obs=column(obs, np.float32)[:, None],
        act=np.array(act),
        rew=column(rew, np.float32),
        obs_next=column(obs_next, np.float32)[:, None],
        terminated=column(terminated, bool),
        truncated=~column(terminated, bool),  # a time limit must change nothing
        **{name: np.array(values) for name, values in extras.items()},
    )
