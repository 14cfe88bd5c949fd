"""Soft actor-critic (Haarnoja et al. 2018), with the settings of REDQ (2021) and DroQ (2022)."""

from contextlib import nullcontext
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like import learning
from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Tree
from tianshou_like.data import Batch
from tianshou_like.learning import CommonSettings, Replay, SoftPolicy, Update, compiled, setting
from tianshou_like.nets import NORMS, dropout_on, seeded, training_mode


class SACPolicy(SoftPolicy):
    """A tanh-squashed Gaussian actor that maximises reward plus entropy, judged by twin critics."""

    critic1: nn.Module = CommonSettings.critic
    critic2: nn.Module = CommonSettings.further_critics
    lr = setting(1e-3, "The learning rate of the actor and the temperature.")
    n_critics: int = CommonSettings.n_critics
    n_target_critics: int | None = setting(
        None, "How many critics to draw for each update's target; None for all.", at_least=1, fixed=True
    )
    critic_dropout: float = setting(
        0.0, "Dropout in the critics' hidden layers, also for targets.", at_least=0, at_most=1, fixed=True
    )
    critic_norm: str | None = setting(
        None, "Their normalisation; None for `norm`.", choices=tuple(NORMS), fixed=True, must_match=True
    )
    actor_every: int = setting(1, "The critic updates for each of the actor and the temperature.", at_least=1)
    actor_q: str = setting("min", "What the actor climbs of the critics' values.", choices=("min", "mean"))
    recurrent, recurrent_size, seq_len, burn_in = learning.MEMORY_SETTINGS

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        given, n_drawn = self.given_networks, self.n_target_critics
        if n_drawn and n_drawn > self.n_critics:
            raise UsageError(f"n_target_critics must be at most n_critics, {self.n_critics}; got {n_drawn}")
        if given["critic1"] is not None:
            learning.refuse_unused(
                self, ["critic_dropout", "critic_norm"], "the critics are your own modules"
            )
        learning.add_memory(self, "actor")
        self.actor = self.network("actor", given["actor"], 2 * self.actions.size, trains_encoder=False)
        self.add_optimizer("actor", "actor")
        critics = learning.critic_ensemble(self.n_critics, given)
        self.add_critics(critics, dropout=self.critic_dropout, norm=self.critic_norm or self.norm)
        learning.add_temperature(self, self.initial_alpha)

    def target_value(self, obs: Tree, noise: Tensor) -> Tensor:
        """The soft value of `obs`: min Q_target(s, a) - alpha log pi(a | s), with a drawn by `noise`."""
        act, log_prob = self.sample_actions(obs, noise)
        q = self.q_values(obs, act, target=True)
        if self.n_target_critics:
            q = q[torch.rand(len(q)).argsort()[: self.n_target_critics].to(q.device)]
        return q.amin(0) - self.temperature * log_prob

    def actor_loss(self, obs: Tree, act: Tensor, log_prob: Tensor) -> Tensor:
        """mean(alpha `log_prob` - Q(`obs`, `act`)), for a result of `sample_actions`. `actor_q` picks Q."""
        q = self.q_values(obs, act)
        value = q.amin(0) if self.actor_q == "min" else q.mean(0)
        return (self.temperature * log_prob - value).mean()

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` for the critics, and on every `actor_every`-th call for the rest."""
        replay = learning.to_replay(self, batch, self.actions.from_env(batch.act))
        noise_next = learning.gaussian_noise(self.rng, replay.act.shape)
        is_actors_turn = (self.optimizers["critic"].steps + 1) % self.actor_every == 0
        noise = learning.gaussian_noise(self.rng, replay.act.shape) if is_actors_turn else None
        torch_draws = self.critic_dropout or self.n_target_critics
        with seeded(int(self.rng.integers(2**63))) if torch_draws else nullcontext():
            return Update(*self.learn(replay, noise_next, noise, *learning.learning_rates(self), self.tau))

    @compiled(numpy=True)
    def learn(
        self,
        replay: Replay,
        noise_next: Tensor,
        noise: Tensor | None,
        lr: float,
        critic_lr: float,
        tau: float,
    ) -> Any:
        """The metrics and TD errors of one update. Without `noise` for the actor, only the critics learn."""
        critics = self.critics

        # The critics move towards the soft Bellman target (equations 3 and 5).
        with torch.no_grad(), dropout_on(critics.networks(target=True) if self.critic_dropout else ()):
            td_target = replay.rew + replay.discount * self.target_value(replay.obs_next, noise_next)
        with training_mode(*critics.networks()):
            q = self.q_values(replay.obs, replay.act)
        critic_loss = self.critic_loss(q, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)
        metrics = {"critic_loss": critic_loss, "q": q.mean() * self.reward_unit}

        # The actor climbs the critics plus its own entropy (equation 9).
        if noise is not None:
            with training_mode(self.actor):
                act, log_prob = self.sample_actions(replay.obs, noise)
            with critics.judging(self.actor), dropout_on(critics.networks() if self.critic_dropout else ()):
                actor_loss = self.actor_loss(replay.obs, act, log_prob)
            self.optimizers["actor"].minimize(actor_loss, lr)
            metrics |= {"actor_loss": actor_loss} | self.learn_temperature(log_prob, lr)

        critics.move_targets(tau)
        return metrics | {"alpha": self.temperature * self.reward_unit}, (q - td_target).abs().mean(0)
