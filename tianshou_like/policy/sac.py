"""Soft actor-critic (Haarnoja et al. 2018), with a fixed or a learned temperature."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Distribution

from tianshou_like.core.acting import Action
from tianshou_like.core.tree import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.learning import (
    CommonSettings,
    ContinuousPolicy,
    Replay,
    Update,
    add_temperature,
    as_number,
    box_distribution,
    compiled,
    gaussian_noise,
    learning_rates,
    network_inputs,
    setting,
    temperature_loss,
    to_replay,
)
from tianshou_like.nets import acting, mean_and_log_std, squashed_gaussian, training_mode


class SACPolicy(ContinuousPolicy):
    """A tanh-squashed Gaussian actor that maximises reward plus entropy, judged by twin critics.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
    """

    actor: nn.Module = setting(
        None, "A module from observations to the means and then the log standard deviations; None for an MLP."
    )
    critic1: nn.Module = CommonSettings.critic
    critic2: nn.Module = CommonSettings.twin
    alpha: float | str = setting(
        "auto",
        'The temperature, which weighs entropy against reward; "auto" learns it.',
        at_least=0,
        choices=["auto"],
    )
    initial_alpha: float = setting(
        1.0, "Where a learned temperature starts.", above=0, fixed=True, hidden=True
    )
    target_entropy: float = setting(None, "The entropy that it aims at; None for minus the action's size.")
    lr = setting(1e-3, "The learning rate of the actor and the temperature.")

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self.target_entropy is None:
            self.target_entropy = -float(self.actions.size)
        self.actor = self.network("actor", settings.get("actor"), 2 * self.actions.size, trains_encoder=False)
        self.add_optimizer("actor", "actor")
        twins = {name: settings.get(name) for name in ("critic1", "critic2")}
        self.__critics = ContinuousPolicy.add_critics(self, twins)
        add_temperature(self, self._initial_alpha)

    @property
    def temperature(self) -> float:
        """The present value of alpha."""
        return as_number(self.log_alpha.exp()) if self.alpha == "auto" else self.now(float(self.alpha))

    def act(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """The squashed mean; with `rng`, a sample."""
        features = self.features(obs)
        self.actions.check_mask(mask, len(features))
        noise = gaussian_noise(rng, (len(features), self.actions.size))
        return Action(self.actions.to_env(self.__act(network_inputs(self, features, keep_bytes=True), noise)))

    @compiled(numpy=True, per_row=True)
    def __act(self, obs: Tree, noise: Tensor) -> Tensor:
        with acting(self.actor):
            return self.sample_actions(obs, noise)[0].float()

    def greedy(self, obs: Tree) -> Tensor:
        """The squashed mean."""
        return self.sample_actions(obs, self.log_alpha.new_zeros(1, self.actions.size))[0]

    def sample_actions(self, obs: Tree, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1] for `obs` and standard normal `noise`, and their log-probabilities."""
        return squashed_gaussian(*mean_and_log_std(self.actor(obs)), noise)

    def target_value(self, obs: Tree, noise: Tensor) -> Tensor:
        """The soft value of `obs`: min Q_target(s, a) - alpha log pi(a | s), with a drawn by `noise`."""
        act, log_prob = self.sample_actions(obs, noise)
        return self.q_values(obs, act, target=True).amin(0) - self.temperature * log_prob

    def actor_loss(self, obs: Tree, act: Tensor, log_prob: Tensor) -> Tensor:
        """mean(alpha `log_prob` - min Q(`obs`, `act`)), for a result of `sample_actions`."""
        return (self.temperature * log_prob - self.q_values(obs, act).amin(0)).mean()

    def alpha_loss(self, entropy: float) -> Tensor:
        """Lowers alpha while the entropy is above its target."""
        return temperature_loss(self.log_alpha, entropy, self.target_entropy)

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` each for the critics, the actor and the temperature."""
        replay = to_replay(self, batch, self.actions.from_env(batch.act), keep_bytes=True)
        noise_next = self.rng.standard_normal(replay.act.shape, np.float32)
        noise = self.rng.standard_normal(replay.act.shape, np.float32)
        metrics, td_errors = self.__learn(replay, noise_next, noise, *learning_rates(self), self.tau)
        return Update(metrics | {"alpha": self.temperature}, td_errors)

    @compiled(numpy=True)
    def __learn(
        self, replay: Replay, noise_next: Tensor, noise: Tensor, lr: float, critic_lr: float, tau: float
    ) -> Any:
        critics = self.__critics

        # The critics move towards the soft Bellman target (equations 3 and 5).
        with torch.no_grad():
            td_target = replay.rew + replay.discount * self.target_value(replay.obs_next, noise_next)
        with training_mode(*critics.networks()):
            q = self.q_values(replay.obs, replay.act)
        critic_loss = self.critic_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)

        # The actor climbs the lower critic plus its own entropy (equation 9).
        with training_mode(self.actor):
            act, log_prob = self.sample_actions(replay.obs, noise)
        with critics.judging(self.actor):
            actor_loss = self.actor_loss(replay.obs, act, log_prob)
        self.optimizers["actor"].minimize(actor_loss, lr)

        # The temperature steers the entropy to its target (equation 18).
        entropy = -log_prob.mean()
        if self.alpha == "auto":
            self.optimizers["temperature"].minimize(self.alpha_loss(as_number(entropy)), lr)

        critics.move_targets(tau)
        metrics = {"critic_loss": critic_loss, "q": q.mean(), "actor_loss": actor_loss, "entropy": entropy}
        return metrics, (q - td_target).abs().mean(0)

    def predict_distribution(self, obs: Tree, *, mask: Array | None = None) -> Distribution:
        """The squashed Gaussian over the env's actions, for a batch of raw observations."""
        mean, log_std = mean_and_log_std(torch.from_numpy(self.infer("actor", self.features(obs))))
        self.actions.check_mask(mask, len(mean))
        return box_distribution(self.actions, mean, log_std, squashed=True)
