"""Conservative Q-learning (Kumar et al. 2020): on SAC for a Box, and on double DQN for Discrete actions."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.distributions import Distribution

from tianshou_like import learning
from tianshou_like.core.acting import Action
from tianshou_like.core.errors import UsageError
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.learning import (
    BoxActions,
    Choices,
    CommonSettings,
    Critics,
    Policy,
    Replay,
    TrainingDefaults,
    Update,
    compiled,
    setting,
)
from tianshou_like.nets import frozen_copy, mean_and_log_std, squashed_gaussian, training_mode

BOX_ONLY = ("actor", "critic1", "critic2", "critic_lr", "n_action_samples", "alpha", "target_entropy")
DISCRETE_ONLY = ("q_net", "epsilon")


class CQLPolicy(Policy):
    """Q-learning that pushes down the values of actions that the dataset does not take."""

    conservative_weight: float | Schedule = setting(
        None,
        "The weight of that push against the TD loss; None for 5 on a Box, and 1 on Discrete actions.",
        at_least=0,
        search={"low": 0.1, "high": 10, "log": True},
    )
    n_action_samples: int = setting(
        10,
        "Box only: the actions that it draws for a state, from each of three sources.",
        at_least=1,
        at_most=10_000,
    )
    actor: nn.Module = setting(
        None,
        "Box only: a module from observations to means and then log standard deviations; None for an MLP.",
    )
    critic1: nn.Module = CommonSettings.critic
    critic2: nn.Module = CommonSettings.twin
    critic_lr: float | Schedule | None = setting(
        None, "Box only: the critics' learning rate; None for `lr`.", at_least=0
    )
    alpha: float | str = setting(
        "auto",
        'Box only: the weight of the actor\'s entropy; "auto" learns it.',
        at_least=0,
        choices=["auto"],
    )
    target_entropy: float = setting(None, "The entropy that it aims at; None for minus the action's size.")
    q_net: nn.Module = setting(
        None, "Discrete only: a module from observations to one value an action; None for an MLP."
    )
    epsilon: float | Schedule = setting(
        0.05, "Discrete only: the chance of a random action while exploring.", at_least=0, at_most=1
    )
    n_step: int = CommonSettings.n_step
    tau: float = CommonSettings.tau.changed(search={"low": 2e-3, "high": 0.05, "log": True})
    hidden_sizes = CommonSettings.hidden_sizes.changed(default=(256, 256))
    normalize_obs = setting(True)

    log_alpha: nn.Parameter
    edits_itself = False
    defaults = TrainingDefaults(update_per_step=1.0, batch_size=256, start_steps=1000)
    trainer_search: ClassVar[Mapping[str, Any]] = {"batch_size": [64, 128, 256]}

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        is_box = self.actions.is_bounded
        if not (is_box or isinstance(action_space, Discrete)):
            raise learning.wrong_actions(self, "a bounded Box or a Discrete action space")
        learning.refuse_unused(
            self, DISCRETE_ONLY if is_box else BOX_ONLY, f"the action space is {action_space}"
        )
        if self.conservative_weight is None:
            self.conservative_weight = 5.0 if is_box else 1.0
        size = self.actions.size
        if isinstance(self.actions, Choices):
            self.q_net = self.network("q_net", self.given_networks["q_net"], self.actions.n_output)
            self.q_net_target = frozen_copy(self.q_net)
            self.add_optimizer("Q", "q_net")
        else:
            if self.target_entropy is None:
                self.target_entropy = -float(size)
            self.actor = self.network("actor", self.given_networks["actor"], 2 * size, trains_encoder=False)
            self.add_optimizer("actor", "actor")
            self.critics = Critics(
                self, {name: self.given_networks[name] for name in ("critic1", "critic2")}, size
            )
            learning.add_temperature(self, 1.0)

    def act(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """The squashed mean, or the best legal action; with `rng`, a sample, or an epsilon-greedy one."""
        if isinstance(self.actions, BoxActions):
            return super().act(obs, mask=mask, rng=rng)
        index = super().act(obs, mask=mask).act - self.actions.starts
        if rng is not None:
            learning.epsilon_greedy(index, self.actions.n_output, mask, self.now(self.epsilon), rng)
        return Action(self.actions.to_env(index))

    def explore(self, obs: Tree, noise: Tensor) -> Tensor:
        """For a Box, a sample of the squashed Gaussian."""
        return self.sample_actions(obs, noise[None])[0][0]

    def greedy(self, obs: Tree) -> Tensor:
        """The squashed mean for a Box, and otherwise Q(s, .)."""
        if isinstance(self.actions, BoxActions):
            return mean_and_log_std(self.actor(obs))[0].tanh()
        return self.q_net(obs)

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for Q, and on a Box also for the actor and the temperature."""
        replay = learning.to_replay(self, batch, self.actions.from_env(batch.act))
        lr, critic_lr = learning.learning_rates(self)
        if isinstance(self.actions, Choices):
            mask = learning.taken_mask(self.actions, batch, replay.act)
            mask_next = self.actions.check_mask(vars(batch).get("mask_next"), len(replay.act))
            return Update(*self.learn_discrete(replay, mask, mask_next, lr, self.tau))
        # The first of each state's draws serves the actor's loss or the target, and the rest the penalty.
        noise, noise_next = learning.gaussian_noise(
            self.rng, (2, 1 + self.n_action_samples, *replay.act.shape)
        )
        uniform = 2 * self.rng.random(noise[1:].shape, np.float32) - 1
        return Update(*self.learn_box(replay, noise, noise_next, uniform, lr, critic_lr, self.tau))

    def conservative_loss(self, q_all: Tensor, q_data: Tensor, weight: Tensor) -> Tensor:
        """The sum over critics of mean(`weight` (logsumexp `q_all` - `q_data`)). Actions are on axis 1."""
        return (weight * (q_all.logsumexp(1) - q_data)).mean(-1).sum()

    # Discrete actions

    @compiled(numpy=True)
    def learn_discrete(
        self, replay: Replay, mask: Tensor | None, mask_next: Tensor | None, lr: float, tau: float
    ) -> Any:
        """The metrics and TD errors of one update on Discrete actions."""
        with torch.no_grad():
            next_act = learning.best_legal(self.q_net(replay.obs_next), mask_next)
            next_value = self.q_net_target(replay.obs_next).gather(1, next_act)[:, 0]
            td_target = replay.rew + replay.discount * next_value
        with training_mode(self.q_net):
            q_all = self.q_net(replay.obs)
        q = q_all.gather(1, replay.act)[:, 0]
        q_legal = q_all if mask is None else torch.where(mask, q_all, -math.inf)
        td_loss = learning.huber_td_loss(q, td_target, replay.weight, 1.0)
        penalty = self.conservative_loss(q_legal, q, replay.weight)
        self.optimizers["Q"].minimize(td_loss + self.now(self.conservative_weight) * penalty, lr)
        learning.move_target(self.q_net_target, self.q_net, tau)
        return {"td_loss": td_loss, "conservative_loss": penalty, "q": q.mean()}, (q - td_target).abs()

    # A Box of actions

    def sample_actions(self, obs: Tree, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1] for standard normal `noise` of shape (draws, rows, size), and their log pi."""
        mean, log_std = mean_and_log_std(self.actor(obs).repeat(len(noise), 1))
        act, log_prob = squashed_gaussian(mean, log_std, noise.flatten(0, 1))
        return act.reshape(noise.shape), log_prob.reshape(len(noise), -1)

    @compiled(numpy=True)
    def learn_box(
        self,
        replay: Replay,
        noise: Tensor,
        noise_next: Tensor,
        uniform: Tensor,
        lr: float,
        critic_lr: float,
        tau: float,
    ) -> Any:
        """The metrics and TD errors of one update on a Box."""
        critics = self.critics

        # The target has no entropy term. Draws from pi(s), pi(s') and the whole Box stand for all actions.
        with torch.no_grad():
            here, log_prob_here = self.sample_actions(replay.obs, noise[1:])
            there, log_prob_there = self.sample_actions(replay.obs_next, noise_next)
            td_target = replay.rew + replay.discount * critics(replay.obs_next, there[0], target=True).amin(0)
            log_prob_uniform = torch.full_like(log_prob_here, self.actions.size * math.log(0.5))
            actions = torch.cat([replay.act[None], here, there[1:], uniform])
            log_density = torch.cat([log_prob_here, log_prob_there[1:], log_prob_uniform])

        # The critics score all of them at s, and each draw counts by the inverse of its density.
        with training_mode(*critics.networks()):
            values = torch.stack(
                [learning.q_of_many(critic, replay.obs, actions) for critic in critics.networks()]
            )
        q = values[:, 0]
        td_loss = learning.squared_td_loss(q, td_target, replay.weight)
        penalty = self.conservative_loss(values[:, 1:] - log_density, q, replay.weight)
        self.optimizers["critic"].minimize(td_loss + self.now(self.conservative_weight) * penalty, critic_lr)

        # The actor and the temperature learn as in SAC.
        alpha = learning.temperature(self.log_alpha, self.alpha)
        with training_mode(self.actor):
            act, log_prob = self.sample_actions(replay.obs, noise[:1])
        with critics.judging(self.actor):
            actor_loss = (alpha * log_prob[0] - critics(replay.obs, act[0]).amin(0)).mean()
        self.optimizers["actor"].minimize(actor_loss, lr)
        entropy = -log_prob.mean()
        if self.alpha == "auto":
            alpha_loss = learning.temperature_loss(self.log_alpha, entropy, self.target_entropy)
            self.optimizers["temperature"].minimize(alpha_loss, lr)

        critics.move_targets(tau)
        metrics = {"td_loss": td_loss, "conservative_loss": penalty, "q": q.mean(), "actor_loss": actor_loss}
        return metrics | {"entropy": entropy, "alpha": alpha}, (q - td_target).abs().mean(0)

    # Predictions

    def predict_q(self, obs: Tree, act: Array | None = None) -> Array:
        """Q(s, a), by the lower critic on a Box; for Discrete actions without `act`, every action's."""
        if isinstance(self.actions, BoxActions):
            return learning.lowest_q(self, self.critics, obs, act)
        return learning.q_of_actions(
            self.actions, torch.from_numpy(self.infer("q_net", self.features(obs))), act
        )

    def predict_value(self, obs: Tree) -> Array:
        """`predict_q` of the greedy action, among those that an observation's `action_mask` allows."""
        mask = learning.legal_actions(self.actions, obs, None) if isinstance(self.actions, Choices) else None
        return self.predict_q(obs, learning.greedy_actions(self, obs, mask))

    def predict_distribution(self, obs: Tree, *, mask: Array | None = None) -> Distribution:
        """The squashed Gaussian over the env's Box of actions, for a batch of raw observations."""
        if isinstance(self.actions, Choices):
            raise UsageError("CQLPolicy learns no distribution over Discrete actions; see predict_q")
        mean, log_std = mean_and_log_std(torch.from_numpy(self.infer("actor", self.features(obs))))
        self.actions.check_mask(mask, len(mean))
        return learning.box_distribution(self.actions, mean, log_std, squashed=True)
