"""What the importers share: checked reading, and the way from plain arrays to a buffer."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import h5py
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError, UsageError, check_memory
from tianshou_like.core.spaces import Array, Tree, tree_leaves, tree_map
from tianshou_like.data.batch import Batch
from tianshou_like.data.buffer import CachedReplayBuffer, storage_of

_BLOCK_BYTES = 2**19
_CHUNK_BYTES = 2**19
_MAX_DEPTH = 16
_MAX_ENVS = 2**20


class FileRows:
    """An array that stays in its file, so that an import never holds it whole. Indexing it reads rows.

    Args:
        dataset: The array, in an open file.
        order: For each row here, the row of `dataset` that it is; None for all, in the file's order.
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


def open_tree(group: h5py.Group, name: str) -> Tree:
    """The dataset `name`, or nested dicts of datasets if it is a group. Nothing is read yet."""
    visited = set()

    def visit(name: str, depth: int) -> Tree:
        node = hdf5.member(group, name)
        if not isinstance(node, h5py.Group):
            return hdf5.dataset(group, name)
        if depth == _MAX_DEPTH:
            raise FileFormatError(f"its groups are nested more than {_MAX_DEPTH} deep")
        if node in visited:  # a few such links would stand for billions of arrays
            raise FileFormatError(f"{name!r} is a second link to a group, and links are not followed")
        visited.add(node)
        children = {key: visit(f"{name}/{key}", depth + 1) for key in node}
        if children and set(children) == {f"_index_{i}" for i in range(len(children))}:  # Minari's tuples
            return tuple(children[f"_index_{i}"] for i in range(len(children)))
        return children

    return visit(name, 0)


def load(datasets: dict[str, Tree], *, unread: Collection[str] = ()) -> dict[str, Tree]:
    """Read datasets that must all have the same number of rows.

    Those named in `unread` become `FileRows`, if they have several numbers a row.
    """
    leaves = tree_leaves(datasets)
    if len({leaf.shape[:1] for leaf in leaves}) != 1 or not leaves[0].shape:
        raise FileFormatError(f"its arrays differ in length: { {leaf.name: leaf.shape for leaf in leaves} }")
    check_memory("importing it", 2.0 * sum(leaf.nbytes for leaf in leaves))

    def defer(leaf: h5py.Dataset) -> Array | FileRows:
        hdf5.check_written(leaf)
        return FileRows(leaf) if math.prod(leaf.shape[1:]) > 1 else leaf[()]

    return {name: tree_map(defer if name in unread else read_whole, tree) for name, tree in datasets.items()}


def read_whole(dataset: h5py.Dataset) -> Array:
    """All of `dataset`, provided that it was written."""
    hdf5.check_written(dataset)
    return dataset[()]


def select(rows: Batch, chosen: Array) -> Batch:
    """`rows[chosen]`, in which `FileRows` stay unread."""

    def pick(column: Array | FileRows) -> Array | FileRows:
        return column.reordered(chosen) if isinstance(column, FileRows) else column[chosen]

    return Batch(**tree_map(pick, vars(rows)))


def as_vector(name: str, values: Tree) -> Array:
    """One number a row, given as (N,) or (N, 1)."""
    if not isinstance(values, np.ndarray) or values.shape[1:] not in ((), (1,)):
        raise FileFormatError(f"{name!r} must hold one number a step")
    return values.reshape(-1)


def as_flags(name: str, values: Tree) -> Array:
    """Booleans, given as such or as the numbers 0 and 1."""
    values = as_vector(name, values)
    wrong = values[(values != 0) & (values != 1)]
    if len(wrong):
        raise FileFormatError(f"{name!r} must hold only 0 and 1, but holds {wrong[0]}")
    return values.astype(bool)


def follows(obs: Tree, obs_next: Tree) -> Array:
    """For each row but the newest, whether the row after it starts from its next observation."""
    pairs = zip(tree_leaves(obs), tree_leaves(obs_next), strict=True)
    same = [(now[1:] == then[:-1]).all(axis=tuple(range(1, now.ndim))) for now, then in pairs]
    return np.logical_and.reduce(same)


def to_buffer(rows: Batch, *, store_obs_next: bool, caveat: str = "") -> tuple[CachedReplayBuffer, list[str]]:
    """A buffer that holds a dataset's steps, and what to warn of.

    Args:
        rows: The steps by env and then time, with `last` where the source says that a run of steps stops.
            `obs_next` is absent if the source has none. Observations and actions may be `FileRows`.
        store_obs_next: As for the buffer.
        caveat: What to add to the warning about rows left out.
    """
    doubts = []
    if not len(rows):
        raise FileFormatError("holds no steps")
    rows.last = rows.last | rows.terminated | rows.truncated
    rows.last[-1] = True
    if "obs_next" in rows:
        if tree_map(np.shape, rows.obs) != tree_map(np.shape, rows.obs_next):
            raise FileFormatError("its observations and next observations differ in keys or shapes")
        usable = np.ones(len(rows), bool)
    else:
        usable = rows.terminated | ~rows.last  # nothing is bootstrapped after a terminal step
        if not usable.all():
            doubts.append(
                f"left out {np.count_nonzero(~usable)} of {len(rows)} rows, "
                f"{np.count_nonzero(rows.rew[~usable])} of them with a reward: the file holds no next "
                "observations, and the last step of an episode that did not terminate has no row after it "
                f"to supply one{caveat}"
            )
        if not usable.any():
            raise FileFormatError(doubts[-1])
    is_column = isinstance(rows.act, np.ndarray) and rows.act.shape[1:] == (1,)
    if is_column and rows.act.dtype.kind in "iu":  # discrete actions
        rows.act = rows.act[:, 0]

    buffer = _empty_buffer(rows, int(usable.sum()), store_obs_next)
    for chunk in _chunks(rows, usable):
        buffer.add(chunk)
    return buffer, doubts


def _empty_buffer(rows: Batch, size: int, store_obs_next: bool) -> CachedReplayBuffer:
    num_envs = max(int(rows.env_id.max()), 0) + 1
    if num_envs > _MAX_ENVS:
        raise UsageError(f"its env_id {num_envs - 1:,} is past the limit of {_MAX_ENVS:,} envs")
    seen = [rows.obs, *([rows.obs_next] if "obs_next" in rows else [])]
    observation_space, action_space = _infer_space(*seen), _infer_space(rows.act)
    buffer = CachedReplayBuffer(
        size,
        num_envs,
        observation_space=observation_space,
        action_space=action_space,
        store_obs_next=store_obs_next,
    )
    storage = storage_of(buffer)
    assert storage is not None
    storage.spaces_inferred = True
    return buffer


def _chunks(rows: Batch, usable: Array) -> Iterator[Batch]:
    """The usable rows, each with a next observation. A terminal row that lacks one repeats its own."""
    row_bytes = sum(leaf.dtype.itemsize * math.prod(leaf.shape[1:]) for leaf in tree_leaves(vars(rows)))
    step = max(1, _CHUNK_BYTES // row_bytes)
    for start in range(0, len(rows), step):
        stop = min(start + step, len(rows))
        window = rows[np.arange(start, min(stop + 1, len(rows)))]  # with the row that follows the chunk
        chosen = np.flatnonzero(usable[start:stop])
        if "obs_next" in rows:
            window.last[:-1] |= ~follows(window.obs, window.obs_next)  # a reset that left no flag
            yield window[: stop - start]
        elif len(chosen):
            chunk = window[chosen]
            following = np.where(chunk.terminated, chosen, chosen + 1)
            chunk.obs_next = window[following].obs
            chunk.last = chunk.terminated | ~usable[start + following]
            yield chunk


def _infer_space(values: Tree, *more: Tree) -> Space[Any]:
    """The widest Box of the values' dtype, or for single integers the Discrete space that they span."""
    if isinstance(values, dict):
        return Dict({key: _infer_space(values[key], *(x[key] for x in more)) for key in values})
    if isinstance(values, tuple):
        return Tuple([_infer_space(*items) for items in zip(values, *more)])
    shape, dtype = values.shape[1:], values.dtype
    if dtype.kind == "f":
        return Box(-np.inf, np.inf, shape, dtype.type)
    if dtype.kind == "b":
        return Box(0, 1, shape, dtype.type)
    if not shape:
        start = min(0, *(int(x.min()) for x in (values, *more)))
        return Discrete(max(int(x.max()) for x in (values, *more)) - start + 1, start=start)
    return Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)
