"""Laying out the slots of the side table that `ring` describes, before kernels take and release them."""

import numpy as np

from tianshou_like.core.tree import Array
from tianshou_like.data import ring as r

__all__ = ["chain", "free_from", "reset"]


def reset(ring: r.Ring, used: int) -> None:
    """Free every slot but the first `used`, which each hold a frame with none before it."""
    ring.state[r.FIRST_FREE] = r.NONE
    ring.state[r.N_FREE] = 0
    ring.earlier[:used] = r.NONE
    free_from(ring, used)


def free_from(ring: r.Ring, start: int) -> None:
    """Put the slots from `start` on at the head of the free list."""
    slots = np.arange(start, len(ring.earlier))
    if len(slots):
        ring.earlier[slots] = np.append(-2 - slots[1:], ring.state[r.FIRST_FREE])
        ring.state[r.FIRST_FREE] = -2 - start
        ring.state[r.N_FREE] += len(slots)


def chain(ring: r.Ring, start: int, count: int) -> Array:
    """Join the slots from `start` into `count` histories, and refer to the newest frame of each."""
    if not count:
        return np.zeros(0, np.int64)
    slots = start + np.arange(count * (ring.state[r.STACK] - 1)).reshape(count, -1)
    ring.earlier[slots[:, 1:]] = -2 - slots[:, :-1]
    return -2 - slots[:, -1]
