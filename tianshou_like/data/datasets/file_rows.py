"""Large arrays that stay in their file, so that an import never holds them beside the buffer."""

import math

import h5py
import numpy as np

from tianshou_like.core.tree import Array

__all__ = ["FileRows"]

_BLOCK_BYTES = 2**19


class FileRows:
    """Stands for an array, and reads the rows that it is indexed with.

    Args:
        dataset: The array, in an open file.
        order: For each row here, the row of `dataset` that it is; None for all, as they lie.
    """

    def __init__(self, dataset: h5py.Dataset, order: Array | None = None) -> None:
        self._dataset = dataset
        self._order = order
        self.dtype = dataset.dtype
        self.shape = dataset.shape if order is None else (len(order), *dataset.shape[1:])
        # HDF5 reads a run of rows far faster than a list of them, and unpacks any chunk that it touches.
        chunk_rows = dataset.chunks[0] if dataset.chunks else 1
        chunk_bytes = chunk_rows * self.dtype.itemsize * math.prod(self.shape[1:])
        self._block_rows = chunk_rows * max(1, _BLOCK_BYTES // chunk_bytes)
        self._latest_block = (-1, np.empty(0))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array) -> Array:
        places = rows if self._order is None else self._order[rows]
        values = np.empty((len(places), *self.shape[1:]), self.dtype)
        blocks, offsets = np.divmod(places.astype(np.int64), self._block_rows)
        for block in np.unique(blocks).tolist():
            if self._latest_block[0] != block:
                start = block * self._block_rows
                self._latest_block = block, self._dataset[start : start + self._block_rows]
            is_inside = blocks == block
            values[is_inside] = self._latest_block[1][offsets[is_inside]]
        return values

    def reordered(self, rows: Array) -> "FileRows":
        """What `self[rows]` holds, still unread."""
        return FileRows(self._dataset, rows if self._order is None else self._order[rows])
