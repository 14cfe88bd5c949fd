"""Where each env of a pool stands: waiting for an action, stepping, stepped, resetting or idle."""

import math
from collections.abc import Mapping
from itertools import filterfalse
from typing import Any

import numpy as np

from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.envs.board import MASK, Board
from tianshou_like.envs.episode import MAX_REPLAY_STEPS, Episode, Start, Tally

__all__ = ["Stages"]


class Stages:
    """The half of an `EnvPool` that follows each env through its episodes.

    Attributes:
        stepping: The envs whose step is under way.
        stepped: The envs whose step lies on the board, oldest first.
        resetting: The envs that do not have the first observation of their episode yet.
        idle: The envs that have no episode, and get none before the next reset.
        started: The envs that have got it since the caller last emptied this list, other than by `advance`.

    Args:
        num_envs: How many envs there are.
        replay: Whether to record running episodes.
    """

    board: Board

    def __init__(self, num_envs: int, *, replay: bool) -> None:
        self.num_envs = num_envs
        self.replay = replay
        self.ids = list(range(num_envs))
        self.episodes = [Episode(None, False) for _ in self.ids]
        self.stepping: set[int] = set()
        self.stepped: list[int] = []
        self.resetting: set[int] = set()
        self.idle: set[int] = set()
        self.started: list[int] = []
        self.masked: bool | None = None
        self._unseeded: set[int] = set()  # the envs that have yet to begin an episode from their seed
        self._starts: dict[int, Start] = {}
        self._options: dict[int, dict[str, Any] | None] = {}  # of the resets under way

    def ready(self) -> list[int]:
        """The envs that wait for an action."""
        if not (self.stepping or self.stepped or self.resetting or self.idle):
            return self.ids
        busy = self.stepping.union(self.stepped, self.resetting, self.idle)
        return [i for i in self.ids if i not in busy]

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
                if board.is_last_episode[i]:
                    self.idle.add(i)
                elif i not in self.resetting:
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
        self.episodes[i] = Episode(self._starts.pop(i, None), self.replay)

    def _land_steps(self, ids: list[int], starts: Mapping[int, Start]) -> None:
        self.stepped += ids
        if starts:
            self._starts.update(starts)

    def _land_resets(self, ids: list[int], starts: Mapping[int, Start]) -> None:
        self._starts.update(starts)
        for i in ids:
            self._begin_episode(i)
            self.episodes[i].options = self._options.pop(i, None)
            self._unseeded.discard(i)
            self.resetting.discard(i)
            self.started.append(i)
