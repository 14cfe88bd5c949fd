"""TD3+BC (Fujimoto and Gu 2021): TD3, with an actor that is also pulled towards the dataset's actions."""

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
    gaussian_noise,
    learning_rates,
    move_target,
    noise_columns,
    noisy_action,
    setting,
    to_replay,
)
from tianshou_like.nets import frozen_copy, training_mode


class TD3BCPolicy(ContinuousPolicy):
    """A deterministic actor that climbs a critic while it stays near the dataset's actions.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
    """

    q_weight: float | Schedule = setting(
        2.5,
        "The paper's alpha: how much the critic counts against cloning. 0 is plain cloning.",
        at_least=0,
        search={"low": 0.5, "high": 20, "log": True},
    )
    actor: nn.Module = CommonSettings.actor
    critic1: nn.Module = CommonSettings.critic
    critic2: nn.Module = CommonSettings.twin
    target_noise: float = CommonSettings.target_noise
    target_noise_clip: float = CommonSettings.target_noise_clip
    actor_every: int = setting(
        2, "The critic updates for each move of the actor and the targets.", at_least=1
    )
    noise: str = CommonSettings.noise
    noise_std: float | Schedule = CommonSettings.noise_std.changed(search=None)  # offline, nothing explores
    noise_theta: float = CommonSettings.noise_theta
    normalize_obs = setting(True)

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.actor = self.network("actor", settings.get("actor"), self.actions.size, trains_encoder=False)
        self.actor_target = frozen_copy(self.actor)
        self.add_optimizer("actor", "actor")
        self.__critics = self.add_critics({name: settings.get(name) for name in ("critic1", "critic2")})
        self.state_columns = noise_columns(self.noise, self.actions.size)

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
        return self.actor(obs).reshape(-1, self.actions.size).tanh()

    def target_value(self, obs: Tree, noise: Tensor) -> Tensor:
        """The smaller target Q of the target actor's action, smoothed by standard normal `noise`."""
        smoothing = (self.target_noise * noise).clamp(-self.target_noise_clip, self.target_noise_clip)
        act = self.actor_target(obs).reshape(noise.shape).tanh() + smoothing
        return self.q_values(obs, act.clamp(-1, 1), target=True).amin(0)

    def actor_loss(self, q: Tensor, cloning_error: Tensor, weight: Tensor) -> Tensor:
        """mean(`weight` (`cloning_error` - lambda `q`)), where lambda makes it blind to the scale of Q."""
        scale = q.detach().abs().mean().clamp(min=1e-8)
        return (weight * (cloning_error - self.now(self.q_weight) / scale * q)).mean()

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for the critics, and on every `actor_every`-th call for the actor."""
        replay = to_replay(self, batch, self.actions.from_env(batch.act), keep_bytes=True)
        lr, critic_lr = learning_rates(self)
        noise = gaussian_noise(self.rng, replay.act.shape)
        metrics, td_errors = self.__learn_critics(replay, noise, critic_lr)
        if self.optimizers["critic"].steps % self.actor_every == 0:
            metrics |= self.__learn_actor(replay.obs, replay.act, replay.weight, lr, self.tau)
        return Update(metrics, td_errors)

    @compiled(numpy=True)
    def __learn_critics(self, replay: Replay, noise: Tensor, critic_lr: float) -> Any:
        """As in TD3, both critics move towards the clipped double Q target."""
        with torch.no_grad():
            td_target = replay.rew + replay.discount * self.target_value(replay.obs_next, noise)
        with training_mode(*self.__critics.networks()):
            q = self.q_values(replay.obs, replay.act)
        critic_loss = self.critic_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)
        return {"critic_loss": critic_loss, "q": q.mean()}, (q - td_target).abs().mean(0)

    @compiled(numpy=True)
    def __learn_actor(self, obs: Tree, data_act: Tensor, weight: Tensor, lr: float, tau: float) -> Any:
        """The delayed step: the first critic's value against the distance to the data; then all targets."""
        with training_mode(self.actor):
            act = self.greedy(obs)
        with self.__critics.judging(self.actor):
            q = self.critic1(obs, act).reshape(-1)
        cloning_error = (act - data_act).square().mean(1)
        actor_loss = self.actor_loss(q, cloning_error, weight)
        self.optimizers["actor"].minimize(actor_loss, lr)
        move_target(self.actor_target, self.actor, tau)
        self.__critics.move_targets(tau)
        return {"actor_loss": actor_loss, "cloning_error": cloning_error.mean()}
