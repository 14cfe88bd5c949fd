"""Advantage actor-critic: the synchronous form of Mnih et al. 2016."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from tianshou_like import learning
from tianshou_like.core.errors import check_count
from tianshou_like.data import Batch
from tianshou_like.learning import Minibatch, OnPolicy, Rollout, TrainingDefaults, Update, compiled, setting


class A2CPolicy(OnPolicy):
    """One policy-gradient step on each short rollout."""

    lr = setting(7e-4)
    optimizer = setting("rmsprop")
    optimizer_eps = setting(1e-5)
    normalize_advantages = setting(False, search=[False, True])

    edits_itself = False
    defaults = TrainingDefaults(step_per_collect=256)
    trainer_search: ClassVar[Mapping[str, Any]] = {"step_per_collect": [32, 64, 128, 256, 512]}

    def policy_loss(self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Tensor:
        """-mean(log pi(a | s) A)."""
        return -(log_prob * advantage).mean()

    def update(self, batch: Batch, *, batch_size: int | None = None, repeat: int = 1) -> Update:
        """Learn from one rollout.

        Args:
            batch: The rollout, from `buffer.transitions()`.
            batch_size: The most rows in a gradient step; None for the whole rollout.
            repeat: The passes over the rollout. Nothing corrects for the drift in a second one.
        """
        batch_size = len(batch) if batch_size is None else check_count("batch_size", batch_size)
        repeat = check_count("repeat", repeat)
        rollout = Rollout(self, batch)
        rollout.estimate_advantages()
        lr, entropy_weight = self.now(self.lr), self.now(self.entropy_weight)
        for _ in range(repeat):
            for steps in rollout.minibatches(batch_size):
                rollout.note(self.learn(steps, lr, self.value_weight, entropy_weight))
        return rollout.finish(renew_statistics=True)

    @compiled(numpy=True, keep_on_device=True)
    def learn(self, steps: Minibatch, lr: float, value_weight: float, entropy_weight: float) -> Any:
        """The metrics of one gradient step."""
        log_prob, entropy, value = self.evaluate_steps(steps)
        advantage = learning.standardized(steps.advantage) if self.normalize_advantages else steps.advantage

        # The policy gradient, the value error and the entropy bonus (section 4).
        policy_loss = self.policy_loss(log_prob, steps.old_log_prob, advantage)
        value_loss = self.value_loss(value, steps.old_value, steps.value_target)
        loss = policy_loss + value_weight * value_loss - entropy_weight * entropy
        grad_norm = self.optimizers["actor-critic"].minimize(loss, lr)
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "grad_norm": grad_norm,
        }
