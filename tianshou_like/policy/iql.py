"""Implicit Q-learning (Kostrikov et al. 2022), which values no action that is not in the dataset."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Distribution

from tianshou_like import learning
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.learning import CommonSettings, ContinuousPolicy, Replay, Update, compiled, setting
from tianshou_like.nets import gaussian, training_mode

LOG_STD_RANGE = (-5.0, 2.0)


class IQLPolicy(ContinuousPolicy):
    """Learns the value of the dataset's better actions, and clones each action by its advantage."""

    expectile: float = setting(
        0.7,
        "Which expectile of Q the value learns: 0.5 is the mean over the dataset's actions, and 1 the best.",
        above=0,
        at_most=1,
        search=[0.6, 0.7, 0.8, 0.9],
    )
    inverse_temperature: float | Schedule = setting(
        3.0,
        "The paper's beta: an action is cloned with the weight exp(beta advantage). 0 is plain cloning.",
        at_least=0,
        search={"low": 0.3, "high": 10, "log": True},
    )
    max_weight: float = setting(100.0, "The largest such weight.", above=0)
    actor: nn.Module = CommonSettings.actor
    critic1: nn.Module = CommonSettings.critic
    critic2: nn.Module = CommonSettings.twin
    value_net: nn.Module = setting(None, "A module from observations to one value; None for an MLP.")
    critic_lr = setting(None, "The learning rate of the critics and the value; None for `lr`.")
    normalize_rewards = setting(False)
    recurrent, recurrent_size, seq_len, burn_in = learning.MEMORY_SETTINGS

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        learning.add_memory(self, "actor")
        self.actor = self.network(
            "actor", self.given_networks["actor"], self.actions.size, trains_encoder=False
        )
        self.log_std = nn.Parameter(torch.zeros(self.actions.size))
        self.add_optimizer("actor", "actor", "log_std")
        self.value_net = self.network("value_net", self.given_networks["value_net"], 1, trains_encoder=False)
        self.add_optimizer("value", "value_net")
        self.add_critics({name: self.given_networks[name] for name in ("critic1", "critic2")})

    def explore(self, obs: Tree, noise: Tensor) -> Tensor:
        """A sample of the Gaussian, which acting clips to the bounds."""
        return self.greedy(obs) + self.log_std.clamp(*LOG_STD_RANGE).exp() * noise

    def greedy(self, obs: Tree) -> Tensor:
        """The Gaussian's mean. Only this is squashed, so an action on a bound has a finite likelihood."""
        return self.actor(obs).reshape(-1, self.actions.size).tanh()

    def value_loss(self, advantage: Tensor, weight: Tensor) -> Tensor:
        """mean(`weight` |expectile - 1(u < 0)| u^2), for the `advantage` u = Q_target(s, a) - V(s)."""
        side = torch.where(advantage < 0, 1 - self.expectile, self.expectile)
        return (weight * side * advantage.square()).mean()

    def actor_loss(self, log_prob: Tensor, advantage: Tensor, weight: Tensor) -> Tensor:
        """-mean(`weight` min(exp(beta `advantage`), max_weight) `log_prob`), for the dataset's actions."""
        preference = (self.now(self.inverse_temperature) * advantage).exp().clamp(max=self.max_weight)
        return -(weight * preference * log_prob).mean()

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` each for the value, the critics and the actor."""
        replay = learning.to_replay(self, batch, self.actions.from_env(batch.act))
        return Update(*self.learn(replay, *learning.learning_rates(self), self.tau))

    @compiled(numpy=True)
    def learn(self, replay: Replay, lr: float, critic_lr: float, tau: float) -> Any:
        """The metrics and TD errors of one update."""
        # All three losses see the value as it is before this update. It has no target network.
        with torch.no_grad():
            td_target = replay.rew + replay.discount * self.value_net(replay.obs_next).reshape(-1)
            target_q = self.q_values(replay.obs, replay.act, target=True).amin(0)

        # The value moves towards an upper expectile of Q over the dataset's actions.
        with training_mode(self.value_net):
            value = self.value_net(replay.obs).reshape(-1)
        advantage = target_q - value
        value_loss = self.value_loss(advantage, replay.weight)
        self.optimizers["value"].minimize(value_loss, critic_lr)

        # The critics move towards the reward plus the next state's value.
        with training_mode(*self.critics.networks()):
            q = self.q_values(replay.obs, replay.act)
        critic_loss = self.critic_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)

        # The actor clones the dataset's actions, and the better ones more.
        with training_mode(self.actor):
            log_prob, _ = gaussian(self.greedy(replay.obs), self.log_std.clamp(*LOG_STD_RANGE), replay.act)
        actor_loss = self.actor_loss(log_prob, advantage.detach(), replay.weight)
        self.optimizers["actor"].minimize(actor_loss, lr)

        self.critics.move_targets(tau)
        losses = {"value_loss": value_loss, "critic_loss": critic_loss, "actor_loss": actor_loss}
        values = {"q": q.mean() * self.reward_unit, "value": value.mean() * self.reward_unit}
        return losses | values, (q - td_target).abs().mean(0)

    def predict_value(self, obs: Tree) -> Array:
        """V(s), for a batch of raw observations."""
        return self.infer("value_net", self.features(obs))[:, 0] * self.reward_unit

    def predict_distribution(self, obs: Tree, *, mask: Array | None = None) -> Distribution:
        """The Gaussian over the env's actions, before clipping, for a batch of raw observations."""
        mean = torch.from_numpy(self.infer("actor", self.features(obs))).tanh()
        self.actions.check_mask(mask, len(mean))
        log_std = self.log_std.detach().clamp(*LOG_STD_RANGE).to(mean)
        return learning.box_distribution(self.actions, mean, log_std, squashed=False)
