"""A buffer as a fixed dataset: fitting it to an env, its checksum, and iterating over it.

Everything here goes a chunk at a time, so that it needs little memory beside the buffers.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from gymnasium import Space
from gymnasium.spaces import Box

from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.settings import declared
from tianshou_like.core.spaces import Array, Leaf, Tree, leaves, tree_leaves
from tianshou_like.data import ring as r
from tianshou_like.data.batch import Batch
from tianshou_like.data.buffer import CachedReplayBuffer, storage_of
from tianshou_like.data.edits import bounds, check_action_scale
from tianshou_like.data.layout import Layout, shapes_agree
from tianshou_like.data.samplers import describe_sampler, restore_sampler
from tianshou_like.data.storage import Storage

_ROUNDING = 1e-4  # how far past a bound a stored value may lie, as a share of the larger of the bound and 1


def view_of(buffer: CachedReplayBuffer, *, seed: int, prioritized: bool, alpha: float) -> CachedReplayBuffer:
    """A buffer that shares the arrays of `buffer`, and has its own spaces, generator and priorities."""
    storage = copy.copy(_steps(buffer))
    storage.ring = storage.ring._replace(tree=np.zeros(0))
    view = copy.copy(buffer)
    vars(view).update(_storage=storage, device=None)
    view.seed = seed
    view.alpha = alpha
    view.prioritized = prioritized
    return view


def stacked(buffer: CachedReplayBuffer, frame_stack: int) -> CachedReplayBuffer:
    """A copy of a buffer of single frames that reads them back in stacks. It stores each frame once."""
    source = _steps(buffer)
    settings = {name: getattr(buffer, name) for name in declared(CachedReplayBuffer) if name != "device"}
    other = CachedReplayBuffer(**settings | {"size": len(buffer), "frame_stack": frame_stack})
    for rows in source.chunks(source.rows()):
        other.add(source.steps(rows))
    _steps(other).spaces_inferred = source.spaces_inferred
    _steps(other).action_scale_unknown = source.action_scale_unknown
    return other


def fit_to_spaces(
    buffer: CachedReplayBuffer, observation_space: Space[Any], action_space: Space[Any]
) -> None:
    """Give `buffer` these spaces, or say which of its fields does not fit them. Floats keep their dtype."""
    storage = _steps(buffer)
    check_action_scale(storage, action_space)
    stored_spaces = {"obs": buffer.observation_space, "act": buffer.action_space}
    if not storage.spaces_inferred and stored_spaces == {"obs": observation_space, "act": action_space}:
        return
    for root, space in (("obs", observation_space), ("act", action_space)):
        stored_space = stored_spaces[root]
        assert stored_space is not None
        if storage.spaces_inferred or stored_space != space:
            _check_fields(storage, root, stored_space, space)
    float_dtypes = [
        field.dtype for field in storage.layout.fields if field.path[0] == "obs" and field.dtype.kind == "f"
    ]
    obs_dtype = np.result_type(*float_dtypes).name if float_dtypes else "float32"
    layout = Layout(observation_space, action_space, obs_dtype, buffer.columns, buffer.info_keys)
    if layout.fields != storage.layout.fields:
        storage.change_layout(layout)
    vars(buffer).update(observation_space=observation_space, action_space=action_space, obs_dtype=obs_dtype)
    storage.spaces_inferred = False
    if (device := buffer.device) is not None:  # then `storage` is a copy
        vars(buffer).update(_storage=storage, device=None)
        buffer.device = device


def action_range(buffer: CachedReplayBuffer, name: str = "act") -> tuple[Array, Array]:
    """The lowest and the highest stored value of each dimension of an action's array, in the env's units."""
    check_action_scale(_steps(buffer), None)
    return _range(_steps(buffer), name)


def observations(buffer: CachedReplayBuffer) -> Iterator[Tree]:
    """Every stored observation once, in batches, as the buffer's sampler would show it."""
    storage, sampler = _steps(buffer), buffer.sampler
    for rows in _chunks(storage):
        steps = Batch(**storage.gather(rows, rows))
        yield steps.obs if sampler is None else sampler.typical_obs(steps)


def checksum(buffer: CachedReplayBuffer) -> str:
    """A digest of all that a sample depends on: the steps, the rows that they lie in, and their links."""
    storage = _steps(buffer)
    digest = xxhash.xxh3_64()
    for rows in _chunks(storage):
        links = storage.ring.links[rows]
        if storage.frame_stack == 1:
            parts = tree_leaves(storage.gather(rows, rows))
        else:  # each frame once, and whole stacks only where they hold frames that lie in no row
            edges = rows[(links[:, r.PREV] < r.NONE) | (links[:, r.FINAL] != r.NONE)]
            parts = [array[rows] for column, array in enumerate(storage.arrays) if column not in storage.side]
            parts += tree_leaves(storage.gather(edges, edges))
        parts.append(links[:, r.NEXT])
        for part in parts:
            digest.update(part.tobytes())
    return digest.hexdigest()


def get_sampling_state(buffer: CachedReplayBuffer) -> State:
    """What sampling changes in a buffer: its generator, any priorities, and any sampler."""
    return {
        "generator": buffer._rng.bit_generator.state,
        "priorities": _steps(buffer).ring.tree if buffer.prioritized else None,
        "sampler": describe_sampler(buffer.sampler),
    }


def set_sampling_state(buffer: CachedReplayBuffer, state: State) -> None:
    """Take over a result of `get_sampling_state` for the same steps."""
    storage = _steps(buffer)
    buffer._rng.bit_generator.state = state["generator"]
    restore_sampler(buffer.sampler, state.get("sampler"))
    tree = state["priorities"]
    if tree is None or not buffer.prioritized:
        return
    if tree.shape != storage.ring.tree.shape:
        raise FileFormatError("is inconsistent: its priorities are those of a buffer of another size")
    storage.ring.tree[:] = tree


def _steps(buffer: CachedReplayBuffer) -> Storage:
    storage = storage_of(buffer)
    if not storage:
        raise UsageError("the dataset holds no steps")
    return storage


def _chunks(storage: Storage) -> Iterator[Array]:
    """The rows in use, by their place in memory. A checksum depends on where these parts end."""
    yield from storage.chunks(np.arange(storage.ring.state.item(r.IN_MAIN)))
    yield from storage.chunks(storage.cached_rows())


def _range(storage: Storage, name: str) -> tuple[Array, Array]:
    parts = (storage.named[name][rows] for rows in _chunks(storage))
    lows, highs = zip(*((part.min(0), part.max(0)) for part in parts))
    return np.min(lows, 0), np.max(highs, 0)


def _check_fields(storage: Storage, root: str, stored_space: Space[Any], space: Space[Any]) -> None:
    stored = {leaf.name(root): leaf for leaf in leaves(stored_space)}
    wanted = {leaf.name(root): leaf for leaf in leaves(space)}
    if stored.keys() != wanted.keys():
        raise UsageError(
            f"the dataset does not fit the env: it has {', '.join(stored)}, and the env has "
            f"{', '.join(wanted)}"
        )
    for name, leaf in wanted.items():
        if fault := _misfit(storage, name, stored[name], leaf):
            raise UsageError(
                f"the dataset does not fit the env: its {name} {fault}, and the env's is {leaf.space}; "
                "give the env, with the wrappers, that the data came from"
            )


def _misfit(storage: Storage, name: str, stored: Leaf, leaf: Leaf) -> str | None:
    """Why the field `name`, of the space in `stored`, cannot stand for `leaf`."""
    if not shapes_agree(stored.shape, leaf.shape):
        return f"has the shape {stored.shape}"
    is_action = name.startswith("act")
    is_float = stored.dtype.kind == "f"
    is_continuous = leaf.dtype.kind == "f"
    if is_action and is_continuous and not is_float:
        return "holds integers"
    has_own_bounds = not storage.spaces_inferred and np.isfinite(bounds(stored.space)).any()
    if has_own_bounds and stored.space != leaf.space:
        are_boxes = isinstance(stored.space, Box) and isinstance(leaf.space, Box)
        if not are_boxes or (is_action and not _has_same_bounds(stored.space, leaf.space)):
            return f"is {stored.space}"
    if is_float and is_continuous and not is_action:
        return None  # many envs step outside the bounds of their own observations
    if is_float and not is_continuous and _has_fractions(storage, name):
        return "holds fractions"
    low, high = bounds(leaf.space)
    lowest, highest = (values.astype(np.float64).ravel() for values in _range(storage, name))
    margin = _ROUNDING if is_continuous else 0.0
    too_low = lowest[low - lowest > margin * np.maximum(1, abs(lowest))]
    too_high = highest[highest - high > margin * np.maximum(1, abs(highest))]
    outside = [*too_low, *too_high]
    return f"holds {outside[0]:g}" if outside else None


def _has_fractions(storage: Storage, name: str) -> bool:
    return any((storage.named[name][rows] % 1).any() for rows in _chunks(storage))


def _has_same_bounds(first: Box, second: Box) -> bool:
    return np.allclose(bounds(first), bounds(second), rtol=_ROUNDING)
