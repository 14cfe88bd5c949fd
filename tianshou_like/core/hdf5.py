"""HDF5 files as plain data: versioned, written atomically, and read without trusting them."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tianshou_like.core.errors import FileFormatError
from tianshou_like.core.files import PathLike, blaming, replacing

_PREFIX = "tianshou_like."


@contextmanager
def create_file(path: PathLike, kind: str | None = None, version: int = 1) -> Iterator[h5py.File]:
    """Write a file that replaces `path` only once complete. `kind` marks it as one of our formats."""
    with replacing(path) as temporary, _DeferredErrors(temporary, "w+") as raw:
        try:
            # From the layout of HDF5 1.8 on, the file's own structures carry checksums.
            with h5py.File(raw, "w", libver=("v108", "latest")) as file:
                if kind is not None:
                    mark(file, kind, version)
                yield file
        finally:
            if raw.error is not None:
                raise OSError(raw.error.errno, raw.error.strerror, os.fspath(path))


@contextmanager
def open_file(path: PathLike, kind: str | None = None, version: int = 1) -> Iterator[h5py.File]:
    """Read a file, of `kind` and at most `version` if given. Errors inside the block name the file."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise FileFormatError(f"{path} is a directory, not an HDF5 file")
    path.open("rb").close()  # a missing or forbidden file raises its usual error
    if not h5py.is_hdf5(path):
        raise FileFormatError(f"{path} is {'not an HDF5 file' if path.stat().st_size else 'empty'}")
    with blaming(path), h5py.File(path, "r", locking=False) as file:
        if kind is not None:
            check_mark(file, kind, version)
        yield file


def mark(group: h5py.Group, kind: str, version: int) -> None:
    """Record which of our formats `group` holds."""
    group.attrs["format"] = _PREFIX + kind
    group.attrs["format_version"] = version


def kind_of(group: h5py.Group) -> str | None:
    """Which of our formats `group` holds, or None for a foreign one."""
    found = group.attrs.get("format")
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


def member(group: h5py.Group, name: str) -> Any:
    """The group or dataset `name`, provided that its bytes lie in this very file."""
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
    check_memory(repr(name), float(np.prod(node.shape, dtype=float)) * node.dtype.itemsize)
    return node


def write_json(group: h5py.Group, name: str, value: Any) -> None:
    """Store `value` as a dataset of UTF-8 bytes, since an attribute holds only 64 kB."""
    group.create_dataset(name, data=np.frombuffer(json.dumps(value).encode(), np.uint8), fletcher32=True)


def read_json(group: h5py.Group, name: str) -> Any:
    """The inverse of `write_json`."""
    stored = dataset(group, name)
    if stored.nbytes > file_size(group):
        raise FileFormatError(f"{name!r} claims {stored.nbytes:,} bytes, more than the file holds")
    return json.loads(stored[()].tobytes())


def file_size(group: h5py.Group) -> int:
    """The bytes in the file of `group`, which bound all that is stored there uncompressed."""
    return int(group.file.id.get_filesize())


def check_memory(what: str, nbytes: float) -> None:
    """Refuse a size, claimed by a file, that this machine's memory cannot hold."""
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if nbytes > total:
            raise FileFormatError(
                f"{what} needs {nbytes / 1e9:,.1f} GB, more than this machine's "
                f"{total / 1e9:,.1f} GB of memory"
            )


class _DeferredErrors(io.FileIO):
    """Keeps write errors from HDF5, which cannot close a file after one and may then crash the process."""

    error: OSError | None = None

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
