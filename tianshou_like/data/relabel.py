"""Giving stored steps new rewards."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Array
from tianshou_like.data.batch import Batch
from tianshou_like.data.layout import Field
from tianshou_like.data.storage import Storage
from tianshou_like.data.validation import as_numbers, cast

__all__ = ["set_rewards"]

_REWARD = Field(("rew",), (), np.dtype(np.float32))


def set_rewards(storage: Storage, rewards: Any, batch_size: int) -> None:
    """Write `rewards`, or what that function returns for the steps, once all of them have been checked."""
    rows = storage.rows()
    if callable(rewards):
        values = _compute(storage, rows, rewards, batch_size)
    else:
        values = _checked(rewards, 0, len(rows))
    storage.named["rew"][rows] = values


def _compute(storage: Storage, rows: Array, function: Callable[[Batch], Any], batch_size: int) -> Array:
    values = np.empty(len(rows), np.float32)
    cursors = storage.ring.state.copy()
    for start in range(0, len(rows), batch_size):
        chunk = rows[start : start + batch_size]
        batch = Batch(**storage.gather(chunk, chunk), last=storage.is_last(chunk))
        values[start : start + len(chunk)] = _checked(function(batch), start, len(chunk))
        if not np.array_equal(storage.ring.state, cursors):
            raise UsageError("the function given to relabel_rewards must not change the buffer")
    return values


def _checked(rewards: Any, start: int, count: int) -> Array:
    """The rewards of `count` rows from `start` on, as they are stored."""

    def locate(row: int) -> str:
        return f"row {start + row} of transitions()"

    if rewards is None:
        raise UsageError("relabel_rewards got None for rewards; a function must return them")
    array = as_numbers(_REWARD, rewards, locate)
    if array.shape not in ((count,), (count, 1)):
        raise UsageError(
            f"relabel_rewards needs one reward for each of {count} rows, got the shape {array.shape}"
        )
    return cast(_REWARD, array.reshape(count), locate)
