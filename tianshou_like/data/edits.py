"""Changing stored steps: their rewards and priorities, or the size and spaces of the buffer around them."""

from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary

from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.spaces import Array, Tree, leaves
from tianshou_like.data import ring as r
from tianshou_like.data.batch import Batch
from tianshou_like.data.layout import Field, as_numbers, cast, convert, shapes_agree
from tianshou_like.data.storage import Storage

_REWARD = Field(("rew",), (), np.dtype(np.float32))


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
    priorities = np.minimum((np.abs(errors.ravel()) + 1e-6) ** alpha, r.MAX_PRIORITY)
    # A row that its step has left keeps the serial number, but has no priority.
    unmoved = (ring.serial.take(rows) == batch.row_serial) & (ring.tree.take(capacity + rows) > 0)
    r.set_priorities(ring.tree, rows[unmoved], priorities[unmoved])


def set_rewards(storage: Storage, rewards: Any, batch_size: int) -> None:
    """Write `rewards`, or what that function returns for the steps, once all of them have been checked."""
    rows, cursors = storage.rows(), storage.ring.state.copy()
    if not callable(rewards):
        storage.named["rew"][rows] = _checked_rewards(rewards, 0, len(rows))
        return
    values = np.empty(len(rows), np.float32)
    for start in range(0, len(rows), batch_size):
        chunk = rows[start : start + batch_size]
        computed = rewards(storage.steps(chunk))
        values[start : start + len(chunk)] = _checked_rewards(computed, start, len(chunk))
        if not np.array_equal(storage.ring.state, cursors):
            raise UsageError("the function given to relabel_rewards must not change the buffer")
    storage.named["rew"][rows] = values


def _checked_rewards(rewards: Any, start: int, count: int) -> Array:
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

    layout = target.layout
    target.change_layout(source.layout)
    for places in target.chunks(np.arange(len(rows))):
        steps = source.gather(rows[places], rows[places])
        target.add(steps | {"env_id": steps["env_id"] % target.num_envs, "last": last[places]})
    target.change_layout(layout)


def foreign_starts(storage: Storage, given: dict[str, Tree]) -> Array | None:
    """The rows of a batch with `last` that begin a whole run, and not where their env's episode stands."""
    tails, n_leaves = storage.ring.envs[:, r.TAIL], storage.layout.obs_leaves
    values = storage.layout.flatten(given, storage.num_envs)
    if (tails < 0).all() or np.size(values[-1]) < 2:
        return None
    arrays = convert(storage.layout.fields, values, storage.frame_stack, storage.ring.envs[:, r.STEPS])
    starts = np.zeros(len(arrays[-1]), bool)
    for env in np.intersect1d(arrays[r.ENV_ID], np.flatnonzero(tails >= 0)):
        first, *others = np.flatnonzero(arrays[r.ENV_ID] == env)
        if others and arrays[-1][others[-1]]:
            for column in range(r.OBS, r.OBS + n_leaves):
                (expected,) = storage.take(column + n_leaves, tails[[env]])
                frame = arrays[column][first].reshape(-1, *expected.shape)[-1]
                starts[first] |= (frame != expected).any()
    return starts


def check_action_scale(storage: Storage, space: Space[Any] | None) -> None:
    """Refuse actions that may be in [-1, 1] for an env whose `space` has other bounds, or is not known."""
    if not storage.action_scale_unknown:
        return
    is_bounded = isinstance(space, Box) and space.is_bounded()
    if space is None or (is_bounded and (np.transpose(bounds(space)) != [-1, 1]).any()):
        raise UsageError(
            f"Tianshou stores actions before it scales them from [-1, 1] to the env's {space or 'bounds'}, "
            "unless action_scaling was off. Say which: give the result of tl.import_dataset with "
            "scale_actions=env.action_space or scale_actions=False, or a file from its save_hdf5"
        )


def scale_actions(storage: Storage, space: Any) -> None:
    """Clip the stored actions to [-1, 1], and map that to the bounds of `space`, as Tianshou does."""
    if (act := storage.named.get("act")) is None:
        raise UsageError("Tianshou scales no Dict or Tuple of actions; leave scale_actions out")
    is_fitting = isinstance(space, Box) and space.is_bounded() and shapes_agree(space.shape, act.shape[1:])
    if not is_fitting or act.dtype.kind != "f":
        raise UsageError(
            f"scale_actions must be False, or a bounded Box that suits the stored actions, which are "
            f"{act.dtype}{list(act.shape[1:])}; got {space!r:.80}"
        )
    for rows in storage.chunks(storage.rows()):
        act[rows] = space.low + (space.high - space.low) * (act[rows].clip(-1, 1) + 1) / 2


def check_known(storage: Storage, name: str) -> None:
    """Refuse stored steps that have no value for the field `name`, which a policy learns from."""
    if name not in storage.named or np.isnan(storage.named[name][storage.rows()]).any():
        raise UsageError(
            f"the policy needs {name} of every step, but the stored steps lack it or hold NaN; use steps "
            "that were collected with it, or put values in their transitions() and add those to a new buffer"
        )


def check_contents(storage: Storage, observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Refuse spaces that differ from the stored steps in keys or shapes, or lack their discrete values."""
    rows = storage.rows()
    for root, space in (("obs", observation_space), ("act", action_space)):
        stored = {field.name: field.shape for field in storage.layout.fields if field.path[0] == root}
        wanted = {leaf.name(root): leaf.shape for leaf in leaves(space)}
        if stored.keys() != wanted.keys() or not all(shapes_agree(stored[x], wanted[x]) for x in stored):
            raise UsageError(f"the stored steps have the shapes {stored}, but {space} has {wanted}")
        for leaf in leaves(space):
            if not isinstance(leaf.space, Box):
                low, high = bounds(leaf.space)
                values = storage.named[leaf.name(root)][rows].reshape(len(rows), len(low))
                outside = values[(values < low) | (values > high)]
                if len(outside):
                    raise UsageError(f"the stored {leaf.name(root)} holds {outside[0]}, outside {leaf.space}")
    check_action_scale(storage, action_space)


def bounds(space: Any) -> tuple[Array, Array]:
    """The lowest and the highest value of each number in `space`, flat."""
    if isinstance(space, Box):
        low, high = space.low, space.high
    elif isinstance(space, MultiBinary):
        low, high = np.zeros(space.shape), np.ones(space.shape)
    else:
        low = space.start
        high = space.start + (space.n if isinstance(space, Discrete) else space.nvec) - 1
    return np.ravel(low).astype(np.float64), np.ravel(high).astype(np.float64)
