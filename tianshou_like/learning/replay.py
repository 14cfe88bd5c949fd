"""Learning from replay: what a loss needs of a sample, and how an algorithm hears from the trainer."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tianshou_like.core.errors import UsageError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.spaces import Array
from tianshou_like.data import Batch, CachedReplayBuffer
from tianshou_like.learning.policy import Policy, network_inputs

EASING = 0.1
"""The share by which the bar drops when a verdict starts to take more episodes."""


class Replay(NamedTuple):
    """Sampled steps, which a compiled method receives as tensors.

    Args:
        obs: The networks' inputs.
        act: In [-1, 1], or an index from 0.
        rew: The reward, or the discounted sum of several.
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
    return Replay(network_inputs(policy, obs), act, rew, discount, network_inputs(policy, obs_next), weight)


@functools.lru_cache(4)
def _ones(rows: int) -> Array:
    return np.ones(rows, np.float32)


class ReplayHooks:
    """A second base for a policy that learns from replay. The trainer calls these methods of such a policy.

    In a loop of your own, call them yourself.
    """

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
