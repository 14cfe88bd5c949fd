"""Proximal policy optimisation (Schulman et al. 2017)."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor

from tianshou_like import learning
from tianshou_like.core.errors import check_count
from tianshou_like.core.schedule import Schedule
from tianshou_like.data import Batch
from tianshou_like.learning import Minibatch, OnPolicy, Rollout, TrainingDefaults, Update, compiled, setting

_ROUNDING = 1e-10  # the KL of a first minibatch, in which no weight has moved


class PPOPolicy(OnPolicy):
    """Several passes over each rollout, with a clipped objective that keeps the actor near its old self."""

    clip_range: float | Schedule = setting(
        0.2,
        "How far the probability ratio may leave 1 and still be rewarded.",
        at_least=0,
        search=[0.1, 0.2, 0.3],
    )
    value_clip: float | None = setting(
        None, "How far a value may leave its old self and still be rewarded; None for any distance.", above=0
    )
    target_kl: float | None = setting(
        None,
        "Stop an update once a minibatch's approximate KL passes 1.5 times this; None for never.",
        above=0,
    )
    desired_kl: float | None = setting(
        None,
        "Adapt the rate within [1e-5, 1e-2]: 1.5 times lower after a minibatch whose KL is over twice this, "
        "and 1.5 times higher after one under half of it. None leaves the rate alone.",
        above=0,
        fixed=True,
    )
    recompute_advantages: bool = setting(
        True, "Estimate the advantages afresh, with the newer critic, before every pass."
    )
    normalize_advantages = setting(True)

    edits_itself = False
    defaults = TrainingDefaults(step_per_collect=2048, batch_size=64, repeat=10)
    trainer_search: ClassVar[Mapping[str, Any]] = {
        "step_per_collect": [256, 512, 1024, 2048, 4096],
        "batch_size": [64, 128, 256],
        "repeat": [4, 10, 20],
    }

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self.desired_kl:
            self.rate_factor: Tensor
            self.register_buffer("rate_factor", torch.ones(()))  # on `lr`

    def adapted_rate(self, lr: Any, kl: Tensor) -> Any:
        """The rate for a minibatch, once `desired_kl` has answered its `kl`."""
        if not self.desired_kl:
            return lr
        change = torch.where(kl > 2 * self.desired_kl, 1 / 1.5, 1.0)
        change = torch.where((kl > _ROUNDING) & (kl < self.desired_kl / 2), 1.5, change)
        base = lr.clamp(min=1e-12)
        self.rate_factor.copy_((self.rate_factor * change).clamp(1e-5 / base, 1e-2 / base))
        return lr * self.rate_factor

    def policy_loss(self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Tensor:
        """-mean(min(r A, clip(r) A)) for the probability ratio r (the paper's equation 7)."""
        ratio = (log_prob - old_log_prob).exp()
        limit = self.now(self.clip_range)
        return -torch.minimum(ratio * advantage, ratio.clamp(1 - limit, 1 + limit) * advantage).mean()

    def value_loss(self, value: Tensor, old_value: Tensor, target: Tensor) -> Tensor:
        """The mean squared error; with `value_clip`, of the worse of the value and its clipped self."""
        if self.value_clip is None:
            return super().value_loss(value, old_value, target)
        return learning.clipped_value_loss(value, old_value, target, self.value_clip)

    def update(self, batch: Batch, *, batch_size: int = 64, repeat: int = 10) -> Update:
        """Learn from one rollout.

        Args:
            batch: The rollout, from `buffer.transitions()`.
            batch_size: The most rows in a minibatch. With `recurrent`, about that many, in whole sequences.
            repeat: The passes over the rollout.
        """
        batch_size, repeat = check_count("batch_size", batch_size), check_count("repeat", repeat)
        rollout = Rollout(self, batch)
        lr, entropy_weight = self.now(self.lr), self.now(self.entropy_weight)
        max_kl = 1.5 * (self.target_kl or math.inf)
        for index in range(repeat):
            if index == 0 or self.recompute_advantages:
                rollout.estimate_advantages()
            for steps in rollout.minibatches(batch_size):
                metrics, is_too_far = self.learn(steps, lr, self.value_weight, entropy_weight, max_kl)
                if self.target_kl and is_too_far:
                    return rollout.finish(renew_statistics=True)
                rollout.note(metrics)
        return rollout.finish(renew_statistics=True)

    @compiled(numpy=True, keep_on_device=True)
    def learn(
        self, steps: Minibatch, lr: float, value_weight: float, entropy_weight: float, max_kl: float
    ) -> Any:
        """The metrics of one minibatch, and whether its KL was too large for a step."""
        log_prob, entropy, value = self.evaluate_steps(steps)
        advantage = learning.standardized(steps.advantage) if self.normalize_advantages else steps.advantage

        # The clipped surrogate, the value error and the entropy bonus (equation 9).
        policy_loss = self.policy_loss(log_prob, steps.old_log_prob, advantage)
        value_loss = self.value_loss(value, steps.old_value, steps.value_target)
        loss = policy_loss + value_weight * value_loss - entropy_weight * entropy

        # No step is taken once the actor has strayed too far from the one that collected the rollout.
        log_ratio = log_prob.detach() - steps.old_log_prob
        ratio_less_one = log_ratio.expm1()
        approx_kl = (ratio_less_one - log_ratio).mean()
        is_too_far = approx_kl > max_kl
        lr = self.adapted_rate(lr, approx_kl)
        grad_norm = self.optimizers["actor-critic"].minimize(loss, lr, unless=is_too_far)

        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approx_kl,
        }
        metrics |= {"lr": lr} if self.desired_kl else {}
        clip_fraction = (ratio_less_one.abs() > self.now(self.clip_range)).float().mean()
        return metrics | {"clip_fraction": clip_fraction, "grad_norm": grad_norm}, is_too_far
