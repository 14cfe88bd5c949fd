"""Learning from replay: the rewards' unit, what a loss needs of a sample, and the trainer's hooks."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.compiler import live_number
from tianshou_like.core.errors import UsageError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.spaces import Array
from tianshou_like.data import Batch, CachedReplayBuffer
from tianshou_like.learning.policy import Policy, network_inputs

EASING = 0.1
"""The share by which the bar drops when a verdict starts to take more episodes."""
_NORMALIZERS = {"normalize_obs": "obs_moments", "normalize_rewards": "reward_scale"}


class RewardScale(nn.Module):
    """The root mean square of all sampled rewards but the zeros. A module, so that `state_dict` holds it.

    Leaving out the zeros gives a sparse reward of 1 the scale 1, however rare it is.
    """

    def __init__(self) -> None:
        super().__init__()
        self.total, self.count = 0.0, 0

    @property
    def unit(self) -> float:
        """What rewards are divided by. It is 1 until a reward is seen."""
        return math.sqrt(self.total / self.count) if self.total else 1.0

    def observe(self, rew: Array, discount: Array) -> None:
        """Take in the rows of a sample. One with a NaN is left out, or it would spoil all later ones."""
        wide = rew.astype(np.float64)
        if math.isfinite(squares := float(wide.dot(wide))):
            vars(self).update(total=self.total + squares, count=self.count + np.count_nonzero(rew))

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.total, self.count], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.total, self.count = state.tolist()


def add_reward_scale(policy: Policy) -> None:
    """With `normalize_rewards`, give `policy` a `reward_scale`, by which `to_replay` then divides rewards."""
    if policy.normalize_rewards:
        policy.reward_scale = RewardScale()


def reward_unit(policy: Any) -> float:
    """The reward that a network's value of 1 stands for; when compiled, as a 0-d tensor."""
    return live_number(lambda: policy.reward_scale.unit) if "reward_scale" in policy._modules else 1.0


@contextmanager
def normalizing_as(policy: Policy, state: State) -> Iterator[None]:
    """For `set_state`: switch off a normaliser that `state` lacks, unless the constructor was asked for it.

    So a policy with the defaults can take over one that learned from raw numbers, as in the MuJoCo presets.
    """
    before = policy.state_dict()
    _keep_normalizers(policy, state["weights"])
    try:
        yield
    except BaseException:
        _keep_normalizers(policy, before)
        raise


def _keep_normalizers(policy: Policy, weights: State) -> None:
    set_aside = vars(policy).setdefault("_set_aside", {})
    for name, part in _NORMALIZERS.items():
        is_saved = f"{part}._extra_state" in weights
        if is_saved and part in set_aside:
            setattr(policy, part, set_aside.pop(part).to(policy.device))
            vars(policy)[name] = True
        elif not is_saved and getattr(policy, name) and name not in policy._arguments:
            set_aside[part] = getattr(policy, part)
            delattr(policy, part)
            vars(policy)[name] = False


class Replay(NamedTuple):
    """Sampled steps, which a compiled method receives as tensors.

    Args:
        obs: The networks' inputs; with `recurrent`, a `History`.
        act: In [-1, 1], or an index from 0.
        rew: The reward, or the discounted sum of several, in the policy's `reward_unit` if it has one.
        discount: gamma to the power of the rewards summed, or 0 after a terminal state.
        obs_next: The networks' inputs for the observation to bootstrap from.
        weight: The importance weights, which are 1 without priorities.
    """

    obs: Any
    act: Any
    rew: Any
    discount: Any
    obs_next: Any
    weight: Any


def to_replay(policy: Policy, batch: Batch, act: Array) -> Replay:
    """A sample of the buffer, checked, as the argument for a compiled method.

    Args:
        policy: The policy that learns from it.
        batch: The sample.
        act: Its actions, from the `from_env` of `BoxActions` or `Choices`.
    """
    fields = vars(batch)
    rew = np.array(batch.rew, np.float32)
    discount = fields.get("discount")
    if discount is None:  # single raw steps; `sample` does the same for the sums that it makes
        discount = np.where(np.logical_or(batch.terminated, fields.get("life_lost", False)), 0, policy.gamma)
        rew = rew if policy.reward_clip is None else rew.clip(-policy.reward_clip, policy.reward_clip)
    discount = np.array(discount, np.float32)
    weight = np.array(fields["weight"], np.float32) if "weight" in fields else _ones(len(rew)).copy()
    obs, obs_next = policy.features(batch.obs), policy.features(batch.obs_next)
    if not rew.shape == discount.shape == weight.shape == (len(obs),) == (len(act),) == (len(obs_next),):
        raise UsageError(f"each field needs one row a step, with one number a row in rew; got {batch}")
    if not len(obs):
        raise UsageError("cannot update on an empty batch")
    if isinstance(scale := policy._modules.get("reward_scale"), RewardScale):
        scale.observe(rew, discount)
        rew /= scale.unit
    if policy._memory:
        history, history_next = policy._memory.histories(batch)
        return Replay(history, act, rew, discount, history_next, weight)
    return Replay(network_inputs(policy, obs), act, rew, discount, network_inputs(policy, obs_next), weight)


@functools.lru_cache(4)
def _ones(rows: int) -> Array:
    return np.ones(rows, np.float32)


class ReplayHooks:
    """A second base for a policy that learns from replay. The trainer calls these methods of such a policy.

    In a loop of your own, call them yourself.
    """

    def on_steps(self, buffer: CachedReplayBuffer, n_step: int) -> None:
        """Called after each collect with the steps that it added to `buffer`, and with 0 for a dataset."""

    def on_episodes(self, returns: Array, lengths: Array) -> None:
        """Called with the training episodes that one collect ended, once learning has begun.

        Args:
            returns: The sum of raw rewards of each.
            lengths: The number of steps of each.
        """

    def holds_updates(self, held_steps: int) -> bool:
        """Whether the updates that `held_steps` env steps have earned wait, to come later in one burst."""
        return False

    def on_update(self, buffer: CachedReplayBuffer) -> None:
        """Act on `buffer` after each update, once that has set its priorities."""


class Judge:
    """Judges a policy by its training episodes, to keep the best one (Fujimoto et al. 2023).

    A policy passes if its worst episode is at least as good as that of the best policy so far.

    Attributes:
        bar: The worst return of the best policy.
        has_verdict: Whether the present policy has passed or failed.
    """

    def __init__(self) -> None:
        self.bar = -math.inf
        self.has_verdict = False
        self._worst = math.inf
        self._heard = 0
        self._needed = 1

    @property
    def has_best(self) -> bool:
        """Whether any policy has passed."""
        return self.bar > -math.inf

    def passes(self, returns: Array, n_episode: int) -> bool:
        """Count more `returns`. The policy passes with `n_episode` in all, and fails at the first bad one."""
        if n_episode > self._needed and self.has_best:  # the worst of more episodes is worse
            self.bar -= EASING * abs(self.bar)
        self._needed = n_episode
        self._heard += len(returns)
        self._worst = min(self._worst, float(min(returns)))
        has_failed = self._worst < self.bar
        self.has_verdict = has_failed or self._heard >= n_episode
        if has_failed or not self.has_verdict:
            return False
        self.bar = self._worst
        return True

    def reopen(self) -> None:
        """Begin on a new policy."""
        self.has_verdict = False
        self._worst = math.inf
        self._heard = 0

    def get_state(self) -> State:
        """Where the judging stands, as plain data."""
        return dict(vars(self))

    def set_state(self, state: State) -> None:
        """Take over a result of `get_state`."""
        vars(self).update({name: state[name] for name in vars(self)})
