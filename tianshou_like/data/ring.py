"""The kernels that write, move and overwrite rows, and the bookkeeping that they share.

Rows 0 to size - 1 are the main ring, and each env's cache follows. Everything relies on two invariants: an
env's rows enter and leave the ring in time order, and the newest row of a running episode is in its cache.

Where each frame is stored once, the `obs_next` arrays are a side table of the frames that no row holds:
final observations, and the history of rows whose predecessors are gone. A *reference* names a frame:
a row if it is 0 or more, nothing if it is NONE, and the side table's slot `-2 - reference` otherwise.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tianshou_like.core.jit import kernel
from tianshou_like.core.spaces import Array

NONE = -1
MAX_PRIORITY = 1e30  # keeps the sum of all priorities finite

# A kernel is compiled anew for each integer type that it is passed, so links and addresses are widened.
_int64: Any = np.int64

# The first columns of every layout. The observation's leaves start at OBS, and those of obs_next follow.
ENV_ID, TERMINATED, TRUNCATED, OBS = 0, 1, 2, 5

# Ring.columns. LATE marks what follows a step, which an n-step sample takes from its last one.
ADDRESS, WIDTH, LATE = range(3)
# Ring.state. FRAME_LEAVES counts the observation's leaves where there is a side table, and is 0 otherwise.
# RESERVE is the most slots that one row, or one cut, can take from the side table.
SIZE, CACHE_SIZE, STACK, FRAME_LEAVES, RESERVE, CURSOR, IN_MAIN, STORED, ADDED, FIRST_FREE, N_FREE = range(11)
# Ring.envs. TAIL refers to the running episode's newest frame. OFFSET is scratch space for sampling.
FILL, TAIL, STEPS, OFFSET = range(4)
# Ring.links. PREV is a reference and NEXT a row. FINAL, present with a side table, refers to the row's
# next observation wherever that is not the observation of row NEXT.
PREV, NEXT, FINAL = range(3)
# A plan has a line for each column, saying where it lies in the packed input, and one more for `last`.
START, STRIDE, DEPTH, ITEMSIZE, NARROW, MUST_BE_FINITE = range(6)


class Ring(NamedTuple):
    """All that a kernel needs to know about a buffer.

    Args:
        columns: int64 (columns, 3): where each array lies, and its bytes a row.
        state: int64: sizes and cursors.
        envs: int64 (num_envs, 4): each env's cursors.
        links: int32 (rows, 2 or 3): each row's neighbours.
        serial: int64 (rows,): how many steps were added before each row's, which identifies it when it moves.
        tree: float64 (2 * rows,), or empty without priorities. Node i is the sum of nodes 2i and 2i + 1,
            the second half holds the rows' priorities, and entry 0 the one that new rows get.
        earlier: int32 (slots,): a reference to the frame before each slot's, or to the next free slot.
    """

    columns: Array
    state: Array
    envs: Array
    links: Array
    serial: Array
    tree: Array
    earlier: Array


# Raw memory access, so that one compiled kernel serves columns of every dtype and shape.
@intrinsic
def copy(typing: Any, target: Any, source: Any, nbytes: Any) -> Any:
    """`copy(target, source, nbytes)` copies between two addresses whose ranges do not overlap."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def load(typing: Any, address: Any, dtype: Any) -> Any:
    """`load(address, np.float32)` reads one number. The address need not be aligned."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = ir.PointerType(context.get_value_type(signature.return_type))
        return builder.load(builder.inttoptr(args[0], pointer), align=1)

    return dtype.instance_type(types.int64, dtype), emit


@intrinsic
def store(typing: Any, address: Any, value: Any) -> Any:
    """`store(address, value)` writes one number in the type that it has."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], ir.PointerType(args[1].type)), align=1)

    return types.void(types.int64, value), emit


@kernel
def add_rows(
    packed: bytes,
    plan: Array,
    first: int,
    n: int,
    columns: Array,
    state: Array,
    envs: Array,
    links: Array,
    serial: Array,
    tree: Array,
    earlier: Array,
) -> int:
    """Store rows `first` to `n - 1` of `packed`, and return the row that it stopped at.

    It stops early when the side table must grow, and returns -1 with nothing written for bad input.
    The Ring comes unpacked because numba takes longer to recognise a named tuple than to add a row.
    """
    base = _int64(np.frombuffer(packed, np.uint8).ctypes.data)
    ring = Ring(columns, state, envs, links, serial, tree, earlier)
    if first == 0 and not _acceptable(plan, base, n, len(envs)):
        return -1
    leaves = state[FRAME_LEAVES]
    for i in range(first, n):
        if leaves and state[N_FREE] < state[RESERVE]:
            return i
        env = load(base + plan[ENV_ID, START] + 8 * i, np.int64)
        if envs[env, FILL] == state[CACHE_SIZE]:
            _spill(ring, env)
        row = state[SIZE] + env * state[CACHE_SIZE] + envs[env, FILL]
        previous = envs[env, TAIL]
        final = _take_slot(state, earlier) if leaves else NONE
        for c in range(len(columns)):
            target = -2 - final if OBS + leaves <= c < OBS + 2 * leaves else row
            source = base + plan[c, START] + plan[c, STRIDE] * ((i + 1) * plan[c, DEPTH] - 1)
            _put(columns[c, ADDRESS] + target * columns[c, WIDTH], source, plan[c, STRIDE], plan[c, NARROW])
        if leaves:
            links[row, FINAL] = final
            if previous >= 0:
                _drop_repeated_final(ring, previous, row)
            elif previous == NONE and plan[OBS, DEPTH] > 1:
                previous = _keep_given_history(ring, plan, base, i)
        links[row, PREV], links[row, NEXT] = previous, NONE
        if previous >= 0:
            links[previous, NEXT] = row
        serial[row] = state[ADDED]
        if len(tree):
            set_priority(tree, row, tree[0])
        state[ADDED] += 1
        state[STORED] += 1
        envs[env, FILL] += 1
        envs[env, STEPS] += 1
        envs[env, TAIL] = row
        ends = load(base + plan[TERMINATED, START] + i, np.uint8) != 0
        ends |= load(base + plan[TRUNCATED, START] + i, np.uint8) != 0
        if ends or (plan[-1, STRIDE] and load(base + plan[-1, START] + i, np.uint8)):
            _spill(ring, env)
            envs[env, TAIL] = NONE
    return n


@kernel
def cut_episodes(ring: Ring, env_ids: Array) -> None:
    """End the running episodes of these envs."""
    for env in env_ids:
        _spill(ring, env)
        _release(ring.state, ring.earlier, ring.envs[env, TAIL])
        ring.envs[env, TAIL] = NONE


@kernel
def link_rows(ring: Ring, rows: Array, env_id: Array, ends: Array) -> None:
    """Link rows that were read from a file, and come in time order for each env."""
    for i in range(len(rows)):
        row, previous = rows[i], ring.envs[env_id[i], TAIL]
        ring.links[row, PREV], ring.links[row, NEXT] = previous, NONE
        if previous >= 0:
            ring.links[previous, NEXT] = row
        ring.envs[env_id[i], TAIL] = NONE if ends[i] else row


@kernel
def set_priority(tree: Array, row: int, priority: float) -> None:
    """Sums are recomputed, not adjusted, so they never drift and follow from the rows' priorities alone."""
    node = len(tree) // 2 + row
    tree[node] = priority
    while node > 1:
        node >>= 1
        tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel
def set_priorities(tree: Array, rows: Array, priorities: Array) -> None:
    """Give `rows` their priorities, and new rows the largest seen."""
    for i in range(len(rows)):
        set_priority(tree, rows[i], priorities[i])
        tree[0] = max(tree[0], priorities[i])


@kernel
def _acceptable(plan: Array, base: int, n: int, num_envs: int) -> bool:
    """Whether every env id is in range, and every number that must be finite is so once stored."""
    good = True
    for i in range(n):
        good &= 0 <= load(base + plan[ENV_ID, START] + 8 * i, np.int64) < num_envs
    for c in range(len(plan)):
        if plan[c, MUST_BE_FINITE]:
            start, nbytes = base + plan[c, START], n * plan[c, STRIDE] * plan[c, DEPTH]
            if plan[c, ITEMSIZE] == 4:
                for i in range(nbytes // 4):
                    good &= abs(load(start + 4 * i, np.float32)) < np.inf
            elif plan[c, NARROW]:
                for i in range(nbytes // 8):
                    good &= bool(abs(np.float32(load(start + 8 * i, np.float64))) < np.inf)
            else:
                for i in range(nbytes // 8):
                    good &= abs(load(start + 8 * i, np.float64)) < np.inf
    return good


@kernel
def _put(target: int, source: int, nbytes: int, narrow: int) -> None:
    """Copy `nbytes` of input, from float64 to float32 if `narrow`."""
    if narrow:
        for i in range(nbytes // 8):
            store(target + 4 * i, np.float32(load(source + 8 * i, np.float64)))
    else:
        copy(target, source, nbytes)


@kernel
def _spill(ring: Ring, env: int) -> None:
    """Move an env's cache to the main ring: every column in one slice, or more where the ring wraps."""
    columns, state, envs, links, serial, tree, _ = ring
    leaves = state[FRAME_LEAVES]
    source = state[SIZE] + env * state[CACHE_SIZE]
    while envs[env, FILL]:
        target = state[CURSOR]
        n = min(envs[env, FILL], state[SIZE] - target)
        for row in range(target, min(target + n, state[IN_MAIN])):
            state[STORED] -= 1
            if leaves:
                _evict_frames(ring, row)
            elif links[row, NEXT] >= 0:
                links[links[row, NEXT], PREV] = NONE
        for c in range(len(columns)):
            if not OBS + leaves <= c < OBS + 2 * leaves:
                address, width = columns[c, ADDRESS], columns[c, WIDTH]
                copy(address + target * width, address + source * width, n * width)
        for i in range(n):
            old, new = source + i, target + i
            serial[new] = serial[old]
            for link in range(links.shape[1]):
                links[new, link] = links[old, link]
            if links[new, PREV] >= 0:
                links[links[new, PREV], NEXT] = new
            if links[new, NEXT] >= 0:
                links[links[new, NEXT], PREV] = new
            if len(tree):
                set_priority(tree, new, tree[len(tree) // 2 + old])
                set_priority(tree, old, 0.0)
        source += n
        envs[env, FILL] -= n
        envs[env, TAIL] = target + n - 1
        state[IN_MAIN] = max(state[IN_MAIN], target + n)
        state[CURSOR] = (target + n) % state[SIZE]


@kernel
def _evict_frames(ring: Ring, row: int) -> None:
    """Free the slots of a row that is about to be overwritten, and hand its successor the history."""
    columns, state, _, links, _, _, earlier = ring
    _release(state, earlier, _int64(links[row, FINAL]))
    survivor, unused = links[row, NEXT], _int64(links[row, PREV])
    if survivor >= 0 and state[STACK] == 1:
        links[survivor, PREV] = NONE
    elif survivor >= 0:
        frame = _take_slot(state, earlier)
        for c in range(OBS, OBS + state[FRAME_LEAVES]):
            side, width = columns[c + state[FRAME_LEAVES], ADDRESS], columns[c, WIDTH]
            copy(side + (-2 - frame) * width, columns[c, ADDRESS] + row * width, width)
        links[survivor, PREV], earlier[-2 - frame] = frame, unused
        for _depth in range(state[STACK] - 2):
            if earlier[-2 - frame] != NONE:
                frame = earlier[-2 - frame]
        unused = earlier[-2 - frame]
        earlier[-2 - frame] = NONE
    _release(state, earlier, unused)


@kernel
def _drop_repeated_final(ring: Ring, previous: int, row: int) -> None:
    """Free the next observation of `previous` if, as is usual, `row` now holds the same frame."""
    columns, leaves, final = ring.columns, ring.state[FRAME_LEAVES], _int64(ring.links[previous, FINAL])
    for c in range(OBS, OBS + leaves):
        side, width = columns[c + leaves, ADDRESS], columns[c, WIDTH]
        if not _same(side + (-2 - final) * width, columns[c, ADDRESS] + row * width, width):
            return
    _release(ring.state, ring.earlier, final)
    ring.links[previous, FINAL] = NONE


@kernel
def _keep_given_history(ring: Ring, plan: Array, base: int, i: int) -> int:
    """Store the older frames of the stack in input row `i`, less its padding, and refer to the newest."""
    leaves, depth, history = ring.state[FRAME_LEAVES], plan[OBS, DEPTH], _int64(NONE)
    for position in range(i * depth, (i + 1) * depth - 1):
        padding = history == NONE
        for c in range(OBS, OBS + leaves):
            source = base + plan[c, START] + position * plan[c, STRIDE]
            padding &= _same(source, source + plan[c, STRIDE], plan[c, STRIDE])
        if not padding:
            frame = _take_slot(ring.state, ring.earlier)
            ring.earlier[-2 - frame], history = history, frame
            for c in range(OBS, OBS + leaves):
                target = ring.columns[c + leaves, ADDRESS] + (-2 - frame) * ring.columns[c, WIDTH]
                source = base + plan[c, START] + position * plan[c, STRIDE]
                _put(target, source, plan[c, STRIDE], plan[c, NARROW])
    return history


@kernel
def _same(first: int, second: int, nbytes: int) -> bool:
    same = True
    for i in range(nbytes):
        same &= load(first + i, np.uint8) == load(second + i, np.uint8)
    return same


@kernel
def _take_slot(state: Array, earlier: Array) -> int:
    frame = state[FIRST_FREE]
    state[FIRST_FREE] = earlier[-2 - frame]
    state[N_FREE] -= 1
    earlier[-2 - frame] = NONE
    return frame


@kernel
def _release(state: Array, earlier: Array, frame: int) -> None:
    """Free the slot that `frame` refers to, if any, and those before it."""
    while frame < NONE:
        following = earlier[-2 - frame]
        earlier[-2 - frame] = state[FIRST_FREE]
        state[FIRST_FREE] = frame
        state[N_FREE] += 1
        frame = following


def reset_slots(ring: Ring, used: int) -> None:
    """Free every slot but the first `used`, which each hold a frame with none before it."""
    ring.state[FIRST_FREE] = NONE
    ring.state[N_FREE] = 0
    ring.earlier[:used] = NONE
    free_slots(ring, used)


def free_slots(ring: Ring, start: int) -> None:
    """Put the slots from `start` on at the head of the free list."""
    slots = np.arange(start, len(ring.earlier))
    if len(slots):
        ring.earlier[slots] = np.append(-2 - slots[1:], ring.state[FIRST_FREE])
        ring.state[FIRST_FREE] = -2 - start
        ring.state[N_FREE] += len(slots)


def chain_slots(ring: Ring, start: int, count: int) -> Array:
    """Join the slots from `start` into `count` histories, and refer to the newest frame of each."""
    if not count:
        return np.zeros(0, np.int64)
    slots = start + np.arange(count * (ring.state[STACK] - 1)).reshape(count, -1)
    ring.earlier[slots[:, 1:]] = -2 - slots[:, :-1]
    return -2 - slots[:, -1]
