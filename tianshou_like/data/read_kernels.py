"""The kernels that choose rows, follow their links along an episode, and copy them out.

A *span* is a block of neighbouring rows that are also consecutive steps. A cache is one span, and becomes
one in the main ring, or two where that wraps. So a move follows one link a span, and not one a step.
"""

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.core.spaces import Array
from tianshou_like.data import ring as r
from tianshou_like.data.ring import CACHE_SIZE, CURSOR, FILL, IN_MAIN, NEXT, NONE, PREV, SIZE, STORED, copy

# The columns of `spans`, which has a line for each row of the main ring.
FIRST, LAST = range(2)


@kernel
def draw_uniformly(state: Array, envs: Array, uniform: Array, rows: Array) -> None:
    """Turn numbers in [0, 1) into `rows`, counting through the main ring and then each cache."""
    offset = state[IN_MAIN]
    for env in range(len(envs)):
        envs[env, r.OFFSET] = offset
        offset += envs[env, FILL]
    for i in range(len(rows)):
        row = min(int(uniform[i] * state[STORED]), state[STORED] - 1)
        if row >= state[IN_MAIN]:
            env = int(np.searchsorted(envs[:, r.OFFSET], row, side="right")) - 1
            row += state[SIZE] + env * state[CACHE_SIZE] - envs[env, r.OFFSET]
        rows[i] = row


@kernel
def draw_by_priority(tree: Array, uniform: Array, beta: float, rows: Array, weight: Array) -> None:
    """Draw `rows` in proportion to priority p, with weights p ** -beta scaled to a largest of 1.

    Schaul et al. 2016, "Prioritized Experience Replay". `uniform` is used up as scratch space.
    """
    capacity = len(tree) // 2
    for i in range(len(rows)):
        rows[i] = 1
        uniform[i] *= tree[1]
    # All draws descend one level at a time, so that their cache misses overlap.
    reach = 1
    while reach < capacity:
        reach *= 2
        for i in range(len(rows)):
            if rows[i] < capacity:
                left = 2 * rows[i]
                # Rounding can leave a draw past the last priority; it must not enter an empty subtree.
                right = (uniform[i] >= tree[left]) & (tree[left + 1] > 0)
                uniform[i] -= tree[left] * right
                rows[i] = left + right
    lowest = np.inf
    for i in range(len(rows)):
        lowest = min(lowest, tree[rows[i]])
    for i in range(len(rows)):
        weight[i] = (lowest / tree[rows[i]]) ** beta
        rows[i] -= capacity


@kernel
def sum_rewards(
    links: Array,
    rew: Array,
    terminated: Array,
    life_lost: Array | None,
    rows: Array,
    n_step: int,
    gamma: float,
    clip: float,
    sums: Array,
    discounts: Array,
    outcomes: tuple[Array, Array, Array] | None,
) -> None:
    """Sum gamma ** k * rew over up to `n_step` linked steps, and advance `rows` to the last of them.

    `outcomes` replaces what is stored for the first rows. It holds a line of rewards and one of termination
    flags for each one's steps, and an array that is told whether each sum ends in termination.
    """
    for i in range(len(rows)):
        row, total, discount = rows[i], 0.0, 1.0
        for k in range(n_step):
            reward, is_terminal = rew[row], terminated[row]
            if outcomes is not None:
                new_rew, new_terminated, ends = outcomes
                if i < len(ends):
                    reward, is_terminal = new_rew[i, k], new_terminated[i, k]
                    ends[i] = is_terminal
            if life_lost is not None:
                is_terminal |= life_lost[row]
            total += discount * min(max(reward, -clip), clip)
            discount = 0.0 if is_terminal else discount * gamma
            if is_terminal or k == n_step - 1 or links[row, NEXT] == NONE:
                break
            row = links[row, NEXT]
        rows[i], sums[i], discounts[i] = row, total, discount


@kernel
def sum_column(links: Array, values: Array, rows: Array, last_rows: Array, gamma: float, sums: Array) -> None:
    """Add to `sums` gamma ** k * `values`, over the steps from each of `rows` to the one in `last_rows`."""
    for i in range(len(rows)):
        row, discount = rows[i], 1.0
        while row != NONE:
            for j in range(values.shape[1]):
                sums[i, j] += discount * values[row, j]
            discount *= gamma
            row = NONE if row == last_rows[i] else links[row, NEXT]


@kernel
def copy_rows(columns: Array, rows: Array, last_rows: Array, block: Array) -> None:
    """Copy the rows of each column into `block`, starting each at a multiple of 64 bytes."""
    offset = 0
    for c in range(len(columns)):
        source, width = columns[c, r.ADDRESS], columns[c, r.WIDTH]
        target = np.int64(block.ctypes.data) + offset
        chosen = last_rows if columns[c, r.LATE] else rows
        for i in range(len(chosen)):
            # A constant length compiles to one move instead of a call.
            if width == 1:
                copy(target + i, source + chosen[i], 1)
            elif width == 4:
                copy(target + 4 * i, source + 4 * chosen[i], 4)
            elif width == 8:
                copy(target + 8 * i, source + 8 * chosen[i], 8)
            elif width == 16:
                copy(target + 16 * i, source + 16 * chosen[i], 16)
            else:
                copy(target + width * i, source + width * chosen[i], width)
        offset += (width * len(chosen) + 63) & -64


@kernel
def trace_frames(links: Array, earlier: Array, newest: Array, stacks: Array) -> None:
    """Fill `stacks` with references to the frames up to `newest`, repeating an episode's first."""
    for i in range(len(newest)):
        frame = newest[i]
        for position in range(stacks.shape[1] - 1, -1, -1):
            stacks[i, position] = frame
            before = links[frame, PREV] if frame >= 0 else earlier[-2 - frame]
            if before != NONE:
                frame = before


@kernel
def find_newest(state: Array, envs: Array, serial: Array, count: int) -> Array:
    """The rows of those of the last `count` steps to be added that are still stored."""
    rows, found = np.empty(min(count, state[STORED]), np.int64), 0
    oldest = state[r.ADDED] - count
    for env in range(len(envs)):
        first = state[SIZE] + env * state[CACHE_SIZE]
        for row in range(first + envs[env, FILL] - 1, first - 1, -1):
            if serial[row] < oldest or found == len(rows):
                break
            rows[found], found = row, found + 1
    for back in range(1, state[IN_MAIN] + 1):
        if found == len(rows):
            break
        row = (state[CURSOR] - back) % state[SIZE]
        if serial[row] >= oldest:
            rows[found], found = row, found + 1
    return rows[:found]


@kernel
def are_stored(state: Array, envs: Array, rows: Array) -> bool:
    """Whether each of `rows` holds a step."""
    for row in rows:
        if not 0 <= row < state[IN_MAIN]:
            env, place = divmod(row - state[SIZE], state[CACHE_SIZE])
            if not (0 <= env < len(envs) and place < envs[env, FILL]):
                return False
    return True


@kernel
def move_rows(
    state: Array, envs: Array, links: Array, spans: Array, indexed: Array, rows: Array, steps: Array
) -> None:
    """Move `rows` by `steps`, or as far as their episodes are stored. `steps` becomes how far each moved."""
    _index_new_rows(state, links, spans, indexed)
    size, cache_size, cursor = state[SIZE], state[CACHE_SIZE], state[CURSOR]
    for i in range(len(rows)):
        row, left = rows[i], steps[i]
        while left != 0:
            if row < size:
                first, last = spans[row, FIRST], spans[row, LAST]
                if first < cursor <= row:  # the ring has since overwritten the start of this span
                    first = cursor
            else:
                env = (row - size) // cache_size
                first = size + env * cache_size
                last = first + envs[env, FILL] - 1
            within = min(max(left, first - row), last - row)
            row += within
            left -= within
            if left == 0:
                break
            neighbour = links[row, NEXT if left > 0 else PREV]
            if neighbour < 0:
                break
            row = neighbour
            left -= 1 if left > 0 else -1
        rows[i] = row
        steps[i] -= left


@kernel
def pick_rows(
    state: Array,
    envs: Array,
    links: Array,
    spans: Array,
    indexed: Array,
    rows: Array,
    uniform: Array,
    earlier: bool,
) -> None:
    """Move each of `rows` to a step from its own on, or with `earlier` to any step of its episode."""
    steps = np.full(len(rows), -state[STORED] if earlier else 0)
    move_rows(state, envs, links, spans, indexed, rows, steps)
    steps[:] = state[STORED]
    move_rows(state, envs, links, spans, indexed, rows.copy(), steps)
    for i in range(len(rows)):
        steps[i] = int(uniform[i] * (steps[i] + 1))
    move_rows(state, envs, links, spans, indexed, rows, steps)


@kernel
def fill_windows(links: Array, rows: Array, windows: Array) -> None:
    """Fill a line of `windows` with each of `rows` and its successors, repeating an episode's last."""
    for i in range(len(rows)):
        row = rows[i]
        windows[i, 0] = row
        for k in range(1, windows.shape[1]):
            if links[row, NEXT] >= 0:
                row = links[row, NEXT]
            windows[i, k] = row


@kernel
def _index_new_rows(state: Array, links: Array, spans: Array, indexed: Array) -> None:
    """Find the spans of the rows that have entered the main ring after the first `indexed[0]`."""
    # Cached rows that `clear` dropped count as having entered, which only repeats some work.
    entered = state[r.ADDED] - state[STORED] + state[IN_MAIN]
    count = min(entered - indexed[0], state[IN_MAIN])
    indexed[0] = entered
    stop = state[CURSOR]
    while count > 0:
        if stop == 0:
            stop = state[SIZE]
        first = stop - 1
        while first > max(stop - count, 0) and links[first - 1, NEXT] == first:
            first -= 1
        for row in range(first, stop):
            spans[row, FIRST] = first
            spans[row, LAST] = stop - 1
        count -= stop - first
        stop = first
