"""CrossQ (Bhatt et al. 2024): soft actor-critic with batch renormalisation in place of target networks."""

import functools
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like import learning
from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Tree, tree_map
from tianshou_like.data import Batch
from tianshou_like.learning import CommonSettings, Replay, SoftPolicy, Update, compiled, setting
from tianshou_like.nets import BatchRenorm, training_mode


class CrossQPolicy(SoftPolicy):
    """SAC without target networks: its critics normalise a batch's steps and their successors together."""

    critic1: nn.Module = CommonSettings.critic
    critic2: nn.Module = CommonSettings.twin
    actor_every: int = setting(
        3,
        "The critic updates for each update of the actor and the temperature.",
        at_least=1,
        search=[1, 2, 3],
    )
    renorm_momentum: float = setting(
        0.01, "The share of each batch in the running statistics.", above=0, at_most=1, fixed=True
    )
    renorm_warmup: int = setting(
        100_000, "For this many of its own updates, a network uses plain batch norm.", at_least=0, fixed=True
    )
    lr = setting(1e-3, "The learning rate of the actor and the temperature.")
    betas = setting((0.5, 0.999))
    tau = setting(1.0, withdrawn=True)

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        renorm = functools.partial(BatchRenorm, momentum=self.renorm_momentum, warmup=self.renorm_warmup)
        self.actor = self.network(
            "actor",
            self.given_networks["actor"],
            2 * self.actions.size,
            trains_encoder=False,
            input_norm=renorm,
        )
        self.add_optimizer("actor", "actor")
        twins = {name: self.given_networks[name] for name in ("critic1", "critic2")}
        self.add_critics(twins, targets=False, input_norm=renorm)
        learning.add_temperature(self, self.initial_alpha)

    def q_values(self, obs: Tree, act: Tensor, *, target: bool = False) -> Tensor:
        """Q(s, a) of each critic, of shape (critics, rows)."""
        if target:
            raise UsageError("CrossQ has no target critics; leave out target=True")
        return self.critics(obs, act)

    def actor_loss(self, obs: Tree, act: Tensor, log_prob: Tensor) -> Tensor:
        """mean(alpha `log_prob` - min Q(`obs`, `act`)), for a result of `sample_actions`."""
        return (self.temperature * log_prob - self.q_values(obs, act).amin(0)).mean()

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for the critics, and on every `actor_every`-th call for the rest."""
        replay = learning.to_replay(self, batch, self.actions.from_env(batch.act))
        lr, critic_lr = learning.learning_rates(self)
        metrics, td_errors = self.learn_critics(
            replay, learning.gaussian_noise(self.rng, replay.act.shape), critic_lr
        )
        if self.optimizers["critic"].steps % self.actor_every == 0:
            metrics |= self.learn_actor(replay.obs, learning.gaussian_noise(self.rng, replay.act.shape), lr)
        return Update(metrics, td_errors)

    @compiled(numpy=True)
    def learn_critics(self, replay: Replay, noise: Tensor, critic_lr: float) -> Any:
        """The metrics and TD errors of the critics' step."""
        # The actor rests in eval mode, so it draws the next action as it would act.
        with torch.no_grad():
            next_act, next_log_prob = self.sample_actions(replay.obs_next, noise)

        # One pass over (s, a) and (s', a'), so that the same batch statistics normalise both.
        obs = tree_map(lambda *halves: torch.cat(halves), replay.obs, replay.obs_next)
        with training_mode(*self.critics.networks()):
            q, next_q = self.q_values(obs, torch.cat([replay.act, next_act])).chunk(2, 1)

        # The critics move towards their own soft Bellman target.
        next_value = next_q.detach().amin(0) - self.temperature * next_log_prob
        td_target = replay.rew + replay.discount * next_value
        critic_loss = self.critic_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)
        metrics = {
            "critic_loss": critic_loss,
            "q": q.mean() * self.reward_unit,
            "alpha": self.temperature * self.reward_unit,
        }
        return metrics, (q - td_target).abs().mean(0)

    @compiled(numpy=True)
    def learn_actor(self, obs: Tree, noise: Tensor, lr: float) -> Any:
        """The actor climbs the lower critic, which uses its running statistics, plus its own entropy."""
        with training_mode(self.actor):
            act, log_prob = self.sample_actions(obs, noise)
        with self.critics.judging(self.actor):
            actor_loss = self.actor_loss(obs, act, log_prob)
        self.optimizers["actor"].minimize(actor_loss, lr)
        return (
            {"actor_loss": actor_loss}
            | self.learn_temperature(log_prob, lr)
            | {"alpha": self.temperature * self.reward_unit}
        )
