"""Sampling a batch from a Storage, and feeding its TD errors back as priorities."""

import math

import numpy as np
import numpy.typing as npt

from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.tree import Array
from tianshou_like.data import sampling
from tianshou_like.data.batch import Batch
from tianshou_like.data.storage import Storage

__all__ = ["sample", "update_priorities"]


def sample(
    storage: Storage, uniform: Array, n_step: int, gamma: float | None, beta: float | None, clip: float | None
) -> Batch:
    """A row for each number in `uniform`, drawn by priority if there is a `beta`. `storage` is not empty."""
    ring, batch_size = storage.ring, len(uniform)
    rows = np.empty(batch_size, np.int64)
    extras = {}
    if beta is None:
        sampling.draw_uniformly(ring.state, ring.envs, uniform, rows)
    else:
        weight = np.empty(batch_size, np.float32)
        sampling.draw_by_priority(ring.tree, uniform, beta, rows, weight)
        extras = {"weight": weight, "row_index": rows, "row_serial": ring.serial.take(rows)}
    last_rows = rows
    if gamma is not None:
        last_rows = rows.copy()
        sums = extras["rew"] = np.empty(batch_size, np.float32)
        discounts = extras["discount"] = np.empty(batch_size, np.float32)
        rew, terminated = storage.named["rew"], storage.named["terminated"]
        life_lost = storage.named.get("life_lost", terminated)
        if n_step > storage.capacity:  # no sum is longer, and the kernel counts in 64 bits
            n_step = storage.capacity
        limit = math.inf if clip is None else clip
        sampling.sum_rewards(
            ring.links, rew, terminated, life_lost, last_rows, n_step, gamma, limit, sums, discounts
        )
    elif clip is not None:
        extras["rew"] = storage.named["rew"].take(rows).clip(-clip, clip)
    batch = Batch()
    batch.__dict__ = storage.gather(rows, last_rows)
    batch.__dict__.update(extras)
    return batch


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
