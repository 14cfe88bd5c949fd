"""Sampling a batch from a Storage, and feeding its TD errors back as priorities."""

import math

import numpy as np
import numpy.typing as npt

from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.tree import Array
from tianshou_like.data import sampling, walking
from tianshou_like.data.batch import Batch
from tianshou_like.data.storage import Storage

__all__ = ["draw", "read", "read_relabelled", "update_priorities"]

_NO_FLAGS = np.zeros(0, bool)


def draw(storage: Storage, uniform: Array, beta: float | None) -> tuple[Array, dict[str, Array]]:
    """A row for each number in `uniform`, drawn by priority if there is a `beta`, and the extras for that.

    `storage` is not empty.
    """
    ring = storage.ring
    rows = np.empty(len(uniform), np.int64)
    if beta is None:
        sampling.draw_uniformly(ring.state, ring.envs, uniform, rows)
        return rows, {}
    weight = np.empty(len(rows), np.float32)
    sampling.draw_by_priority(ring.tree, uniform, beta, rows, weight)
    return rows, {"weight": weight, "row_index": rows, "row_serial": ring.serial.take(rows)}


def read(storage: Storage, rows: Array, n_step: int, gamma: float | None, clip: float | None) -> Batch:
    """`rows` as a sample."""
    batch = Batch()
    if gamma is None:
        batch.__dict__ = storage.gather(rows, rows)
        if clip is not None:
            batch.rew = batch.rew.clip(-clip, clip)
        return batch
    last_rows = rows.copy()
    sums = np.empty(len(rows), np.float32)
    discounts = np.empty(len(rows), np.float32)
    _sum_rewards(storage, last_rows, n_step, gamma, clip, sums, discounts)
    batch.__dict__ = storage.gather(rows, last_rows)
    batch.rew = sums
    batch.discount = discounts
    return batch


def read_relabelled(
    storage: Storage,
    rows: Array,
    n_step: int,
    gamma: float | None,
    clip: float | None,
    rew: Array,
    terminated: Array,
) -> Batch:
    """Like `read`, with a line of `rew` and `terminated` for the steps that each of the first rows sums."""
    count = len(rew)
    factor = 1.0 if gamma is None else gamma
    last_rows = rows.copy()
    sums = np.empty(len(rows), np.float32)
    discounts = np.empty(len(rows), np.float32)
    ends = np.empty(count, bool)
    life_lost = storage.named.get("life_lost", _NO_FLAGS)
    limit = math.inf if clip is None else clip
    walking.sum_given_rewards(
        storage.ring.links, rew, terminated, life_lost, last_rows, factor, limit, sums, discounts, ends
    )
    _sum_rewards(storage, last_rows[count:], n_step, factor, clip, sums[count:], discounts[count:])
    batch = Batch()
    batch.__dict__ = storage.gather(rows, last_rows)
    batch.rew = sums
    batch.terminated[:count] = ends
    if gamma is not None:
        batch.discount = discounts
    return batch


def _sum_rewards(
    storage: Storage,
    rows: Array,
    n_step: int,
    gamma: float,
    clip: float | None,
    sums: Array,
    discounts: Array,
) -> None:
    rew, terminated = storage.named["rew"], storage.named["terminated"]
    life_lost = storage.named.get("life_lost", terminated)
    if n_step > storage.capacity:  # no sum is longer, and the kernel counts in 64 bits
        n_step = storage.capacity
    limit = math.inf if clip is None else clip
    sampling.sum_rewards(
        storage.ring.links, rew, terminated, life_lost, rows, n_step, gamma, limit, sums, discounts
    )


def update_priorities(storage: Storage, batch: Batch, td_errors: npt.ArrayLike, alpha: float) -> None:
    """Set the priorities of those rows of `batch` that still lie where they were drawn."""
    ring, capacity = storage.ring, storage.capacity
    rows, errors = np.asarray(batch.row_index, np.int64), np.asarray(td_errors, np.float64)
    if rows.ndim != 1 or errors.shape not in (rows.shape, (len(rows), 1)):
        raise UsageError(f"td_errors has the shape {errors.shape}, expected {rows.shape}")
    inside = not len(rows) or 0 <= rows.min() <= rows.max() < capacity
    if not inside or np.shape(batch.row_serial) != rows.shape:
        raise UsageError("update_priorities got a batch that was not sampled from this buffer")
    if not np.isfinite(errors).all():
        raise DivergenceError("a TD error is NaN or infinite; no priority was changed")
    priorities = np.minimum((np.abs(errors.ravel()) + 1e-6) ** alpha, sampling.MAX_PRIORITY)
    # A row that its step has left keeps the serial number, but has no priority.
    unmoved = (ring.serial.take(rows) == batch.row_serial) & (ring.tree.take(capacity + rows) > 0)
    sampling.set_priorities(ring.tree, rows[unmoved], priorities[unmoved])
