"""Soft actor-critic for discrete actions (Christodoulou 2019), with exact sums over the actions."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Distribution

from tianshou_like import learning
from tianshou_like.core.hdf5 import State
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.learning import (
    CommonSettings,
    Critics,
    Policy,
    Replay,
    TrainingDefaults,
    Update,
    compiled,
    setting,
)
from tianshou_like.nets import acting, log_softmaxes, training_mode


class DiscreteSACPolicy(Policy):
    """A softmax actor over a Discrete space that maximises reward plus entropy, judged by twin critics."""

    actor: nn.Module = setting(None, "A module from observations to one logit an action; None for an MLP.")
    critic1: nn.Module = setting(None, "A module from observations to one value an action; None for an MLP.")
    critic2: nn.Module = CommonSettings.twin
    alpha: float | str = CommonSettings.alpha
    initial_alpha: float = CommonSettings.initial_alpha
    target_entropy_ratio: float = setting(
        0.8,
        "The entropy that it aims at, as a share of the log of the number of legal actions.",
        at_least=0,
        at_most=1,
        search={"low": 0.1, "high": 0.9},
    )
    lr = setting(1e-3, "The learning rate of the actor and the temperature.")
    critic_lr: float | Schedule | None = CommonSettings.critic_lr
    n_step: int = CommonSettings.n_step
    tau: float = CommonSettings.tau.changed(search={"low": 2e-3, "high": 0.05, "log": True})
    target_every: int = setting(1, "The updates between the targets' moves.", at_least=1)
    hidden_sizes = CommonSettings.hidden_sizes
    normalize_obs = CommonSettings.normalize_obs
    normalize_rewards: bool = CommonSettings.normalize_rewards
    recurrent, recurrent_size, seq_len, burn_in = learning.MEMORY_SETTINGS

    log_alpha: nn.Parameter
    reward_unit = property(learning.reward_unit)
    edits_itself = False
    defaults = TrainingDefaults(step_per_collect=4, update_per_step=0.25, batch_size=64, start_steps=1000)
    trainer_search: ClassVar[Mapping[str, Any]] = {"batch_size": [64, 128, 256]}

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.choices = learning.discrete_choices(self)
        self.n_action = self.choices.n_output
        learning.add_memory(self, "actor")
        self.actor = self.network("actor", self.given_networks["actor"], self.n_action, trains_encoder=False)
        self.add_optimizer("actor", "actor")
        twins = {name: self.given_networks[name] for name in ("critic1", "critic2")}
        self.critics = Critics(self, twins, 0, out_size=self.n_action)
        learning.add_temperature(self, self.initial_alpha)
        learning.add_reward_scale(self)

    @property
    def temperature(self) -> Tensor:
        """The present value of alpha, in `reward_unit` as the critics' values are."""
        return learning.temperature(self.log_alpha, self.alpha, self.reward_unit)

    def greedy(self, obs: Tree) -> Tensor:
        """The actor's logits."""
        return self.actor(obs).reshape(-1, self.n_action)

    def q_values(self, obs: Tree, *, target: bool = False) -> Tensor:
        """Q(s, .) of each critic, or of each target critic, of shape (critics, rows, actions)."""
        networks = self.critics.networks(target=target)
        return torch.stack([net(obs).reshape(-1, self.n_action) for net in networks])

    def soft_value(self, obs: Tree, mask: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's sum over legal actions of pi (min `q` - alpha log pi), and the entropy of its pi."""
        (log_probs,) = log_softmaxes(self.greedy(obs), [self.n_action], mask)
        probs = log_probs.exp()
        entropy = -(probs * log_probs).sum(1)
        return (probs * q.amin(0)).sum(1) + self.temperature * entropy, entropy

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` each for the critics, the actor and the temperature."""
        replay = learning.to_replay(self, batch, self.choices.from_env(batch.act).reshape(-1))
        mask = self.choices.check_mask(vars(batch).get("mask"), len(replay.rew))
        mask_next = self.choices.check_mask(vars(batch).get("mask_next"), len(replay.rew))
        metrics, td_errors = self.learn(replay, mask, mask_next, *learning.learning_rates(self))
        if self.optimizers["critic"].steps % self.target_every == 0:
            self._move_targets(self.tau)
        return Update(metrics, td_errors)

    @compiled(numpy=True)
    def learn(
        self, replay: Replay, mask: Tensor | None, mask_next: Tensor | None, lr: float, critic_lr: float
    ) -> Any:
        """The metrics and TD errors of one update."""
        # The critics move towards the soft Bellman target.
        with torch.no_grad():
            next_q = self.q_values(replay.obs_next, target=True)
            next_value, _ = self.soft_value(replay.obs_next, mask_next, next_q)
            td_target = replay.rew + replay.discount * next_value
        with training_mode(*self.critics.networks()):
            q = self.q_values(replay.obs).gather(2, replay.act[:, None].expand(2, -1, 1))[..., 0]
        critic_loss = learning.squared_td_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)

        # The actor climbs the soft value under the critics as they now are.
        with torch.no_grad():
            new_q = self.q_values(replay.obs)
        with training_mode(self.actor):
            value, entropies = self.soft_value(replay.obs, mask, new_q)
        actor_loss = -value.mean()
        self.optimizers["actor"].minimize(actor_loss, lr)

        # The temperature steers the entropy to a share of the most that the legal actions allow.
        entropy = entropies.mean()
        if self.alpha == "auto":
            most = math.log(self.n_action) if mask is None else mask.float().sum(1).clamp_min(1).log().mean()
            alpha_loss = learning.temperature_loss(self.log_alpha, entropy, self.target_entropy_ratio * most)
            self.optimizers["temperature"].minimize(alpha_loss, lr)

        metrics = {
            "critic_loss": critic_loss,
            "q": q.mean() * self.reward_unit,
            "actor_loss": actor_loss,
            "entropy": entropy,
        }
        return metrics | {"alpha": self.temperature * self.reward_unit}, (q - td_target).abs().mean(0)

    @compiled
    def _move_targets(self, tau: float) -> None:
        self.critics.move_targets(tau)

    def predict_q(self, obs: Tree, act: Array | None = None) -> Array:
        """The lower critic's Q(s, a) for raw observations and the env's actions, or for every action."""
        with acting(self):
            q = self.q_values(self.inputs(self.features(obs))).amin(0)
        return learning.q_of_actions(self.choices, q, act) * self.reward_unit

    def predict_value(self, obs: Tree) -> Array:
        """`predict_q` of the greedy action, among those that an observation's `action_mask` allows."""
        return self.predict_q(
            obs, learning.greedy_actions(self, obs, learning.legal_actions(self.choices, obs, None))
        )

    def predict_distribution(self, obs: Tree, *, mask: Array | None = None) -> Distribution:
        """The softmax over the env's legal actions, for a batch of raw observations."""
        logits = self.infer("actor", self.features(obs))
        return learning.choice_distribution(
            self.choices, logits, learning.legal_actions(self.choices, obs, mask)
        )

    def set_state(self, state: State) -> None:
        """As for any policy. A normaliser that `state` lacks goes off, unless it was asked for."""
        with learning.normalizing_as(self, state):
            super().set_state(state)
