"""What the algorithms that learn from replay have in common."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from tianshou_like.core.errors import UsageError, check_count, check_number
from tianshou_like.core.tree import Array
from tianshou_like.data import Batch
from tianshou_like.kernels.mlp import blend
from tianshou_like.learning.base import Policy
from tianshou_like.learning.fused import Fused


class Replay(NamedTuple):
    """Sampled steps as a loss needs them: arrays for the kernels, or tensors for torch."""

    obs: Any
    act: Any  # in [-1, 1], or an index from 0
    rew: Any
    discount: Any  # gamma ** (rewards summed), or 0 after a terminal state
    obs_next: Any
    weight: Any  # importance weights, 1 without priorities


class OffPolicy(Policy):
    """The base of algorithms with target networks, each named after its network with "_target" added.

    Args:
        n_step: How many rewards a target sums before it bootstraps.
        tau: How far a target network moves towards its network each time.
        **settings: Those of `Policy`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        n_step: int = 1,
        tau: float = 0.005,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.n_step, self.tau = check_count("n_step", n_step), check_number("tau", tau, 0, 1, above=True)

    def _replay(self, batch: Batch, act: Array) -> Replay:
        fields, rew = vars(batch), np.array(batch.rew, np.float32)
        discount = fields.get("discount")
        if discount is None:  # single raw steps; `sample` does the same for the sums that it makes
            discount = np.where(
                np.logical_or(batch.terminated, fields.get("life_lost", False)), 0, self.gamma
            )
            rew = rew if self.reward_clip is None else rew.clip(-self.reward_clip, self.reward_clip)
        weight = np.array(fields["weight"], np.float32) if "weight" in fields else _ones(len(rew))
        obs, obs_next = self.features(batch.obs), self.features(batch.obs_next)
        replay = Replay(obs, act, rew, np.array(discount, np.float32), obs_next, weight)
        rows = (len(obs),)  # the kernels check no bounds
        if not (
            rew.shape == replay.discount.shape == weight.shape == rows == (len(act),) == (len(obs_next),)
        ):
            raise UsageError(f"each field needs one row a step, with one number a row in rew; got {batch}")
        if not len(obs):
            raise UsageError("cannot update on an empty batch")
        return replay

    def _tensors(self, replay: Replay) -> Replay:
        obs, act, rew, discount, obs_next, weight = replay
        act, rew, discount, weight = map(self.tensor, (act, rew, discount, weight))
        return Replay(self.inputs(obs), act, rew, discount, self.inputs(obs_next), weight)

    def _move_targets(self, fused: Fused | None, *names: str) -> None:
        for name in names:
            if fused:
                blend(fused.nets[name + "_target"], fused.nets[name], self.tau)
                continue
            source, target = getattr(self, name), getattr(self, name + "_target")
            with torch.no_grad():
                for old, new in zip(target.parameters(), source.parameters()):
                    old.lerp_(new, self.tau)
                for old, new in zip(target.buffers(), source.buffers()):
                    old.copy_(new)


@functools.lru_cache(4)
def _ones(rows: int) -> Array:
    return np.ones(rows, np.float32)
