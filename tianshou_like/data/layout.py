"""Which arrays a buffer holds, how a batch's nested fields map onto them, and checking rows against them.

Arrays of the right shapes and dtypes get a plan, and the kernel checks their values. Anything else, and
anything that the kernel refuses, goes through `convert`, which is slower and names the cause of an error.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter, length_hint
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium import Space

from tianshou_like.core import spaces
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import DivergenceError, UsageError, check_count, check_flag
from tianshou_like.core.spaces import Array, Tree, tree_map
from tianshou_like.data.ring import ENV_ID, OBS

Path = tuple[str | int, ...]

SPACES = ("observation_space", "action_space")
EXTRAS = ("columns", "info_keys")

_STEP = ("env_id", "terminated", "truncated", "rew", "act", "obs", "obs_next")
_RESERVED = (*_STEP, "info", "last", "discount", "weight", "row_index", "row_serial")


class Field(NamedTuple):
    """One array of a buffer.

    Args:
        path: The keys that lead to it in a batch, such as ("obs", "arm").
        shape: The shape of one row.
        dtype: How it is stored.
        summed: As for a `Column`.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    summed: bool = False

    @property
    def name(self) -> str:
        """How to spell it in a message, such as obs['arm']."""
        return _spell(self.path)

    @property
    def must_be_finite(self) -> bool:
        """Extras may hold NaN, which stands for a value that is not known."""
        return self.path[0] in ("obs", "obs_next", "act", "rew")

    @property
    def filler(self) -> float:
        """The value for rows that were stored before the field existed: every action was allowed."""
        if self.path in (("mask",), ("mask_next",)):
            return 1
        return np.nan if self.dtype.kind == "f" else 0

    @property
    def nbytes(self) -> int:
        """The bytes of one row."""
        return math.prod(self.shape) * self.dtype.itemsize


_LAST = Field(("last",), (), np.dtype(bool))


class Layout:
    """The arrays of a buffer, in the order that the kernels expect.

    Args:
        observation_space: The space of one frame.
        action_space: The space of one action.
        obs_dtype: The dtype of floating observation leaves, or None for the space's.
        columns: The extras.
        info_keys: The values kept from `info`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        obs_dtype: str | None,
        columns: Mapping[str, Column],
        info_keys: Mapping[str, Column],
    ) -> None:
        actions = [(("act", *x.path), x.shape, x.dtype) for x in spaces.leaves(action_space)]
        if not actions:
            raise UsageError(f"the action space {action_space} holds no array")
        self.fields: list[Field] = []
        # The outline is nested like a batch, and its leaves are indices into `fields`.
        self.outline: dict[str, Tree] = {
            "env_id": self._declare(("env_id",), (), np.int64),
            "terminated": self._declare(("terminated",), (), bool),
            "truncated": self._declare(("truncated",), (), bool),
            "rew": self._declare(("rew",), (), np.float32),
            "act": self._declare(*actions[0]),
        }
        leaves = spaces.leaves(observation_space)
        if not leaves:
            raise UsageError(f"the observation space {observation_space} holds no array")
        self.obs_leaves = len(leaves)
        dtypes = [obs_dtype if obs_dtype and leaf.dtype.kind == "f" else leaf.dtype for leaf in leaves]
        for root in ("obs", "obs_next"):
            indices = [self._declare((root, *x.path), x.shape, dtype) for x, dtype in zip(leaves, dtypes)]
            self.outline[root] = spaces.assemble(observation_space, indices)
        # The kernels expect the observation at a fixed place, so an action's further arrays come after it.
        self._actions = [self.outline["act"], *(self._declare(*action) for action in actions[1:])]
        self.outline["act"] = spaces.assemble(action_space, self._actions)
        for name, column in columns.items():
            self.outline[name] = self._declare((name,), *column.as_tuple())
        if info_keys:
            self.outline["info"] = {
                key: self._declare(("info", key), *column.as_tuple()) for key, column in info_keys.items()
            }
        self._flat = all(type(node) is int for node in self.outline.values())
        self._pick = itemgetter(*self.outline)

    def _declare(self, path: Path, shape: tuple[int, ...], dtype: Any, summed: bool = False) -> int:
        self.fields.append(Field(path, shape, np.dtype(dtype), summed))
        return len(self.fields) - 1

    def nest(self, values: Sequence[Any]) -> dict[str, Tree]:
        """A batch's fields, from one value for each of `fields`."""
        if self._flat:
            return dict(zip(self.outline, values))
        return tree_map(values.__getitem__, self.outline)

    def flatten(self, given: dict[str, Tree], num_envs: int) -> Any:
        """One value for each of `fields`, and then `last` if the batch has it."""
        if self._flat and len(given) == len(self.outline):
            try:
                return self._pick(given)
            except KeyError:
                pass
        given = dict(given)
        last = [given.pop("last")] if "last" in given else []
        if isinstance(given.get("info"), Mapping) and not given["info"] and "info" not in self.outline:
            del given["info"]
        if "env_id" not in given and num_envs == 1:
            given["env_id"] = np.zeros(length_hint(given.get("rew")), np.int64)
        values: list[Any] = [None] * len(self.fields)
        _collect(self.outline, given, (), values)
        for i in self._actions:
            if type(values[i]) is np.ndarray:  # a pool's lie interleaved, and would need converting
                values[i] = np.asarray(values[i], order="C")
        return values + last


def plan_for(fields: list[Field], values: Sequence[Any], frame_stack: int) -> Array | None:
    """Where each of `values` lies once they are packed end to end, or None if they need converting."""
    if not all(isinstance(value, np.ndarray) and value.ndim for value in values):
        return None
    n, start = len(values[ENV_ID]), 0
    plan = np.zeros((len(fields) + 1, 6), np.int64)
    for line, field, value in zip(plan, [*fields, _LAST], values):
        stack = _stack_axis(field, fields, values, frame_stack)
        narrow = value.dtype == np.float64 and field.dtype == np.float32
        if value.shape != (n, *stack, *field.shape) or not (narrow or value.dtype == field.dtype):
            return None
        stride = math.prod(field.shape) * value.itemsize
        finite = field.must_be_finite and value.dtype in (np.float32, np.float64)
        line[:] = start, stride, math.prod(stack), value.itemsize, narrow, finite
        start += value.nbytes
    return plan


def convert(fields: list[Field], values: Sequence[Any], frame_stack: int, steps: Array) -> list[Array]:
    """`values` in the stored dtypes, or an error that names the cause. `steps` counts each env's so far."""
    fields = [*fields, _LAST]
    env_id = as_numbers(fields[ENV_ID], values[ENV_ID], lambda row: f"row {row}")
    if env_id.ndim != 1:
        raise UsageError(
            f"add takes a batch of rows, so rew and env_id need the shape (rows,); env_id has {env_id.shape}"
        )
    env_id = cast(fields[ENV_ID], env_id, lambda row: f"row {row}")
    outside = env_id[(env_id < 0) | (env_id >= len(steps))]
    if len(outside):
        raise UsageError(f"env_id {outside[0]} is out of range for a buffer with num_envs={len(steps)}")

    def locate(row: int) -> str:
        if row >= len(env_id):
            return f"row {row}"
        env = env_id[row]
        return f"env {env}, step {steps[env] + np.count_nonzero(env_id[: row + 1] == env)}"

    arrays = [as_numbers(field, value, locate) for field, value in zip(fields, values)]
    for i, (field, array) in enumerate(zip(fields, arrays)):
        expected = (len(env_id), *_stack_axis(field, fields, arrays, frame_stack), *field.shape)
        if array.shape == (0,) and not len(env_id):
            array = array.reshape(expected)
        if array.shape != expected:
            source = f"{locate(0)}: " if len(env_id) and array.shape[:1] == expected[:1] else ""
            raise UsageError(
                f"{source}{field.name} has the shape {array.shape}, expected {expected}: "
                f"{len(env_id)} rows of shape {field.shape}"
            )
        arrays[i] = cast(field, array, locate)
    return arrays


def cast(field: Field, array: Array, locate: Callable[[int], str]) -> Array:
    """`array` in the field's dtype. Rounding between floats is the only change of value allowed."""
    with np.errstate(all="ignore"):
        stored = array.astype(field.dtype, order="C", copy=False)

    def first(bad: Array) -> str:
        index = tuple(np.argwhere(bad)[0])
        return f"{locate(int(index[0]))}: {field.name} holds {array[index]}"

    if field.must_be_finite and array.dtype.kind == "f" and not np.isfinite(array).all():
        raise DivergenceError(f"{first(~np.isfinite(array))}; nothing was stored")
    if stored is array:
        return stored
    if field.dtype.kind != "f" and (stored != array).any():
        raise UsageError(f"{first(stored != array)}, which its dtype {field.dtype} cannot represent")
    if field.must_be_finite and not np.isfinite(stored).all():
        raise DivergenceError(f"{first(~np.isfinite(stored))}, which is infinite as {field.dtype}")
    return stored


def as_numbers(field: Field, value: Any, locate: Callable[[int], str]) -> Array:
    """`value` as an array of real numbers or booleans."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        for row, item in enumerate(value if isinstance(value, list | tuple) else ()):
            shape = np.asarray(item, dtype=object).shape
            if shape != field.shape:
                raise UsageError(
                    f"{locate(row)}: {field.name} has the shape {shape}, expected {field.shape}"
                ) from None
        raise UsageError(f"{field.name} is not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{field.name} must hold real numbers or booleans, got the dtype {array.dtype}")
    return array


def shapes_agree(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether rows of these shapes hold the same. Other libraries write one number as () or as (1,)."""
    return first == second or {first, second} == {(), (1,)}


def _stack_axis(field: Field, fields: list[Field], values: Sequence[Array], stack: int) -> tuple[int, ...]:
    """The axis that observations have if they come as whole stacks, as `transitions` returns them."""
    stacked = stack > 1 and values[OBS].shape[1:] == (stack, *fields[OBS].shape)
    return (stack,) if stacked and field.path[0] in ("obs", "obs_next") else ()


def _collect(outline: Tree, value: Any, path: Path, values: list[Any]) -> None:
    if isinstance(outline, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(outline):
            raise UsageError(f"{_spell(path)} must be a tuple of {len(outline)} arrays, as its space is")
        outline, value = dict(enumerate(outline)), dict(enumerate(value))
    elif not isinstance(value, dict | Mapping):
        raise UsageError(f"{_spell(path)} must be a dict of arrays with the keys {list(outline)}")
    for key, child in outline.items():
        if key not in value:
            raise UsageError(f"{_spell((*path, key))} is missing from the batch")
        if type(child) is int:
            values[child] = value[key]
        else:
            _collect(child, value[key], (*path, key), values)
    if len(value) != len(outline):
        surplus = (*path, next(key for key in value if key not in outline))
        homes: dict[Any, str] = {"info": "info_keys", "act": "the action space"}
        home = homes.get(surplus[0], "the observation space" if path else "columns")
        raise UsageError(f"{_spell(surplus)} is not a field of this buffer; declare it in {home} or drop it")


def _spell(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


class FrozenColumns(dict[str, Column]):
    """A buffer's `columns` or `info_keys`. Its arrays would not follow an edit in place."""

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenColumns, (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "a buffer's columns and info_keys cannot be edited in place; "
            "resized(columns=..., info_keys=...) makes a copy with others"
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def check_obs_dtype(value: Any) -> str | None:
    """The name of a floating dtype, or None."""
    if value is None:
        return None
    dtype = _dtype("obs_dtype", value)
    if dtype.kind != "f":
        raise UsageError(f"obs_dtype must be a floating dtype such as 'float32', got {value!r}")
    return dtype.name


def check_columns(columns: Any) -> dict[str, Column]:
    """The extras, with each shape as a tuple and each dtype as its name."""
    checked = _check_mapping("columns", {} if columns is None else columns)
    for name in checked:
        if name.partition("[")[0] in _RESERVED:
            raise UsageError(f"the buffer uses the name {name!r} itself; give the column another")
    if checked.get("life_lost", Column((), "bool")) != Column((), "bool"):
        raise UsageError(f"the column 'life_lost' must be Column((), 'bool'), got {checked['life_lost']}")
    return checked


def check_info_keys(keys: Any) -> dict[str, Column]:
    """The `info` keys as columns. A bare name stands for a float32 number."""
    if isinstance(keys, Iterable) and not isinstance(keys, Mapping | str):
        names = list(keys)
        keys = dict.fromkeys(names, Column()) if all(isinstance(name, str) for name in names) else names
    if keys is not None and not isinstance(keys, Mapping):
        raise UsageError(f"info_keys must be a list of names or map names to Column, got {keys!r}")
    return _check_mapping("info_keys", keys or {})


def merge_columns(held: Mapping[str, Column], wanted: Mapping[str, Column]) -> dict[str, Column]:
    """The columns of both. One is summed if either says so."""
    merged = dict(held)
    for name, column in wanted.items():
        if tuple(merged.setdefault(name, column)) != tuple(column):
            raise UsageError(f"the buffer holds {name!r} as {merged[name]}, not as {column}")
        if column.summed:
            merged[name] = column
    return FrozenColumns(merged)


def _check_mapping(what: str, columns: Any) -> dict[str, Column]:
    if not isinstance(columns, Mapping):
        raise UsageError(f"{what} must map names to Column(shape, dtype), got {columns!r}")
    checked = {}
    for name, column in columns.items():
        if not (isinstance(name, str) and name):
            raise UsageError(f"a name in {what} must be a string, got {name!r}")
        if isinstance(column, tuple) and len(column) in (2, 3):
            column = Column(*column)
        if not (isinstance(column, Column) and isinstance(column.shape, tuple | list)):
            raise UsageError(f"{what}[{name!r}] must be a Column whose shape is a tuple, got {column!r}")
        shape = tuple(check_count(f"a length in the shape of {name!r}", n, 0) for n in column.shape)
        dtype = _dtype(f"the dtype of {name!r}", column.dtype).name
        if column.summed and dtype not in ("float32", "float64"):
            raise UsageError(f"{what}[{name!r}] is summed, so it must be float32 or float64, got {dtype}")
        checked[name] = Column(shape, dtype, check_flag(f"summed of {name!r}", column.summed))
    return FrozenColumns(checked)


def _dtype(what: str, value: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if dtype.kind not in "biuf":
        raise UsageError(f"{what} must be a NumPy type of real numbers or booleans, got {value!r}")
    return dtype
