"""Checksums for a buffer's large arrays, which are written and read a part at a time.

HDF5's own Fletcher-32 would more than double the time to save or load them, so it is used only where
they are compressed, and must be checked before they are unpacked. Others have their XXH3 as an attribute.
"""

from collections.abc import Iterable

import h5py
import numpy as np
import xxhash

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError
from tianshou_like.core.tree import Array
from tianshou_like.data.layout import Field

__all__ = ["Checksums", "write_parts"]

_ATTRIBUTE = "xxh3"


def write_parts(
    group: h5py.Group, name: str, field: Field, n_row: int, parts: Iterable[Array], compression: str | None
) -> None:
    """Store `parts` end to end as a dataset of `n_row` rows of `field`."""
    shape = (n_row, *field.shape)
    if compression is None:
        dataset = group.create_dataset(name, shape, field.dtype)
    else:
        dataset = hdf5.create_dataset(group, name, shape, field.dtype, compression)
    digest, start = xxhash.xxh3_64(), 0
    for part in parts:
        digest.update(part.data)
        dataset[start : start + len(part)] = part
        start += len(part)
    if compression is None:
        dataset.attrs[_ATTRIBUTE] = np.uint64(digest.intdigest())


class Checksums:
    """Follows what is read from datasets, each from its first row to its last."""

    def __init__(self) -> None:
        self._digests: dict[h5py.Dataset, xxhash.xxh3_64] = {}

    def add(self, dataset: h5py.Dataset, part: Array) -> Array:
        """Note and return the next `part` of `dataset`."""
        self._digests.setdefault(dataset, xxhash.xxh3_64()).update(part.data)
        return part

    def verify(self) -> None:
        """Refuse data that is not what was written. Files from before there were checksums pass."""
        for dataset, digest in self._digests.items():
            if _ATTRIBUTE in dataset.attrs and int(dataset.attrs[_ATTRIBUTE]) != digest.intdigest():
                raise FileFormatError(
                    f"is damaged: {dataset.name!r} fails its checksum. If you edited it on purpose, "
                    f"delete its attribute {_ATTRIBUTE!r}"
                )
