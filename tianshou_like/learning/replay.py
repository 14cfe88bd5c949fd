"""From a sample of the buffer to what an off-policy loss needs."""

import functools
from typing import Any, NamedTuple

import numpy as np

from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Array
from tianshou_like.data import Batch
from tianshou_like.learning.base import Policy
from tianshou_like.learning.networks import network_inputs


class Replay(NamedTuple):
    """Sampled steps, which a compiled method receives as tensors.

    Args:
        obs: The networks' inputs.
        act: In [-1, 1], or an index from 0.
        rew: The reward, or the discounted sum of several.
        discount: gamma to the power of the rewards summed, or 0 after a terminal state.
        obs_next: The networks' inputs for the observation to bootstrap from.
        weight: The importance weights, which are 1 without priorities.
    """

    obs: Any
    act: Any
    rew: Any
    discount: Any
    obs_next: Any
    weight: Any


def to_replay(policy: Policy, batch: Batch, act: Array, *, keep_bytes: bool = False) -> Replay:
    """A sample of the buffer, checked, as the argument for a compiled method.

    Args:
        policy: The policy that learns from it.
        batch: The sample.
        act: Its actions, from the `from_env` of `BoxActions` or `Choices`.
        keep_bytes: As for `network_inputs`.
    """
    fields = vars(batch)
    rew = np.array(batch.rew, np.float32)
    discount = fields.get("discount")
    if discount is None:  # single raw steps; `sample` does the same for the sums that it makes
        discount = np.where(np.logical_or(batch.terminated, fields.get("life_lost", False)), 0, policy.gamma)
        rew = rew if policy.reward_clip is None else rew.clip(-policy.reward_clip, policy.reward_clip)
    discount = np.array(discount, np.float32)
    weight = np.array(fields["weight"] if "weight" in fields else _ones(len(rew)), np.float32)
    obs, obs_next = policy.features(batch.obs), policy.features(batch.obs_next)
    if not rew.shape == discount.shape == weight.shape == (len(obs),) == (len(act),) == (len(obs_next),):
        raise UsageError(f"each field needs one row a step, with one number a row in rew; got {batch}")
    if not len(obs):
        raise UsageError("cannot update on an empty batch")
    obs = network_inputs(policy, obs, keep_bytes=keep_bytes)
    obs_next = network_inputs(policy, obs_next, keep_bytes=keep_bytes)
    return Replay(obs, act, rew, discount, obs_next, weight)


@functools.lru_cache(4)
def _ones(rows: int) -> Array:
    return np.ones(rows, np.float32)
