"""TD3+BC (Fujimoto and Gu 2021): TD3, with an actor that is also pulled towards the dataset's actions."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like import learning
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.spaces import Tree
from tianshou_like.data import Batch
from tianshou_like.learning import CommonSettings, DeterministicPolicy, Replay, Update, compiled, setting
from tianshou_like.nets import training_mode


class TD3BCPolicy(DeterministicPolicy):
    """A deterministic actor that climbs a critic while it stays near the dataset's actions."""

    q_weight: float | Schedule = setting(
        2.5,
        "The paper's alpha: how much the critic counts against cloning. 0 is plain cloning.",
        at_least=0,
        search={"low": 0.5, "high": 20, "log": True},
    )
    critic1: nn.Module = CommonSettings.critic
    critic2: nn.Module = CommonSettings.twin
    target_noise: float = CommonSettings.target_noise
    target_noise_clip: float = CommonSettings.target_noise_clip
    actor_every: int = setting(
        2, "The critic updates for each move of the actor and the targets.", at_least=1
    )
    noise_std = setting(0.1, search=None)  # offline, nothing explores
    normalize_rewards = setting(False)

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.add_critics({name: self.given_networks[name] for name in ("critic1", "critic2")})

    def target_value(self, obs: Tree, noise: Tensor) -> Tensor:
        """The smaller target Q of the target actor's action, smoothed by standard normal `noise`."""
        smoothing = (self.target_noise * noise).clamp(-self.target_noise_clip, self.target_noise_clip)
        return super().target_value(obs, smoothing)

    def actor_loss(self, q: Tensor, cloning_error: Tensor, weight: Tensor) -> Tensor:
        """mean(`weight` (`cloning_error` - lambda `q`)), where lambda makes it blind to the scale of Q."""
        scale = q.detach().abs().mean().clamp(min=1e-8)
        return (weight * (cloning_error - self.now(self.q_weight) / scale * q)).mean()

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for the critics, and on every `actor_every`-th call for the actor."""
        replay = learning.to_replay(self, batch, self.actions.from_env(batch.act))
        lr, critic_lr = learning.learning_rates(self)
        noise = learning.gaussian_noise(self.rng, replay.act.shape)
        metrics, td_errors = self.learn_critics(replay, noise, critic_lr)
        if self.optimizers["critic"].steps % self.actor_every == 0:
            metrics |= self.learn_actor(replay.obs, replay.act, replay.weight, lr, self.tau)
        return Update(metrics, td_errors)

    @compiled(numpy=True)
    def learn_critics(self, replay: Replay, noise: Tensor, critic_lr: float) -> Any:
        """As in TD3, both critics move towards the clipped double Q target."""
        with torch.no_grad():
            td_target = replay.rew + replay.discount * self.target_value(replay.obs_next, noise)
        with training_mode(*self.critics.networks()):
            q = self.q_values(replay.obs, replay.act)
        critic_loss = self.critic_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)
        return {"critic_loss": critic_loss, "q": q.mean() * self.reward_unit}, (q - td_target).abs().mean(0)

    @compiled(numpy=True)
    def learn_actor(self, obs: Tree, data_act: Tensor, weight: Tensor, lr: float, tau: float) -> Any:
        """The delayed step: the first critic's value against the distance to the data; then all targets."""
        with training_mode(self.actor):
            act = self.greedy(obs)
        with self.critics.judging(self.actor):
            q = self.critic1(obs, act).reshape(-1)
        cloning_error = (act - data_act).square().mean(1)
        actor_loss = self.actor_loss(q, cloning_error, weight)
        self.optimizers["actor"].minimize(actor_loss, lr)
        learning.move_target(self.actor_target, self.actor, tau)
        self.critics.move_targets(tau)
        return {"actor_loss": actor_loss, "cloning_error": cloning_error.mean()}
