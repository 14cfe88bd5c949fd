"""The buffer's HDF5 format, which docs/buffer.md describes.

The file holds no row numbers for neighbours. It holds each env's steps in time order and where episodes
end, and the links are rebuilt from that, so no file can make a kernel reach outside its arrays.

HDF5's own Fletcher-32 checksum would more than double the time to save or load the large arrays. So it is
used only where they are compressed, and must be checked before they are unpacked. Others have their XXH3.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np
import xxhash

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError, check_choice, check_count, check_memory, check_number
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.spaces import Array, space_from_json, space_to_json
from tianshou_like.data import ring as r
from tianshou_like.data.layout import EXTRAS, SPACES, Field, Path
from tianshou_like.data.storage import Storage

VERSION = 1

_CHECKSUM = "xxh3"  # the attribute of a dataset
_CHUNK_BYTES = 2**22
_ENDS = Field(("book", "ends"), (), np.dtype(bool))
_SERIAL = Field(("book", "serial"), (), np.dtype(np.int64))
_PRIORITY = Field(("book", "priority"), (), np.dtype(np.float64))


def write(
    group: h5py.Group,
    settings: dict[str, Any],
    extras: dict[str, Any],
    storage: Storage | None,
    compression: str | None,
) -> None:
    """Store a buffer in `group`, a chunk at a time. `extras` are further entries for its JSON header."""
    if compression is not None:
        check_choice("compression", compression, ("gzip", "lzf"))
    spaces = {name: None if storage is None else space_to_json(settings[name]) for name in SPACES}
    inferred = storage is not None and storage.spaces_inferred
    columns = {name: {key: x.as_tuple() for key, x in settings[name].items()} for name in EXTRAS}
    header = {"settings": settings | spaces | columns, "spaces_inferred": inferred, **extras}
    if storage is not None:
        state, tree = storage.ring.state, storage.ring.tree
        header |= {"cursor": int(state[r.CURSOR]), "main_rows": int(state[r.IN_MAIN])}
        header["action_scale_unknown"] = storage.action_scale_unknown
        header |= {"added": int(state[r.ADDED]), "new_priority": float(tree[0]) if len(tree) else None}
        _write_rows(storage, group, compression)
        if storage.frame_leaves:
            _write_side(storage, group, compression)
    hdf5.mark(group, "buffer", VERSION)
    hdf5.write_json(group, "header", header)


def masked_spec(env_spec_json: str | None) -> str | None:
    """An env's spec as it may be written to a file: without any secret among its arguments."""
    try:
        return env_spec_json and json.dumps(mask_secrets(json.loads(env_spec_json)))
    except ValueError:  # it is no JSON
        return str(mask_secrets(env_spec_json))


def read_header(group: h5py.Group) -> dict[str, Any]:
    """The JSON header in `group`, with its "settings" as the constructor takes them."""
    hdf5.check_mark(group, "buffer", VERSION)
    header = hdf5.read_json(group, "header")
    settings = header["settings"]
    for name in SPACES:
        settings[name] = None if settings[name] is None else space_from_json(settings[name])
    for name in EXTRAS:
        settings[name] = {key: tuple(column) for key, column in settings[name].items()}
    if settings["observation_space"] is not None:  # before anything is allocated for each env
        caches = hdf5.dataset(group, "book/cache_rows")
        complete = caches.shape == (settings["num_envs"],) and caches.id.get_storage_size() >= caches.size
        _require(complete, "it does not have a cache for each env")
    return header


def read_steps(group: h5py.Group, header: dict[str, Any], storage: Storage) -> None:
    """Fill an empty `storage` that was built from the header. Everything in the file is checked."""
    storage.spaces_inferred = bool(header["spaces_inferred"])
    storage.action_scale_unknown = bool(header.get("action_scale_unknown"))
    if header["new_priority"] is not None:  # also if the buffer had `prioritized` switched off for now
        storage.keep_priorities()
    _read_cursors(storage, group, header)
    _read_rows(storage, group)
    if storage.frame_leaves:
        _read_side(storage, group)


def _write_rows(storage: Storage, group: h5py.Group, compression: str | None) -> None:
    ring = storage.ring
    hdf5.write_array(group, "book/cache_rows", ring.envs[:, r.FILL])
    hdf5.write_array(group, "book/env_steps", ring.envs[:, r.STEPS])
    columns = _row_columns(storage)
    if len(ring.tree):
        columns.append((_name(_PRIORITY.path), _PRIORITY, ring.tree[storage.capacity :]))
    for name, field, array in columns:
        parts = (array[rows] for _, rows in _chunks(storage, field.nbytes))
        _write_column(group, name, field, len(storage), parts, compression)
    # The newest row of a running episode has no successor either, but that one is in a cache.
    ends = (
        storage.is_last(rows) & (place.start < ring.state[r.IN_MAIN]) for place, rows in _chunks(storage, 8)
    )
    _write_column(group, _name(_ENDS.path), _ENDS, len(storage), ends, compression)


def _read_cursors(storage: Storage, group: h5py.Group, header: dict[str, Any]) -> None:
    state, envs = storage.ring.state, storage.ring.envs
    cursor, in_main, added = (check_count(name, header[name], 0) for name in ("cursor", "main_rows", "added"))
    fill, steps = (_integers(group, f"book/{name}") for name in ("cache_rows", "env_steps"))
    _require(fill.shape == steps.shape, "it does not have a step count for each env")
    _require(((fill >= 0) & (fill <= storage.cache_size)).all(), "a cache's cursor lies outside the cache")
    wrapped = in_main == storage.size
    _require(cursor < storage.size and (wrapped or cursor == in_main), "the ring's cursor is out of place")
    _require(in_main + fill.sum() <= added == steps.sum(), "its step counts disagree")
    state[[r.CURSOR, r.IN_MAIN, r.STORED, r.ADDED]] = cursor, in_main, in_main + fill.sum(), added
    envs[:, r.FILL] = fill
    envs[:, r.STEPS] = steps
    if len(storage.ring.tree):
        storage.ring.tree[0] = check_number("new_priority", header["new_priority"], 1, r.MAX_PRIORITY)


def _read_rows(storage: Storage, group: h5py.Group) -> None:
    ring, n = storage.ring, len(storage)
    for name, field, array in _row_columns(storage):
        _read_column(group, name, field, n, array, _chunks(storage, field.nbytes))

    all_ends, all_priorities = np.empty(n, bool), np.empty(n if len(ring.tree) else 0)
    _read_column(group, _name(_ENDS.path), _ENDS, n, all_ends, _in_order(n, 1))
    if len(ring.tree):
        _read_column(group, _name(_PRIORITY.path), _PRIORITY, n, all_priorities, _in_order(n, 8))
    for place, rows in _chunks(storage, 32):
        env_id, serial, ends = storage.arrays[r.ENV_ID][rows], ring.serial[rows], all_ends[place]
        flagged = storage.arrays[r.TERMINATED][rows] | storage.arrays[r.TRUNCATED][rows]
        _require(env_id.min() >= 0 and env_id.max() < storage.num_envs, "an env_id is out of range")
        _require(serial.min() >= 0 and serial.max() < ring.state[r.ADDED], "a serial number is out of range")
        _require(not (flagged & ~ends).any(), "a step is linked past the end of its episode")
        if isinstance(rows, slice):
            rows = np.arange(rows.start, rows.stop)
        else:
            owner = (rows - storage.size) // storage.cache_size
            _require((env_id == owner).all() and not ends.any(), "a cache is not one running episode")
        r.link_rows(ring, rows, env_id, ends)
        if len(ring.tree):
            priorities = all_priorities[place]
            _require(((priorities > 0) & (priorities <= ring.tree[0])).all(), "a priority is out of range")
            r.set_priorities(ring.tree, rows, priorities)
    idle = ring.envs[:, r.FILL] == 0
    _require((ring.envs[idle, r.TAIL] == r.NONE).all(), "a step is linked to one that is not stored")


def _write_side(storage: Storage, group: h5py.Group, compression: str | None) -> None:
    links, tails = storage.ring.links, storage.ring.envs[:, r.TAIL]
    found = {}
    for name, link in (("final", r.FINAL), ("history", r.PREV)):
        places, parts = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for place, rows in _chunks(storage, 8):
            hits = np.flatnonzero(links[rows, link] < r.NONE)
            places.append(place.start + hits)
            parts.append(links[rows, link][hits])
        hdf5.write_array(group, f"{name}/rows", np.concatenate(places))
        found[name] = np.concatenate(parts)
    waiting = np.flatnonzero(tails < r.NONE)
    hdf5.write_array(group, "history/envs", waiting)
    history = storage.trace(np.append(found["history"], tails[waiting]), storage.frame_stack - 1)
    for name, references in (("final", found["final"]), ("history", history.ravel())):
        for column in storage.side:
            field = storage.layout.fields[column]
            array, slots = storage.arrays[column], -2 - references
            frames = (array[slots[place]] for place in _slices(range(len(slots)), field.nbytes))
            _write_column(group, _side_name(name, field), field, len(slots), frames, compression)


def _read_side(storage: Storage, group: h5py.Group) -> None:
    links, envs, depth = storage.ring.links, storage.ring.envs, storage.frame_stack - 1
    rows = np.concatenate(
        [*(np.arange(x.start, x.stop) for x in storage.main_spans()), storage.cached_rows()]
    )
    finals, heads = (rows[_subset(group, f"{name}/rows", len(rows))] for name in ("final", "history"))
    waiting = _subset(group, "history/envs", storage.num_envs)
    histories = len(heads) + len(waiting)
    links[rows, r.FINAL] = r.NONE
    links[finals, r.FINAL] = -2 - np.arange(len(finals))
    _require((links[rows, r.NEXT :] != r.NONE).any(axis=1).all(), "a step has no next observation")
    unlinked = (links[heads, r.PREV] == r.NONE).all() and (envs[waiting, r.TAIL] == r.NONE).all()
    _require(unlinked and (depth > 0 or not histories), "a frame stack has two histories")

    used = len(finals) + histories * depth
    check_memory("its side table", used * sum(storage.layout.fields[c].nbytes + 4 for c in storage.side))
    storage.reset_side(used)
    for name, start, stop in (("final", 0, len(finals)), ("history", len(finals), used)):
        for column in storage.side:
            field, array = storage.layout.fields[column], storage.arrays[column][start:stop]
            parts = _in_order(len(array), field.nbytes)
            _read_column(group, _side_name(name, field), field, len(array), array, parts)
    references = r.chain_slots(storage.ring, len(finals), histories)
    links[heads, r.PREV] = references[: len(heads)]
    envs[waiting, r.TAIL] = references[len(heads) :]


def _row_columns(storage: Storage) -> list[tuple[str, Field, Array]]:
    pairs = [
        pair for i, pair in enumerate(zip(storage.layout.fields, storage.arrays)) if i not in storage.side
    ]
    columns = [(_name(("steps", *field.path)), field, array) for field, array in pairs]
    return [*columns, (_name(_SERIAL.path), _SERIAL, storage.ring.serial)]


def _chunks(storage: Storage, row_bytes: int) -> Iterator[tuple[slice, Any]]:
    """Pairs of rows in the file and in memory: the ring from its oldest row, and then the caches."""
    position = 0
    for span in storage.main_spans():
        for rows in _slices(span, row_bytes):
            yield slice(position, position := position + rows.stop - rows.start), rows
    cached = storage.cached_rows()
    for part in _slices(range(len(cached)), row_bytes):
        yield slice(position + part.start, position + part.stop), cached[part]


def _in_order(n: int, row_bytes: int) -> list[tuple[slice, slice]]:
    """Like `_chunks`, for `n` rows that have the same order in the file and in memory."""
    return [(part, part) for part in _slices(range(n), row_bytes)]


def _slices(span: range, row_bytes: int) -> list[slice]:
    step = max(1, _CHUNK_BYTES // max(1, row_bytes))
    return [slice(start, min(start + step, span.stop)) for start in span[::step]]


def _name(path: Path) -> str:
    # HDF5 gives "/" and "." a meaning, and has no empty name.
    parts = (quote(str(key), safe="") for key in path)
    return "/".join({"": "%", ".": "%2E"}.get(part, part) for part in parts)


def _side_name(table: str, field: Field) -> str:
    return _name((table, "obs_next" if table == "final" else "obs", *field.path[1:]))


def _write_column(
    group: h5py.Group, name: str, field: Field, n: int, parts: Iterable[Array], compression: str | None
) -> None:
    """Store `parts` end to end as a dataset of `n` rows of `field`."""
    shape = (n, *field.shape)
    if compression is None:
        dataset = group.create_dataset(name, shape, field.dtype)
    else:
        dataset = hdf5.create_dataset(group, name, shape, field.dtype, compression)
    digest, start = xxhash.xxh3_64(), 0
    for part in parts:
        hdf5.stop_if_abandoned()
        digest.update(part.data)
        dataset[start : start + len(part)] = part
        start += len(part)
    if compression is None:
        dataset.attrs[_CHECKSUM] = np.uint64(digest.intdigest())


def _read_column(
    group: h5py.Group, name: str, field: Field, n: int, array: Array, parts: Iterable[tuple[slice, Any]]
) -> None:
    """Check a dataset of `n` rows of `field`, and read it into `array`. `parts` are as from `_chunks`."""
    dataset, shape = hdf5.dataset(group, name), (n, *field.shape)
    _require(
        dataset.shape == shape and dataset.dtype.newbyteorder("=") == field.dtype,
        f"{name!r} is {dataset.dtype}{list(dataset.shape)}, but should be {field.dtype}{list(shape)}",
    )
    hdf5.check_written(dataset)
    digest = xxhash.xxh3_64()
    for place, rows in parts:
        if isinstance(rows, slice) and field.nbytes:
            dataset.read_direct(array, place, rows)
        else:
            array[rows] = dataset[place]
        digest.update(array[rows].astype(dataset.dtype, copy=False).data)  # in the file's byte order
        if field.must_be_finite and field.dtype.kind == "f":
            _require(np.isfinite(array[rows]).all(), f"{field.name} holds a NaN or an infinity")
    # Files from before there were checksums lack the attribute.
    if _CHECKSUM in dataset.attrs and int(dataset.attrs[_CHECKSUM]) != digest.intdigest():
        raise FileFormatError(
            f"is damaged: {dataset.name!r} fails its checksum. If you edited it on purpose, "
            f"delete its attribute {_CHECKSUM!r}"
        )


def _integers(group: h5py.Group, name: str) -> Array:
    dataset = hdf5.dataset(group, name)
    _require(dataset.ndim == 1 and dataset.dtype.kind == "i", f"{name!r} is not a list of integers")
    return dataset[()].astype(np.int64)


def _subset(group: h5py.Group, name: str, count: int) -> Array:
    indices = _integers(group, name)
    ascending = (indices[1:] > indices[:-1]).all()
    _require(ascending and ((indices >= 0) & (indices < count)).all(), f"{name!r} links to no stored step")
    return indices


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise FileFormatError(f"is inconsistent: {fault}")
