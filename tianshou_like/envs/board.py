"""The arrays through which envs and collectors exchange steps: one row an env, allocated once."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, Tuple
from numpy import ndarray

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array, Leaf, Tree, assemble, leaves
from tianshou_like.envs.masks import MASK, flat_mask, is_nested_mask, joined_mask, mask_sizes

LIFE_LOST = "life_lost"
TALLIED = "tallied:"
"""Put before a key of `info` that episodes are to keep totals of. A step may leave such a key out."""

NO_VALUE = object()
"""In the place of a stored value of `info`, for a round of a game that finishes no agent's step."""

Rows = int | list[int] | Array
"""One env's index, or several."""


def check_spaces(observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Refuse spaces that a board cannot hold."""
    for name, space in (("observation", observation_space), ("action", action_space)):
        if not leaves(space):
            raise UsageError(f"the {name} space {space} is empty")


def env_action(space: Space[Any], actions: Tree, row: int) -> Any:
    """A copy of one row of `actions` as an env takes it: nested like `space`, with an int for a Discrete."""
    parts = [(leaf, leaf.pick(actions)[row, ...].astype(leaf.dtype)) for leaf in leaves(space)]
    return assemble(space, [int(x) if isinstance(leaf.space, Discrete) else x for leaf, x in parts])


def put(array: Array, rows: Rows | None, value: Any, name: str) -> None:
    """Assign these rows, or all for None, refusing what NumPy would silently broadcast, round or wrap."""
    if rows is None:
        shape = array.shape
    else:
        shape = array.shape[1:] if isinstance(rows, int) else (len(rows), *array.shape[1:])
    if type(value) is not ndarray or value.shape != shape or value.dtype != array.dtype:
        value = _converted(value, shape, array.dtype, name)
    array[... if rows is None else rows] = value


def put_action(parts: list[Leaf], actions: Tree, rows: Rows | None, value: Tree, name: str) -> None:
    """As `put`, for each array of `actions`, whose space has the leaves `parts`."""
    for leaf in parts:
        put(leaf.pick(actions), rows, leaf.pick(value, name), leaf.name(name))


def _converted(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> Array:
    try:
        given = np.asarray(value)
    except ValueError:  # ragged
        given = np.asarray(None)
    if given.dtype.kind not in "biuf":
        raise UsageError(f"{name} must be numbers, got {value!r:.80}")
    if given.shape != shape:
        raise UsageError(f"{name} has shape {given.shape}, expected {shape}")
    if given.dtype == dtype:
        return given
    with np.errstate(invalid="ignore", over="ignore"):
        cast = given.astype(dtype)
    if dtype.kind != "f" and not (cast == given).all():
        raise UsageError(f"{name} holds {given[cast != given].flat[0]}, which {dtype} cannot hold")
    return cast


def is_finite(array: Array) -> bool:
    """Whether `array` holds no NaN and no infinity."""
    # A sum of squares is quicker to check, and is finite unless a value is not, or the sum overflows.
    return array.dtype.kind != "f" or math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())


class Frame:
    """An observation and an action mask for each env. `allocate` takes a row's shape and dtype."""

    def __init__(self, space: Space[Any], n_action: int, allocate: Callable[..., Array]) -> None:
        self.leaves = leaves(space)
        self.names = [leaf.name("obs") for leaf in self.leaves]
        self.arrays = [allocate(leaf.shape, leaf.dtype) for leaf in self.leaves]
        self.tree = assemble(space, self.arrays)
        self.mask = allocate((n_action,), bool)

    def write(self, rows: Rows | None, obs: Tree) -> None:
        """Copy `obs` in leaf by leaf, since an env may go on to change the arrays that it returned."""
        for leaf, name, array in zip(self.leaves, self.names, self.arrays):
            put(array, rows, leaf.pick(obs), name)

    def copy_from(self, source: "Frame", rows: Rows, masked: bool | None) -> None:
        """Take these rows of `source`, with their masks if there are any."""
        for array, other in zip(self.arrays, source.arrays):
            array[rows] = other.take(rows, 0)
        if masked:
            self.mask[rows] = source.mask.take(rows, 0)

    def non_finite(self, rows: Rows) -> str | None:
        """The name of a leaf that holds a NaN or an infinity in these rows, if any does."""
        for name, array in zip(self.names, self.arrays):
            if not is_finite(array[rows]):
                return name
        return None


class Board:
    """The latest step of each env. The pool's process writes `now`, `act` and `last_episode`.

    Attributes:
        act: Its action as one row of an array. For a Dict or Tuple, that is the bytes of all its parts.
        actions: The same memory, nested like the action space.
        now: What each env's next action is chosen on.
        next: What its step led to: at the end of an episode, the final observation.
        first: What its last reset returned.
        masked: Whether it gives action masks.
        last_episode: Whether it is left without a reset when its episode ends.
        info: The values of its step's `info` that are stored.
        tallied: Those that episodes add up, or NaN where the step gave none. They are the columns of
            `tallied_values`.

    Args:
        info: The keys of `info` to keep.
        memory: Where the arrays lie, or a function from a size in bytes to zeroed memory.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        num_envs: int,
        info: Mapping[str, Column],
        memory: Any = bytearray,
    ) -> None:
        self.layout = (observation_space, action_space, num_envs, dict(info))
        self._n_action = sum(mask_sizes(action_space))
        self._mask_in_obs = isinstance(observation_space, Dict) and MASK in observation_space.spaces
        self._tallied_keys = [key.removeprefix(TALLIED) for key in info if key.startswith(TALLIED)]
        self._memory: Any = None
        self._used = self._frame_size = 0
        self._lay_out()  # a dry run, to learn the size
        self._memory, self._used = memory(self._used) if callable(memory) else memory, 0
        self._lay_out()
        self.actions = _unpacked(self.act, action_space)
        arrays = {leaf.name("act"): leaf.pick(self.actions) for leaf in leaves(action_space)}
        self.float_actions = [(name, array) for name, array in arrays.items() if array.dtype.kind == "f"]
        self.tallied = dict(zip(self._tallied_keys, self.tallied_values.T))
        # Views that every step needs, made once. One number is reached faster through a memoryview.
        self.outcome: tuple[Any, Any, Any] = self.rew.data, self.terminated.data, self.truncated.data
        self.all_rows = np.arange(num_envs)  # as the rows of a step, this very array is written as a slice
        self.is_last_episode: Any = self.last_episode.data
        self.act_bytes = [row.data for row in self.act.reshape(num_envs, -1).view(np.uint8)]
        size, memory_view = self._frame_size, memoryview(self._memory)
        self.now_bytes, self.next_bytes = memory_view[:size], memory_view[size : 2 * size]

    def _lay_out(self) -> None:
        observation_space, action_space, _, info = self.layout
        self.now, self.next, self.first = (
            Frame(observation_space, self._n_action, self._allocate) for _ in range(3)
        )
        self._frame_size = self._used // 3
        if isinstance(action_space, Dict | Tuple):
            self.act = self._allocate((sum(leaf.nbytes for leaf in leaves(action_space)),), np.uint8)
        else:
            self.act = self._allocate(action_space.shape or (), np.dtype(action_space.dtype))
        self.rew = self._allocate((), np.float64)
        self.tallied_values = self._allocate((len(self._tallied_keys),), np.float64)
        self.terminated, self.truncated = self._allocate((), bool), self._allocate((), bool)
        self.masked, self.last_episode = self._allocate((), bool), self._allocate((), bool)
        self.info = {key: self._allocate(*info[key]) for key in info if not key.startswith(TALLIED)}

    def _allocate(self, row: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        shape, offset = (self.layout[2], *row), self._used
        self._used += -(-math.prod(shape) * np.dtype(dtype).itemsize // 64) * 64
        return np.empty(0) if self._memory is None else ndarray(shape, dtype, self._memory, offset)

    def write_reset(self, rows: Rows, obs: Tree, info: Mapping[str, Any]) -> None:
        """Record what `reset` returned."""
        self.first.write(rows, obs)
        if type(info) is not dict and not isinstance(info, Mapping | None):
            raise UsageError(f"reset must return (observation, info) with a dict as info, got {info!r:.60}")
        # With continuous actions, a mask among the observations is just one of them.
        masked = self._n_action > 0 if self._mask_in_obs else MASK in (info or ())
        self.masked[rows] = masked
        if masked:
            self._put_mask(self.first.mask, rows, (obs if self._mask_in_obs else info)[MASK])

    def gave_masks(self, ids: list[int] | Array, earlier: bool | None, name: Callable[[int], str]) -> bool:
        """Whether the last resets of `ids` gave masks. All must agree, also with `earlier`."""
        gave = self.masked.take(ids).tolist()
        masked = gave[0] if earlier is None else earlier
        if (not masked) in gave:
            raise UsageError(
                f"{name(ids[gave.index(not masked)])} began with {'no' if masked else 'an'} info[{MASK!r}], "
                "unlike an earlier reset; either all give one or none does"
            )
        return masked

    def write_step(
        self, rows: Rows, obs: Tree, rew: Any, terminated: Any, truncated: Any, info: Mapping[str, Any]
    ) -> None:
        """Record what `step` returned."""
        target = None if rows is self.all_rows else rows
        self.next.write(target, obs)
        if isinstance(rows, int):  # envs often return these three as arrays of one element
            rew, terminated, truncated = (_scalar(value) for value in (rew, terminated, truncated))
        put(self.rew, target, rew, "rew")
        put(self.terminated, target, terminated, "terminated")
        put(self.truncated, target, truncated, "truncated")
        self.write_info(rows, obs, info)

    def write_info(self, rows: Rows, obs: Tree, info: Mapping[str, Any]) -> None:
        """Record the mask and the wanted info keys of a step whose flags are already written."""
        if type(info) is not dict and not isinstance(info, Mapping):
            if info is not None:
                raise UsageError(f"step must return a dict as info, got {info!r:.60}")
            info = {}
        if self._n_action and self.masked[rows if isinstance(rows, int) else rows[0]]:
            source = obs if self._mask_in_obs else info
            if MASK in source:
                self._put_mask(self.next.mask, rows, source[MASK])
            elif (self.terminated[rows] | self.truncated[rows]).all():
                self.next.mask[rows] = True
            else:
                raise UsageError(f"info[{MASK!r}] came from reset but not from step")
        for key, array in self.info.items():
            if key in info:
                if (value := info[key]) is not NO_VALUE:
                    put(array, rows, value, f"info[{key!r}]")
            elif key == LIFE_LOST:
                array[rows] = 0
            else:
                raise UsageError(f"the buffer stores info[{key!r}], but this step's info has {list(info)}")
        for key, array in self.tallied.items():
            value = info.get(key)
            if value is None or isinstance(value, float | int):
                array[rows] = math.nan if value is None else value
            else:
                put(array, rows, _scalar(value) if isinstance(rows, int) else value, f"info[{key!r}]")

    def _put_mask(self, array: Array, rows: Rows, mask: Any) -> None:
        if not isinstance(rows, int):
            if self._n_action and is_nested_mask(mask, self.layout[1]):
                mask = joined_mask(mask, self.layout[1], (len(rows),))
            elif not self._n_action or np.shape(mask)[1:] != array.shape[1:]:
                mask = [flat_mask(own, self.layout[1]) for own in mask]
        elif type(mask) is not ndarray or mask.shape != array.shape[1:]:
            mask = flat_mask(mask, self.layout[1])
        put(array, rows, mask, MASK)


def _unpacked(act: Array, space: Space[Any]) -> Tree:
    """Views of a board's `act`, nested like `space`."""
    if not isinstance(space, Dict | Tuple):
        return act
    parts = np.split(act, np.cumsum([leaf.nbytes for leaf in leaves(space)])[:-1], axis=1)
    views = (part.view(leaf.dtype).reshape(len(act), *leaf.shape) for leaf, part in zip(leaves(space), parts))
    return assemble(space, views)


def _scalar(value: Any) -> Any:
    return value.reshape(()) if isinstance(value, ndarray) and value.size == 1 else value
