"""The kernels that move along an episode, for samplers.

A *span* is a block of neighbouring rows that are also consecutive steps. A cache is one span, and becomes
one in the main ring, or two where that wraps. So a move follows one link a span, and not one a step.
"""

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.core.tree import Array
from tianshou_like.data.ring import ADDED, CACHE_SIZE, CURSOR, FILL, IN_MAIN, NEXT, PREV, SIZE, STORED

__all__ = ["are_stored", "fill_windows", "move_rows", "pick_rows", "sum_given_rewards"]

# The columns of `spans`, which has a line for each row of the main ring.
FIRST, LAST = range(2)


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
def sum_given_rewards(
    links: Array,
    rew: Array,
    terminated: Array,
    life_lost: Array,
    rows: Array,
    gamma: float,
    clip: float,
    sums: Array,
    discounts: Array,
    ends: Array,
) -> None:
    """Like `sum_rewards`, with a line of `rew` and `terminated` for the window of each of the first rows.

    `life_lost` is empty if the buffer has no such column. `ends` says whether each sum ends in termination.
    """
    for i in range(len(rew)):
        row, total, discount = rows[i], 0.0, 1.0
        for k in range(rew.shape[1]):
            total += discount * min(max(rew[i, k], -clip), clip)
            discount *= gamma
            ends[i] = terminated[i, k]
            if terminated[i, k] or (len(life_lost) > 0 and life_lost[row]):
                discount = 0.0
                break
            if k == rew.shape[1] - 1 or links[row, NEXT] < 0:
                break
            row = links[row, NEXT]
        rows[i] = row
        sums[i] = total
        discounts[i] = discount


@kernel
def _index_new_rows(state: Array, links: Array, spans: Array, indexed: Array) -> None:
    """Find the spans of the rows that have entered the main ring after the first `indexed[0]`."""
    # Cached rows that `clear` dropped count as having entered, which only repeats some work.
    entered = state[ADDED] - state[STORED] + state[IN_MAIN]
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
