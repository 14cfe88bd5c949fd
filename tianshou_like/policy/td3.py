"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like import learning
from tianshou_like.core.spaces import Tree
from tianshou_like.data import Batch
from tianshou_like.learning import CommonSettings, DeterministicPolicy, Replay, Update, compiled, setting
from tianshou_like.nets import training_mode


class TD3Policy(DeterministicPolicy):
    """A deterministic actor with three guards against overestimation: twin critics, smoothing and delay."""

    critic1: nn.Module = CommonSettings.critic
    critic2: nn.Module = CommonSettings.twin
    target_noise: float = CommonSettings.target_noise
    target_noise_clip: float = CommonSettings.target_noise_clip
    actor_every: int = setting(
        2, "The critic updates for each update of the actor and the targets.", at_least=1
    )

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        twins = {name: self.given_networks[name] for name in ("critic1", "critic2")}
        self.add_critics(twins)

    def actor_loss(self, obs: Tree) -> Tensor:
        """Minus the first critic's mean value of the actor's actions."""
        return -self.critic1(obs, self.greedy(obs)).mean()

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for the critics, and on every `actor_every`-th call for the actor."""
        replay = learning.to_replay(self, batch, self.actions.from_env(batch.act))
        noise = self.target_noise * self.rng.standard_normal(replay.act.shape, np.float32)
        noise = noise.clip(-self.target_noise_clip, self.target_noise_clip)
        lr, critic_lr = learning.learning_rates(self)
        metrics, td_errors = self.learn_critics(replay, noise, critic_lr)
        if self.optimizers["critic"].steps % self.actor_every == 0:
            metrics["actor_loss"] = self.learn_actor(replay.obs, lr, self.tau)
        return Update(metrics, td_errors)

    @compiled(numpy=True)
    def learn_critics(self, replay: Replay, noise: Tensor, critic_lr: float) -> Any:
        """Both critics move towards the clipped double Q target of a smoothed action (algorithm 1)."""
        critics = self.critics
        with torch.no_grad():
            td_target = replay.rew + replay.discount * self.target_value(replay.obs_next, noise)
        with training_mode(*critics.networks()):
            q = self.q_values(replay.obs, replay.act)
        critic_loss = self.critic_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)
        return {"critic_loss": critic_loss, "q": q.mean() * self.reward_unit}, (q - td_target).abs().mean(0)

    @compiled(numpy=True)
    def learn_actor(self, obs: Tree, lr: float, tau: float) -> Any:
        """The delayed step: the deterministic policy gradient, and then all targets."""
        with training_mode(self.actor), self.critics.judging(self.actor):
            actor_loss = self.actor_loss(obs)
        self.optimizers["actor"].minimize(actor_loss, lr)
        learning.move_target(self.actor_target, self.actor, tau)
        self.critics.move_targets(tau)
        return actor_loss
