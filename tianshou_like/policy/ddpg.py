"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

from typing import Any

import numpy as np
from gymnasium import Space
from torch import nn

from tianshou_like.core.schedule import Schedule
from tianshou_like.data import Batch
from tianshou_like.learning.base import Update
from tianshou_like.learning.deterministic import DeterministicPolicy


class DDPGPolicy(DeterministicPolicy):
    """One critic learns the value of a deterministic actor, which climbs that critic's gradient.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
        critic: A module from observations and actions in [-1, 1] to one value; None for an MLP.
        lr: The learning rate: a number or a Schedule.
        **settings: `actor`, `noise`, `noise_std`, `noise_theta`, `critic_lr`, `n_step`, `tau`, and those
            of `Policy`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        critic: nn.Module | None = None,
        lr: float | Schedule = 1e-3,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr=lr, **settings)
        self._add_critics(critic=critic)

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for the critic, and one for the actor."""
        fused, replay = self._kernels(), self._replay(batch, self.actions.from_env(batch.act))
        no_noise = np.zeros_like(replay.act)
        replay = replay if fused else self._tensors(replay)

        metrics, errors = self._fit_critics(fused, replay, self._ahead(fused, replay.obs_next, no_noise))
        metrics["actor_loss"] = self._fit_actor(fused, replay.obs)
        self._move_targets(fused, "actor", "critic")
        return Update(metrics, errors)
