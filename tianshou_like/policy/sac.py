"""Soft actor-critic (Haarnoja et al. 2018), with a fixed or a learned temperature."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.core.acting import Action
from tianshou_like.core.errors import check_number
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.tree import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.kernels import optim
from tianshou_like.kernels.acting import LOG_STD_MAX, LOG_STD_MIN
from tianshou_like.kernels.continuous import fit_soft_actor, soft_value, squash
from tianshou_like.kernels.mlp import infer
from tianshou_like.learning.base import Update
from tianshou_like.learning.continuous import ContinuousPolicy
from tianshou_like.learning.fused import Fused
from tianshou_like.nets.distributions import squashed_gaussian
from tianshou_like.nets.modules import acting, learning
from tianshou_like.nets.optim import check_step


class SACPolicy(ContinuousPolicy):
    """A tanh-squashed Gaussian actor that maximises reward plus entropy, judged by twin critics.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
        actor: A module from observations to the means and then the log standard deviations, so two
            numbers an action dimension; None for an MLP.
        critic1: A module from observations and actions in [-1, 1] to one value; None for an MLP.
        critic2: Its separately built twin.
        alpha: The temperature, which weighs entropy against reward: a number, or "auto" to learn it.
        initial_alpha: Where a learned temperature starts.
        target_entropy: The entropy that a learned temperature aims at; None for minus the action's size.
        lr: The learning rate of the actor and the temperature: a number or a Schedule.
        **settings: `critic_lr`, `n_step`, `tau`, and those of `Policy`.
    """

    _fused_replaces = frozenset(
        {"q_values", "critic_loss", "sample_actions", "target_value", "actor_loss", "alpha_loss"}
    )

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        actor: nn.Module | None = None,
        critic1: nn.Module | None = None,
        critic2: nn.Module | None = None,
        alpha: float | str = "auto",
        initial_alpha: float = 1.0,
        target_entropy: float | None = None,
        lr: float | Schedule = 1e-3,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr=lr, **settings)
        self.alpha = alpha if alpha == "auto" else check_number('alpha, unless "auto",', alpha, 0)
        wanted = -self.actions.size if target_entropy is None else target_entropy
        self.target_entropy = check_number("target_entropy", wanted)
        self.actor = self.network("actor", actor, 2 * self.actions.size)
        self.add_optimizer("actor", "actor")
        self._add_critics(critic1=critic1, critic2=critic2)
        start = math.log(check_number("initial_alpha", initial_alpha, 0, above=True))
        self.log_alpha = nn.Parameter(torch.tensor([start]))
        self.add_optimizer("temperature", "log_alpha")

    @property
    def temperature(self) -> float:
        """The present value of alpha."""
        return math.exp(self.log_alpha.item()) if self.alpha == "auto" else float(self.alpha)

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
        shape = (len(features), self.actions.size)
        noise = np.zeros(shape, np.float32) if rng is None else rng.standard_normal(shape, np.float32)
        if fused := self._kernels("actor"):
            return Action(self.actions.to_env(squash(infer(fused.nets["actor"], features), noise)[0]))
        with acting(self.actor):
            unit = self.sample_actions(self.inputs(features), self.tensor(noise))[0]
        return Action(self.actions.to_env(unit.float().numpy(force=True)))

    def sample_actions(self, obs: Tree, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1] for `obs` and standard normal `noise`, and their log-probabilities."""
        mean, log_std = self.actor(obs).chunk(2, 1)
        return squashed_gaussian(mean, log_std.clamp(LOG_STD_MIN, LOG_STD_MAX), noise)

    def target_value(self, obs: Tree, noise: Tensor) -> Tensor:
        """The soft value of `obs`: min Q_target(s, a) - alpha log pi(a | s), with a drawn by `noise`."""
        act, log_prob = self.sample_actions(obs, noise)
        return self.q_values(obs, act, target=True).amin(0) - self.temperature * log_prob

    def actor_loss(self, obs: Tree, act: Tensor, log_prob: Tensor) -> Tensor:
        """mean(alpha `log_prob` - min Q(`obs`, `act`)), for a result of `sample_actions`."""
        return (self.temperature * log_prob - self.q_values(obs, act).amin(0)).mean()

    def alpha_loss(self, entropy: float) -> Tensor:
        """Lowers alpha while the entropy is above its target."""
        return self.log_alpha[0] * (entropy - self.target_entropy)

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` each for the critics, the actor and the temperature."""
        fused, replay = self._kernels(), self._replay(batch, self.actions.from_env(batch.act))
        noise_next, noise = self._noise(len(replay.rew)), self._noise(len(replay.rew))
        if fused:
            return self._fused_update(fused, replay, noise_next, noise)
        replay, lr = self._tensors(replay), self.now(self.lr)

        with torch.no_grad():
            ahead = self.target_value(replay.obs_next, self.tensor(noise_next))
        metrics, errors = self._fit_critics(None, replay, ahead)

        with learning(self.actor):
            act, log_prob = self.sample_actions(replay.obs, self.tensor(noise))
        loss, entropy = self.actor_loss(replay.obs, act, log_prob), -log_prob.mean().item()
        self.optimizers["actor"].minimize(loss, lr)

        if self.alpha == "auto":
            self.optimizers["temperature"].minimize(self.alpha_loss(entropy), lr)
        self._move_targets(None, "critic1", "critic2")
        return Update(
            metrics | {"actor_loss": loss.item(), "entropy": entropy, "alpha": self.temperature}, errors
        )

    def _fused_update(self, fused: Fused, replay: Any, noise_next: Array, noise: Array) -> Update:
        fused.reserve(len(noise))
        actor, alpha, lr = fused.nets["actor"], self.temperature, self.now(self.lr)
        ahead = soft_value(actor, self._nets(fused, "_target"), replay.obs_next, noise_next, alpha)
        metrics, errors = self._fit_critics(fused, replay, ahead)

        opt = fused.opts["actor"]
        loss, norm, entropy = fit_soft_actor(actor, self._nets(fused), opt, replay.obs, noise, alpha, lr)
        check_step("actor", loss, norm)

        if self.alpha == "auto":
            fused.vectors["log_alpha"][1][0] = entropy - self.target_entropy
            check_step("temperature", entropy, optim.step(fused.opts["temperature"], lr, np.float32(entropy)))
        self._move_targets(fused, "critic1", "critic2")
        return Update(metrics | {"actor_loss": loss, "entropy": entropy, "alpha": self.temperature}, errors)
