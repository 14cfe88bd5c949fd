"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.core.acting import Action
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.tree import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.learning import (
    CommonSettings,
    ContinuousPolicy,
    Replay,
    Update,
    compiled,
    learning_rates,
    move_target,
    noise_columns,
    noisy_action,
    setting,
    to_replay,
)
from tianshou_like.nets import frozen_copy, training_mode


class DDPGPolicy(ContinuousPolicy):
    """One critic learns the value of a deterministic actor, which climbs that critic's gradient.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
    """

    actor: nn.Module = CommonSettings.actor
    critic: nn.Module = CommonSettings.critic
    noise: str = CommonSettings.noise
    noise_std: float | Schedule = CommonSettings.noise_std
    noise_theta: float = CommonSettings.noise_theta
    lr = setting(1e-3)

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.state_columns = noise_columns(self.noise, self.actions.size)
        self.actor = self.network("actor", settings.get("actor"), self.actions.size, trains_encoder=False)
        self.actor_target = frozen_copy(self.actor)
        self.add_optimizer("actor", "actor")
        self.__critics = ContinuousPolicy.add_critics(self, {"critic": settings.get("critic")})

    def act(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """The actor's action; with `rng`, plus noise."""
        return noisy_action(self, obs, state, mask, rng)

    def greedy(self, obs: Tree) -> Tensor:
        """The actor's action."""
        return self.actor(obs).tanh()

    def target_value(self, obs: Tree, noise: Tensor) -> Tensor:
        """The target critic's value of the target actor's action plus `noise`, which DDPG leaves at zero."""
        act = (self.actor_target(obs).reshape(noise.shape).tanh() + noise).clamp(-1, 1)
        return self.q_values(obs, act, target=True).amin(0)

    def actor_loss(self, obs: Tree) -> Tensor:
        """Minus the critic's mean value of the actor's actions."""
        act = self.actor(obs).reshape(-1, self.actions.size).tanh()
        return -self.critic(obs, act).mean()

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for the critic, and one for the actor."""
        replay = to_replay(self, batch, self.actions.from_env(batch.act), keep_bytes=True)
        return Update(*self.__learn(replay, *learning_rates(self), self.tau))

    @compiled(numpy=True)
    def __learn(self, replay: Replay, lr: float, critic_lr: float, tau: float) -> Any:
        critics = self.__critics

        # The critic moves towards the Bellman target of the target networks (algorithm 1).
        with torch.no_grad():
            next_value = self.target_value(replay.obs_next, torch.zeros_like(replay.act))
            td_target = replay.rew + replay.discount * next_value
        with training_mode(*critics.networks()):
            q = self.q_values(replay.obs, replay.act)
        critic_loss = self.critic_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)

        # The actor follows the deterministic policy gradient (equation 6).
        with training_mode(self.actor), critics.judging(self.actor):
            actor_loss = self.actor_loss(replay.obs)
        self.optimizers["actor"].minimize(actor_loss, lr)

        move_target(self.actor_target, self.actor, tau)
        critics.move_targets(tau)
        metrics = {"critic_loss": critic_loss, "q": q.mean(), "actor_loss": actor_loss}
        return metrics, (q - td_target).abs().mean(0)
