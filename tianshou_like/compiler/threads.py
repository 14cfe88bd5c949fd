"""The threads that help with large replays. Between two replays they sleep."""

import functools
import os
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from tianshou_like.kernels import tracks


class Tracks:
    """A table of instructions as `kernels.tracks` runs it.

    Args:
        addresses: Where each instruction starts, and where the last one ends.
        track_of: Each instruction's track.
        earlier: For each, the instructions that must have ended before it starts.
    """

    def __init__(
        self, addresses: Sequence[int], track_of: Sequence[int], earlier: Sequence[set[int]]
    ) -> None:
        tracks.link()
        counts = np.bincount(track_of)
        rows = np.argsort(track_of, kind="stable").argsort()
        self._tasks = np.zeros((len(rows), tracks.NEEDS + len(counts)), np.int64)
        self._tasks[rows, tracks.START] = addresses[:-1]
        self._tasks[rows, tracks.END] = addresses[1:]
        for index, indices in enumerate(earlier):
            for other in sorted(indices):
                self._tasks[rows[index], tracks.NEEDS + track_of[other]] = rows[other] + 1
        self._fresh = np.zeros((len(counts), tracks.STATE_WIDTH), np.int64)
        self._fresh[:, tracks.LAST] = counts.cumsum()
        self._fresh[:, tracks.CURSOR] = 2 * (counts.cumsum() - counts)
        # With no track left, this only compiles, which a helper should not be found doing at exit.
        tracks.assist(self._tasks, np.zeros_like(self._fresh), 0)

    def run(self) -> int:
        """Run all instructions. Returns the address of one that failed, or 0."""
        state = self._fresh.copy()  # a helper that wakes too late then finds only a run that is over
        for track in range(1, len(state)):
            _helper(os.getpid(), track).put((self._tasks, state))
        return tracks.lead(self._tasks, state)


@functools.cache
def _helper(process: int, track: int) -> SimpleQueue[Any]:
    """The inbox of the thread that follows `track`. A forked process needs threads of its own."""
    inbox: SimpleQueue[Any] = SimpleQueue()

    def serve() -> None:
        while True:
            tracks.assist(*inbox.get(), track)

    threading.Thread(target=serve, name=f"tianshou_like track {track}", daemon=True).start()
    return inbox
