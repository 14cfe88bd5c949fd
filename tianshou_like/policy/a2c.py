"""Advantage actor-critic: the synchronous form of Mnih et al. 2016."""

from typing import Any

from gymnasium import Space
from torch import Tensor

from tianshou_like.core.errors import check_count
from tianshou_like.core.schedule import Schedule
from tianshou_like.data import Batch
from tianshou_like.learning.base import Update
from tianshou_like.learning.on_policy import OnPolicy
from tianshou_like.learning.settings import TrainingDefaults


class A2CPolicy(OnPolicy):
    """One policy-gradient step on each short rollout.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
        lr: The learning rate: a number or a Schedule.
        optimizer: "rmsprop", "rmsprop_tf" or "adam".
        optimizer_eps: The optimiser's epsilon.
        **settings: `actor`, `critic`, `critic_hidden_sizes`, `recurrent`, `recurrent_size`, `seq_len`,
            `gae_lambda`, `value_weight`, `entropy_weight`, `normalize_advantages`, `normalize_obs`,
            `normalize_returns`, `orthogonal_init`, `initial_log_std`, and those of `Policy`.
    """

    defaults = TrainingDefaults(step_per_collect=256)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        lr: float | Schedule = 7e-4,
        optimizer: str = "rmsprop",
        optimizer_eps: float | None = 1e-5,
        **settings: Any,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            lr=lr,
            optimizer=optimizer,
            optimizer_eps=optimizer_eps,
            **settings,
        )

    def policy_loss(self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Tensor:
        """-mean(log pi(a | s) A)."""
        return -(log_prob * advantage).mean()

    def update(self, batch: Batch, *, batch_size: int | None = None, repeat: int = 1) -> Update:
        """Learn from one rollout.

        Args:
            batch: The rollout, from `buffer.transitions()`.
            batch_size: The most rows in a gradient step; None for the whole rollout.
            repeat: The passes over the rollout. Nothing corrects for the drift in a second one.
        """
        rows = len(batch) if batch_size is None else check_count("batch_size", batch_size)
        update = self._learn(batch, self._objective(), rows, check_count("repeat", repeat), recompute=False)
        del update.metrics["clip_fraction"], update.metrics["approx_kl"]
        return update
