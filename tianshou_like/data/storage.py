"""The one owner of a buffer's arrays, and the only code that hands their addresses to kernels."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.hdf5 import check_memory
from tianshou_like.core.tree import Array, Tree
from tianshou_like.data import ring as r
from tianshou_like.data.layout import Field, Layout
from tianshou_like.data.sampling import copy_rows, trace_frames
from tianshou_like.data.validation import cast, convert, plan_for

__all__ = ["Storage"]

_AT_LAST_STEP = ("obs_next", "terminated", "truncated", "mask_next", "life_lost")
_MOST_PLANNED_ROWS = 1024
_SMALL_BATCH_BYTES = 2**20


class Storage:
    """One array per field, each the main ring followed by the caches.

    Args:
        layout: The fields.
        size: The rows of the main ring.
        num_envs: The number of caches.
        cache_size: The rows of each cache.
        prioritized: Whether to keep a sum tree.
        store_obs_next: If False, the `obs_next` arrays are the side table that `ring` describes.
        frame_stack: The frames of one observation.
    """

    _record: tuple[int, Any]  # the latest small batch's length, and the record dtype that lays it out

    def __init__(
        self,
        layout: Layout,
        *,
        size: int,
        num_envs: int,
        cache_size: int,
        prioritized: bool,
        store_obs_next: bool,
        frame_stack: int,
    ) -> None:
        self.size, self.num_envs, self.cache_size, self.frame_stack = size, num_envs, cache_size, frame_stack
        self.capacity = size + num_envs * cache_size
        self.frame_leaves = 0 if store_obs_next else layout.obs_leaves
        self.side = range(r.OBS + self.frame_leaves, r.OBS + 2 * self.frame_leaves)
        # An env's oldest row may gain a history, and the row being added needs a history and a final frame.
        reserve = 0 if store_obs_next else (num_envs + 1) * frame_stack + 1
        self._check_fits(layout, reserve, prioritized)
        self.ring = r.Ring(
            columns=np.zeros((0, 3), np.int64),
            state=np.array([size, cache_size, frame_stack, self.frame_leaves, reserve, *[0] * 6], np.int64),
            envs=np.zeros((num_envs, 4), np.int64),
            links=np.zeros((self.capacity, 2 if store_obs_next else 3), np.int32),
            serial=np.zeros(self.capacity, np.int64),
            tree=np.zeros(2 * self.capacity if prioritized else 0),
            earlier=np.zeros(reserve, np.int32),
        )
        self.ring.envs[:, r.TAIL] = r.NONE
        self.ring.tree[:1] = 1.0
        self._adopt(layout, [self._allocate(i, field) for i, field in enumerate(layout.fields)])
        self.reset_side(0)

    def __len__(self) -> int:
        return self.ring.state.item(r.STORED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy's arrays lie at other addresses.
        self.__dict__ = state
        self._adopt(self.layout, self.arrays)

    def add(self, given: dict[str, Tree]) -> None:
        """Check the fields of a batch, and then store its rows."""
        values = self.layout.flatten(given, self.num_envs)
        if not (self._kernel_checks_all and self._write(values)):
            arrays = convert(self.layout.fields, values, self.frame_stack, self.ring.envs[:, r.STEPS])
            written = self._write(arrays)
            assert written, "the kernel refused rows that passed every check"

    def _write(self, values: Sequence[Any]) -> bool:
        try:
            n = len(values[r.ENV_ID])
            form = [value.shape for value in values], [value.dtype for value in values]
            packed = b"".join(values)
        except (AttributeError, TypeError, ValueError):  # not all are contiguous arrays of numbers
            return False
        known, plan = self._plans.get(n, (None, None))
        if plan is None or form != known:
            plan = plan_for(self.layout.fields, values, self.frame_stack)
            if plan is None:
                return False
            if n <= _MOST_PLANNED_ROWS:
                self._plans[n] = form, plan
        done = r.add_rows(packed, plan, 0, n, *self.ring)
        while 0 <= done < n:
            self._reserve_slots(0)
            done = r.add_rows(packed, plan, done, n, *self.ring)
        return done == n

    def cut(self, env_ids: Array) -> None:
        """End the running episodes of these envs."""
        self._reserve_slots(0)
        r.cut_episodes(self.ring, env_ids)

    def clear(self) -> None:
        """Drop every row, keeping only the frames that running episodes need for their next stacks."""
        state, envs, tree = self.ring.state, self.ring.envs, self.ring.tree
        running = np.flatnonzero((envs[:, r.TAIL] != r.NONE) & (self.frame_stack > 1))
        history = self.frames(self.trace(envs[running, r.TAIL], self.frame_stack - 1)) if len(running) else []
        state[r.CURSOR] = state[r.IN_MAIN] = state[r.STORED] = 0
        envs[:, r.FILL], envs[:, r.TAIL] = 0, r.NONE
        tree[:1], tree[1:] = 1.0, 0.0
        if self.frame_leaves:
            used = len(running) * (self.frame_stack - 1)
            self.reset_side(used)
            for column, frames in zip(self.side, history):
                self.arrays[column][:used] = frames.reshape(used, *frames.shape[2:])
            envs[running, r.TAIL] = self.chain_slots(0, len(running))

    def change_layout(self, layout: Layout) -> None:
        """Add the columns that are new in `layout`, and convert those whose dtype differs."""
        self._check_fits(layout, len(self.ring.earlier), bool(len(self.ring.tree)))
        old = {field.path: array for field, array in zip(self.layout.fields, self.arrays)}
        arrays = []
        for i, field in enumerate(layout.fields):
            array = old.get(field.path)
            if array is None:
                array = self._allocate(i, field)
                array[self.rows()] = field.filler
            elif array.dtype != field.dtype:
                rows = np.arange(len(array)) if i in self.side else self.rows()
                stored, array = array[rows], self._allocate(i, field)
                array[rows] = cast(field, stored, lambda row: "a stored step")
            arrays.append(array)
        self._adopt(layout, arrays)

    def main_spans(self) -> list[range]:
        """The rows in use in the main ring, oldest first."""
        cursor = self.ring.state.item(r.CURSOR)
        return [range(cursor, self.ring.state.item(r.IN_MAIN)), range(cursor)]

    def cached_rows(self) -> Array:
        """The rows in use in the caches, by env and then time."""
        fill = self.ring.envs[:, r.FILL]
        shift = self.size + np.arange(self.num_envs) * self.cache_size - (np.cumsum(fill) - fill)
        return np.repeat(shift, fill) + np.arange(fill.sum())

    def rows(self) -> Array:
        """Every row in use, by env and then time."""
        main = [np.arange(span.start, span.stop) for span in self.main_spans()]
        rows = np.concatenate([*main, self.cached_rows()])
        if self.num_envs == 1:
            return rows
        # NumPy sorts 16-bit integers by radix, in linear time.
        env_id = self.arrays[r.ENV_ID].take(rows).astype(np.min_scalar_type(self.num_envs))
        return rows.take(env_id.argsort(kind="stable"))

    def gather(self, rows: Array, last_rows: Array) -> dict[str, Tree]:
        """Copy out the fields of `rows`, with what follows a step taken from `last_rows`."""
        if not self.frame_leaves and len(rows) * self.row_bytes <= _SMALL_BATCH_BYTES:
            return self.layout.nest(self._gather_small(rows, last_rows))
        values = [
            array.take(last_rows if late else rows, 0)
            for column, (array, late) in enumerate(zip(self.arrays, self.ring.columns[:, r.LATE].tolist()))
            if not r.OBS <= column < self.side.stop
        ]
        if not self.frame_leaves:
            return self.layout.nest(values)
        links = self.ring.links.take(last_rows, 0)
        following = np.where(links[:, r.FINAL] == r.NONE, links[:, r.NEXT], links[:, r.FINAL])
        if self.frame_stack > 1:
            following = np.column_stack([self.trace(last_rows, self.frame_stack - 1), following])
            rows = self.trace(rows, self.frame_stack)
        values[r.OBS : r.OBS] = self.frames(rows) + self.frames(following)
        return self.layout.nest(values)

    def _gather_small(self, rows: Array, last_rows: Array) -> list[Array]:
        """One allocation and one kernel call for all fields: here a call costs as much as the copying."""
        n, record = self._record
        if n != len(rows):
            n, fields = len(rows), self.layout.fields
            *offsets, end = accumulate(((n * field.nbytes + 63) & -64 for field in fields), initial=0)
            names, formats = [x.name for x in fields], [(x.dtype, (n, *x.shape)) for x in fields]
            record = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": end})
            self._record = n, record
        block = np.empty(record.itemsize, np.uint8)
        copy_rows(self.ring.columns, rows, last_rows, block)
        views: Any = np.ndarray((), record, block)
        return [views[name] for name in self.named]

    def trace(self, newest: Array, depth: int) -> Array:
        """References to the `depth` frames that end with each of the references `newest`."""
        stacks = np.empty((len(newest), depth), np.int64)
        trace_frames(self.ring.links, self.ring.earlier, newest.astype(np.int64, copy=False), stacks)
        return stacks

    def frames(self, references: Array) -> list[Array]:
        """Copy out frames: an array for each leaf of the observation."""
        aside = np.nonzero(references < 0)
        slots = -2 - references[aside]
        leaves = []
        for column in self.side:
            frames = self.arrays[column - self.frame_leaves].take(references, 0, mode="clip")
            if len(slots):
                frames[aside] = self.arrays[column].take(slots, 0)
            leaves.append(frames)
        return leaves

    def reset_side(self, used: int) -> None:
        """Empty the side table, but for the first `used` slots, which the caller will fill."""
        self.ring.state[[r.FIRST_FREE, r.N_FREE]] = r.NONE, len(self.ring.earlier)
        self._reserve_slots(used)
        self.ring.state[[r.FIRST_FREE, r.N_FREE]] = r.NONE, 0
        self.ring.earlier[:used] = r.NONE
        self._free_slots(used)

    def chain_slots(self, start: int, count: int) -> Array:
        """Join the slots from `start` into `count` histories, and refer to the newest frame of each."""
        if not count:
            return np.zeros(0, np.int64)
        slots = start + np.arange(count * (self.frame_stack - 1)).reshape(count, -1)
        self.ring.earlier[slots[:, 1:]] = -2 - slots[:, :-1]
        return -2 - slots[:, -1]

    def _reserve_slots(self, count: int) -> None:
        """Grow the side table until `count` slots are free on top of those that a kernel may take."""
        missing = count + self.ring.state.item(r.RESERVE) - self.ring.state.item(r.N_FREE)
        if missing > 0:
            before = len(self.ring.earlier)

            def grown(array: Array) -> Array:
                larger = np.zeros((before + max(missing, before // 2), *array.shape[1:]), array.dtype)
                larger[:before] = array
                return larger

            arrays = [grown(array) if i in self.side else array for i, array in enumerate(self.arrays)]
            self.ring = self.ring._replace(earlier=grown(self.ring.earlier))
            self._adopt(self.layout, arrays)
            self._free_slots(before)

    def _free_slots(self, start: int) -> None:
        state, slots = self.ring.state, np.arange(start, len(self.ring.earlier))
        if len(slots):
            self.ring.earlier[slots] = np.append(-2 - slots[1:], state[r.FIRST_FREE])
            state[r.FIRST_FREE] = -2 - start
            state[r.N_FREE] += len(slots)

    def _allocate(self, column: int, field: Field) -> Array:
        # The system commits zeroed pages only as they are written, so an empty buffer costs next to nothing.
        rows = len(self.ring.earlier) if column in self.side else self.capacity
        return np.zeros((rows, *field.shape), field.dtype)

    def _adopt(self, layout: Layout, arrays: list[Array]) -> None:
        columns = [
            (array.ctypes.data, field.nbytes, field.path[0] in _AT_LAST_STEP)
            for array, field in zip(arrays, layout.fields)
        ]
        ring = self.ring._replace(columns=np.array(columns, np.int64))
        self.layout, self.arrays, self.ring = layout, arrays, ring  # together, or addresses could dangle
        self.named = {field.name: array for field, array in zip(layout.fields, arrays)}
        self.row_bytes = sum(field.nbytes for field in layout.fields)
        self._record = -1, None
        self._plans: dict[int, tuple[Any, Array]] = {}
        floats = [field.dtype for field in layout.fields if field.must_be_finite and field.dtype.kind == "f"]
        self._kernel_checks_all = all(dtype in (np.float32, np.float64) for dtype in floats)

    def _check_fits(self, layout: Layout, slots: int, prioritized: bool) -> None:
        rows = [slots if i in self.side else self.capacity for i in range(len(layout.fields))]
        nbytes = sum(n * field.nbytes for n, field in zip(rows, layout.fields))
        nbytes += self.capacity * (32 if prioritized else 16) + 32 * self.num_envs
        try:
            check_memory(f"a buffer of {self.capacity:,} rows", nbytes)
        except FileFormatError as error:
            raise UsageError(f"{error}; lower its size") from None
        if max(self.capacity, slots) >= 2**31 - 1:
            raise UsageError(f"a buffer holds fewer than 2**31 rows, caches included; got {self.capacity:,}")
