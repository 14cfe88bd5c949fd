"""Stepping envs one after another in one process: the user's own, or a worker."""

import contextlib
import gc
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy import ndarray

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.seeding import derive_seed
from tianshou_like.envs.board import Board, env_action
from tianshou_like.envs.changes import Outcomes, Requests, perform
from tianshou_like.envs.episodes import Origin, Start
from tianshou_like.envs.faults import blame, check_built, check_result, layers
from tianshou_like.envs.generators import GeneratorUse, IsolatedEnv, seed_process, seeded_process
from tianshou_like.envs.masks import with_mask_in_info
from tianshou_like.envs.pool import EnvPool
from tianshou_like.envs.team_env import TeamSpace

Factory = Callable[[], gym.Env[Any, Any]]
Spaces = tuple[gym.Space[Any], gym.Space[Any]]

_FLAGS = (bool, np.bool_)
_NUMBERS = (float, int, np.float32)
_WATCHED_RESETS, _WATCHED_STEPS = 16, 32

# By the id of an env, which need not be hashable. Its holder keeps it alive, so the id is not reused.
_HOLDERS: "weakref.WeakValueDictionary[int, Claims]" = weakref.WeakValueDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_HOLDERS.clear)  # a child has copies of the envs


class LocalPool(EnvPool):
    """Builds an env with each of `factories`, and steps them one after another."""

    can_reset_subset = True

    def __init__(self, factories: Sequence[Factory], **settings: Any) -> None:
        super().__init__(**settings)
        self._group = EnvGroup(dict(enumerate(factories)), self.seed)
        try:
            self._set_spaces(*common_spaces(self._group.spaces))
        except BaseException:
            self._group.close()
            raise

    def env(self, i: int) -> gym.Env[Any, Any]:
        """Env `i` itself."""
        return self._group.envs[i]

    def begin_reset(self, seed: int | None = None, **options: Any) -> None:
        if seed is not None:  # until there is a seed, envs draw from the caller's generators
            self._group.isolate_generators(True)
        super().begin_reset(seed, **options)

    def send(self, ids: list[int]) -> None:
        if starts := self._group.step(ids):
            self._starts.update(starts)
        self.stepped += ids

    def _make_board(self, info: Mapping[str, Column]) -> Board:
        board = super()._make_board(info)
        self._group.attach(board)
        return board

    def _reset(self, origins: Mapping[int, Origin]) -> None:
        self._land_resets(list(origins), self._group.reset(origins))

    def _perform(self, requests: Requests) -> Outcomes:
        return self._group.perform(requests)

    def _close(self) -> None:
        self._group.close()


def common_spaces(spaces: Mapping[int, Spaces]) -> Spaces:
    """The observation and action space that all envs share."""
    for env, pair in spaces.items():
        for kind, own, first in zip(("observation", "action"), pair, spaces[0]):
            if own != first:
                raise UsageError(f"env {env} has the {kind} space {own}, but env 0 has {first}")
    return spaces[0]


class EnvGroup:
    """Builds envs, by their index in the pool, and writes what they return on a board.

    `seed` is the pool's, for the process-wide generators. None leaves those to the caller.
    """

    def __init__(self, factories: Mapping[int, Factory], seed: int | None) -> None:
        self.envs: dict[int, gym.Env[Any, Any]] = {}
        self._claims = Claims()
        with contextlib.nullcontext() if seed is None else seeded_process(seed):
            for i, factory in factories.items():
                if seed is not None:
                    seed_process(derive_seed(seed, "construction", i))
                try:
                    with _quiet_mujoco():
                        self.envs[i] = self._admit(factory())
                except Exception as error:
                    self.close()
                    raise blame(f"env {i}", "construction", error) from None
        self.spaces = {i: (env.observation_space, env.action_space) for i, env in self.envs.items()}
        self._resets, self._steps = GeneratorUse(_WATCHED_RESETS), GeneratorUse(_WATCHED_STEPS)
        self._isolated = {i: IsolatedEnv(env, self._resets, self._steps) for i, env in self.envs.items()}
        self.isolate_generators(seed is not None)

    def _admit(self, env: Any) -> gym.Env[Any, Any]:
        self._claims.add(check_built(env).unwrapped)
        if any(isinstance(layer, gym.wrappers.Autoreset) for layer in layers(env)):
            raise UsageError("remove the Autoreset wrapper: the pool resets finished envs itself")
        return env if isinstance(env.observation_space, TeamSpace) else with_mask_in_info(env)

    def isolate_generators(self, wanted: bool) -> None:
        """Whether envs that draw from the process-wide generators get streams of their own."""
        for use in (self._resets, self._steps):
            use.active = wanted and bool(use.left or use.used)

    def attach(self, board: Board) -> None:
        """Write on `board` from now on."""
        self.board = board
        observation_space, action_space, *_ = board.layout
        out = board.next.arrays[0]
        rows = [out[i, ...] for i in range(len(out))]  # a view is quicker to assign to than `out[i]`
        self._flat = rows, out.shape[1:] if isinstance(observation_space, Box) else None, out.dtype
        self._discrete = isinstance(action_space, Discrete)
        self._nested = None if board.actions is board.act else action_space
        self._uses_info = bool(board.info or board.tallied)

    def reset(self, origins: Mapping[int, Origin]) -> dict[int, Start]:
        """Reset each env of `origins` as it says."""
        return {i: self._reset(i, *origin) for i, origin in origins.items()}

    def _reset(
        self, i: int, seed: int | None = None, start: Start = (None, 0), options: dict[str, Any] | None = None
    ) -> Start:
        env, isolated = self.envs[i], self._isolated[i]
        rng, n_reset = start
        try:
            if rng is not None:
                isolated.reset(seed, 0, None)  # some envs seed more than np_random
                env.np_random.bit_generator.state = rng
                seed = None
            elif seed is None:
                n_reset = isolated.n_reset + 1
                if isinstance(generator := env.np_random, np.random.Generator):
                    rng = generator.bit_generator.state
            obs, info = check_result("reset", isolated.reset(seed, n_reset, options))
            self.board.write_reset(i, obs, info)
        except Exception as error:
            raise blame(f"env {i}", "reset", error, env) from None
        if self.board.masked[i]:
            self._uses_info = True
        return rng, n_reset

    def step(self, ids: Collection[int]) -> dict[int, Start]:
        """Step `ids` with their actions on the board. Resets those that end, and returns how they began."""
        board = self.board
        starts = {}
        envs = self._isolated if self._steps.active else self.envs
        # A copy, since an env may keep its action or clip it in place.
        actions = board.act.tolist() if self._discrete else board.act.copy()
        if self._nested is not None:
            actions = {i: env_action(self._nested, board.actions, i) for i in ids}
        rows, shape, dtype = self._flat
        rews, terminations, truncations = board.outcome
        for i in ids:
            try:
                result = envs[i].step(actions[i])
                try:
                    obs, rew, terminated, truncated, info = result
                except (TypeError, ValueError):
                    obs, rew, terminated, truncated, info = check_result("step", result)
                if (
                    type(obs) is ndarray
                    and obs.shape == shape
                    and (obs.dtype is dtype or obs.dtype == dtype)
                    and isinstance(rew, _NUMBERS)
                    and type(terminated) in _FLAGS
                    and type(truncated) in _FLAGS
                ):  # the usual case, in which write_step would find nothing to convert or refuse
                    rows[i][...] = obs
                    rews[i], terminations[i], truncations[i] = rew, terminated, truncated
                    if self._uses_info:
                        board.write_info(i, obs, info)
                else:
                    board.write_step(i, obs, rew, terminated, truncated, info)
            except Exception as error:
                raise blame(f"env {i}", "step", error, self.envs[i]) from None
            if (terminated or truncated) and not board.is_last_episode[i]:
                starts[i] = self._reset(i)
        return starts

    def perform(self, requests: Requests) -> Outcomes:
        """Do each env's requests in order, whether or not some fail."""
        return {i: [perform(self.envs[i], f"env {i}", one) for one in own] for i, own in requests.items()}

    def close(self) -> None:
        """Close every env, even if one of them raises."""
        self._claims.release()
        self._isolated = {}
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


def is_held(env: object) -> bool:
    """Whether an open pool of this process steps `env`."""
    return id(env) in _HOLDERS


class Claims:
    """The envs that one pool holds, so that no other open pool of this process steps them too."""

    def __init__(self, *envs: object) -> None:
        self._envs: list[object] = []
        for env in envs:
            self.add(env)

    def add(self, env: object) -> None:
        """Take `env`. If an open pool has it already, give up every env and raise."""
        if _HOLDERS.get(id(env)) is self:
            self.release()
            raise UsageError("the factory returned the same env again; it must build a new one each call")
        if is_held(env):
            gc.collect()  # the other pool may have been dropped
        if is_held(env):
            self.release()
            raise UsageError(
                f"another open pool holds the same env, a {type(env).__name__}, and each would disturb the "
                "other's episodes; build a new env for each pool, or close the other first"
            )
        self._envs.append(env)
        _HOLDERS[id(env)] = self

    def release(self) -> None:
        """Give up every env."""
        while self._envs:
            _HOLDERS.pop(id(self._envs.pop()), None)
