"""Policies whose networks are tables over two states, s and s', for updates worked out on paper."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

import tianshou_like as tl
from tests.raw_units import raw_units

STATES = np.eye(2, dtype=np.float32)


def tabular(cls, n_action=2, **settings):
    """A policy with gamma = 0.5 and linear networks."""
    defaults = {"hidden_sizes": (), "gamma": 0.5, "seed": 0, **raw_units(cls)}
    return cls(Box(0, 1, (2,)), Discrete(n_action), **defaults | settings)


def fill(net, at_s, at_next):
    """Let `net` give these outputs for the two states."""
    table = np.stack([np.ravel(at_s), np.ravel(at_next)], 1)
    with torch.no_grad():
        net.layers[0].weight.copy_(torch.from_numpy(table))
        net.layers[0].bias.zero_()


def step(act=0, rew=1.0, *, terminated=False, truncated=False, **extras):
    """A batch of one step from s to s'."""
    fields = {"act": act, "rew": rew, "terminated": terminated, "truncated": truncated, **extras}
    return tl.Batch(obs=STATES[:1], obs_next=STATES[1:], **{k: np.array([v]) for k, v in fields.items()})
