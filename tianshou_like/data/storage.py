"""The one owner of a buffer's arrays, and the only code that hands their addresses to kernels.

Ctrl-C can arrive between any two lines of Python, but not inside a kernel. So a change is either one call
of a kernel, or is prepared on the side and takes effect in one assignment.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from typing import Any

import numpy as np

from tianshou_like.core.errors import UsageError, check_memory
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.data import read_kernels
from tianshou_like.data import ring as r
from tianshou_like.data.batch import Batch
from tianshou_like.data.layout import Field, Layout, cast, convert, plan_for, shapes_agree

_AT_LAST_STEP = ("obs_next", "terminated", "truncated", "mask_next", "life_lost")
_CHUNK_BYTES = 2**20
_MOST_PLANNED_ROWS = 1024
_SMALL_BATCH_BYTES = 2**20
_shape_and_dtype = attrgetter("shape", "dtype")


class Storage:
    """One array per field, each the main ring followed by the caches.

    The keywords are settings of `CachedReplayBuffer`. Without `store_obs_next`, the `obs_next` arrays are the
    side table that `ring` describes.
    """

    layout: Layout
    arrays: list[Array]
    named: dict[str, Array]
    ring: r.Ring
    row_bytes: int
    _record: tuple[int, Any]  # the latest small batch's length, and the record dtype that lays it out
    _plans: dict[int, tuple[Any, Array]]
    _kernel_checks_all: bool
    _summed: list[Field]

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
        self.spaces_inferred = False  # from an imported file's arrays; binding then replaces them
        self.action_scale_unknown = False  # whether actions may be in [-1, 1], and not as the env took them
        self._check_fits(layout, reserve, prioritized)
        ring = r.Ring(
            columns=np.zeros((0, 3), np.int64),
            state=np.array([size, cache_size, frame_stack, self.frame_leaves, reserve, *[0] * 6], np.int64),
            envs=np.zeros((num_envs, 4), np.int64),
            links=np.zeros((self.capacity, 2 if store_obs_next else 3), np.int32),
            serial=np.zeros(self.capacity, np.int64),
            tree=np.zeros(2 * self.capacity if prioritized else 0),
            earlier=np.zeros(reserve, np.int32),
        )
        ring.envs[:, r.TAIL] = r.NONE
        ring.tree[:1] = 1.0
        r.reset_slots(ring, 0)
        self._adopt(
            layout, [self._allocate(i, field, reserve) for i, field in enumerate(layout.fields)], ring
        )

    def __len__(self) -> int:
        return self.ring.state.item(r.STORED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy's arrays lie at other addresses.
        vars(self).update(state)
        self._adopt(self.layout, self.arrays, self.ring)

    def add(self, given: dict[str, Tree], starts: Array | None = None) -> None:
        """Check the fields of a batch, and store its rows. `starts` marks those that continue no episode."""
        values = self.layout.flatten(given, self.num_envs)
        if starts is None and self._kernel_checks_all and self._write(values):
            return
        arrays = convert(self.layout.fields, values, self.frame_stack, self.ring.envs[:, r.STEPS])
        if starts is not None:
            self.cut_before(arrays[r.ENV_ID], starts)
        self.write(arrays)

    def cut_before(self, env_id: Array, starts: Array) -> None:
        """End the episode of each env whose first row in a batch is one of the `starts`."""
        env_ids, first_rows = np.unique(env_id, return_index=True)
        self.cut(env_ids[starts[first_rows]])

    def write(self, arrays: Sequence[Array]) -> None:
        """Store rows that have been through `convert`."""
        written = self._write(arrays)
        assert written, "the kernel refused rows that passed every check"

    def _write(self, values: Sequence[Any]) -> bool:
        try:
            n = len(values[r.ENV_ID])
            form = list(map(_shape_and_dtype, values))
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
            self._reserve_slots()
            done = r.add_rows(packed, plan, done, n, *self.ring)
        return done == n

    def cut(self, env_ids: Array) -> None:
        """End the running episodes of these envs."""
        self._reserve_slots()
        r.cut_episodes(self.ring, env_ids)

    def clear(self) -> None:
        """Drop every row, keeping only the frames that running episodes need for their next stacks."""
        state, envs, tree = self.ring.state.copy(), self.ring.envs.copy(), np.zeros(len(self.ring.tree))
        tails = self.ring.envs[:, r.TAIL]
        state[[r.CURSOR, r.IN_MAIN, r.STORED]] = 0
        envs[:, r.FILL] = 0
        envs[:, r.TAIL] = r.NONE
        tree[:1] = 1.0
        ring = self.ring._replace(state=state, envs=envs, tree=tree)
        if not self.frame_leaves:
            self.ring = ring
            return
        depth = self.frame_stack - 1
        running = np.flatnonzero((tails != r.NONE) & (depth > 0))
        used = len(running) * depth
        ring, arrays = self._with_empty_side(ring, used)
        for column, frames in zip(self.side, self.frames(self.trace(tails[running], depth))):
            arrays[column][:used] = frames.reshape(used, *frames.shape[2:])
        envs[running, r.TAIL] = r.chain_slots(ring, 0, len(running))
        self._adopt(self.layout, arrays, ring)

    def change_layout(self, layout: Layout) -> None:
        """Add the columns that are new in `layout`, and convert those whose dtype or shape differs."""
        slots = len(self.ring.earlier)
        self._check_fits(layout, slots, bool(len(self.ring.tree)))
        old = {field.path: array for field, array in zip(self.layout.fields, self.arrays)}
        arrays = []
        for i, field in enumerate(layout.fields):
            array = old.get(field.path)
            if array is None:
                array = self._allocate(i, field, slots)
                array[self.rows()] = field.filler
            elif not shapes_agree(array.shape[1:], field.shape):
                raise UsageError(
                    f"{field.name} is stored with the shape {array.shape[1:]}, not {field.shape}"
                )
            elif array.dtype != field.dtype:
                rows = np.arange(slots) if i in self.side else self.rows()
                stored = cast(field, array[rows], lambda row: "a stored step")
                array = self._allocate(i, field, slots)
                array[rows] = stored.reshape(len(rows), *field.shape)
            arrays.append(array.reshape(len(array), *field.shape))
        self._adopt(layout, arrays, self.ring)

    def keep_priorities(self) -> None:
        """Keep a sum tree from now on. If there was none, every row starts with the same priority."""
        if not len(self.ring.tree):
            self._check_fits(self.layout, len(self.ring.earlier), prioritized=True)
            tree = np.zeros(2 * self.capacity)
            tree[0] = 1.0
            r.set_priorities(tree, self.rows(), np.ones(len(self)))
            self.ring = self.ring._replace(tree=tree)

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

    def is_last(self, rows: Array) -> Array:
        """Whether each of `rows` has no successor."""
        return self.ring.links[rows, r.NEXT] == r.NONE

    def newest_rewards(self, count: int) -> Batch:
        """As `CachedReplayBuffer.newest_rewards`."""
        ring = self.ring
        rows = read_kernels.find_newest(
            ring.state, ring.envs, ring.serial, min(count, ring.state.item(r.ADDED))
        )
        rows = rows[ring.serial[rows].argsort()]
        env_id = self.arrays[r.ENV_ID][rows]
        ended = self.is_last(rows) & (rows != ring.envs[env_id, r.TAIL])
        return Batch(rew=self.named["rew"][rows], env_id=env_id, ended=ended)

    @cached_property
    def span_index(self) -> tuple[Array, Array]:
        """The `spans` and `indexed` that `move_rows` keeps. Allocated only if a sampler asks."""
        return np.zeros((self.size, 2), np.int32), np.zeros(1, np.int64)

    def take(self, column: int, rows: Array) -> Array:
        """Copy out one field of `rows`. Of a frame stack, that is the newest frame."""
        if column not in self.side:
            return self.arrays[column].take(rows, 0)
        return self.frames(self._next_frames(rows), [column])[0]

    def draw(self, uniform: Array, beta: float | None) -> tuple[Array, dict[str, Array]]:
        """A row for each number in `uniform`, and its extras if it is drawn by priority, with a `beta`."""
        ring = self.ring
        rows = np.empty(len(uniform), np.int64)
        if beta is None:
            read_kernels.draw_uniformly(ring.state, ring.envs, uniform, rows)
            return rows, {}
        weight = np.empty(len(rows), np.float32)
        read_kernels.draw_by_priority(ring.tree, uniform, beta, rows, weight)
        return rows, {"weight": weight, "row_index": rows, "row_serial": ring.serial.take(rows)}

    def read(
        self,
        rows: Array,
        n_step: int,
        gamma: float | None,
        clip: float | None,
        outcomes: tuple[Array, Array, Array] | None = None,
    ) -> dict[str, Tree]:
        """The fields of `rows` as a sample, with n-step sums. `sum_rewards` describes `outcomes`."""
        if gamma is None and clip is None and outcomes is None:
            return self.gather(rows, rows)
        named, last_rows = self.named, rows.copy()
        sums, discounts = np.empty(len(rows), np.float32), np.empty(len(rows), np.float32)
        read_kernels.sum_rewards(
            self.ring.links,
            named["rew"],
            named["terminated"],
            named.get("life_lost"),
            last_rows,
            n_step if n_step < self.capacity else self.capacity,  # the kernel counts in 64 bits
            1.0 if gamma is None else gamma,
            math.inf if clip is None else clip,
            sums,
            discounts,
            outcomes,
        )
        fields = self.gather(rows, last_rows)
        fields["rew"] = sums
        if gamma is not None:
            fields["discount"] = discounts
            for field in self._summed:
                holder = fields["info"] if field.path[0] == "info" else fields
                holder[str(field.path[-1])] = self._sum(field, rows, last_rows, gamma)
        return fields

    def _sum(self, field: Field, rows: Array, last_rows: Array, gamma: float) -> Array:
        values = self.named[field.name].reshape(self.capacity, -1)
        sums = np.zeros((len(rows), values.shape[1]))
        read_kernels.sum_column(self.ring.links, values, rows, last_rows, gamma, sums)
        if np.isnan(sums).any():
            raise UsageError(
                f"the summed column {field.name} is NaN in a sampled step. A policy's extras are NaN where "
                "the action was random: set start_steps=0, or have the env put the value in its info"
            )
        return sums.astype(field.dtype).reshape(len(rows), *field.shape)

    def steps(self, rows: Array) -> Batch:
        """Copy out `rows` as they are stored, with the extra `last` where one has no successor."""
        return Batch(**self.gather(rows, rows), last=self.is_last(rows))

    def chunks(self, rows: Array) -> Iterator[Array]:
        """`rows` in parts that take little memory once they are copied out."""
        step = max(1, _CHUNK_BYTES // (self.frame_stack * self.row_bytes))
        return (rows[start : start + step] for start in range(0, len(rows), step))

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
        following = self._next_frames(last_rows)
        if self.frame_stack > 1:
            following = np.column_stack([self.trace(last_rows, self.frame_stack - 1), following])
            rows = self.trace(rows, self.frame_stack)
        values[r.OBS : r.OBS] = self.frames(rows) + self.frames(following)
        return self.layout.nest(values)

    def _next_frames(self, rows: Array) -> Array:
        """References to the next observations of `rows`, where each frame is stored once."""
        links = self.ring.links.take(rows, 0)
        return np.where(links[..., r.FINAL] == r.NONE, links[..., r.NEXT], links[..., r.FINAL])

    def _gather_small(self, rows: Array, last_rows: Array) -> Sequence[Array]:
        """One allocation and one kernel call for all fields: a call costs as much as a small copy."""
        n, record = self._record
        if n != len(rows):
            n, fields = len(rows), self.layout.fields
            *offsets, end = accumulate(((n * field.nbytes + 63) & -64 for field in fields), initial=0)
            names, formats = [x.name for x in fields], [(x.dtype, (n, *x.shape)) for x in fields]
            record = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": end})
            self._record = n, record
        block = np.empty(record.itemsize, np.uint8)
        read_kernels.copy_rows(self.ring.columns, rows, last_rows, block)
        return np.ndarray((), record, block).item()  # a view of each field

    def trace(self, newest: Array, depth: int) -> Array:
        """References to the `depth` frames that end with each of the references `newest`."""
        stacks = np.empty((len(newest), depth), np.int64)
        read_kernels.trace_frames(
            self.ring.links, self.ring.earlier, newest.astype(np.int64, copy=False), stacks
        )
        return stacks

    def frames(self, references: Array, columns: Iterable[int] = ()) -> list[Array]:
        """Copy out frames: an array for each of these `columns` of the side table, or by default for all."""
        aside = np.nonzero(references < 0)
        slots = -2 - references[aside]
        leaves = []
        for column in columns or self.side:
            frames = self.arrays[column - self.frame_leaves].take(references, 0, mode="clip")
            if len(slots):
                frames[aside] = self.arrays[column].take(slots, 0)
            leaves.append(frames)
        return leaves

    def reset_side(self, used: int) -> None:
        """Empty the side table, but for the first `used` slots, which the caller will fill."""
        ring, arrays = self._with_empty_side(self.ring, used)
        self._adopt(self.layout, arrays, ring)

    def _with_empty_side(self, ring: r.Ring, used: int) -> tuple[r.Ring, list[Array]]:
        slots = max(len(ring.earlier), used + ring.state.item(r.RESERVE))
        ring = ring._replace(state=ring.state.copy(), earlier=np.zeros(slots, np.int32))
        r.reset_slots(ring, used)
        return ring, self._with_new_side(slots)

    def _with_new_side(self, slots: int) -> list[Array]:
        arrays = list(self.arrays)
        for column in self.side:
            arrays[column] = self._allocate(column, self.layout.fields[column], slots)
        return arrays

    def _reserve_slots(self) -> None:
        """Grow the side table until as many slots are free as a kernel may take."""
        missing = self.ring.state.item(r.RESERVE) - self.ring.state.item(r.N_FREE)
        if missing > 0:
            before = len(self.ring.earlier)
            slots = before + max(missing, before // 2)
            ring = self.ring._replace(state=self.ring.state.copy(), earlier=np.zeros(slots, np.int32))
            ring.earlier[:before] = self.ring.earlier
            r.free_slots(ring, before)
            arrays = self._with_new_side(slots)
            for column in self.side:
                arrays[column][:before] = self.arrays[column]
            self._adopt(self.layout, arrays, ring)

    def _allocate(self, column: int, field: Field, slots: int) -> Array:
        # The system commits zeroed pages only as they are written, so an empty buffer costs next to nothing.
        return np.zeros((slots if column in self.side else self.capacity, *field.shape), field.dtype)

    def _adopt(self, layout: Layout, arrays: list[Array], ring: r.Ring) -> None:
        """Switch to these arrays, and to all that follows from them, in one step."""
        fields = layout.fields
        columns = [
            (array.ctypes.data, field.nbytes, field.path[0] in _AT_LAST_STEP)
            for array, field in zip(arrays, fields)
        ]
        floats = [field.dtype for field in fields if field.must_be_finite and field.dtype.kind == "f"]
        vars(self).update(
            layout=layout,
            arrays=arrays,
            named={field.name: array for field, array in zip(fields, arrays)},
            ring=ring._replace(columns=np.array(columns, np.int64)),
            row_bytes=sum(field.nbytes for field in fields),
            _record=(-1, None),
            _plans={},
            _summed=[field for field in fields if field.summed],
            _kernel_checks_all=all(dtype in (np.float32, np.float64) for dtype in floats),
        )

    def _check_fits(self, layout: Layout, slots: int, prioritized: bool) -> None:
        rows = [slots if i in self.side else self.capacity for i in range(len(layout.fields))]
        nbytes = sum(n * field.nbytes for n, field in zip(rows, layout.fields))
        nbytes += self.capacity * (32 if prioritized else 16) + 32 * self.num_envs
        check_memory(
            f"a buffer with size={self.size:,} and {self.capacity - self.size:,} cached rows", nbytes
        )
        if max(self.capacity, slots) >= 2**31 - 1:
            raise UsageError(f"a buffer holds fewer than 2**31 rows, caches included; got {self.capacity:,}")
