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
        return {"$array": count - 1, "crc32": zlib.crc32(array)}

    hdf5.write_json(group, "state", to_outline(state, store))


def read_state(group: h5py.Group) -> State:
    """The inverse of `write_state`. Every array is checked against its checksum."""
    left = hdf5.file_size(group)  # so that a small file cannot fill the memory

    def load(node: dict[str, Any]) -> Any:
        nonlocal left
        stored = hdf5.dataset(group, f"arrays/{int(node['$array'])}")
        left -= max(stored.nbytes, 1)
        if left < 0:
            raise FileFormatError("its arrays claim more bytes than the file holds")
        array = stored[...]
        if zlib.crc32(array) != node["crc32"]:
            raise FileFormatError(f"is damaged: array {node['$array']} fails its checksum")
        return array

    return from_outline(hdf5.read_json(group, "state"), load)


def to_outline(node: Any, store: Callable[[Any], Any] | None = None) -> Any:
    """`node` as JSON holds it, with tuples and Schedules marked. `store` gives an array's stand-in."""
    if isinstance(node, np.ndarray) and store:
        return store(node)
    if isinstance(node, np.generic):
        return node.item()
    if isinstance(node, Schedule):
        return {"$schedule": dataclasses.asdict(node)}
    if isinstance(node, tuple):
        return {"$tuple": [to_outline(item, store) for item in node]}
    if isinstance(node, list):
        return [to_outline(item, store) for item in node]
    if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
        # A leading "$" is doubled, so that no key of a user's reads back as one of the markers above.
        return {"$" * key.startswith("$") + key: to_outline(value, store) for key, value in node.items()}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    raise UsageError(
        f"cannot save a {type(node).__name__}; state holds plain data, arrays, and dicts with string keys"
    )


def from_outline(node: Any, load: Callable[[Any], Any] | None = None) -> Any:
    """The inverse of `to_outline`. `load` gives the array for a stand-in."""
    if isinstance(node, list):
        return [from_outline(item, load) for item in node]
    if not isinstance(node, dict):
        return node
    if "$array" in node and load:
        return load(node)
    if "$tuple" in node:
        return tuple(from_outline(node["$tuple"], load))
    if "$schedule" in node:
        return Schedule(**node["$schedule"])
    return {key.removeprefix("$"): from_outline(value, load) for key, value in node.items()}
