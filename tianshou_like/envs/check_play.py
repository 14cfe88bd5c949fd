"""Random play for `check_env`: it keeps what the env returned, and stops at what no learner could use."""

import copy
import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array, Leaf, leaves
from tianshou_like.envs.faults import RETURNS, reset_signature_advice
from tianshou_like.envs.masks import MASK, flat_mask, mask_sizes


@dataclass(frozen=True)
class Finding:
    """One mistake in an env.

    Args:
        kind: A short fixed name, such as "swapped-flags". docs/debugging.md lists them.
        problem: What was seen.
        advice: What to change.
    """

    kind: str
    problem: str
    advice: str


class Fault(Exception):
    """A mistake after which the env cannot be played on. It takes the arguments of a `Finding`."""


class Ending(NamedTuple):
    """How an episode ended. One that was not terminated was truncated."""

    length: int
    terminated: bool
    total: float


class Seen:
    """The range and the mean size of each number in one array of the observations."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf, self._count, self._sizes = leaf, 0, np.zeros(leaf.shape)
        self.low, self.high = np.full(leaf.shape, np.inf), np.full(leaf.shape, -np.inf)

    @property
    def mean_size(self) -> Array:
        """Each number's mean absolute value."""
        return self._sizes / self._count

    def add(self, obs: Any, where: str) -> Array:
        """Take note of this array in `obs`, and return a copy."""
        leaf, advice = self.leaf, "Return what observation_space describes, or correct the space."
        try:
            value = np.array(leaf.pick(obs), np.float64)
        except UsageError as error:
            raise Fault("wrong-shape", f"{error}, {where}.", advice) from None
        except (TypeError, ValueError):
            raise Fault(
                "wrong-shape", f"{leaf.name('obs')} is no array of numbers, {where}.", advice
            ) from None
        if value.shape != leaf.shape:
            problem = f"{leaf.name('obs')} has shape {value.shape} {where}, but its space has {leaf.shape}."
            raise Fault("wrong-shape", problem, advice)
        if not np.isfinite(value).all():
            index = int(np.isfinite(value).argmin())
            raise _not_finite(self.name(index), value.flat[index], where)
        np.minimum(self.low, value, out=self.low)
        np.maximum(self.high, value, out=self.high)
        self._sizes += np.abs(value)
        self._count += 1
        return value

    def name(self, index: int) -> str:
        """How to spell the number at a flat index, such as obs['arm'][2]."""
        place = ", ".join(map(str, np.unravel_index(index, self.leaf.shape))) if self.leaf.shape else ""
        return self.leaf.name("obs") + (f"[{place}]" if place else "")


class Player:
    """Takes random legal actions in an env.

    Args:
        env: The env.
        deadline: The `time.monotonic()` after which `play` takes no further step.
    """

    def __init__(self, env: gym.Env[Any, Any], deadline: float) -> None:
        self.env, self._deadline = env, deadline
        self.seen = [Seen(leaf) for leaf in leaves(env.observation_space)]
        self.rewards: list[float] = []
        self.endings: list[Ending] = []
        self.seconds: dict[str, list[float]] = {"reset": [], "step": []}
        self.length = 0  # of the running episode
        self._actions = copy.deepcopy(env.action_space)  # so that the env's own generator is left alone
        self._mask: list[Array] | None = None
        self._total, self._masked = 0.0, False

    @property
    def out_of_time(self) -> bool:
        """Whether the deadline has passed."""
        return time.monotonic() > self._deadline

    def reset(self, seed: int | None) -> list[Array]:
        """Start an episode, and return the arrays of its first observation. A seed seeds the actions too."""
        if seed is not None:
            self._actions.seed(seed)
        self.length, self._total = 0, 0.0
        obs, info = self._call("reset", "in reset", lambda: self.env.reset(seed=seed))
        arrays = [seen.add(obs, "after reset") for seen in self.seen]
        self._masked = _given_mask(self._actions, obs, info) is not None
        self._take_mask(obs, info, "after reset")
        return arrays

    def step(self) -> tuple[list[Array], Ending | None]:
        """Take one step. Returns the observation's arrays and the reward, and the ending if it is one."""
        space = self._actions
        action = space.sample() if self._mask is None else legal_action(space, self._mask)
        action = int(action) if isinstance(space, Discrete) else action
        self.length += 1
        where = f"at step {self.length:,} of an episode"
        obs, reward, terminated, truncated, info = self._call("step", where, lambda: self.env.step(action))
        arrays = [seen.add(obs, where) for seen in self.seen]
        reward = _scalar("the reward", reward, where)
        terminated, truncated = (
            _scalar("terminated", terminated, where),
            _scalar("truncated", truncated, where),
        )
        self._total += reward
        ending = Ending(self.length, bool(terminated), self._total) if terminated or truncated else None
        if ending is None:
            self._take_mask(obs, info, where)
        return [*arrays, np.array(reward)], ending

    def play(self, n_step: int, seed: int) -> None:
        """Keep the rewards and endings of `n_step` steps; of up to ten times that while no episode ends."""
        self.reset(seed)
        while len(self.rewards) < (n_step if self.endings else 10 * n_step):
            arrays, ending = self.step()
            self.rewards.append(float(arrays[-1]))
            if ending:
                self.endings.append(ending)
                self.reset(None)
            if self.out_of_time:
                break

    def _call(self, method: str, where: str, call: Callable[[], Any]) -> tuple[Any, ...]:
        start = time.perf_counter()
        try:
            result = call()
        except Exception as error:
            raise Fault(
                "raises", f"{method} raised {error!r} {where}.", _advice_on(self.env, method, error)
            ) from None
        self.seconds[method].append(time.perf_counter() - start)
        if not (isinstance(result, tuple) and len(result) == len(RETURNS[method])):
            got = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
            raise Fault("wrong-api", f"{method} returned {got}.", f"Return ({', '.join(RETURNS[method])}).")
        if not isinstance(result[-1], dict):
            raise Fault("wrong-api", f"{method} returned the info {result[-1]!r:.60}.", "Return a dict.")
        return result

    def _take_mask(self, obs: Any, info: Any, where: str) -> None:
        self._mask = None
        if not self._masked:
            return
        n = sum(mask_sizes(self._actions))
        advice = f"Until the episode is over, give {n} zeros and ones at every step, with at least one 1."
        try:
            self._mask = action_mask(self._actions, obs, info)
        except UsageError as error:
            raise Fault("bad-mask", f"{error} {where}.", advice if n else "Remove the mask.") from None
        if self._mask is None:
            raise Fault("bad-mask", f"{MASK} is missing {where}.", advice)
        if not all(part.any() for part in self._mask):
            raise Fault("bad-mask", f"{MASK} allows no action {where}.", advice)


def action_mask(space: gym.Space[Any], obs: Any, info: Any) -> list[Array] | None:
    """The mask in `obs` or `info`, as the flags of each part of the action, or None."""
    mask = _given_mask(space, obs, info)
    if mask is None:
        return None
    return np.split(flat_mask(mask, space) != 0, np.cumsum(mask_sizes(space))[:-1])


def _given_mask(space: gym.Space[Any], obs: Any, info: Any) -> Any:
    for source in (obs, info) if mask_sizes(space) else (info,):
        if isinstance(source, dict) and MASK in source:
            return source[MASK]
    return None


def legal_action(space: gym.Space[Any], mask: list[Array], *, first: bool = False) -> Any:
    """A random action that a result of `action_mask` allows, or the first such."""
    choices = [part.argmax() if first else space.np_random.choice(np.flatnonzero(part)) for part in mask]
    action = (getattr(space, "start", 0) + np.reshape(choices, space.shape or ())).astype(space.dtype)
    return int(action) if isinstance(space, Discrete) else action


def bounds(leaf: Leaf) -> tuple[Any, Any]:
    """The lowest and highest values that a leaf's space allows."""
    space = leaf.space
    if isinstance(space, Box):
        return space.low, space.high
    start = getattr(space, "start", 0)
    counts = space.n if isinstance(space, Discrete) else getattr(space, "nvec", 2)
    return start, start + counts - 1


def _scalar(name: str, value: Any, where: str) -> float:
    array = np.asarray(value if np.isscalar(value) or hasattr(value, "shape") else None)
    if array.shape != () or array.dtype.kind not in "biuf":
        wanted = "a float" if name == "the reward" else "True or False"
        raise Fault("wrong-api", f"{name} is {value!r:.60} {where}.", f"Return {wanted}.")
    if not math.isfinite(array):
        raise _not_finite(name, array, where)
    return float(array)


def _not_finite(name: str, value: Any, where: str) -> Fault:
    return Fault(
        "not-finite",
        f"{name} is {float(value)} {where}.",
        "Look for a division by zero, the root or logarithm of a negative number, or a simulation that "
        'blows up. np.seterr(all="raise") stops at the line.',
    )


def _advice_on(env: gym.Env[Any, Any], method: str, error: Exception) -> str:
    if method == "reset" and (advice := reset_signature_advice(env, error)):
        return f"{advice}."
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"See {place.filename}, line {place.lineno}. The env must take every action in action_space that no "
        f"action_mask rules out, and its {method} must return ({', '.join(RETURNS[method])})."
    )
