"""Proximal policy optimisation (Schulman et al. 2017)."""

import math
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from tianshou_like.core.errors import check_count, check_flag, check_number
from tianshou_like.core.schedule import Schedule, check_schedule
from tianshou_like.data import Batch
from tianshou_like.learning.base import Update
from tianshou_like.learning.on_policy import OnPolicy
from tianshou_like.learning.settings import TrainingDefaults


class PPOPolicy(OnPolicy):
    """Several passes over each rollout, with a clipped objective that keeps the actor near its old self.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
        clip_range: How far the probability ratio may leave 1 and still be rewarded: a number or a Schedule.
        value_clip: How far a value may leave its old self and still be rewarded; None for any distance.
        target_kl: Stop an update once a minibatch's approximate KL passes 1.5 times this; None for never.
        recompute_advantages: Compute the advantages afresh, with the newer critic, before every pass.
        normalize_advantages: Standardise the advantages within each minibatch.
        **settings: `actor`, `critic`, `critic_hidden_sizes`, `recurrent`, `recurrent_size`, `seq_len`,
            `gae_lambda`, `value_weight`, `entropy_weight`, `normalize_obs`,
            `normalize_returns`, `orthogonal_init`, `initial_log_std`, and those of `Policy`.
    """

    defaults = TrainingDefaults(step_per_collect=2048, batch_size=64, repeat=10)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        clip_range: float | Schedule = 0.2,
        value_clip: float | None = None,
        target_kl: float | None = None,
        recompute_advantages: bool = True,
        normalize_advantages: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(
            observation_space, action_space, normalize_advantages=normalize_advantages, **settings
        )
        self.clip_range = check_schedule("clip_range", clip_range)
        self.value_clip = (
            None if value_clip is None else check_number("value_clip", value_clip, 0, above=True)
        )
        self.target_kl = None if target_kl is None else check_number("target_kl", target_kl, 0, above=True)
        self.recompute_advantages = check_flag("recompute_advantages", recompute_advantages)

    def policy_loss(self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Tensor:
        """-mean(min(r A, clip(r) A)) for the probability ratio r (the paper's equation 7)."""
        ratio, limit = (log_prob - old_log_prob).exp(), self.now(self.clip_range)
        return -torch.minimum(ratio * advantage, ratio.clamp(1 - limit, 1 + limit) * advantage).mean()

    def value_loss(self, value: Tensor, old_value: Tensor, target: Tensor) -> Tensor:
        """The mean squared error; with `value_clip`, of the worse of the value and its clipped self."""
        if self.value_clip is None:
            return super().value_loss(value, old_value, target)
        clipped = value.clamp(old_value - self.value_clip, old_value + self.value_clip)
        return torch.maximum((value - target).square(), (clipped - target).square()).mean()

    def update(self, batch: Batch, *, batch_size: int = 64, repeat: int = 10) -> Update:
        """Learn from one rollout.

        Args:
            batch: The rollout, from `buffer.transitions()`.
            batch_size: The most rows in a minibatch. With `recurrent`, about that many, in whole sequences.
            repeat: The passes over the rollout.
        """
        goal = self._objective(
            use_ratio=True,
            clip_range=self.now(self.clip_range),
            value_clip=self.value_clip or math.inf,
            max_kl=1.5 * (self.target_kl or math.inf),
        )
        counts = check_count("batch_size", batch_size), check_count("repeat", repeat)
        return self._learn(batch, goal, *counts, recompute=self.recompute_advantages)
