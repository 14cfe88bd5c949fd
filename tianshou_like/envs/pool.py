"""What all env pools share: the stage that each env is in, its running episode, and its seed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import filterfalse
from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import DivergenceError, UsageError, check_count
from tianshou_like.core.seeding import derive_seed, resolve_seed
from tianshou_like.core.spaces import leaves
from tianshou_like.core.tree import Tree, tree_map
from tianshou_like.envs.board import MASK, Board
from tianshou_like.envs.group import RngState

__all__ = ["MAX_REPLAY_STEPS", "EnvPool", "Episode", "Tally", "env_seed"]

MAX_REPLAY_STEPS = 10_000
"""The longest running episode that a checkpoint can restore."""


def env_seed(seed: int, *keys: str | int) -> int:
    """A seed for an env. Many hand it to a generator that takes no more than 31 bits."""
    return derive_seed(seed, *keys) % 2**31


class Tally:
    """What the steps of an episode have given for one key of `info`."""

    __slots__ = ("count", "last", "max", "sum")

    def __init__(self) -> None:
        self.count, self.sum, self.last, self.max = 0, 0.0, math.nan, -math.inf

    def add(self, value: float) -> None:
        """Take in one step's value."""
        self.count, self.sum, self.last, self.max = (
            self.count + 1,
            self.sum + value,
            value,
            max(self.max, value),
        )

    @property
    def mean(self) -> float:
        """The mean over the steps that gave a value."""
        return self.sum / self.count


class Episode:
    """An episode's totals, and what it takes to replay it: `actions` is None when nothing is recorded."""

    __slots__ = ("actions", "info", "length", "rng", "total")

    def __init__(self, rng: RngState, record: bool) -> None:
        self.total, self.length = 0.0, 0
        self.info: dict[str, Tally] = {}
        self.rng = rng
        self.actions = bytearray() if record else None


class EnvPool(ABC):
    """Envs with the same spaces, stepped together. `make_envs` builds one.

    A collector writes actions on `board`, calls `send` and `wait`, reads the steps of the envs in `stepped`
    off the board, and hands those envs to `advance`. The pool resets an env whose episode ends.

    Attributes:
        can_step_subset: Whether `send` may leave out envs that are ready.
        can_pause: Whether `wait` can leave no step under way, as on-policy learning needs.
        has_workers: Whether envs go on stepping after `send` has returned.
        stepping: The envs whose step is under way.
        stepped: The envs whose step lies on the board, oldest first.
        resetting: The envs that do not have the first observation of their episode yet.
        started: The envs that have got it since the caller last emptied this list, other than by `advance`.
        owner: Whoever may carry on from the current observations. Any reset sets it to None.

    Args:
        observation_space: The space of one env.
        action_space: The space of one env.
        num_envs: How many envs there are.
        seed: What the first reset is seeded from. None takes a seed from the operating system.
        replay: Whether to record running episodes, so that a checkpoint can restore them.
    """

    can_step_subset = True
    can_pause = True
    has_workers = False
    board: Board

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        num_envs: int,
        *,
        seed: int | None = None,
        replay: bool = False,
    ) -> None:
        if not leaves(observation_space):
            raise UsageError(f"the observation space {observation_space} is empty")
        if isinstance(action_space, Dict | Tuple) or not leaves(action_space):
            raise UsageError(
                f"the action space {action_space} is nested; wrap the env so that it takes one "
                "Box, Discrete, MultiDiscrete or MultiBinary"
            )
        self.observation_space, self.action_space, self.num_envs = observation_space, action_space, num_envs
        self.seed, self.root_seed, self.replay = seed, resolve_seed(seed), replay
        self.ids = list(range(num_envs))
        self.seeds: list[int] = []
        self.episodes = [Episode(None, False) for _ in self.ids]
        self.stepping: set[int] = set()
        self.stepped: list[int] = []
        self.resetting: set[int] = set()
        self.started: list[int] = []
        self.masked: bool | None = None
        self.owner: object = None
        self.closed = False
        self._origins: dict[int, RngState] = {}
        self.board = self._make_board({})

    def reset(self, seed: int | None = None) -> Tree:
        """Start a new episode in every env, and return the observations, one row an env.

        Args:
            seed: What the envs' seeds are derived from. With None, the first reset uses the pool's seed,
                and later ones carry on with the envs' own generators.
        """
        self.begin_reset(seed)
        self.wait()
        return tree_map(np.copy, self.board.now.tree)

    def close(self) -> None:
        """Close the envs and end any worker processes. A second call does nothing."""
        if not self.closed:
            self.closed, self.owner = True, None
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_envs} x {self.observation_space} -> {self.action_space})"

    def begin_reset(
        self,
        seed: int | None = None,
        *,
        info: Mapping[str, Column] | None = None,
        origins: list[tuple[int, RngState]] | None = None,
    ) -> None:
        """Drop all steps under way and start resetting every env.

        Args:
            seed: As for `reset`.
            info: The info keys to put on the board from now on. By default there are none.
            origins: In place of `seed`, each env's own seed and the generator state to reset it from.
        """
        if self.closed:
            raise UsageError("the envs are closed")
        seed = None if seed is None else check_count("seed", seed, 0)
        self.owner = None
        self._settle()
        if dict(info or {}) != self.board.layout[3]:
            self.board = self._make_board(info or {})
        if origins is None and (seed is not None or self.masked is None):
            root = self.root_seed if seed is None else seed
            origins = [(env_seed(root, "env", i), None) for i in self.ids]
        if origins is not None:
            self.seeds = [own for own, _ in origins]
        self.stepping, self.stepped, self.resetting, self.started = set(), [], set(self.ids), []
        self._reset({i: origins[i] if origins else (None, None) for i in self.ids})

    def ready(self) -> list[int]:
        """The envs that wait for an action."""
        if not (self.stepping or self.stepped or self.resetting):
            return self.ids
        busy = self.stepping.union(self.stepped, self.resetting)
        return [i for i in self.ids if i not in busy]

    @abstractmethod
    def send(self, ids: list[int]) -> None:
        """Start a step of the ready envs `ids`, in ascending order, with their rows of `board.act`."""

    def wait(self, *, everything: bool = True) -> None:  # noqa: B027 (most pools finish a step in `send`)
        """Wait for all that is under way, or with `everything=False` for at least one result."""

    def check(self, ids: list[int]) -> None:
        """Refuse a NaN or an infinity in the steps of `ids`."""
        for i in ids:
            field = self.board.next.non_finite(i) if math.isfinite(self.board.rew[i]) else "rew"
            if field is not None:
                kind = "reward" if field == "rew" else "observation"
                raise DivergenceError(
                    f"env {i} returned a NaN or infinite {kind} ({field}) "
                    f"at step {self.episodes[i].length + 1} of its episode"
                ) from None

    def advance(self, ids: list[int]) -> list[tuple[int, Episode]]:
        """Move the stepped envs `ids` on to their next observation. Returns the episodes that ended."""
        board, ended = self.board, []
        moves = board.moves_with_mask if self.masked else board.moves
        if len(ids) == self.num_envs:
            for now, following in moves:
                now[...] = following
            self.stepped = []
        else:
            rows, done = np.array(ids, np.intp), set(ids)
            for now, following in moves:
                now[rows] = following.take(rows, 0)
            self.stepped = list(filterfalse(done.__contains__, self.stepped))
        if board.tallied:
            self._tally(ids)
        rew, terminated, truncated = board.outcome
        for i in ids:
            episode = self.episodes[i]
            episode.total += rew[i]
            episode.length += 1
            if terminated[i] or truncated[i]:
                ended.append((i, episode))
                if i not in self.resetting:
                    self._begin_episode(i)
            elif episode.actions is not None:
                episode.actions += board.act_bytes[i]
                if episode.length > MAX_REPLAY_STEPS:
                    episode.actions = None
        return ended

    def _tally(self, ids: list[int]) -> None:
        for key, array in self.board.tallied.items():
            values = array.tolist()
            for i in ids:
                if not math.isnan(values[i]):
                    info = self.episodes[i].info
                    (info.get(key) or info.setdefault(key, Tally())).add(values[i])

    def _begin_episode(self, i: int) -> None:
        board = self.board
        if field := board.first.non_finite(i):
            raise DivergenceError(
                f"env {i} returned a NaN or infinite observation ({field}) from reset, "
                "at step 0 of its episode"
            )
        masked = bool(board.masked[i])
        if self.masked not in (None, masked):
            raise UsageError(
                f"the reset of env {i} gave {'an' if masked else 'no'} info[{MASK!r}], unlike an earlier "
                "reset; either all give one or none does"
            )
        self.masked = masked
        for now, first in zip(board.now.arrays, board.first.arrays):
            now[i] = first[i]
        if masked:
            board.now.mask[i] = board.first.mask[i]
        self.episodes[i] = Episode(self._origins.pop(i, None), self.replay)

    def _land_steps(self, ids: list[int], origins: Mapping[int, RngState]) -> None:
        self.stepped += ids
        if origins:
            self._origins.update(origins)

    def _land_resets(self, origins: Mapping[int, RngState]) -> None:
        self._origins.update(origins)
        for i in origins:
            self._begin_episode(i)
            self.resetting.discard(i)
            self.started.append(i)

    def _make_board(self, info: Mapping[str, Column]) -> Board:
        return Board(self.observation_space, self.action_space, self.num_envs, info)

    def _settle(self) -> None:  # noqa: B027
        """Make sure that nothing is under way."""

    @abstractmethod
    def _reset(self, origins: Mapping[int, tuple[int | None, RngState]]) -> None:
        """Start resetting every env; each result goes to `_land_resets`."""

    @abstractmethod
    def _close(self) -> None: ...
