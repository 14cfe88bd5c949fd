"""Carrying stored steps over to another size, number of envs, or pair of spaces."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import leaves
from tianshou_like.core.tree import Array
from tianshou_like.data.layout import Field
from tianshou_like.data.storage import Storage

__all__ = ["check_contents", "copy_newest"]

_CHUNK_BYTES = 2**23
_ONE_NUMBER = {(), (1,)}  # other libraries write one number a step in either shape


def copy_newest(source: Storage, target: Storage) -> None:
    """Add to the empty `target` the newest rows of `source` that its ring holds, and cut every episode."""
    if source.frame_stack != target.frame_stack:
        raise UsageError(
            f"the steps were stored with frame_stack={source.frame_stack}, "
            f"which cannot change to {target.frame_stack}"
        )
    rows = source.rows()
    serial = source.ring.serial[rows]
    if len(rows) > target.size:
        rows = rows[serial >= np.partition(serial, -target.size)[-target.size]]
    # Whole episodes go in one after another, so that envs can share an id; the oldest go in first.
    last = source.is_last(rows)
    episode_end = source.ring.serial[rows[last]][np.cumsum(last) - last]
    order = episode_end.argsort(kind="stable")
    rows, last = rows[order], last[order]

    step = max(1, _CHUNK_BYTES // (target.frame_stack * target.row_bytes))
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step]
        values = source.layout.flatten(source.gather(chunk, chunk), source.num_envs)
        stored = {field.path: (field, value) for field, value in zip(source.layout.fields, values)}
        columns = []
        for field in target.layout.fields:
            if field.path in stored:
                columns.append(_reshaped(*stored[field.path], field.shape))
            else:
                columns.append(np.full((len(chunk), *field.shape), field.filler, field.dtype))
        given = target.layout.nest(columns)
        given["env_id"] %= target.num_envs
        target.add({**given, "last": last[start : start + step]})


def _reshaped(field: Field, values: Array, shape: tuple[int, ...]) -> Array:
    """`values` with rows of `shape`, if that only adds or drops the axis of a single number."""
    if {field.shape, shape} != _ONE_NUMBER:
        return values
    return values[..., 0] if field.shape else values[..., None]


def check_contents(storage: Storage, observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Refuse spaces that differ from the stored steps in keys or shapes, or lack their discrete values."""
    rows = storage.rows()
    for root, space in (("obs", observation_space), ("act", action_space)):
        stored = {field.name: field.shape for field in storage.layout.fields if field.path[0] == root}
        wanted = {leaf.name(root): leaf.shape for leaf in leaves(space)}
        if stored.keys() != wanted.keys() or any(
            shape != wanted[name] and {shape, wanted[name]} != _ONE_NUMBER for name, shape in stored.items()
        ):
            raise UsageError(f"the stored steps have the shapes {stored}, but {space} has {wanted}")
        for leaf in leaves(space):
            if isinstance(leaf.space, Discrete | MultiDiscrete):
                count = leaf.space.n if isinstance(leaf.space, Discrete) else leaf.space.nvec
                low, high = leaf.space.start, leaf.space.start + count - 1
            elif isinstance(leaf.space, MultiBinary):
                low, high = 0, 1
            else:
                continue
            values = storage.named[leaf.name(root)][rows]
            outside = values[(values < low) | (values > high)]
            if len(outside):
                raise UsageError(f"the stored {leaf.name(root)} holds {outside[0]}, outside {leaf.space}")
