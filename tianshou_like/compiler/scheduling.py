"""Deals instructions into tracks, and runs those on threads. Twin critics, for example, are independent.

A product that would run alone is split by rows. No sum changes its order, so the results are the same bits
on any number of tracks.
"""

import functools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from queue import SimpleQueue
from typing import Any

import numpy as np

from tianshou_like.compiler.code import Buffer, Instruction, View, scratch
from tianshou_like.core.spaces import Array
from tianshou_like.kernels import encoding as e
from tianshou_like.kernels import tracks
from tianshou_like.kernels.machine import FLIP_A, PIECE
from tianshou_like.kernels.matmul import FEW_COLUMNS, LARGE, scratch_size

# Times are rough nanoseconds. They decide only how well the work is shared.
LEAST_SAVING = 250_000  # for each further thread, which has to be woken
LEAST_PIECE = 20_000  # of a product
_HANDOVER = 5_000  # for a result to reach another core
_MOST_TRACKS = 8
_PER_ELEMENT = {e.MAP: 0.15, e.SUM_COLUMNS: 0.1, e.LAYER_NORM: 0.4, e.LAYER_NORM_BACKWARD: 0.5}

Locate = Callable[[Buffer], tuple[Hashable, int]]
"""Gives the memory that a buffer lies in, and its first byte there."""


def duration(instruction: Instruction) -> float:
    """How long it takes."""
    if instruction.opcode == e.MATMUL:
        m, k, n = instruction.sizes
        return 0.025 * m * k * n + 0.2 * (m * k + k * n + m * n)
    if instruction.opcode == e.STEP:
        return 0.25 * sum(view.size for view in instruction.outputs)
    return 50 + _PER_ELEMENT.get(instruction.opcode, 3) * max(view.size for view in instruction.operands)


def could_share(code: Sequence[Instruction]) -> bool:
    """Whether `code` is long enough for a second thread to be of any use."""
    return sum(map(duration, code)) > 2 * LEAST_SAVING


@dataclass(frozen=True)
class _Timetable:
    """Instructions in the order of their starts, in which one thread could run them too."""

    code: list[Instruction]
    track_of: list[int]
    starts: Array
    ends: Array


def deal(code: list[Instruction], threads: int) -> tuple[list[Instruction], list[int]]:
    """The instructions in their new order, and the track of each. There are as many tracks as pay."""
    best, time = (code, [0] * len(code)), sum(map(duration, code))
    for n_track in range(2, min(threads, _MOST_TRACKS) + 1):
        timetable = _simulate(code, n_track)
        timetable = _simulate(_split_lone_products(timetable, n_track), n_track)
        if timetable.ends.max() > time - LEAST_SAVING:
            break
        best, time = (timetable.code, timetable.track_of), timetable.ends.max()
    return best


def prerequisites(code: Sequence[Instruction], locate: Locate) -> list[set[int]]:
    """For each instruction, the earlier ones that must have ended before it starts.

    A failure must leave behind what it would on one thread. So nothing that may fail, or that writes to a
    lasting tensor, changes places with something that may fail.
    """
    accesses: dict[Hashable, list[tuple[int, int, int, bool]]] = defaultdict(list)
    for index, instruction in enumerate(code):
        for place, view in enumerate(instruction.operands):
            memory, start = locate(view.buffer)
            low, high = _span(view)
            accesses[memory].append((index, start + low, start + high, place < len(instruction.outputs)))
    earlier: list[set[int]] = [set() for _ in code]
    for rows in accesses.values():
        indices, lows, highs, writes = (np.array(column) for column in zip(*rows))
        for index, low, high, is_write in rows:
            clashes = (indices < index) & (lows < high) & (low < highs) & (writes | is_write)
            earlier[index].update(indices[clashes].tolist())

    fallible: list[int] = []  # the latest
    effects: list[int] = []  # since then
    for index, instruction in enumerate(code):
        if instruction.error:
            earlier[index].update(fallible, effects)
            fallible, effects = [index], []
        elif any(view.buffer.address is not None for view in instruction.outputs):
            earlier[index].update(fallible)
            effects.append(index)
    return earlier


def _unplaced(buffer: Buffer) -> tuple[Hashable, int]:
    """Two lasting tensors may share memory without sharing a buffer, so their addresses count."""
    return (buffer, 0) if buffer.address is None else (None, buffer.address)


def _span(view: View) -> tuple[int, int]:
    """The bytes of its buffer from its first element to the end of its last."""
    reach = sum((n - 1) * stride for n, stride in zip(view.shape, view.strides)) + 1 if view.size else 0
    return view.offset * view.buffer.dtype.itemsize, (view.offset + reach) * view.buffer.dtype.itemsize


def _simulate(code: list[Instruction], n_track: int) -> _Timetable:
    """Of the instructions that could start first, the one with the longest chain of work behind it goes."""
    earlier = prerequisites(code, _unplaced)
    durations = np.array([duration(instruction) for instruction in code])
    later: list[list[int]] = [[] for _ in code]
    chains = durations.copy()
    for index in reversed(range(len(code))):
        chains[index] += chains[later[index]].max(initial=0)
        for other in earlier[index]:
            later[other].append(index)
    missing = [len(indices) for indices in earlier]
    ready = [index for index, count in enumerate(missing) if not count]
    available = np.zeros((len(code), n_track))  # when each one's inputs are there, on each track
    free_at = np.zeros(n_track)
    order, track_of, ends = [], [], []
    while ready:
        starts = np.maximum(available[ready], free_at)
        is_soon = starts.min(1) <= starts.min() + 2 * _HANDOVER
        place = int(np.where(is_soon, chains[ready], -1).argmax())
        index, track = ready.pop(place), int(starts[place].argmin())
        free_at[track] = starts[place, track] + durations[index]
        order.append(index)
        track_of.append(track)
        ends.append(free_at[track])
        arrival = free_at[track] + _HANDOVER * (np.arange(n_track) != track)
        available[later[index]] = np.maximum(available[later[index]], arrival)
        for other in later[index]:
            missing[other] -= 1
            if not missing[other]:
                ready.append(other)
    return _Timetable([code[index] for index in order], track_of, ends - durations[order], np.array(ends))


def _split_lone_products(timetable: _Timetable, n_track: int) -> list[Instruction]:
    """Its instructions, with each large product in pieces if at least half of the tracks would be idle."""
    code = []
    for instruction, start, end in zip(timetable.code, timetable.starts, timetable.ends):
        overlaps = (np.minimum(timetable.ends, end) - np.maximum(timetable.starts, start)).clip(min=0)
        busy_tracks = round(overlaps.sum() / (end - start))
        code += _pieces(instruction, n_track // busy_tracks)
    return code


def _pieces(product: Instruction, most: int) -> list[Instruction]:
    """Products that each compute some of the rows, or else the instruction as it is."""
    if product.opcode != e.MATMUL or product.variant & FLIP_A:
        return [product]
    m, k, n = product.sizes
    count = min(most, m // LARGE, int(duration(product) // LEAST_PIECE))
    if count < 2 or n <= FEW_COLUMNS:
        return [product]
    out, _, a, b, bias = product.operands
    pieces = []
    for first, last in pairwise(m * i // count for i in range(count + 1)):
        rows = last - first
        own_out = replace(out, offset=out.offset + first * n).reshape(rows * n)
        own_a = replace(a, offset=a.offset + first * k).reshape(rows * k)
        outputs = [own_out, scratch([scratch_size(rows, k, False)])]
        pieces.append(
            Instruction(e.MATMUL, outputs, [own_a, b, bias, a], product.variant | PIECE, (rows, k, n))
        )
    return pieces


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
    """The inbox of the thread that follows `track`. It sleeps between replays. A fork needs its own."""
    inbox: SimpleQueue[Any] = SimpleQueue()

    def serve() -> None:
        while True:
            tracks.assist(*inbox.get(), track)

    threading.Thread(target=serve, name=f"tianshou_like track {track}", daemon=True).start()
    return inbox
