"""The places in Python that a recording depends on, and the check of them before each replay."""

import gc
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

MISSING = object()
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]
_BOUNDARY = [MISSING]  # between two containers, so that an item cannot move unnoticed from one to the next


class _Place(NamedTuple):
    read: Callable[[Any, Any, Any], Any]  # such as `getattr` or `dict.get`
    holder: Any
    key: Any
    first: Any


class Places:
    """Attributes, containers, tensors and arrays, each with what it held when it was added."""

    def __init__(self) -> None:
        self.places: dict[Any, _Place] = {}
        self.containers: list[tuple[Any, Any]] = []
        self.tensors: list[tuple[Tensor, bool]] = []
        self.arrays: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, read: Callable[[Any, Any, Any], Any], holder: Any, key: Any) -> Any:
        """Add the place that `read(holder, key, default)` reads, and return what it holds."""
        value = read(holder, key, MISSING)
        self.places.setdefault((read, id(holder), key), _Place(read, holder, key, value))
        return value

    def add_container(self, container: Any) -> None:
        """Add which items a dict, list, set or deque has."""
        self.containers.append((container, _contents(container)))

    def add_tensor(self, tensor: Tensor) -> None:
        """Add which memory a tensor has, and whether it takes gradients. A replay reads its values afresh."""
        self.tensors.append((tensor, tensor.requires_grad))

    def modes(self) -> list[tuple[dict[str, Any], bool]]:
        """The attributes of each module that has been switched between train and eval, and its new mode."""
        return [
            (x.holder, x.holder[x.key]) for x in self.changed() if (x.read, x.key) == (dict.get, "training")
        ]

    def undo(self) -> Iterator[str]:
        """Put back all that has changed, and name each such thing."""
        for tensor, requires_grad in self.tensors:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
                yield "requires_grad"
        for array, values in self.arrays:
            if array.tobytes() != values.tobytes():
                array[...] = values
                yield "an array"
        for place in self.changed():
            _put_back(place)
            yield str(place.key)
        for container, before in self.containers:
            if not _are_identical(_contents(container), before):
                _refill(container, before)
                yield f"a {type(container).__name__}"

    def changed(self) -> list[_Place]:
        """The places that hold something else by now."""
        return [x for x in self.places.values() if x.read(x.holder, x.key, MISSING) is not x.first]


def structure_of(module: nn.Module) -> Places:
    """Which layers, parameters and hooks `module` has."""
    places = Places()
    for part in module.modules():
        places.add(dict.get, vars(part), "_modules")
        for table in ("_modules", "_parameters", *HOOKS):
            places.add_container(getattr(part, table))
    for parameter in module.parameters():
        places.add_tensor(parameter)
    return places


class Watch:
    """Tells whether `places` still hold what they hold now. It runs before each replay, so it loops in C."""

    def __init__(self, places: Places) -> None:
        self._places = places
        columns: dict[Any, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        for place in places.places.values():
            columns[place.read][0].append(place.holder)
            columns[place.read][1].append(place.key)
        self._columns = [(read, holders, keys, repeat(MISSING)) for read, (holders, keys) in columns.items()]
        containers = [container for container, _ in places.containers]
        self._empty = [container for container in containers if not container]
        self._filled = [part for container in containers if container for part in (container, _BOUNDARY)]
        self._tensors = [tensor for tensor, _ in places.tensors]

        # Each is a function and what it is mapped over. Those with nothing to do are left out.
        probes: list[tuple[Any, list[Any]]] = [
            (Tensor.data_ptr, self._tensors),
            (operator.attrgetter("requires_grad"), self._tensors),
            (np.ndarray.tobytes, [array for array, _ in places.arrays]),
            (tuple, [table for table in self._filled if isinstance(table, dict)]),
        ]
        self._probes = [(probe, items, list(map(probe, items))) for probe, items in probes if items]
        self._values = self._read_values()
        self._ambiguous = [(i, value) for i, value in enumerate(self._values) if _may_equal_another(value)]
        self._hook_counts = self._count_hooks()
        self._next_hook = RemovableHandle.next_id

    def intact(self) -> bool:
        """Whether all is as it was."""
        try:
            values = self._read_values()
            if values != self._values or any(self._empty):
                return False
        except Exception:  # as == raises for a new tensor or array
            return False
        for index, before in self._ambiguous:
            if values[index] is not before and not (type(values[index]) is type(before) in (int, float)):
                return False
        for probe, items, expected in self._probes:
            if list(map(probe, items)) != expected:
                return False
        if self._next_hook != RemovableHandle.next_id:  # some hook has been registered, somewhere
            if self._count_hooks() != self._hook_counts:
                return False
            self._next_hook = RemovableHandle.next_id
        return True

    def change(self) -> str:
        """Names something that has changed."""
        return next((str(place.key) for place in self._places.changed()), "a container, an array or a tensor")

    def _read_values(self) -> list[Any]:
        values = gc.get_referents(*self._filled)  # what all of them hold, in a single call
        for column in self._columns:
            values += map(*column)
        return values

    def _count_hooks(self) -> list[int]:
        return [len(tensor._backward_hooks or ()) for tensor in self._tensors]


def _may_equal_another(value: Any) -> bool:
    """Whether == could take another object for it, such as an equal list whose edits are not watched."""
    if isinstance(value, Tensor):
        return value.numel() < 2
    return type(value).__eq__ is not object.__eq__ and not isinstance(value, str | bool | None)


def _contents(container: Any) -> list[Any]:
    """The items of a container. Those of a dict are its keys and values in turn."""
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return sorted(container, key=id) if isinstance(container, set) else list(container)


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(contents)
    else:
        container.update(
            dict(zip(contents[::2], contents[1::2])) if isinstance(container, dict) else contents
        )


def _put_back(place: _Place) -> None:
    is_item = place.read is dict.get
    if place.first is MISSING:
        (operator.delitem if is_item else delattr)(place.holder, place.key)
    else:
        (operator.setitem if is_item else setattr)(place.holder, place.key, place.first)
