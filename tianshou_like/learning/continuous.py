"""The bases of off-policy actor-critic algorithms on a Box: with any actor, a deterministic or a soft one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Distribution

from tianshou_like.core.acting import Action
from tianshou_like.core.errors import UsageError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.settings import setting
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.learning.actions import MAX_WIDTH
from tianshou_like.learning.critics import Critics, temperature
from tianshou_like.learning.exploration import noise_columns, noisy_action
from tianshou_like.learning.heads import box_distribution
from tianshou_like.learning.losses import squared_td_loss, temperature_loss
from tianshou_like.learning.memory import MEMORY_SETTINGS, add_memory
from tianshou_like.learning.policy import Policy
from tianshou_like.learning.replay import add_reward_scale, normalizing_as, reward_unit
from tianshou_like.learning.settings import CommonSettings, TrainingDefaults, wrong_actions
from tianshou_like.learning.subclassing import greedy_actions
from tianshou_like.nets.distributions import mean_and_log_std, squashed_gaussian
from tianshou_like.nets.modules import acting, frozen_copy


class ContinuousPolicy(Policy):
    """The base of off-policy actor-critic algorithms on a bounded Box. A subclass calls `add_critics`."""

    hidden_sizes: Sequence[int] = CommonSettings.hidden_sizes.changed(default=(256, 256))
    critic_hidden_sizes: Sequence[int] | None = setting(
        None, "The critics' hidden layers; None for `hidden_sizes`.", fixed=True
    )
    critic_lr: float | Schedule | None = CommonSettings.critic_lr
    n_step: int = CommonSettings.n_step
    tau: float = CommonSettings.tau.changed(search={"low": 2e-3, "high": 0.05, "log": True})
    normalize_obs = CommonSettings.normalize_obs
    normalize_rewards: bool = CommonSettings.normalize_rewards

    reward_unit = property(reward_unit)
    defaults = TrainingDefaults(update_per_step=1.0, batch_size=256, start_steps=1000)
    trainer_search: ClassVar[Mapping[str, Any]] = {"batch_size": [64, 128, 256]}

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if not self.actions.is_bounded:
            limit = "" if self.actions.box is None else f", less than {MAX_WIDTH:g} wide"
            raise wrong_actions(self, f"a bounded Box action space{limit}")
        add_reward_scale(self)

    def add_critics(self, critics: int | dict[str, Any], **options: Any) -> Critics:
        """Build the critics that `q_values` asks. The arguments are those of `Critics`."""
        options.setdefault("hidden_sizes", critic_sizes(self))
        self.critics = Critics(self, critics, self.actions.size, **options)
        return self.critics

    def q_values(self, obs: Tree, act: Tensor, *, target: bool = False) -> Tensor:
        """Q(s, a) of each critic, or of each target critic, of shape (critics, rows)."""
        return self.critics(obs, act, target=target)

    def critic_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """The sum over critics of the weighted mean squared TD error."""
        return squared_td_loss(q, target, weight)

    def predict_q(self, obs: Tree, act: Array | None = None) -> Array:
        """The lowest critic's Q(s, a) for raw observations and the env's actions. Quantiles are averaged."""
        return lowest_q(self, self.q_values, obs, act) * self.reward_unit

    def predict_value(self, obs: Tree) -> Array:
        """`predict_q` of the greedy action."""
        return self.predict_q(obs, greedy_actions(self, obs))

    def set_state(self, state: State) -> None:
        """As for any policy. A normaliser that `state` lacks goes off, unless it was asked for."""
        with normalizing_as(self, state):
            super().set_state(state)


class DeterministicPolicy(ContinuousPolicy):
    """The base of DDPG and its relatives: a deterministic actor with a target, which explores by added noise.

    It builds the actor and acts. A subclass calls `add_critics`, and does all the learning.
    """

    actor: nn.Module = CommonSettings.actor
    noise: str = CommonSettings.noise
    noise_std: float | Schedule = CommonSettings.noise_std
    noise_theta: float = CommonSettings.noise_theta
    recurrent, recurrent_size, seq_len, burn_in = MEMORY_SETTINGS

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        add_memory(self, "actor")
        self.state_columns = noise_columns(self.noise, self.actions.size)
        self.actor = self.network(
            "actor", self.given_networks["actor"], self.actions.size, trains_encoder=False
        )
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
        return noisy_action(self, obs, state, mask, rng)

    def greedy(self, obs: Tree) -> Tensor:
        """The actor's action."""
        return self.actor(obs).reshape(-1, self.actions.size).tanh()

    def target_value(self, obs: Tree, noise: Tensor) -> Tensor:
        """The lowest target critic's value of the target actor's action plus `noise`."""
        act = (self.actor_target(obs).reshape(noise.shape).tanh() + noise).clamp(-1, 1)
        return self.q_values(obs, act, target=True).amin(0)


class SoftPolicy(ContinuousPolicy):
    """The base of algorithms whose actor draws from a tanh-squashed Gaussian, and is paid for its entropy.

    It acts, and leaves all learning to a subclass, which builds `actor` with two outputs for each number in
    an action, and calls `add_critics` and `add_temperature`.
    """

    actor: nn.Module = setting(
        None, "A module from observations to the means and then the log standard deviations; None for an MLP."
    )
    alpha: float | str = CommonSettings.alpha
    initial_alpha: float = CommonSettings.initial_alpha
    target_entropy: float = setting(None, "The entropy that it aims at; None for minus the action's size.")
    log_alpha: nn.Parameter

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self.target_entropy is None:
            self.target_entropy = -float(self.actions.size)

    @property
    def temperature(self) -> Tensor:
        """The present value of alpha, in `reward_unit` as the critics' values are."""
        return temperature(self.log_alpha, self.alpha, self.reward_unit)

    def explore(self, obs: Tree, noise: Tensor) -> Tensor:
        """A sample of the squashed Gaussian."""
        return self.sample_actions(obs, noise)[0]

    def greedy(self, obs: Tree) -> Tensor:
        """The squashed mean."""
        return self.sample_actions(obs, self.log_alpha.new_zeros(1, self.actions.size))[0]

    def sample_actions(self, obs: Tree, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1] for `obs` and standard normal `noise`, and their log-probabilities."""
        return squashed_gaussian(*mean_and_log_std(self.actor(obs)), noise)

    def alpha_loss(self, entropy: Tensor) -> Tensor:
        """Lowers alpha while the entropy is above its target."""
        return temperature_loss(self.log_alpha, entropy, self.target_entropy)

    def learn_temperature(self, log_prob: Tensor, lr: float) -> dict[str, Tensor]:
        """Steer the entropy to its target (Haarnoja et al. 2018, equation 18), and return it for the log."""
        entropy = -log_prob.mean()
        if self.alpha == "auto":
            self.optimizers["temperature"].minimize(self.alpha_loss(entropy), lr)
        return {"entropy": entropy}

    def predict_distribution(self, obs: Tree, *, mask: Array | None = None) -> Distribution:
        """The squashed Gaussian over the env's actions, for a batch of raw observations."""
        mean, log_std = mean_and_log_std(torch.from_numpy(self.infer("actor", self.features(obs))))
        self.actions.check_mask(mask, len(mean))
        return box_distribution(self.actions, mean, log_std, squashed=True)


def critic_sizes(policy: ContinuousPolicy) -> Sequence[int]:
    """The widths of the default critics' hidden layers."""
    return policy.hidden_sizes if policy.critic_hidden_sizes is None else policy.critic_hidden_sizes


def learning_rates(policy: Any) -> tuple[float, float]:
    """The values of `lr` and `critic_lr` at this env step: the actor's rate and the critics'."""
    return policy.now(policy.lr), policy.now(policy.lr if policy.critic_lr is None else policy.critic_lr)


def lowest_q(policy: Policy, q_values: Callable[..., Tensor], obs: Tree, act: Array | None) -> Array:
    """`predict_q` on a Box, where `q_values` gives each critic's values or quantiles."""
    if act is None:
        raise UsageError("predict_q needs act, as a Box has no list of actions")
    actions, features = policy.actions, policy.features(obs)
    if len(unit := actions.from_env(act)) != len(features):
        raise UsageError(f"act needs one action for each of {len(features)} rows, got {len(unit)}")
    with acting(policy):
        q = q_values(policy.inputs(features), policy.tensor(unit))
    return q.reshape(len(q), len(features), -1).mean(2).amin(0).float().numpy(force=True)
