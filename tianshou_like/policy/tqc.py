"""Truncated quantile critics (Kuznetsov et al. 2020)."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like import learning
from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Tree
from tianshou_like.data import Batch
from tianshou_like.learning import CommonSettings, Replay, SoftPolicy, Update, compiled, setting
from tianshou_like.nets import training_mode


class TQCPolicy(SoftPolicy):
    """SAC whose critics learn quantiles of the return. Its target pools them, and drops the highest."""

    n_critics: int = CommonSettings.n_critics
    n_quantiles: int = setting(25, "The quantiles that each critic learns.", at_least=1, fixed=True)
    n_dropped: int = setting(
        2,
        "The target drops this many of the pooled quantiles for each critic. More is more pessimistic.",
        at_least=0,
        search=[0, 1, 2, 3, 5],
    )
    critic1: nn.Module = setting(
        None, "A module from observations and actions in [-1, 1] to `n_quantiles` values; None for an MLP."
    )
    critic2: nn.Module = CommonSettings.further_critics
    recurrent, recurrent_size, seq_len, burn_in = learning.MEMORY_SETTINGS

    edits_itself = False

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self._apply_setting("n_dropped", self.n_dropped)
        learning.add_memory(self, "actor")
        self.actor = self.network(
            "actor", self.given_networks["actor"], 2 * self.actions.size, trains_encoder=False
        )
        self.add_optimizer("actor", "actor")
        self.add_critics(
            learning.critic_ensemble(self.n_critics, self.given_networks), out_size=self.n_quantiles
        )
        learning.add_temperature(self, self.initial_alpha)

    def _apply_setting(self, name: str, value: Any) -> None:
        if name == "n_dropped" and value >= self.n_quantiles:
            raise UsageError(
                f"n_dropped must be less than n_quantiles, {self.n_quantiles}, so that the target keeps "
                f"some quantiles; got {value}"
            )
        super()._apply_setting(name, value)

    def q_values(self, obs: Tree, act: Tensor, *, target: bool = False) -> Tensor:
        """The quantiles of each critic, or of each target critic, of shape (critics, rows, quantiles)."""
        return self.critics(obs, act, target=target).reshape(self.n_critics, -1, self.n_quantiles)

    def target_value(self, obs: Tree, noise: Tensor) -> Tensor:
        """Samples of the soft return from `obs`, of shape (rows, kept), with the action drawn by `noise`."""
        act, log_prob = self.sample_actions(obs, noise)
        pooled = self.q_values(obs, act, target=True).transpose(0, 1).flatten(1)
        n_kept = self.n_critics * (self.n_quantiles - self.n_dropped)
        return pooled.sort(1).values[:, :n_kept] - self.temperature * log_prob[:, None]

    def critic_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """The quantile Huber loss, averaged over rows, critics, quantiles and the target's samples."""
        delta = 0.1 if self.normalize_rewards else 1.0  # well below a typical reward, or it would bias Q
        return learning.quantile_huber_loss(q, target, weight, delta)

    def actor_loss(self, obs: Tree, act: Tensor, log_prob: Tensor) -> Tensor:
        """mean(alpha `log_prob`) less the mean of all quantiles, of which none is dropped here."""
        return self.temperature * log_prob.mean() - self.q_values(obs, act).mean()

    def update(self, batch: Batch) -> Update:
        """One gradient step on `batch` each for the critics, the actor and the temperature."""
        replay = learning.to_replay(self, batch, self.actions.from_env(batch.act))
        noise_next, noise = learning.gaussian_noise(self.rng, (2, *replay.act.shape))
        return Update(*self.learn(replay, noise_next, noise, *learning.learning_rates(self), self.tau))

    @compiled(numpy=True)
    def learn(
        self, replay: Replay, noise_next: Tensor, noise: Tensor, lr: float, critic_lr: float, tau: float
    ) -> Any:
        """The metrics and TD errors of one update."""
        # Every quantile of every critic moves towards the same truncated samples of the return.
        with torch.no_grad():
            next_value = self.target_value(replay.obs_next, noise_next)
            td_target = replay.rew[:, None] + replay.discount[:, None] * next_value
        with training_mode(*self.critics.networks()):
            quantiles = self.q_values(replay.obs, replay.act)
        critic_loss = self.critic_loss(quantiles, td_target, replay.weight)
        self.optimizers["critic"].minimize(critic_loss, critic_lr)

        # The actor climbs the mean of all quantiles plus its own entropy.
        with training_mode(self.actor):
            act, log_prob = self.sample_actions(replay.obs, noise)
        with self.critics.judging(self.actor):
            actor_loss = self.actor_loss(replay.obs, act, log_prob)
        self.optimizers["actor"].minimize(actor_loss, lr)

        self.critics.move_targets(tau)
        q = quantiles.mean(2)
        metrics = {"critic_loss": critic_loss, "q": q.mean() * self.reward_unit, "actor_loss": actor_loss}
        metrics |= self.learn_temperature(log_prob, lr) | {"alpha": self.temperature * self.reward_unit}
        return metrics, (q - td_target.mean(1)).abs().mean(0)
