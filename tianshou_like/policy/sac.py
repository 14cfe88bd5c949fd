"""Soft actor-critic (Haarnoja et al. 2018), with the settings of REDQ (2021) and DroQ (2022)."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Tree
from tianshou_like.data import Batch
from tianshou_like.learning import (
    CommonSettings,
    ContinuousPolicy,
    Replay,
    SoftPolicy,
    Update,
    add_temperature,
    as_number,
    compiled,
    critic_ensemble,
    learning_rates,
    setting,
    to_replay,
)
from tianshou_like.nets import seeded, training_mode


class SACPolicy(SoftPolicy):
    """A tanh-squashed Gaussian actor that maximises reward plus entropy, judged by twin critics.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
    """

    critic1: nn.Module = CommonSettings.critic
    critic2: nn.Module = CommonSettings.twin.changed(
        meaning="Its separately built twin; with more critics, a factory of the rest."
    )
    lr = setting(1e-3, "The learning rate of the actor and the temperature.")

    # A subclass may have its own use for these names, so each value is kept in `_<name>_setting`.
    n_critics: int = setting(2, "How many critics there are.", at_least=1, fixed=True, yields=True)
    n_target_critics: int | None = setting(
        None,
        "The target takes the lowest of this many critics, drawn for each update; None for all.",
        at_least=1,
        fixed=True,
        yields=True,
    )
    critic_dropout: float = setting(
        0.0,
        "Dropout in the critics' hidden layers. It stays on for the target and the actor's loss.",
        at_least=0,
        at_most=1,
        fixed=True,
        yields=True,
    )
    critic_norm: str | None = setting(
        None,
        "The critics' normalisation layer; None for `norm`.",
        choices=("layer", "rms", "batch"),
        fixed=True,
        must_match=True,
        yields=True,
    )
    actor_every: int = setting(
        1, "The critic updates for each update of the actor and the temperature.", at_least=1, yields=True
    )
    actor_q: str = setting(
        "min", 'Whether the actor climbs the critics\' "min" or "mean".', choices=("min", "mean"), yields=True
    )

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        n_critics, n_drawn = self._n_critics_setting, self._n_target_critics_setting
        if n_drawn and n_drawn > n_critics:
            raise UsageError(f"n_target_critics must be at most n_critics, {n_critics}; got {n_drawn}")
        layers = {"dropout": self._critic_dropout_setting, "norm": self._critic_norm_setting}
        layers = {name: value for name, value in layers.items() if value}
        if layers and settings.get("critic1") is not None:
            name = next(iter(layers))
            raise UsageError(f"critic_{name} is for the default critics; put such layers in your own modules")
        self.actor = self.network("actor", settings.get("actor"), 2 * self.actions.size, trains_encoder=False)
        self.add_optimizer("actor", "actor")
        self.__critics = ContinuousPolicy.add_critics(self, critic_ensemble(n_critics, settings), **layers)
        add_temperature(self, self._initial_alpha)

    def target_value(self, obs: Tree, noise: Tensor) -> Tensor:
        """The soft value of `obs`: min Q_target(s, a) - alpha log pi(a | s), with a drawn by `noise`."""
        act, log_prob = self.sample_actions(obs, noise)
        q = self.q_values(obs, act, target=True)
        if n_drawn := self._n_target_critics_setting:
            q = q[torch.rand(len(q)).argsort()[:n_drawn].to(q.device)]
        return q.amin(0) - self.temperature * log_prob

    def actor_loss(self, obs: Tree, act: Tensor, log_prob: Tensor) -> Tensor:
        """mean(alpha `log_prob` - Q(`obs`, `act`)), for a result of `sample_actions`. `actor_q` picks Q."""
        q = self.q_values(obs, act)
        value = q.amin(0) if self._actor_q_setting == "min" else q.mean(0)
        return (self.temperature * log_prob - value).mean()

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for the critics, and on every `actor_every`-th call for the rest."""
        replay = to_replay(self, batch, self.actions.from_env(batch.act), keep_bytes=True)
        noise_next = self.rng.standard_normal(replay.act.shape, np.float32)
        every = self._actor_every_setting
        is_actors_turn = every == 1 or (self.optimizers["critic"].steps + 1) % every == 0
        noise = self.rng.standard_normal(replay.act.shape, np.float32) if is_actors_turn else None
        torch_draws = self._critic_dropout_setting or self._n_target_critics_setting
        with seeded(int(self.rng.integers(2**63))) if torch_draws else nullcontext():
            metrics, td_errors = self.__learn(replay, noise_next, noise, *learning_rates(self), self.tau)
        return Update(metrics | {"alpha": self.temperature}, td_errors)

    @compiled(numpy=True)
    def __learn(
        self,
        replay: Replay,
        noise_next: Tensor,
        noise: Tensor | None,
        lr: float,
        critic_lr: float,
        tau: float,
    ) -> Any:
        """One update. Without `noise` to draw the actor's actions, only the critics learn."""
        critics = self.__critics

        # The critics move towards the soft Bellman target (equations 3 and 5).
        with torch.no_grad(), self.__dropout_on(critics.networks(target=True)):
            td_target = replay.rew + replay.discount * self.target_value(replay.obs_next, noise_next)
        with training_mode(*critics.networks()):
            q = self.q_values(replay.obs, replay.act)
        critic_loss = self.critic_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)
        metrics = {"critic_loss": critic_loss, "q": q.mean()}

        if noise is not None:
            # The actor climbs the critics plus its own entropy (equation 9).
            with training_mode(self.actor):
                act, log_prob = self.sample_actions(replay.obs, noise)
            with critics.judging(self.actor), self.__dropout_on(critics.networks()):
                actor_loss = self.actor_loss(replay.obs, act, log_prob)
            self.optimizers["actor"].minimize(actor_loss, lr)

            # The temperature steers the entropy to its target (equation 18).
            entropy = -log_prob.mean()
            if self.alpha == "auto":
                self.optimizers["temperature"].minimize(self.alpha_loss(as_number(entropy)), lr)
            metrics |= {"actor_loss": actor_loss, "entropy": entropy}

        critics.move_targets(tau)
        return metrics, (q - td_target).abs().mean(0)

    def __dropout_on(self, critics: list[nn.Module]) -> AbstractContextManager[None]:
        """Switch `critic_dropout` on, and leave any batch statistics at rest."""
        if not self._critic_dropout_setting:
            return nullcontext()
        return training_mode(
            *(m for critic in critics for m in critic.modules() if isinstance(m, nn.Dropout))
        )
