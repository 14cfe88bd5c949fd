"""What maximum-entropy algorithms on a Box share: a squashed Gaussian actor, and a temperature."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Distribution

from tianshou_like.compiler import compiled
from tianshou_like.core.acting import Action
from tianshou_like.core.tree import Array, Tree
from tianshou_like.learning.continuous import ContinuousPolicy
from tianshou_like.learning.exploration import gaussian_noise
from tianshou_like.learning.losses import temperature_loss
from tianshou_like.learning.networks import network_inputs
from tianshou_like.learning.parts import as_number
from tianshou_like.learning.sampling import box_distribution
from tianshou_like.learning.settings import setting
from tianshou_like.nets.distributions import mean_and_log_std, squashed_gaussian
from tianshou_like.nets.modules import acting


class SoftPolicy(ContinuousPolicy):
    """The base of algorithms whose actor draws from a tanh-squashed Gaussian, and is paid for its entropy.

    It acts, and leaves all learning to a subclass, which builds `actor` with two outputs for each number in
    an action, and calls `add_critics` and `add_temperature`.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
    """

    actor: nn.Module = setting(
        None, "A module from observations to the means and then the log standard deviations; None for an MLP."
    )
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

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self.target_entropy is None:
            self.target_entropy = -float(self.actions.size)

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

    def alpha_loss(self, entropy: float) -> Tensor:
        """Lowers alpha while the entropy is above its target."""
        return temperature_loss(self.log_alpha, entropy, self.target_entropy)

    def predict_distribution(self, obs: Tree, *, mask: Array | None = None) -> Distribution:
        """The squashed Gaussian over the env's actions, for a batch of raw observations."""
        mean, log_std = mean_and_log_std(torch.from_numpy(self.infer("actor", self.features(obs))))
        self.actions.check_mask(mask, len(mean))
        return box_distribution(self.actions, mean, log_std, squashed=True)
