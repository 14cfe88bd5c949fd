"""Notices a change in the Python objects that a recording read, and can undo it.

The check runs before every replay, so each of its loops stays in C.
"""

import gc
import operator
import random
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

_DEPTH = 3  # how far plain objects and containers are followed; modules are followed to their leaves
_MISSING = object()
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
_gradient_state = operator.attrgetter("requires_grad", "_backward_hooks")


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Where torch keeps the hooks that run when `module` is called."""
    return [getattr(module, name) for name in _HOOKS] + _GLOBAL_HOOKS


class Watch:
    """The present state of some attributes of a module, and of all that they hold.

    Args:
        owner: The module.
        names: Its attributes.
        others: Further objects.
        structure_only: Watch which modules, tensors and hooks there are, and no other values.
    """

    def __init__(
        self, owner: nn.Module, names: Iterable[str], others: Iterable[Any] = (), structure_only: bool = False
    ) -> None:
        self.modules: list[nn.Module] = []
        self.generators: list[Any] = []
        self._structure_only = structure_only
        self._seen = {id(owner)}
        self._tables: list[Any] = []  # containers whose members are compared
        self._tensor_tables: list[Any] = [owner._parameters, owner._buffers]  # and those, by identity
        self._hooks: list[Any] = list(_GLOBAL_HOOKS)
        self._tensors: list[Tensor] = []
        self._arrays: list[np.ndarray] = []

        self._names = list(names)
        self._lookup = vars(owner).get
        self._class = type(owner)
        self._tables.append(owner._modules)
        self._class_names = [name for name in self._names if hasattr(self._class, name)]
        stored = {**owner._modules, **owner._parameters, **owner._buffers, **vars(owner)}
        for name in self._names:
            self._walk(stored.get(name, getattr(self._class, name, None)), _DEPTH)
        for other in others:
            self._walk(other, _DEPTH)
        self._tensor_tables = [table for table in self._tensor_tables if table or structure_only]
        self._sized = [vars(module) for module in (owner, *self.modules)] if structure_only else []
        self._from_class = operator.attrgetter("__name__", *self._class_names)
        self._state = self._read()
        self._members = gc.get_referents(*self._tensor_tables)
        self._copies = [(table, table.copy()) for table in self._tables + self._tensor_tables]
        self._copies.append((vars(owner), vars(owner).copy()))

    def intact(self) -> bool:
        """Whether all is as it was."""
        try:
            if self._read() != self._state:
                return False
        except (RuntimeError, ValueError, AttributeError):  # a new tensor or array met its forerunner
            return False
        members = gc.get_referents(*self._tensor_tables)
        return len(members) == len(self._members) and all(map(operator.is_, members, self._members))

    def undo(self) -> Iterator[str]:
        """Put back what has been assigned since, and name each such attribute or container."""
        for tensor, (requires_grad, _) in zip(self._tensors, self._state[-1]):
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
                yield "requires_grad"
        for array, before in zip(self._arrays, self._state[-2]):
            if array.tobytes() != before:
                array[...] = np.frombuffer(before, array.dtype).reshape(array.shape)
                yield "an array"
        for table, before in self._copies:
            if isinstance(table, dict):
                changed = [k for k in table | before if table.get(k, _MISSING) is not before.get(k, _MISSING)]
            else:
                arranged = sorted if isinstance(table, set) else list
                is_same = arranged(map(id, table)) == arranged(map(id, before))
                changed = [] if is_same else [f"a {type(table).__name__}"]
            if changed:
                table.clear()
                (table.extend if isinstance(table, list | deque) else table.update)(before)
                yield from map(str, changed)

    def _read(self) -> list[Any]:
        # gc.get_referents lists what many containers hold in a single call.
        return [
            gc.get_referents(*self._tables),
            list(map(self._lookup, self._names)),
            self._from_class(self._class),
            list(map(len, self._sized)),
            list(map(len, self._hooks)) if any(self._hooks) else None,
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(np.ndarray.tobytes, self._arrays)),
            list(map(_gradient_state, self._tensors)),
        ]

    def _walk(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or isinstance(value, _NOT_FOLLOWED):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._tensors.append(value)
        elif isinstance(value, nn.Module):
            self._walk_module(value)
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self.generators.append(value)
        elif isinstance(value, np.ndarray):
            self._arrays.append(value)
        elif depth and isinstance(value, dict | list | deque | set | tuple):
            if not isinstance(value, tuple):
                self._tables.append(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._walk(item, depth - 1)
        elif depth and isinstance(getattr(value, "__dict__", None), dict):
            self._walk(vars(value), depth)

    def _walk_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        self._hooks += hook_tables(module)[: len(_HOOKS)]
        self._tensor_tables += [module._parameters, module._buffers]
        if module._modules:
            self._tables.append(module._modules)
        held = [*module._modules.values(), *module._parameters.values(), *module._buffers.values()]
        if not self._structure_only:
            self._tables.append(vars(module))
            held += [value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE]
        for value in held:
            self._walk(value, _DEPTH)


_NOT_FOLLOWED = (type, FunctionType, MethodType, ModuleType, Watch)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
