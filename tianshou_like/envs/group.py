"""Envs that live in one process, and are stepped one after another."""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from tianshou_like.core.errors import EnvError, UsageError
from tianshou_like.envs.board import Board

__all__ = ["EnvGroup", "Factory", "RngState", "Spaces", "blame", "common_spaces"]

Factory = Callable[[], gym.Env[Any, Any]]
Spaces = tuple[gym.Space[Any], gym.Space[Any]]
RngState = Mapping[str, Any] | None
"""The state of an env's `np_random` just before a reset; None if that reset was given a seed."""

_FLAGS = (bool, np.bool_)
_NUMBERS = (float, int, np.float32)


def blame(who: str, phase: str, error: Exception) -> Exception:
    """The error to raise for one that came out of an env. As text, it can cross to another process."""
    if isinstance(error, UsageError):
        return UsageError(f"{who}, in {phase}: {error}")
    trace = "".join(traceback.format_exception(error)).rstrip()
    return EnvError(f"{who} raised {type(error).__name__} in {phase}: {error}\n\n{trace}")


def common_spaces(spaces: Mapping[int, Spaces]) -> Spaces:
    """The observation and action space that all envs share."""
    for env, pair in spaces.items():
        for kind, own, first in zip(("observation", "action"), pair, spaces[0]):
            if own != first:
                raise UsageError(f"env {env} has the {kind} space {own}, but env 0 has {first}")
    return spaces[0]


class EnvGroup:
    """Builds envs, and writes what they return on a board.

    Args:
        factories: What builds each env, by its index in the pool.
    """

    def __init__(self, factories: Mapping[int, Factory]) -> None:
        self.envs: dict[int, gym.Env[Any, Any]] = {}
        for i, factory in factories.items():
            try:
                with _quiet_mujoco():
                    self.envs[i] = self._checked(factory())
            except Exception as error:
                self.close()
                raise blame(f"env {i}", "construction", error) from None
        self.spaces = {i: (env.observation_space, env.action_space) for i, env in self.envs.items()}

    def _checked(self, env: Any) -> gym.Env[Any, Any]:
        if not isinstance(env, gym.Env):
            raise UsageError(f"a factory must return a gymnasium.Env, got {type(env).__name__}")
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gym.Space):
                raise UsageError(f"{type(env).__name__} has no Gymnasium space as its {name}")
        if any(env.unwrapped is other.unwrapped for other in self.envs.values()):
            raise UsageError("the factory returned the same env again; it must build a new one each call")
        layer = env
        while isinstance(layer, gym.Wrapper):
            if isinstance(layer, gym.wrappers.Autoreset):
                raise UsageError("remove the Autoreset wrapper: the pool resets finished envs itself")
            layer = layer.env
        return env

    def attach(self, board: Board) -> None:
        """Write on `board` from now on."""
        self.board = board
        observation_space, action_space, *_ = board.layout
        out = board.next.arrays[0]
        self._flat = out, out.shape[1:] if isinstance(observation_space, Box) else None, out.dtype
        self._discrete = isinstance(action_space, Discrete)
        self._uses_info = bool(board.info or board.tallied)

    def reset(self, origins: Mapping[int, tuple[int | None, RngState]]) -> dict[int, RngState]:
        """Reset envs, each with a seed or none, and then from a generator's state if one is given."""
        return {i: self._reset(i, seed, rng) for i, (seed, rng) in origins.items()}

    def _reset(self, i: int, seed: int | None = None, rng: RngState = None) -> RngState:
        env = self.envs[i]
        try:
            if rng is not None:
                env.reset(seed=seed)  # some envs seed more than np_random
                env.np_random.bit_generator.state = rng
                seed = None
            if seed is None and isinstance(env.np_random, np.random.Generator):
                rng = env.np_random.bit_generator.state
            result = env.reset(seed=seed)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise UsageError(f"reset must return (observation, info), got {result!r:.80}")
            self.board.write_reset(i, *result)
        except Exception as error:
            raise blame(f"env {i}", "reset", error) from None
        if self.board.masked[i]:
            self._uses_info = True
        return rng

    def step(self, ids: list[int]) -> dict[int, RngState]:
        """Step `ids` with their actions on the board. Resets those that end, and returns their origins."""
        board, origins = self.board, {}
        # A copy, since an env may keep its action or clip it in place.
        actions = board.act.tolist() if self._discrete else board.act.copy()
        out, shape, dtype = self._flat
        rews, terminations, truncations = board.outcome
        for i in ids:
            try:
                obs, rew, terminated, truncated, info = self.envs[i].step(actions[i])
                if (
                    type(obs) is np.ndarray
                    and obs.shape == shape
                    and (obs.dtype is dtype or obs.dtype == dtype)
                    and isinstance(rew, _NUMBERS)
                    and type(terminated) in _FLAGS
                    and type(truncated) in _FLAGS
                ):  # the usual case, in which write_step would find nothing to convert or refuse
                    out[i] = obs
                    rews[i], terminations[i], truncations[i] = rew, terminated, truncated
                    if self._uses_info:
                        board.write_info(i, obs, info)
                else:
                    board.write_step(i, obs, rew, terminated, truncated, info)
            except Exception as error:
                raise blame(f"env {i}", "step", error) from None
            if terminated or truncated:
                origins[i] = self._reset(i)
        return origins

    def close(self) -> None:
        """Close every env, even if one of them raises."""
        while self.envs:
            i, env = self.envs.popitem()
            try:
                env.close()
            except Exception as error:
                warnings.warn(f"env {i} raised {error!r} in close", stacklevel=2)


@contextlib.contextmanager
def _quiet_mujoco() -> Iterator[None]:
    """Drop MuJoCo's notice about an attribute of Gymnasium's own models; any other becomes a warning.

    MuJoCo would print it for each env, and append it to a log file in the current directory.
    """
    mujoco = sys.modules.get("mujoco")
    if mujoco is None or mujoco.get_mju_user_warning() is not None:
        yield
        return
    messages: list[str] = []
    mujoco.set_mju_user_warning(messages.append)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(None)
    for message in messages:
        if "'settotalmass' is deprecated" not in message:
            warnings.warn(f"MuJoCo: {message}", stacklevel=2)
