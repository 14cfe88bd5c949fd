"""From a batch of on-policy steps to the arrays that the losses need."""

from typing import Any, NamedTuple

import numpy as np

from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Array
from tianshou_like.data import Batch
from tianshou_like.kernels.acting import NO_MASK
from tianshou_like.learning.codecs import BoxActions, Choices, Features


class Rollout(NamedTuple):
    """A rollout as the losses need it: arrays for the kernels, or tensors for torch."""

    obs: Any
    sample: Any  # the action as drawn: unclipped, or as indices
    log_prob: Any  # of that sample, when it was drawn
    mask: Any
    advantage: Any = None
    value: Any = None  # the critic's output when the advantages were computed
    target: Any = None  # what it should have been


def check_own_steps(batch: Batch, algorithm: str, extras: Any) -> None:
    """Refuse a batch that lacks the `extras` which the algorithm's `act` returns, or the order of steps."""
    if not (all(name in batch for name in extras) and len(batch) and np.isfinite(batch.log_prob).all()):
        raise UsageError(
            f"{algorithm} learns only from steps that it chose itself, and this batch has none "
            "or holds random or foreign ones; clear the buffer and collect again"
        )
    if "last" not in batch:
        raise UsageError("an on-policy update needs steps in order, as buffer.transitions() gives them")


def to_rollout(batch: Batch, obs: Features, actions: BoxActions | Choices) -> tuple[Rollout, Array]:
    """The rollout without its advantages, and which rows end a run of linked steps."""
    sample = np.array(batch.sample, np.float32, order="C").reshape(len(obs), actions.size)
    mask = NO_MASK
    if isinstance(actions, Choices):
        actions.from_env(sample + actions.starts, "sample")  # the kernels check no bounds
        mask = actions.check_mask(vars(batch).get("mask"), len(obs))
    last = np.array(batch.last, bool)
    last[-1] = True
    return Rollout(obs, sample, np.array(batch.log_prob, np.float32).reshape(len(obs)), mask), last


def learned_outcomes(batch: Batch, reward_clip: float | None) -> tuple[Array, Array]:
    """The rewards as the learner sees them, and the rows after which it expects no more."""
    rew = batch.rew if reward_clip is None else np.clip(batch.rew, -reward_clip, reward_clip)
    return rew, np.logical_or(batch.terminated, vars(batch).get("life_lost", False))
