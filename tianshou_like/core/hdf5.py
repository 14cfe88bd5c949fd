"""HDF5 files as plain data: versioned, written atomically, and read without trusting them.

State is saved without pickle, as a JSON outline whose arrays are datasets.
"""

import dataclasses
import errno
import io
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import numpy as np

from tianshou_like.core import interrupts
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import FileFormatError, UsageError, check_memory
from tianshou_like.core.files import PathLike, blaming, is_system_error, replacing
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.spaces import Array

State: TypeAlias = dict[str, Any]
"""Nested dicts (string keys), lists and tuples of None, bool, int, float, str, Schedule and arrays."""

_PREFIX = "tianshou_like."
_CHUNK_BYTES = 2**18
_WRITING: ContextVar["_DeferredErrors | None"] = ContextVar("the file being written", default=None)


@contextmanager
def create_file(path: PathLike, kind: str | None = None, version: int = 1) -> Iterator[h5py.File]:
    """Write a file that replaces `path` only once complete. `kind` marks it as one of our formats."""
    with (
        replacing(path) as temporary,
        _DeferredErrors(temporary, "w+") as raw,
        interrupts.postponed(raw.abandon),
    ):
        token = _WRITING.set(raw)
        try:
            # HDF5 1.8's layout has checksums on groups, and 1.10's on the index of chunks too. But a file
            # begun in 1.10's stays unreadable if a program is killed while it has the file open to edit.
            h5py.File(raw, "w", libver=("v108", "v108")).close()
            with h5py.File(raw, "r+", libver=("v110", "v110")) as file:
                if kind is not None:
                    mark(file, kind, version)
                yield file
        finally:
            _WRITING.reset(token)
            if raw.error is not None:
                raise OSError(raw.error.errno, raw.error.strerror, os.fspath(path))


def stop_if_abandoned() -> None:
    """End the block of `create_file` after Ctrl-C or a write error. A long save calls this between parts."""
    raw = _WRITING.get()
    if raw is not None and raw.error is not None:
        raise raw.error


@contextmanager
def open_file(path: PathLike, kind: str | None = None, version: int = 1) -> Iterator[h5py.File]:
    """Read a file, of `kind` and at most `version` if given. Errors inside the block name the file."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise FileFormatError(f"{path} is a directory, not an HDF5 file")
    path.open("rb").close()  # a missing or forbidden file raises its usual error
    if not h5py.is_hdf5(path):
        raise FileFormatError(f"{path} is {'not an HDF5 file' if path.stat().st_size else 'empty'}")
    with interrupts.never_lost(), blaming(path), _open(path) as file:
        if kind is not None:
            check_mark(file, kind, version)
        yield file


def _open(path: Path) -> h5py.File:
    # Where this process has the file open already, HDF5 insists on the same kind of locking, and offers no
    # way to ask which that is. And some network file systems have no locks.
    errors = []
    for locking in ("best-effort", True, False):
        try:
            return h5py.File(path, "r", locking=locking)
        except BlockingIOError as error:
            raise FileFormatError(f"{path} is still being written by another process") from error
        except OSError as error:
            errors.append(error)
    if is_system_error(errors[-1]):
        raise errors[-1]
    raise FileFormatError(f"{path} is cut off, damaged or still being written: {errors[0]}") from errors[0]


def mark(group: h5py.Group, kind: str, version: int) -> None:
    """Record which of our formats `group` holds."""
    group.attrs["format"] = _PREFIX + kind
    group.attrs["format_version"] = version
    # The text of an attribute lies in a heap with no checksum, where one wrong bit can hang HDF5.
    # A comment lies in the group's header, which has one.
    group.id.set_comment(b".", (_PREFIX + kind).encode())


def kind_of(group: h5py.Group) -> str | None:
    """Which of our formats `group` holds, or None for a foreign one."""
    comment = group.id.get_comment(b".").decode(errors="replace")
    found = comment if comment.startswith(_PREFIX) else group.attrs.get("format")
    return found.removeprefix(_PREFIX) if isinstance(found, str) and found.startswith(_PREFIX) else None


def check_mark(group: h5py.Group, kind: str, version: int) -> int:
    """Return the format version of `group`, which must hold a `kind` no newer than `version`."""
    found = kind_of(group)
    if found is None:
        hint = "; import_dataset reads other libraries' data" if kind == "buffer" else ""
        raise FileFormatError(f"a foreign HDF5 file, not a tianshou_like {kind}{hint}")
    if found != kind:
        raise FileFormatError(f"holds a {found}, not a {kind}")
    stored = int(group.attrs["format_version"])
    if stored > version:
        raise FileFormatError(
            f"has the newer {kind} format {stored}, and this release reads up to {version}; "
            "upgrade tianshou_like"
        )
    return stored


def names(group: h5py.Group) -> list[str]:
    """The names in `group`, without those that are not UTF-8. h5py gives these as bytes."""
    return [name for name in group if isinstance(name, str)]


def member(group: h5py.Group, name: str) -> Any:
    """The group or dataset `name`, provided that it is stored in this file itself."""
    node = group
    for part in name.split("/"):
        link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None:
            raise FileFormatError(f"{name!r} is missing")
        if not isinstance(link, h5py.HardLink):
            raise FileFormatError(f"{name!r} is a link, and links are not followed")
        node = node[part]
    if isinstance(node, h5py.Dataset) and (node.is_virtual or node.external):
        raise FileFormatError(f"{name!r} is stored in another file, and such links are not followed")
    return node


def dataset(group: h5py.Group, name: str) -> h5py.Dataset:
    """The dataset `name`, provided that it holds plain numbers and fits in memory."""
    node = member(group, name)
    if not isinstance(node, h5py.Dataset) or node.shape is None or node.dtype.kind not in "biuf":
        raise FileFormatError(f"{name!r} is not an array of numbers")
    check_memory(repr(name), math.prod(node.shape) * node.dtype.itemsize)
    properties = node.id.get_create_plist()
    for code, *_ in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise FileFormatError(
                f"{name!r} is compressed with HDF5's filter {code}, which is not loaded; "
                "import the package that has it, such as hdf5plugin, first"
            )
    return node


def check_written(dataset: h5py.Dataset) -> None:
    """Refuse a dataset that was declared and not written, or not wholly. HDF5 would read it as zeros."""
    if dataset.chunks:
        n_chunks = math.prod(math.ceil(n / chunk) for n, chunk in zip(dataset.shape, dataset.chunks))
        is_written = dataset.id.get_num_chunks() >= n_chunks
    else:
        is_written = dataset.id.get_storage_size() >= dataset.nbytes
    if not is_written:
        raise FileFormatError(f"{dataset.name!r} was declared, but all or part of it was never written")


def create_dataset(
    group: h5py.Group, name: str, shape: tuple[int, ...], dtype: Any, compression: str | None = None
) -> h5py.Dataset:
    """A dataset with at least one axis, in chunks of whole rows that HDF5 checks as it reads them."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if not nbytes:
        return group.create_dataset(name, shape, dtype)
    # The last chunk takes as much room as a full one, so the rows are spread evenly.
    rows = math.ceil(shape[0] / math.ceil(nbytes / _CHUNK_BYTES))
    options = {} if compression is None else {"compression": compression, "shuffle": True}
    return group.create_dataset(name, shape, dtype, chunks=(rows, *shape[1:]), fletcher32=True, **options)


def write_array(group: h5py.Group, name: str, array: Array) -> None:
    """Store all of `array` in a dataset from `create_dataset`."""
    create_dataset(group, name, array.shape, array.dtype)[...] = array


def write_json(group: h5py.Group, name: str, value: Any) -> None:
    """Store `value` as a dataset of UTF-8 bytes, since an attribute holds only 64 kB."""
    write_array(group, name, np.frombuffer(json.dumps(value).encode(), np.uint8))


def read_json(group: h5py.Group, name: str) -> Any:
    """The inverse of `write_json`."""
    stored = dataset(group, name)
    if stored.nbytes > _file_size(group):
        raise FileFormatError(f"{name!r} claims {stored.nbytes:,} bytes, more than the file holds")
    return json.loads(stored[()].tobytes())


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

    write_json(group, "state", to_outline(state, store))


def read_state(group: h5py.Group) -> State:
    """The inverse of `write_state`. Every array is checked against its checksum."""
    left = _file_size(group)  # so that a small file cannot fill the memory

    def load(node: dict[str, Any]) -> Any:
        nonlocal left
        stored = dataset(group, f"arrays/{int(node['$array'])}")
        left -= max(stored.nbytes, 1)
        if left < 0:
            raise FileFormatError("its arrays claim more bytes than the file holds")
        array = stored[...]
        if zlib.crc32(array) != node["crc32"]:
            raise FileFormatError(f"is damaged: array {node['$array']} fails its checksum")
        return array

    return from_outline(read_json(group, "state"), load)


def to_outline(node: Any, store: Callable[[Any], Any] | None = None) -> Any:
    """`node` as JSON holds it, with tuples and Schedules marked. `store` gives an array's stand-in."""
    if isinstance(node, np.ndarray) and store:
        return store(node)
    if isinstance(node, np.generic):
        return node.item()
    if isinstance(node, Schedule):
        return {"$schedule": dataclasses.asdict(node)}
    if isinstance(node, Column):
        node = node.as_tuple()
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


def _file_size(group: h5py.Group) -> int:
    """The bytes in the file of `group`, which bound all that is stored there uncompressed."""
    return int(group.file.id.get_filesize())


class _DeferredErrors(io.FileIO):
    """Keeps write errors from HDF5, which cannot close a file after one and may then crash the process."""

    error: OSError | None = None

    def abandon(self) -> None:
        """Write no more, so that an interrupted save ends soon."""
        self.error = OSError(errno.EINTR, os.strerror(errno.EINTR))

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0
