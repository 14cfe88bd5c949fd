"""The files of Tianshou's `ReplayBuffer.save_hdf5`. They hold pickles, none of which is needed."""

import h5py
import numpy as np

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError
from tianshou_like.core.spaces import Array, Tree, tree_leaves
from tianshou_like.data.batch import Batch
from tianshou_like.data.datasets.steps import as_flags, as_vector, load, open_tree, select


def read_tianshou(file: h5py.File) -> Batch:
    """The steps of a plain, vector or cached buffer."""
    meta = hdf5.member(file, "_meta")
    present = set(meta)
    if not present:
        raise FileFormatError("holds no steps")
    if "info" in present and isinstance(info := hdf5.member(meta, "info"), h5py.Group):
        present |= {f"info/{key}" for key in info}
    # Before Gymnasium there was one flag, and `info` told a time limit from a true end.
    flags = ["terminated", "truncated"] if "terminated" in present else ["done"]
    optional = ["obs_next", "info/env_id", *(["info/TimeLimit.truncated"] if "done" in flags else [])]
    names = ["obs", "act", "rew", *flags, *(name for name in optional if name in present)]
    data = load({name: _open_unpickled(meta, name) for name in names}, unread=("obs", "obs_next", "act"))

    rew = as_vector("rew", data["rew"])
    segments = _segments(file, len(rew))
    if "done" in flags:
        done = as_flags("done", data["done"])
        data["truncated"] = done & as_flags("info", data.get("info/TimeLimit.truncated", np.zeros_like(done)))
        data["terminated"] = done & ~data["truncated"]
    rows = Batch(
        **{name: data[name] for name in ("obs", "act", "obs_next") if name in data},
        **{name: as_flags(name, data[name]) for name in ("terminated", "truncated")},
        rew=rew,
        env_id=as_vector("env_id", data.get("info/env_id", np.zeros(len(rew)))).astype(np.int64),
        last=np.zeros(len(rew), bool),
    )
    # A plain buffer, and the first segment of a cached one, may hold any env's steps. Others hold one's.
    shared = "cached_buffer_num" in file.attrs or "_offset" not in file
    for env, segment in enumerate(segments[shared:]):
        rows.env_id[segment] = env
    for segment in segments:
        rows.last[segment[-1:]] = True
    order = np.concatenate(segments)
    order = order[rows.env_id[order].argsort(kind="stable")]
    rows = select(rows, order.astype(np.min_scalar_type(len(rew))))
    rows.last[:-1] |= rows.env_id[:-1] != rows.env_id[1:]
    return rows


def _segments(file: h5py.File, capacity: int) -> list[Array]:
    """The rows in use in each of the buffer's rings, oldest first."""

    def read(name: str) -> list[int]:
        return np.ravel(_open_unpickled(file, name)[()]).astype(np.int64).tolist()

    vector = "_offset" in file
    offsets = read("_offset") if vector else [0]
    lengths = read("_lengths") if vector else [int(file.attrs["_size"])]
    newest = read("last_index")
    if not offsets or not len(offsets) == len(lengths) == len(newest):
        raise FileFormatError("is inconsistent: its rings' offsets, lengths and cursors differ in number")
    segments = []
    for start, length, last, end in zip(offsets, lengths, newest, [*offsets[1:], capacity]):
        if not 0 <= start <= start + length <= end <= capacity or (length and not 0 <= last - start < length):
            raise FileFormatError("is inconsistent: a ring's length or cursor lies outside the ring")
        segments.append(start + np.roll(np.arange(length), start - last - 1))
    return segments


def _open_unpickled(group: h5py.Group, name: str) -> Tree:
    datasets = open_tree(group, name)
    for dataset in tree_leaves(datasets):
        if dataset.attrs.get("__data_type__", "ndarray") not in ("ndarray", "Tensor"):
            raise FileFormatError(
                f"{dataset.name!r} is a pickle, and pickles are never loaded; save it as arrays of numbers"
            )
    return datasets
