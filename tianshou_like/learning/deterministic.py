"""What DDPG and TD3 share: a deterministic actor, explored with noise."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.core.acting import Action, Column
from tianshou_like.core.errors import check_choice, check_number
from tianshou_like.core.schedule import Schedule, check_schedule
from tianshou_like.core.tree import Array, Tree
from tianshou_like.kernels.continuous import deterministic_value, fit_deterministic_actor
from tianshou_like.learning.continuous import ContinuousPolicy
from tianshou_like.learning.fused import Fused
from tianshou_like.nets.modules import frozen_copy, learning
from tianshou_like.nets.optim import check_step


class DeterministicPolicy(ContinuousPolicy):
    """The base of algorithms whose action is tanh(actor(s)), rescaled to the Box.

    Args:
        actor: A module from observations to one unsquashed number an action dimension; None for an MLP.
        noise: "gaussian", or "ou" for Ornstein-Uhlenbeck noise, which each env carries through its episode.
        noise_std: The noise's standard deviation (for "ou", once it has settled), where the action range
            is [-1, 1]: a number or a Schedule.
        noise_theta: The share by which "ou" noise decays at each step.
        **settings: Those of `ContinuousPolicy`.
    """

    _fused_replaces = frozenset({"q_values", "critic_loss", "actor_loss", "target_value"})

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        actor: nn.Module | None = None,
        noise: str = "gaussian",
        noise_std: float | Schedule = 0.1,
        noise_theta: float = 0.15,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.noise = check_choice("noise", noise, ("gaussian", "ou"))
        self.noise_std = check_schedule("noise_std", noise_std)
        self.noise_theta = check_number("noise_theta", noise_theta, 0, 1, above=True)
        self.state_columns = {"noise": Column((self.actions.size,))} if noise == "ou" else {}
        self.actor = self.network("actor", actor, self.actions.size)
        self.actor_target = frozen_copy(self.actor)
        self.add_optimizer("actor", "actor")

    def act(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """The actor's action; with `rng`, plus noise."""
        unit = np.tanh(self.infer("actor", self.features(obs)))
        if rng is not None:
            noise = self.now(self.noise_std) * rng.standard_normal(unit.shape, np.float32)
            if self.noise == "ou":
                keep = 1 - self.noise_theta
                noise = math.sqrt(1 - keep**2) * noise + (keep * state["noise"] if state else 0)
                state = {"noise": noise}
            unit += noise
        return Action(self.actions.to_env(unit), state)

    def target_value(self, obs: Tree, noise: Tensor) -> Tensor:
        """The smallest target Q of the target actor's action plus `noise`."""
        act = (self.actor_target(obs).reshape(noise.shape).tanh() + noise).clamp(-1, 1)
        return self.q_values(obs, act, target=True).amin(0)

    def actor_loss(self, obs: Tree) -> Tensor:
        """Minus the first critic's mean value of the actor's actions."""
        act = self.actor(obs).reshape(-1, self.actions.size).tanh()
        return -getattr(self, self._critics[0])(obs, act).mean()

    def _ahead(self, fused: Fused | None, obs: Any, noise: Array) -> Any:
        if fused:
            fused.reserve(len(noise))
            return deterministic_value(fused.nets["actor_target"], self._nets(fused, "_target"), obs, noise)
        with torch.no_grad():
            return self.target_value(obs, self.tensor(noise))

    def _fit_actor(self, fused: Fused | None, obs: Any) -> float:
        if fused:
            actor, critic = fused.nets["actor"], self._nets(fused)[:1]
            loss, norm = fit_deterministic_actor(actor, critic, fused.opts["actor"], obs, self.now(self.lr))
            check_step("actor", loss, norm)
            return loss
        with learning(self.actor):
            objective = self.actor_loss(obs)
        self.optimizers["actor"].minimize(objective, self.now(self.lr))
        return objective.item()
