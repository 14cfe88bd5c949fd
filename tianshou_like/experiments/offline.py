"""The dataset of an offline run, built from the run's flat settings."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from tianshou_like.core.errors import UsageError, check_flag, check_number
from tianshou_like.core.seeding import derive_seed
from tianshou_like.data import CachedReplayBuffer, offline
from tianshou_like.data.datasets import read_dataset
from tianshou_like.learning import Policy


class Spaces(NamedTuple):
    """What a policy is built for, where there are no envs."""

    observation_space: Space[Any]
    action_space: Space[Any]


def open_dataset(source: Any) -> CachedReplayBuffer:
    """The buffer that the setting `dataset` stands for."""
    if not isinstance(source, CachedReplayBuffer | str | os.PathLike):
        raise UsageError(f"dataset must be a buffer or the path of a dataset, got {source!r:.80}")
    dataset = source if isinstance(source, CachedReplayBuffer) else read_dataset(source, compact=True)
    if not len(dataset):
        raise UsageError("the dataset holds no steps")
    return dataset


def view_for(
    policy: Policy, dataset: CachedReplayBuffer, seed: int, settings: Mapping[str, Any]
) -> CachedReplayBuffer:
    """What the run samples from. `dataset` does not change, and is copied only to stack its frames."""
    if dataset.frame_stack == 1 < policy.frame_stack:
        dataset = offline.stacked(dataset, policy.frame_stack)
    return offline.view_of(
        dataset,
        seed=derive_seed(seed, "buffer"),
        prioritized=check_flag("prioritized", settings["prioritized"]),
        alpha=check_number("priority_alpha", settings["priority_alpha"], 0, 1),
    )


def spaces_of(dataset: CachedReplayBuffer) -> Spaces:
    """The dataset's own spaces. Actions that have no bounds get some, with a warning."""
    observation_space, action_space = dataset.observation_space, dataset.action_space
    assert observation_space is not None
    assert action_space is not None
    if not isinstance(action_space, Box) or np.isfinite([action_space.low, action_space.high]).any():
        return Spaces(observation_space, action_space)
    lowest, highest = offline.action_range(dataset)
    radius = np.maximum(np.maximum(abs(lowest), abs(highest)), 1)
    action_space = Box(-radius, radius, action_space.shape, radius.dtype.type)
    warnings.warn(
        f"the dataset states no bounds for act, and there is no env, so the policy acts in {action_space}, "
        "which holds the data and [-1, 1]; give the env for its own bounds, if need be with eval_every=None",
        stacklevel=2,
    )
    return Spaces(observation_space, action_space)
