"""Buffers and rows whose right contents can be worked out on paper."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from tianshou_like.core.spaces import tree_leaves, tree_map
from tianshou_like.data import Batch, CachedReplayBuffer

NUMBER = Box(-np.inf, np.inf, (1,), np.float32)


def make(size=100, num_envs=1, **options):
    defaults = {"observation_space": NUMBER, "action_space": Discrete(2), "seed": 0}
    return CachedReplayBuffer(size, num_envs, **defaults | options)


def counting(start, stop, end=None, env=0, **fields):
    """Steps that observe `start` to `stop - 1`, and are paid what they observe. `end` names a flag."""
    t = np.arange(start, stop)
    defaults = {
        "obs": t[:, None].astype(np.float32),
        "obs_next": t[:, None].astype(np.float32) + 1,
        "act": t % 2,
        "rew": t.astype(np.float32),
        "terminated": (t == stop - 1) & (end in ("terminated", "both")),
        "truncated": (t == stop - 1) & (end in ("truncated", "both")),
        "env_id": np.full(len(t), env),
    }
    return Batch(**defaults | fields)


def seen(batch):
    """The newest frame of each row, as a plain number."""
    return batch.obs.reshape(len(batch), -1)[:, -1].tolist()


def each_row_once(buffer, **options):
    """A large sample, reduced to one draw of each row in order of observation."""
    batch = buffer.sample(200 * len(buffer), **options)
    return batch[np.unique(seen(batch), return_index=True)[1]]


def assert_same(first, second):
    assert vars(first).keys() == vars(second).keys()
    assert len(tree_leaves(vars(first))) == len(tree_leaves(vars(second)))
    tree_map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), vars(first), vars(second))
