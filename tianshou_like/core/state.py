"""Saved state without pickle: a JSON outline whose arrays are HDF5 datasets."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import h5py
import numpy as np

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.schedule import Schedule

State: TypeAlias = dict[str, Any]
"""Nested dicts (string keys), lists and tuples of None, bool, int, float, str, Schedule and arrays."""


def write_state(group: h5py.Group, state: State) -> None:
    """Store `state` in `group` as the datasets `state` and `arrays/0`, `arrays/1`, ..."""
    arrays = group.create_group("arrays")
    count = 0

    def store(array: Any) -> Any:
        nonlocal count
        if array.dtype.kind not in "biuf":
            raise UsageError(f"cannot save an array of dtype {array.dtype}; only numbers and booleans")
        array = np.asarray(array, order="C")
        arrays.create_dataset(str(count), data=array)
        count += 1
        return {"$array": count - 1, "crc32": _checksum(array)}

    hdf5.write_json(group, "state", _outline(state, store))


def read_state(group: h5py.Group) -> State:
    """The inverse of `write_state`. Every array is checked against its checksum."""

    def restore(node: Any) -> Any:
        if isinstance(node, list):
            return [restore(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$array" in node:
            array = np.asarray(hdf5.dataset(group, f"arrays/{int(node['$array'])}")[()])
            if _checksum(array) != node["crc32"]:
                raise FileFormatError(f"is damaged: array {node['$array']} fails its checksum")
            return array
        if "$tuple" in node:
            return tuple(restore(node["$tuple"]))
        if "$schedule" in node:
            return Schedule(**node["$schedule"])
        return {key.removeprefix("$"): restore(value) for key, value in node.items()}

    return restore(hdf5.read_json(group, "state"))


def _checksum(array: Any) -> int:
    return zlib.crc32(array)


def _outline(node: Any, store: Callable[[Any], Any]) -> Any:
    if isinstance(node, np.ndarray):
        return store(node)
    if isinstance(node, np.generic):
        return node.item()
    if isinstance(node, Schedule):
        return {"$schedule": dataclasses.asdict(node)}
    if isinstance(node, tuple):
        return {"$tuple": [_outline(item, store) for item in node]}
    if isinstance(node, list):
        return [_outline(item, store) for item in node]
    if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
        # A leading "$" is doubled, so that no key of a user's reads back as one of the markers above.
        return {"$" * key.startswith("$") + key: _outline(value, store) for key, value in node.items()}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    raise UsageError(f"cannot save a {type(node).__name__}; state holds plain data and arrays only")
