"""What PPO and A2C share: a stochastic actor, a state-value critic, and passes over a rollout."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn

from tianshou_like.core.acting import Action, Column
from tianshou_like.core.errors import UsageError, check_flag, check_number
from tianshou_like.core.schedule import Schedule, check_schedule
from tianshou_like.core.tree import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.kernels.acting import NO_MASK, explore_gaussian, sample_categorical, sample_gaussian
from tianshou_like.kernels.on_policy import METRICS, Objective, on_policy_pass
from tianshou_like.nets.distributions import categorical, gaussian
from tianshou_like.nets.mlp import Layer, check_sizes
from tianshou_like.nets.modules import learning
from tianshou_like.nets.optim import check_step
from tianshou_like.policy.base import Policy, Update
from tianshou_like.policy.codecs import BoxActions, Choices
from tianshou_like.policy.fused import Fused
from tianshou_like.policy.normalize import RunningMoments
from tianshou_like.policy.returns import gae


class Rollout(NamedTuple):
    """A rollout as the losses need it: arrays for the kernels, or tensors for torch."""

    obs: Any
    sample: Any  # the action as drawn: unclipped, or as indices
    log_prob: Any  # of that sample, when it was drawn
    mask: Any
    advantage: Any = None
    value: Any = None  # the critic's output when the advantages were computed
    target: Any = None  # what it should have been


class OnPolicy(Policy):
    """The base of on-policy actor-critic algorithms.

    Args:
        actor: A module from observations to a mean for each dimension of a Box (where the range is
            [-1, 1]), or to a logit for each value of each choice (two a bit for MultiBinary); None for an
            MLP.
        critic: A module from observations to one value; None for an MLP. It may share layers with `actor`.
        critic_hidden_sizes: The default critic's layers; None for `hidden_sizes`.
        gae_lambda: From 0 (one-step advantages) to 1 (Monte Carlo).
        value_weight: The weight of the critic's mean squared error.
        entropy_weight: The weight of the entropy bonus: a number or a Schedule.
        normalize_advantages: Standardise the advantages within each minibatch.
        normalize_obs: Standardise Box observations by their running statistics, clipped to +-10.
        normalize_returns: Let the critic learn returns divided by their running standard deviation.
        orthogonal_init: Start the default networks orthogonal, with the actor's last layer scaled by 0.01.
        initial_log_std: Where the log standard deviation of Box actions starts.
        activation: The default networks' activation.
        max_grad_norm: The largest norm of the joint gradient; None for no clipping.
        **settings: Those of `Policy`.
    """

    on_policy = True
    _fused_replaces = frozenset({"features", "log_prob_and_entropy", "policy_loss", "value_loss"})

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        critic_hidden_sizes: Sequence[int] | None = None,
        gae_lambda: float = 0.95,
        value_weight: float = 0.5,
        entropy_weight: float | Schedule = 0.0,
        normalize_advantages: bool = False,
        normalize_obs: bool = True,
        normalize_returns: bool = True,
        orthogonal_init: bool = True,
        initial_log_std: float = -0.5,
        activation: Layer = "tanh",
        max_grad_norm: float | None = 0.5,
        **settings: Any,
    ) -> None:
        super().__init__(
            observation_space, action_space, activation=activation, max_grad_norm=max_grad_norm, **settings
        )
        self.gae_lambda = check_number("gae_lambda", gae_lambda, 0, 1)
        self.value_weight = check_number("value_weight", value_weight, 0)
        self.entropy_weight = check_schedule("entropy_weight", entropy_weight)
        self.normalize_advantages = check_flag("normalize_advantages", normalize_advantages)
        self.normalize_obs = check_flag("normalize_obs", normalize_obs)
        self.normalize_returns = check_flag("normalize_returns", normalize_returns)
        self.obs_moments = RunningMoments(self.codec.continuous)
        self.return_moments = RunningMoments(np.ones(1, bool))

        self.actions: BoxActions | Choices
        if isinstance(action_space, Box):
            self.actions = BoxActions(action_space)
            n_output, start = self.actions.size, check_number("initial_log_std", initial_log_std)
            self.log_std = nn.Parameter(torch.full((n_output,), start))
        elif isinstance(action_space, Discrete | MultiDiscrete | MultiBinary):
            self.actions = Choices(action_space)
            n_output = int(self.actions.bounds[-1])
        else:
            raise UsageError(
                f"no algorithm serves the action space {action_space}; "
                "wrap the env to take a Box, Discrete, MultiDiscrete or MultiBinary"
            )
        self.extra_columns = {"sample": Column((self.actions.size,)), "log_prob": Column()}

        gains = (0.01, 1.0) if check_flag("orthogonal_init", orthogonal_init) else (None, None)
        sizes = self.hidden_sizes
        if critic_hidden_sizes is not None:
            sizes = self.critic_hidden_sizes = check_sizes("critic_hidden_sizes", critic_hidden_sizes)
        self.actor = self.network("actor", actor, n_output, orthogonal_gain=gains[0])
        self.critic = self.network("critic", critic, 1, orthogonal_gain=gains[1], hidden_sizes=sizes)
        self.add_optimizer("actor-critic", "actor", "critic", "log_std")

    def features(self, obs: Tree) -> Array:
        """A batch of raw observations as flat float32 rows, normalised if that is on."""
        return self.obs_moments.normalize(self.codec(obs)) if self.normalize_obs else self.codec(obs)

    def act(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """The most likely action; with `rng`, a sample, kept with its log-probability in the extras."""
        actions = self.actions
        if (
            rng is not None
            and isinstance(actions, BoxActions)
            and actions.is_plain
            and self._kernels("actor")
        ):
            return self._explore_fused(self.codec(obs), actions, rng)
        out = self.infer("actor", self.features(obs))
        if isinstance(actions, BoxActions):
            if rng is None:
                return Action(actions.to_env(out))
            sample = rng.standard_normal(out.shape, np.float32)
            log_prob = sample_gaussian(out, self.log_std.numpy(force=True), sample)
        else:
            legal = actions.check_mask(mask, len(out))
            if rng is None:
                spans = np.split(
                    np.where(legal, out, -np.inf) if len(legal) else out, actions.bounds[1:-1], 1
                )
                return Action(actions.to_env(np.stack([span.argmax(1) for span in spans], 1)))
            sample = rng.random((len(out), actions.size), np.float32)
            log_prob = sample_categorical(out, actions.bounds, legal, sample)
        return Action(actions.to_env(sample), None, {"sample": sample, "log_prob": log_prob})

    def _explore_fused(self, x: Array, actions: BoxActions, rng: np.random.Generator) -> Action:
        fused: Any = self._fused
        moments: Any = self._modules["obs_moments"]  # torch's attribute lookup is slow
        sample, act = (
            rng.standard_normal((len(x), actions.size), np.float32),
            np.empty((len(x), actions.size), np.float32),
        )
        table, log_std = (
            moments.table if self.normalize_obs else moments.table[:0],
            fused.vectors["log_std"][0],
        )
        log_prob = explore_gaussian(fused.nets["actor"], x, table, log_std, sample, actions.table, act)
        return Action(act, None, {"sample": sample, "log_prob": log_prob})

    def log_prob_and_entropy(self, obs: Tree, sample: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each row's log-probability of `sample` under the present actor, and the mean entropy."""
        out = self.actor(obs).reshape(len(sample), -1)
        if isinstance(self.actions, BoxActions):
            return gaussian(out, self.log_std, sample)
        return categorical(out, self.actions.counts.tolist(), sample, mask)

    def policy_loss(self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Tensor:
        """The actor's loss on a minibatch."""
        raise NotImplementedError

    def value_loss(self, value: Tensor, old_value: Tensor, target: Tensor) -> Tensor:
        """The critic's loss on a minibatch."""
        return nn.functional.mse_loss(value, target)

    def _objective(self, **limits: Any) -> Objective:
        return Objective(
            self.value_weight, self.now(self.entropy_weight), self.normalize_advantages, **limits
        )

    def _learn(
        self, batch: Batch, goal: Objective, batch_size: int, repeat: int, *, recompute: bool
    ) -> Update:
        """Make `repeat` shuffled passes over a rollout, and only then move the observation statistics."""
        rollout, last = self._rollout(batch), self._last(batch)
        n, features_last = len(last), self.features(batch[last].obs_next)
        n_minibatch = math.ceil(n / batch_size)  # equal parts: no row is dropped, and none is left alone
        sums, updates = np.zeros(len(METRICS)), 0
        for index in range(repeat):
            if index == 0 or recompute:
                rollout = self._with_advantages(rollout, batch, last, features_last)
            if index == 0:
                unexplained, spread = np.var(rollout.target - rollout.value), np.var(rollout.target)
            fused, order = self._kernels(), self.rng.permutation(n)
            if fused:
                taken = self._fused_pass(fused, rollout, order, n_minibatch, goal, sums)
            else:
                with learning(self.actor, self.critic):
                    taken = self._torch_pass(rollout, order, n_minibatch, goal, sums)
            updates += taken
            if taken < n_minibatch:
                break
        if self.normalize_obs:
            self.obs_moments.update(self.codec(batch.obs))
        metrics = dict(zip(METRICS, (sums / updates).tolist())) if updates else {}
        if spread > 0:
            metrics["explained_variance"] = float(1 - unexplained / spread)
        return Update(metrics, None, updates)

    def _rollout(self, batch: Batch) -> Rollout:
        if "log_prob" not in batch or not len(batch) or not np.isfinite(batch.log_prob).all():
            raise UsageError(
                f"{type(self).__name__} learns only from steps that it chose itself, and this batch has none "
                "or holds random or foreign ones; clear the buffer and collect again"
            )
        obs = self.features(batch.obs)
        sample = np.array(batch.sample, np.float32, order="C").reshape(len(obs), self.actions.size)
        mask = NO_MASK
        if isinstance(self.actions, Choices):
            self.actions.from_env(sample + self.actions.starts, "sample")  # the kernels check no bounds
            mask = self.actions.check_mask(vars(batch).get("mask"), len(obs))
        return Rollout(obs, sample, np.array(batch.log_prob, np.float32).reshape(len(obs)), mask)

    def _last(self, batch: Batch) -> Array:
        if "last" not in batch:
            raise UsageError("an on-policy update needs steps in order, as buffer.transitions() gives them")
        last = np.array(batch.last, bool)
        last[-1] = True
        return last

    def _with_advantages(self, rollout: Rollout, batch: Batch, last: Array, features_last: Array) -> Rollout:
        scale = float(self.return_moments.std[0]) if self.normalize_returns else 1.0
        raw = self.infer("critic", rollout.obs)[:, 0].copy()
        value = raw.astype(np.float64) * scale
        value_next = np.roll(value, -1)  # within a segment the next row's value is already known
        value_next[last] = self.infer("critic", features_last)[:, 0] * scale
        ended = np.logical_or(batch.terminated, vars(batch).get("life_lost", False))
        advantage = gae(batch.rew, value, value_next, ended, last, gamma=self.gamma, lam=self.gae_lambda)
        returns = advantage + value
        if self.normalize_returns:
            self.return_moments.update(returns[:, None])
        target = (returns / scale).astype(np.float32)
        return rollout._replace(advantage=advantage.astype(np.float32), value=raw, target=target)

    def _torch_pass(
        self, rollout: Rollout, order: Array, n_minibatch: int, goal: Objective, sums: Array
    ) -> int:
        shuffled = [self.tensor(column[order]) if len(column) else None for column in rollout]
        for index in range(n_minibatch):
            rows = slice(index * len(order) // n_minibatch, (index + 1) * len(order) // n_minibatch)
            part = Rollout(*(None if column is None else column[rows] for column in shuffled))
            obs, advantage = self.inputs(part.obs), part.advantage
            if goal.normalize_advantages and len(advantage) > 1:
                centred = advantage.double() - advantage.double().mean()  # exactly 0 for constant ones
                advantage = (centred / (centred.std() + 1e-8)).float()

            log_prob, entropy = self.log_prob_and_entropy(obs, part.sample, part.mask)
            policy_loss = self.policy_loss(log_prob, part.log_prob, advantage)
            value_loss = self.value_loss(self.critic(obs).reshape(-1), part.value, part.target)
            loss = policy_loss.add(value_loss, alpha=goal.value_weight).add(
                entropy, alpha=-goal.entropy_weight
            )

            log_ratio = (log_prob.detach() - part.log_prob).numpy(force=True)
            with np.errstate(over="ignore", invalid="ignore"):  # the optimiser reports what is not finite
                excess = np.expm1(log_ratio)
                kl, clipped = (excess - log_ratio).mean(), (np.abs(excess) > goal.clip_range).mean()
            if kl > goal.max_kl:
                return index
            norm = self.optimizers["actor-critic"].minimize(loss, self.now(self.lr))
            sums += (policy_loss.item(), value_loss.item(), entropy.item(), kl, clipped, norm)
        return n_minibatch

    def _fused_pass(
        self, fused: Fused, rollout: Rollout, order: Array, n_minibatch: int, goal: Objective, sums: Array
    ) -> int:
        fused.reserve(math.ceil(len(order) / n_minibatch))
        opt = fused.opts["actor-critic"]
        if isinstance(self.actions, Choices):
            log_std, bounds = (np.zeros(0, np.float32), np.zeros(0, np.float32)), self.actions.bounds
        else:
            log_std, bounds = fused.vectors["log_std"], np.zeros(0, np.int64)
        nets, lr = (fused.nets["actor"], fused.nets["critic"]), self.now(self.lr)
        taken, loss, norm = on_policy_pass(
            *nets, opt, log_std, bounds, rollout, order, n_minibatch, goal, lr, sums
        )
        check_step("actor-critic", loss, norm)
        return taken
