"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from typing import Any

from gymnasium import Space
from torch import nn

from tianshou_like.core.errors import check_count, check_number
from tianshou_like.data import Batch
from tianshou_like.learning.base import Update
from tianshou_like.learning.deterministic import DeterministicPolicy


class TD3Policy(DeterministicPolicy):
    """A deterministic actor with three guards against overestimation: twin critics, smoothing and delay.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
        critic1: A module from observations and actions in [-1, 1] to one value; None for an MLP.
        critic2: Its separately built twin.
        target_noise: The standard deviation of the noise on the target's action.
        target_noise_clip: The largest size of that noise.
        actor_every: The critic updates for each update of the actor and the targets.
        **settings: `actor`, `noise`, `noise_std`, `noise_theta`, `critic_lr`, `n_step`, `tau`, and those
            of `Policy`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        critic1: nn.Module | None = None,
        critic2: nn.Module | None = None,
        target_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        actor_every: int = 2,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.target_noise = check_number("target_noise", target_noise, 0)
        self.target_noise_clip = check_number("target_noise_clip", target_noise_clip, 0)
        self.actor_every = check_count("actor_every", actor_every)
        self._add_critics(critic1=critic1, critic2=critic2)

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for the critics, and on every `actor_every`-th call for the actor."""
        fused, replay = self._kernels(), self._replay(batch, self.actions.from_env(batch.act))
        limit = self.target_noise_clip
        noise = (self.target_noise * self._noise(len(replay.rew))).clip(-limit, limit)
        replay = replay if fused else self._tensors(replay)

        metrics, errors = self._fit_critics(fused, replay, self._ahead(fused, replay.obs_next, noise))
        if self.optimizers["critic"].steps[0] % self.actor_every == 0:
            metrics["actor_loss"] = self._fit_actor(fused, replay.obs)
            self._move_targets(fused, "actor", "critic1", "critic2")
        return Update(metrics, errors)
