"""What a pool keeps of its running episodes: their totals, and what it takes to replay them."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.jit import kernel
from tianshou_like.core.spaces import Array
from tianshou_like.envs.board import TALLIED, Board

MAX_REPLAY_STEPS = 10_000
"""The longest running episode that a checkpoint can restore."""

ENV, RETURN, LENGTH, MISSED, _TALLIES = range(5)
"""The columns of `Totals`. `MISSED` counts the steps of an episode from before the pool joined it."""

_SUMMARIES = ("last", "sum", "mean", "max")

Start = tuple[Mapping[str, Any] | None, int]
"""How an episode began: the state of the env's `np_random` just before the reset (None if that was given a
seed), and the number of resets since the one that was given a seed."""


class Origin(NamedTuple):
    """How to reset one env."""

    seed: int | None = None  # None carries on with the env's generator
    start: Start = (None, 0)  # with a seed, a later episode to go on to
    options: dict[str, Any] | None = None


@dataclass(slots=True, eq=False)
class Episode:
    """What it takes to replay a running episode. `actions` is None when they are not recorded."""

    start: Start = (None, 0)
    options: dict[str, Any] | None = None
    actions: bytearray | None = None


class Totals:
    """Adds up the steps on `board`, for the running episode of each env.

    Attributes:
        running: A row for each env. Its columns are `ENV`, `RETURN`, `LENGTH` and `MISSED`, and then the
            count, sum, last and largest of the values that each key of `board.tallied` has had.
    """

    def __init__(self, board: Board) -> None:
        self._columns = {key: _TALLIES + 4 * k for k, key in enumerate(board.tallied)}
        self.running = np.zeros((len(board.rew), _TALLIES + 4 * len(board.tallied)))
        self.running[:, ENV] = np.arange(len(board.rew))
        self._ended = np.empty_like(self.running)
        self._step = board.rew, board.terminated, board.truncated, board.tallied_values
        # Calling the kernel takes three times as long as adding one env's step through memoryviews.
        self._single: Any = (self.running[0].data, *board.outcome) if self.running.size == _TALLIES else None

    def add(self, rows: Array) -> Array | None:
        """Add the step of these envs. Returns the rows of the episodes that it ends, or None."""
        if self._single and len(rows):
            running, rew, terminated, truncated = self._single
            if not (terminated[0] or truncated[0]):
                running[RETURN] += rew[0]
                running[LENGTH] += 1
                return None
        n_ended = _add_steps(rows, *self._step, self.running, self._ended)
        return self._ended[:n_ended].copy() if n_ended else None

    def summary(self, episodes: Array, key: str, kind: str) -> Array:
        """The "last", "sum", "mean" or "max" of `info[key]` in each row of `episodes`; NaN if it has none."""
        count, total, last, largest = episodes[:, self._columns[key] :][:, :4].T
        values = {"last": last, "sum": total, "mean": total / np.maximum(count, 1), "max": largest}[kind]
        return np.where(count > 0, values, np.nan)

    def logged_info(self, episodes: Array, names: Iterable[str]) -> dict[str, Array]:
        """The `summary` for each name of `log_info`, with a warning if an episode has none."""
        info = {}
        for name in names:
            key, kind = _split(name)
            info[name] = self.summary(episodes, key, kind)
            if np.isnan(info[name]).any():
                warnings.warn(f"an episode gave no info[{key!r}], so its means leave it out", stacklevel=2)
        return info


@kernel
def _add_steps(
    rows: Array, rew: Array, terminated: Array, truncated: Array, values: Array, running: Array, ended: Array
) -> int:
    n_ended = 0
    for i in rows:
        running[i, RETURN] += rew[i]
        running[i, LENGTH] += 1
        for k in range(values.shape[1]):
            value, tally = values[i, k], running[i, _TALLIES + 4 * k :]
            if not math.isnan(value):
                tally[0] += 1
                tally[1] += value
                tally[2] = value
                tally[3] = value if tally[0] == 1 else max(tally[3], value)
        if terminated[i] or truncated[i]:
            for column in range(running.shape[1]):
                ended[n_ended, column] = running[i, column]
            running[i, RETURN:] = 0
            n_ended += 1
    return n_ended


def check_log_info(names: Any) -> tuple[str, ...]:
    """`names` without repeats, if each is a key of `info` or one such as "cost:sum"."""
    names = () if names is None else (names,) if isinstance(names, str) else names
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) and name for name in names)):
        raise UsageError(f"log_info must be a list of info keys, such as ['is_success'], got {names!r:.80}")
    for name in names:
        if _split(name)[1] not in _SUMMARIES:
            raise UsageError(f"log_info has {name!r}; after the colon comes one of {', '.join(_SUMMARIES)}")
    return tuple(dict.fromkeys(names))


def board_columns(names: Iterable[str]) -> dict[str, Column]:
    """What to ask a pool for, so that its episodes tally `names`."""
    return {TALLIED + _split(name)[0]: Column((), "float64") for name in names}


def _split(name: str) -> tuple[str, str]:
    key, colon, summary = name.rpartition(":")
    return (key, summary) if colon else (name, "last")
