"""From a batch of on-policy steps to advantages and minibatches."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tianshou_like.compiler import compiled
from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array
from tianshou_like.data import Batch
from tianshou_like.envs.tensors import to_host
from tianshou_like.kernels.arrays import discounted_sums
from tianshou_like.learning.observations import Features, take_rows
from tianshou_like.learning.on_policy import OnPolicy
from tianshou_like.learning.policy import IMAGE_ROWS, Update, network_inputs
from tianshou_like.nets.gpu import is_remote, on_device
from tianshou_like.nets.modules import acting, training_mode
from tianshou_like.nets.optim import to_array
from tianshou_like.nets.recurrent import sequence_starts, shuffle_sequences


def gae(
    rew: Array, value: Array, value_next: Array, terminated: Array, last: Array, *, gamma: float, lam: float
) -> Array:
    """Generalised advantage estimates (Schulman et al. 2016, equation 16). Add `value` for the returns.

    Args:
        rew: The rewards of steps ordered by env and then time, as `transitions()` gives them.
        value: V(obs).
        value_next: V(obs_next), of the true next observation also where an episode was truncated.
        terminated: Where the env reached a terminal state. Only this stops bootstrapping.
        last: Where the following row is not this one's successor. This stops the trace.
        gamma: The discount.
        lam: From 0 (one-step errors) to 1 (Monte Carlo returns).
    """
    given = {"rew": rew, "value": value, "value_next": value_next, "terminated": terminated, "last": last}
    shapes = {name: np.shape(array) for name, array in given.items()}
    if np.ndim(rew) != 1 or not set(shapes.values()) <= {shapes["rew"], ()}:
        raise UsageError(f"gae needs one number a step in each array, got the shapes {shapes}")
    errors = np.asarray(rew, np.float64) + gamma * np.where(terminated, 0.0, value_next) - value
    decay = np.where(np.logical_or(last, terminated), 0.0, np.full(len(errors), gamma * lam))
    return discounted_sums(errors, decay)


class Minibatch(NamedTuple):
    """Some steps of a rollout, which a compiled method receives as tensors.

    Args:
        obs: The networks' inputs.
        memory: The states of the recurrent cores, or None.
        mask: Which actions were legal, or None.
        sample: The action as it was drawn: unclipped, or as indices.
        old_log_prob: Its log-probability then.
        advantage: Its estimated advantage.
        old_value: The critic's output when that was estimated.
        value_target: What that should have been.
    """

    obs: Any
    memory: Any
    mask: Any
    sample: Any
    old_log_prob: Any
    advantage: Any
    old_value: Any
    value_target: Any

    def through(self, body: torch.nn.Module | None) -> tuple[Any, Any]:
        """What the actor and the critic take: the observations, or what a policy's `body` makes of them."""
        return (self.obs, self.obs) if body is None else body(self.obs, self.memory)[:2]


class Rollout:
    """The steps of one on-policy update, and its metrics so far.

    For a policy on a GPU, the steps are uploaded once, and minibatches are gathered there.

    Args:
        policy: The policy that took the steps.
        batch: The steps, from `buffer.transitions()`.
    """

    def __init__(self, policy: OnPolicy, batch: Batch) -> None:
        self._is_on_gpu = is_remote(policy.device)
        self._batch = batch = _narrow_columns_on_host(policy, batch)
        _check_own_steps(policy, batch)
        self._policy = policy
        self._obs = Features(list(map(self._placed, policy.features(batch.obs).arrays)))
        fields, actions, n = vars(batch), policy.actions, len(self._obs)
        sample = batch.sample if on_device(batch.sample) else np.array(batch.sample, np.float32, order="C")
        sample = sample.reshape(n, actions.size)
        self._mask = actions.check_mask(fields.get("mask"), n)
        if choices := actions.choices:  # refuse a sample outside the space
            choices.to_indices(actions.by_kind(sample)[1] + choices.starts, "sample")
        self._sample = self._placed(sample)
        self._old_log_prob = self._placed(np.array(batch.log_prob, np.float32).reshape(n))
        self._last = np.array(batch.last, bool)
        self._last[-1] = True
        self._obs_next = policy.features(batch[self._last].obs_next)
        self._memory = None
        if policy.body and policy.recurrent:
            self._memory = policy.body.memory(fields, sequence_starts(self._last, policy.seq_len))
        limit = policy.reward_clip
        self._rew = batch.rew if limit is None else np.clip(batch.rew, -limit, limit)
        self._terminal = np.logical_or(batch.terminated, fields.get("life_lost", False))
        if policy.normalize_returns:
            env_id = fields.get("env_id", np.zeros(n, int))
            policy.return_moments.observe(self._rew, self._terminal | batch.truncated, env_id, policy.gamma)
        self._estimates: tuple[Array, ...] = ()
        self._metrics: list[dict[str, float]] = []
        self._explained: dict[str, float] = {}

    def estimate_advantages(self) -> None:
        """Compute the advantages and the critic's targets with the critic as it now is."""
        policy = self._policy
        old_value, old_value_next = self._values(is_first=not self._estimates)
        scale = float(policy.return_moments.std[0]) if policy.normalize_returns else 1.0
        value = old_value.astype(np.float64) * scale
        value_next = np.roll(value, -1)  # within a segment the next row's value is already known
        value_next[self._last] = old_value_next * scale
        advantage = gae(
            self._rew,
            value,
            value_next,
            self._terminal,
            self._last,
            gamma=policy.gamma,
            lam=policy.gae_lambda,
        )
        target = ((advantage + value) / scale).astype(np.float32)
        if not self._estimates and np.var(target) > 0:
            self._explained = {"explained_variance": float(1 - np.var(target - old_value) / np.var(target))}
        self._estimates = tuple(self._placed(np.array([advantage, old_value, target], np.float32)))

    def minibatches(self, batch_size: int) -> Iterator[Minibatch]:
        """One shuffled pass, in equal parts of at most `batch_size` rows; with memory, in whole sequences."""
        policy, memory, n = self._policy, self._memory, len(self._last)
        count = math.ceil(n / batch_size)  # equal parts: no row is dropped, and none is left alone
        if memory:
            order, bounds = shuffle_sequences(memory.first, count, policy.rng)
        else:
            order, bounds = policy.rng.permutation(n), [index * n // count for index in range(count + 1)]
        places = self._placed(order)
        columns = [take_rows(x, places) for x in (self._sample, self._old_log_prob, *self._estimates)]
        shuffled = None if policy.codec.images else self._obs[places]  # images are too large to copy at once
        for start, stop in pairwise(bounds):
            rows = order[start:stop]
            features = self._obs[places[start:stop]] if shuffled is None else shuffled[start:stop]
            yield Minibatch(
                network_inputs(policy, features),
                memory and memory.take(rows),
                None if self._mask is None else self._mask[rows],
                *[column[start:stop] for column in columns],
            )

    def note(self, metrics: dict[str, float]) -> None:
        """Count one gradient step, with its numbers for the log. Tensors are read only by `finish`."""
        self._metrics.append(metrics)

    def finish(self, *, renew_statistics: bool = False) -> Update:
        """The result of the update, with the mean of each metric.

        Args:
            renew_statistics: Let any batch norm take in the rollout, if the losses were computed without.
        """
        policy = self._policy
        if renew_statistics and any(hasattr(layer, "running_mean") for layer in policy.modules()):
            for steps in self.minibatches(256):
                _renew_statistics(policy, steps)
        noted = self._metrics
        means = {name: _mean([row[name] for row in noted]) for name in noted[0]} if noted else {}
        if self._is_on_gpu:
            means = {name: float(mean) for name, mean in to_host(means).items()}
        return Update(means | self._explained, None, len(noted))

    def _placed(self, array: Any) -> Any:
        return self._policy.tensor(array) if self._is_on_gpu else array

    def _values(self, *, is_first: bool) -> tuple[Array, Array]:
        """The critic's output for each row, and for the observations that follow the last rows."""
        policy, obs, obs_next = self._policy, self._obs, self._obs_next
        if (body := policy.body) is None:
            return policy.infer("critic", obs)[:, 0].copy(), policy.infer("critic", obs_next)[:, 0]

        def encode(x: Features) -> Tensor:
            parts = (x[start : start + IMAGE_ROWS] for start in range(0, len(x), IMAGE_ROWS))
            return torch.cat([body.encode(policy.inputs(part), for_critic=True) for part in parts])

        rows = self._last if is_first else slice(None)  # until the weights move, the values from acting hold
        with acting(policy):
            x = encode(obs_next)
            if policy.recurrent:
                x = body.critic_inputs(encode(obs[rows]), x, self._last[rows], self._batch.critic_state[rows])
            elif not is_first:
                x = torch.cat([encode(obs), x])
            values = to_array(policy.critic(x).float())[:, 0]
        value = np.array(self._batch.value, np.float32) if is_first else values[: len(obs)]
        return value, values[-len(obs_next) :]


@compiled
def _renew_statistics(policy: OnPolicy, steps: Minibatch) -> None:
    with torch.no_grad(), training_mode(policy.body, policy.actor, policy.critic):
        for_actor, for_critic = steps.through(policy.body)
        policy.actor(for_actor)
        policy.critic(for_critic)


def _mean(values: list[Any]) -> Any:
    return torch.stack(values).float().mean() if type(values[0]) is Tensor else sum(values) / len(values)


def _narrow_columns_on_host(policy: OnPolicy, batch: Batch) -> Batch:
    """`batch` with arrays for the extras that a GPU may hold. Only the samples of a Box stay there."""
    fields = vars(batch)
    names = [name for name in policy.extra_columns if isinstance(fields.get(name), Tensor)]
    wanted = {name: fields[name] for name in names if name != "sample" or policy.actions.choices}
    return Batch(**fields | to_host(wanted)) if wanted else batch


def _check_own_steps(policy: OnPolicy, batch: Batch) -> None:
    """Refuse a batch that lacks the extras which the policy's `act` returns, or the order of steps."""
    has_extras = all(name in batch for name in policy.extra_columns)
    if not (has_extras and len(batch) and np.isfinite(batch.log_prob).all()):
        raise UsageError(
            f"{type(policy).__name__} learns only from steps that it chose itself, and this batch has none "
            "or holds random or foreign ones; clear the buffer and collect again"
        )
    if "last" not in batch:
        raise UsageError("an on-policy update needs steps in order, as buffer.transitions() gives them")
    shapes = {name: np.shape(getattr(batch, name)) for name in ("rew", "terminated", "last", "sample")}
    rows = len(batch.log_prob)
    if any(shape[:1] != (rows,) for shape in shapes.values()) or len(shapes["rew"]) != 1:
        raise UsageError(f"each field needs one row for each of {rows} steps, got the shapes {shapes}")
