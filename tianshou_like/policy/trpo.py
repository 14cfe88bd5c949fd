"""Trust region policy optimisation (Schulman et al. 2015)."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from tianshou_like import learning
from tianshou_like.core.errors import DivergenceError, UsageError, check_count
from tianshou_like.core.schedule import Schedule
from tianshou_like.data import Batch
from tianshou_like.learning import (
    ActorWeights,
    Minibatch,
    OnPolicy,
    Rollout,
    TrainingDefaults,
    Update,
    compiled,
    setting,
)
from tianshou_like.nets import training_mode


class TRPOPolicy(OnPolicy):
    """One natural-gradient step on each rollout, as long as a bound on the actor's KL divergence allows."""

    max_kl: float | Schedule = setting(
        0.01,
        "The largest mean KL divergence from the actor that collected a rollout to the next.",
        at_least=0,
        search=[0.005, 0.01, 0.02, 0.04],
    )
    cg_steps: int = setting(15, "The most steps of conjugate gradients.", at_least=1, search=[10, 15, 25])
    cg_damping: float = setting(
        0.1, "What is added to the Fisher matrix's diagonal.", at_least=0, search=[0.01, 0.03, 0.1]
    )
    cg_subsample: int = setting(1, "Estimate the Fisher matrix from one in so many steps.", at_least=1)
    line_search_steps: int = setting(10, "The most step lengths that are tried.", at_least=1)
    line_search_decay: float = setting(0.8, "Each length as a share of the one before.", above=0, at_most=1)
    normalize_advantages = setting(True, "Standardise the advantages of each rollout.")
    value_weight = setting(1.0)
    lr = setting(1e-3, "The critic's learning rate.")
    max_grad_norm = setting(None, "The largest norm of the critic's gradient; None for no clipping.")
    recurrent = setting(None, "Refused, as the recurrent cores have no second derivatives.")
    recurrent_size = setting(64, withdrawn=True)
    seq_len = setting(None, withdrawn=True)

    edits_itself = False
    defaults = TrainingDefaults(step_per_collect=2048, batch_size=128, repeat=10)
    trainer_search: ClassVar[Mapping[str, Any]] = {
        "step_per_collect": [512, 1024, 2048, 4096],
        "repeat": [5, 10, 20],
    }

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        if settings.get("recurrent") is not None:
            raise UsageError("TRPO cannot be recurrent; use PPO or A2C, or give it a frame_stack")
        super().__init__(observation_space, action_space, **settings)

    def policy_loss(self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Tensor:
        """-mean(r A) for the probability ratio r (the paper's equation 14)."""
        return -((log_prob - old_log_prob).exp() * advantage).mean()

    def update(self, batch: Batch, *, batch_size: int = 128, repeat: int = 10) -> Update:
        """Take one step of the actor on a whole rollout, and then fit the critic.

        Args:
            batch: The rollout, from `buffer.transitions()`.
            batch_size: The most rows in a minibatch of the critic's.
            repeat: The critic's passes over the rollout.
        """
        batch_size, repeat = check_count("batch_size", batch_size), check_count("repeat", repeat)
        self.eval()  # with dropout or batch statistics, the actor would not be the one that acted
        rollout = Rollout(self, batch)
        rollout.estimate_advantages()
        steps = next(rollout.minibatches(len(batch)))
        some_steps = next(rollout.minibatches(math.ceil(len(batch) / self.cg_subsample)))
        actor_metrics = self._step_actor(steps, some_steps) if ActorWeights(self).parameters else {}
        lr = self.now(self.lr)
        for _ in range(repeat):
            for steps in rollout.minibatches(batch_size):
                rollout.note(self._fit_critic(steps, lr, self.value_weight))
        fit = rollout.finish()
        return Update(actor_metrics | fit.metrics, None, 1 + fit.updates)

    def _step_actor(self, steps: Minibatch, some_steps: Minibatch) -> dict[str, float]:
        """The natural gradient, scaled to the edge of the trust region, and a line search (appendix C)."""
        max_kl, entropy_weight = self.now(self.max_kl), self.now(self.entropy_weight)
        start, old, old_loss, gradient, metrics = self._linearize(steps, entropy_weight)
        if not (math.isfinite(old_loss) and np.isfinite(gradient).all()):
            raise DivergenceError(
                "the actor's loss or gradient is not finite, so that step was not taken; "
                "scale down the rewards or observations"
            )
        fisher_times = partial(self._fisher_times, some_steps, self.cg_damping)
        direction, curvature = learning.conjugate_gradient(fisher_times, -gradient, self.cg_steps)
        longest = math.sqrt(2 * max_kl / curvature) if curvature > 0 else 0.0
        for tries in range(self.line_search_steps):
            share = self.line_search_decay**tries
            self._move_to(start + share * longest * direction)
            loss, kl, new_metrics = self._judge(steps, old, entropy_weight)
            if kl <= max_kl and loss < old_loss:
                return new_metrics | {"kl": kl, "step_share": share}
        self._move_to(start)
        return metrics | {"kl": 0.0, "step_share": 0.0}

    @compiled(numpy=True)
    def _linearize(self, steps: Minibatch, entropy_weight: float) -> Any:
        """The actor's weights and distributions as they are, and its loss with the gradient."""
        weights, obs = ActorWeights(self), self._actor_inputs(steps)
        loss, metrics = self._actor_loss(obs, steps, entropy_weight)
        return weights.get(), self._distributions(obs), loss, weights.gradient(loss), metrics

    @compiled(numpy=True)
    def _fisher_times(self, steps: Minibatch, damping: float, vector: Tensor) -> Any:
        """(F + damping I) v, where F is the Hessian of the mean KL divergence from the present actor."""
        weights, new = ActorWeights(self), self._distributions(self._actor_inputs(steps))
        kl = self._mean_kl([None if part is None else part.detach() for part in new], new, steps.mask)
        slope = (weights.gradient(kl, create_graph=True) * vector).sum()
        return weights.gradient(slope) + damping * vector

    @compiled
    def _move_to(self, vector: Tensor) -> None:
        ActorWeights(self).set(vector)

    @compiled(numpy=True)
    def _judge(self, steps: Minibatch, old: list[Tensor], entropy_weight: float) -> Any:
        with torch.no_grad():
            obs = self._actor_inputs(steps)
            loss, metrics = self._actor_loss(obs, steps, entropy_weight)
            return loss, self._mean_kl(old, self._distributions(obs), steps.mask), metrics

    @compiled(numpy=True, keep_on_device=True)
    def _fit_critic(self, steps: Minibatch, lr: float, value_weight: float) -> Any:
        """The optimiser must not move the actor, or that would leave its trust region."""
        with training_mode(self.body, self.critic), ActorWeights(self).held():
            obs = steps.obs if self.body is None else self.body.encode(steps.obs, for_critic=True)
            value = self.critic(obs).reshape(-1)
        value_loss = self.value_loss(value, steps.old_value, steps.value_target)
        grad_norm = self.optimizers["actor-critic"].minimize(value_weight * value_loss, lr)
        return {"value_loss": value_loss, "grad_norm": grad_norm}

    def _actor_inputs(self, steps: Minibatch) -> Any:
        return steps.obs if self.body is None else self.body.encode(steps.obs)

    def _actor_loss(self, obs: Any, steps: Minibatch, entropy_weight: float) -> tuple[Tensor, Any]:
        log_prob, entropy = self.log_prob_and_entropy(obs, steps.sample, steps.mask)
        advantage = learning.standardized(steps.advantage) if self.normalize_advantages else steps.advantage
        policy_loss = self.policy_loss(log_prob, steps.old_log_prob, advantage)
        return policy_loss - entropy_weight * entropy, {"policy_loss": policy_loss, "entropy": entropy}

    def _distributions(self, obs: Any) -> list[Any]:
        """The actor's outputs, and the log standard deviation or None."""
        return [self.actor(obs), self.log_std]

    def _mean_kl(self, old: list[Any], new: list[Any], mask: Tensor | None) -> Tensor:
        before, after = (
            learning.action_head(self.actions, out, log_std, mask) for out, log_std in (old, new)
        )
        return before.kl(after).mean()
