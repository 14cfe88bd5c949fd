"""Which arrays a buffer holds, and how a batch's nested fields map onto them."""

from collections.abc import Iterable, Mapping
from operator import itemgetter, length_hint
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

from tianshou_like.core import spaces
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.core.tree import Tree, tree_map

__all__ = ["Field", "Layout", "Path", "check_columns", "check_info_keys", "check_obs_dtype"]

Path = tuple[str | int, ...]

SPACES = ("observation_space", "action_space")

_STEP = ("env_id", "terminated", "truncated", "rew", "act", "obs", "obs_next")
_RESERVED = (*_STEP, "info", "last", "discount", "weight", "row_index", "row_serial")


class Field(NamedTuple):
    """One array of a buffer.

    Args:
        path: The keys that lead to it in a batch, such as ("obs", "arm").
        shape: The shape of one row.
        dtype: How it is stored.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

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
        return int(np.prod(self.shape, dtype=object)) * self.dtype.itemsize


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
        if isinstance(action_space, Dict | Tuple):
            raise UsageError(f"an action must be one array, got the action space {action_space}")
        (action,) = spaces.leaves(action_space)
        self.fields: list[Field] = []
        # The outline is nested like a batch, and its leaves are indices into `fields`.
        self.outline: dict[str, Tree] = {
            "env_id": self._declare(("env_id",), (), np.int64),
            "terminated": self._declare(("terminated",), (), bool),
            "truncated": self._declare(("truncated",), (), bool),
            "rew": self._declare(("rew",), (), np.float32),
            "act": self._declare(("act",), action.shape, action.dtype),
        }
        leaves = spaces.leaves(observation_space)
        if not leaves:
            raise UsageError(f"the observation space {observation_space} holds no array")
        self.obs_leaves = len(leaves)
        dtypes = [obs_dtype if obs_dtype and leaf.dtype.kind == "f" else leaf.dtype for leaf in leaves]
        for root in ("obs", "obs_next"):
            indices = [self._declare((root, *x.path), x.shape, dtype) for x, dtype in zip(leaves, dtypes)]
            self.outline[root] = spaces.assemble(observation_space, indices)
        for name, column in columns.items():
            self.outline[name] = self._declare((name,), *column)
        if info_keys:
            self.outline["info"] = {key: self._declare(("info", key), *x) for key, x in info_keys.items()}
        self._flat = all(type(node) is int for node in self.outline.values())
        self._pick = itemgetter(*self.outline)

    def _declare(self, path: Path, shape: tuple[int, ...], dtype: Any) -> int:
        self.fields.append(Field(path, shape, np.dtype(dtype)))
        return len(self.fields) - 1

    def nest(self, values: list[Any]) -> dict[str, Tree]:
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
        values: list[Any] = []
        _collect(self.outline, given, (), values)
        return values + last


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
            values.append(value[key])
        else:
            _collect(child, value[key], (*path, key), values)
    if len(value) != len(outline):
        surplus = (*path, next(key for key in value if key not in outline))
        home = "info_keys" if surplus[0] == "info" else "the observation space" if path else "columns"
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


def _check_mapping(what: str, columns: Any) -> dict[str, Column]:
    if not isinstance(columns, Mapping):
        raise UsageError(f"{what} must map names to Column(shape, dtype), got {columns!r}")
    checked = {}
    for name, column in columns.items():
        if not (isinstance(name, str) and name):
            raise UsageError(f"a name in {what} must be a string, got {name!r}")
        if not (isinstance(column, tuple) and len(column) == 2 and isinstance(column[0], tuple | list)):
            raise UsageError(f"{what}[{name!r}] must be a Column whose shape is a tuple, got {column!r}")
        shape = tuple(check_count(f"a length in the shape of {name!r}", n, 0) for n in column[0])
        checked[name] = Column(shape, _dtype(f"the dtype of {name!r}", column[1]).name)
    return FrozenColumns(checked)


def _dtype(what: str, value: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if dtype.kind not in "biuf":
        raise UsageError(f"{what} must be a NumPy type of real numbers or booleans, got {value!r}")
    return dtype
