"""Random play for `check_env`: it keeps what the env returned, and stops at what no learner could use."""

import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from tianshou_like.core.errors import UsageError
from tianshou_like.core.seeding import generator
from tianshou_like.core.spaces import Array, Leaf, leaves
from tianshou_like.envs.board import env_action, put
from tianshou_like.envs.faults import RETURNS, reset_signature_advice
from tianshou_like.envs.masks import MASK, allows_an_action, flat_mask, mask_sizes, random_actions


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
        value = np.empty(self.leaf.shape)
        try:
            put(value, None, self.leaf.pick(obs), self.leaf.name("obs"))
        except UsageError as error:
            advice = "Return what observation_space describes, or correct the space."
            raise Fault("wrong-shape", f"{error}, {where}.", advice) from None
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
    """Takes random legal actions in `env`. `play` stops once `time.monotonic()` passes `deadline`."""

    def __init__(self, env: gym.Env[Any, Any], deadline: float) -> None:
        self.env, self._deadline = env, deadline
        self.seen = [Seen(leaf) for leaf in leaves(env.observation_space)]
        self.rewards: list[float] = []
        self.endings: list[Ending] = []
        self.seconds: dict[str, list[float]] = {"reset": [], "step": []}
        self.length = 0  # of the running episode
        self._rng = np.random.default_rng(0)
        self._mask: Array | None = None
        self._total = 0.0

    @property
    def out_of_time(self) -> bool:
        """Whether the deadline has passed."""
        return time.monotonic() > self._deadline

    def reset(self, seed: int | None) -> list[Array]:
        """Start an episode, and return the arrays of its first observation. A seed seeds the actions too."""
        if seed is not None:
            self._rng = generator(seed, "check_env")
        self.length, self._total = 0, 0.0
        obs, info = self._call("reset", "in reset", lambda: self.env.reset(seed=seed))
        arrays = [seen.add(obs, "after reset") for seen in self.seen]
        self._take_mask(obs, info, "after reset")
        return arrays

    def step(self) -> tuple[list[Array], Ending | None]:
        """Take one step. Returns the observation's arrays and the reward, and the ending if it is one."""
        action = legal_action(self.env.action_space, self._mask, self._rng)
        self.length += 1
        where = f"at step {self.length:,} of an episode"
        obs, reward, terminated, truncated, info = self._call("step", where, lambda: self.env.step(action))
        arrays = [seen.add(obs, where) for seen in self.seen]
        reward = _scalar("the reward", reward, where)
        terminated = _scalar("terminated", terminated, where)
        truncated = _scalar("truncated", truncated, where)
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
        if self.length and self._mask is None:  # the reset gave none
            return
        space = self.env.action_space
        n = sum(mask_sizes(space))
        advice = f"Until the episode is over, give {n} zeros and ones at every step, with at least one 1."
        try:
            self._mask = action_mask(space, obs, info)
        except UsageError as error:
            raise Fault("bad-mask", f"{error} {where}.", advice if n else "Remove the mask.") from None
        if self._mask is None and self.length:
            raise Fault("bad-mask", f"{MASK} is missing {where}.", advice)
        if self._mask is not None and not allows_an_action(self._mask, space):
            raise Fault("bad-mask", f"{MASK} allows no action {where}.", advice)


def action_mask(space: gym.Space[Any], obs: Any, info: Any) -> Array | None:
    """The mask in `obs` or `info`, as a batch of one row, or None."""
    for source in (obs, info) if mask_sizes(space) else (info,):
        if isinstance(source, dict) and MASK in source:
            return flat_mask(source[MASK], space)[None] != 0
    return None


def legal_action(space: gym.Space[Any], mask: Array | None, rng: np.random.Generator) -> Any:
    """A random action that a result of `action_mask` allows, in the form that a pool gives it to an env."""
    return env_action(space, random_actions(space, 1, rng, mask), 0)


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
