"""Networks and steps that are simple enough to follow on paper."""

import numpy as np
import torch
from gymnasium.spaces import Box

import tianshou_like as tl

UNIT = Box(-1, 1, (1,), np.float32)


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
