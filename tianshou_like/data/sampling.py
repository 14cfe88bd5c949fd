"""The kernels that choose rows, follow their links, and copy them out."""

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.core.tree import Array
from tianshou_like.data.memory import copy
from tianshou_like.data.ring import (
    ADDRESS,
    CACHE_SIZE,
    FILL,
    IN_MAIN,
    LATE,
    NEXT,
    NONE,
    OFFSET,
    PREV,
    SIZE,
    STORED,
    WIDTH,
    set_priority,
)

__all__ = ["copy_rows", "draw_by_priority", "draw_uniformly", "set_priorities", "sum_rewards", "trace_frames"]

MAX_PRIORITY = 1e30
"""Keeps the sum of all priorities finite."""


@kernel
def draw_uniformly(state: Array, envs: Array, uniform: Array, rows: Array) -> None:
    """Turn numbers in [0, 1) into `rows`, counting through the main ring and then each cache."""
    offset = state[IN_MAIN]
    for env in range(len(envs)):
        envs[env, OFFSET] = offset
        offset += envs[env, FILL]
    for i in range(len(rows)):
        row = min(int(uniform[i] * state[STORED]), state[STORED] - 1)
        if row >= state[IN_MAIN]:
            low, high = 0, len(envs)
            while high - low > 1:
                middle = (low + high) >> 1
                if envs[middle, OFFSET] <= row:
                    low = middle
                else:
                    high = middle
            row += state[SIZE] + low * state[CACHE_SIZE] - envs[low, OFFSET]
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
def set_priorities(tree: Array, rows: Array, priorities: Array) -> None:
    """Give `rows` their priorities, and new rows the largest seen."""
    for i in range(len(rows)):
        set_priority(tree, rows[i], priorities[i])
        tree[0] = max(tree[0], priorities[i])


@kernel
def sum_rewards(
    links: Array,
    rew: Array,
    terminated: Array,
    life_lost: Array,
    rows: Array,
    n_step: int,
    gamma: float,
    clip: float,
    sums: Array,
    discounts: Array,
) -> None:
    """Sum gamma ** k * rew over up to `n_step` linked steps, and advance `rows` to the last of them."""
    for i in range(len(rows)):
        row, total, discount = rows[i], 0.0, 1.0
        for k in range(n_step):
            total += discount * min(max(rew[row], -clip), clip)
            discount *= gamma
            if k == n_step - 1 or life_lost[row] or links[row, NEXT] == NONE:
                break
            row = links[row, NEXT]
        rows[i], sums[i] = row, total
        discounts[i] = 0.0 if terminated[row] | life_lost[row] else discount


@kernel
def copy_rows(columns: Array, rows: Array, last_rows: Array, block: Array) -> None:
    """Copy the rows of each column into `block`, starting each at a multiple of 64 bytes."""
    offset = 0
    for c in range(len(columns)):
        source, width, target = columns[c, ADDRESS], columns[c, WIDTH], np.int64(block.ctypes.data) + offset
        chosen = last_rows if columns[c, LATE] else rows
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
