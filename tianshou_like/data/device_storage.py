"""A buffer's storage with its wide columns on a device: observations, actions, and extras that are arrays.

A `Storage` on the host holds all else, and in place of each wide value the *place* of its row on the device.
So rows spill, wrap and are drawn just as on the host, while a wide row is written once and never moves.
"""

import copy
from typing import Any, NamedTuple

import numpy as np

from tianshou_like.core.spaces import Array, Tree, tree_leaves, tree_map
from tianshou_like.data import ring as r
from tianshou_like.data.batch import Batch
from tianshou_like.data.layout import Field, Layout, convert
from tianshou_like.data.storage import Storage

_PLACE = np.dtype(np.int64)


class WideColumn(NamedTuple):
    """Reads a column on the device as if it were an array of the host's rows, for files and checks."""

    store: Any
    tensor: Any
    places: Array

    def __getitem__(self, rows: Any) -> Array:  # type: ignore[override]
        return self.store.download(self.tensor[self.store.upload(self.places[rows])])


class DeviceStorage:
    """Takes the place of a `Storage`. What involves no wide column is left to `host`.

    Args:
        source: The steps to begin with. It is left as it is.
        store: A `TensorStore`, which makes and moves the tensors.
    """

    def __init__(self, source: Storage, store: Any) -> None:
        self.store, self.layout, self.row_bytes = store, source.layout, source.row_bytes
        self.spaces_inferred, self.action_scale_unknown = source.spaces_inferred, source.action_scale_unknown
        fields = self.layout.fields
        # A step is written before the one that it replaces is dropped, so some places are always spare.
        self._n_place = source.capacity + source.capacity // 16 + source.num_envs
        self._tensors = {
            i: store.allocate((self._n_place, *field.shape), field.dtype)
            for i, field in enumerate(fields)
            if _is_wide(field)
        }
        self._roots = {str(fields[i].path[0]) for i in self._tensors}
        self._free = np.zeros(0, _PLACE)
        narrow = copy.copy(self.layout)
        narrow.fields = [Field(field.path, (), _PLACE) if _is_wide(field) else field for field in fields]
        self.host = _converted(source, narrow)
        for rows in source.chunks(source.rows()):
            places = store.upload(rows)
            for i, tensor in self._tensors.items():
                tensor[places] = store.upload(source.arrays[i][rows])
                self.host.arrays[i][rows] = rows
        self.arrays: list[Any] = [
            WideColumn(store, self._tensors[i], array) if i in self._tensors else array
            for i, array in enumerate(self.host.arrays)
        ]
        self.named = {field.name: array for field, array in zip(fields, self.arrays)}

    def __getattr__(self, name: str) -> Any:
        if "host" not in vars(self):  # while it is being copied
            raise AttributeError(name)
        return getattr(self.host, name)

    def __len__(self) -> int:
        return len(self.host)

    def to_host(self) -> Storage:
        """A copy that lies wholly on the host."""
        storage = _converted(self.host, self.layout)
        storage.spaces_inferred, storage.action_scale_unknown = (
            self.spaces_inferred,
            self.action_scale_unknown,
        )
        for rows in storage.chunks(storage.rows()):
            for i in self._tensors:
                storage.arrays[i][rows] = self.arrays[i][rows]
        return storage

    def change_layout(self, layout: Layout) -> None:
        """As for a `Storage`, by way of the host."""
        storage = self.to_host()
        storage.change_layout(layout)
        vars(self).update(vars(DeviceStorage(storage, self.store)))

    def add(self, given: dict[str, Tree], starts: Array | None = None) -> None:
        """As for a `Storage`, with arrays or tensors. It waits for the device once."""
        values = self._checked(self.layout.flatten(given, self.num_envs))
        if starts is not None:
            self.cut_before(values[r.ENV_ID], starts)
        done, n = 0, len(values[r.ENV_ID])
        while done < n:
            places = self._take_places(n - done)
            part = [value[done : done + len(places)] for value in values]
            index = self.store.upload(places)
            for i, tensor in self._tensors.items():
                tensor[index] = part[i]
                part[i] = places
            self.host.write(part)
            done += len(places)

    def _checked(self, given: list[Any]) -> list[Any]:
        """A batch's values in their stored dtypes, with the wide ones on the device."""
        store, fields, steps = self.store, self.layout.fields, self.ring.envs[:, r.STEPS]
        rows = np.shape(given[r.ENV_ID])
        if len(rows) == 1 and all(
            store.fits(given[i], (*rows, *fields[i].shape), fields[i].dtype) for i in self._tensors
        ):
            wide = {i: store.upload(given[i], fields[i].dtype) for i in self._tensors}
            finite = tuple(wide[i].isfinite().all() for i in wide if fields[i].must_be_finite)
            narrow = tuple(np.zeros(rows, _PLACE) if i in wide else value for i, value in enumerate(given))
            narrow, finite = store.download((narrow, finite))
            if all(finite):
                return [
                    wide.get(i, x) for i, x in enumerate(convert(self.host.layout.fields, narrow, 1, steps))
                ]
        # The host converts anything else, or says what is wrong with it.
        arrays = convert(fields, store.download(tuple(given)), 1, steps)
        return [store.upload(array) if i in self._tensors else array for i, array in enumerate(arrays)]

    def _take_places(self, count: int) -> Array:
        """From 1 to `count` places that no stored row has. They are looked for only once they run out."""
        if len(self._free) < count:
            is_free, places = np.ones(self._n_place, bool), self.host.arrays[r.OBS]
            is_free[places[: self.ring.state[r.IN_MAIN]]] = is_free[places[self.cached_rows()]] = False
            self._free = np.flatnonzero(is_free)
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def read(self, *arguments: Any) -> dict[str, Tree]:
        """As for a `Storage`, with tensors for the wide columns."""
        return self._with_tensors(self.host.read(*arguments))

    def steps(self, rows: Array) -> Batch:
        """Likewise."""
        return Batch(**self._with_tensors(vars(self.host.steps(rows))))

    def take(self, column: int, rows: Array) -> Array:
        """One field of `rows`, on the host."""
        return self.arrays[column][rows]

    def _with_tensors(self, fields: dict[str, Tree]) -> dict[str, Tree]:
        """`fields` with the wide rows in their places' stead. `obs_next` may be a later step's."""
        now, later = self.store.upload([tree_leaves(fields[root])[0] for root in ("obs", "obs_next")], _PLACE)
        for root in self._roots:
            places = later if root == "obs_next" else now
            fields[root] = tree_map(lambda i, at=places: self._tensors[i][at], self.layout.outline[root])
        return fields


def _is_wide(field: Field) -> bool:
    """The host needs masks, values of `info` and summed columns, whatever their size."""
    if field.path[0] in ("obs", "obs_next", "act"):
        return True
    return bool(field.shape) and not field.summed and field.path[0] not in ("mask", "mask_next", "info")


def _converted(source: Storage, layout: Layout) -> Storage:
    """A copy of `source` in a layout that differs in the wide columns, which are left blank."""
    storage = Storage(
        layout,
        size=source.size,
        num_envs=source.num_envs,
        cache_size=source.cache_size,
        prioritized=False,
        store_obs_next=True,
        frame_stack=1,
    )
    storage.ring = r.Ring(storage.ring.columns, *(array.copy() for array in source.ring[1:]))
    rows = source.rows()
    for old, new, values, array in zip(source.layout.fields, layout.fields, source.arrays, storage.arrays):
        if not (_is_wide(old) or _is_wide(new)):
            array[rows] = values[rows]
    return storage
