"""Notices a change in the Python objects that a recording read."""

import gc
import operator
import random
from collections import deque
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_DEPTH = 3  # how far plain objects and containers are followed; modules are followed to their leaves
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_requires_grad = operator.attrgetter("requires_grad")


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Where torch keeps the hooks that run when `module` is called."""
    return [getattr(module, name) for name in _HOOKS] + _GLOBAL_HOOKS


class Reach:
    """All that some attributes of a module hold, by kind.

    Args:
        owner: The module.
        names: Its attributes.
        others: Further objects.
        structure_only: Follow only modules and parameters.
    """

    def __init__(
        self,
        owner: nn.Module,
        names: Iterable[str],
        others: Iterable[Any] = (),
        *,
        structure_only: bool = False,
    ) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        self.containers: list[Any] = [owner._modules, owner._parameters] if structure_only else []
        self._structure_only = structure_only
        self._seen = {id(owner)}
        stored = {**owner._modules, **owner._parameters, **owner._buffers, **vars(owner)}
        for value in (*(stored.get(name, getattr(type(owner), name, None)) for name in names), *others):
            self._follow(value, _DEPTH)

    def _follow(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or isinstance(
            value, type | FunctionType | MethodType | ModuleType | Watch
        ):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            self._follow_module(value)
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random | torch.Generator):
            self.generators.append(value)
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
        elif depth and isinstance(value, dict | list | deque | set | tuple):
            if not isinstance(value, tuple):
                self.containers.append(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._follow(item, depth - 1)
        elif depth and isinstance(getattr(value, "__dict__", None), dict):
            self._follow(vars(value), depth)

    def _follow_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        self.containers += [module._modules, module._parameters]
        held: list[Any] = [*module._modules.values(), *module._parameters.values()]
        if not self._structure_only:
            self.containers += [module._buffers, vars(module)]
            held += module._buffers.values()
            held += [value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE]
        for value in held:
            self._follow(value, _DEPTH)


class Watch:
    """Tells whether some attributes of a module, and all that they hold, are as they were.

    It is asked before every replay, so each of its loops stays in C.

    Args:
        owner: The module.
        names: Its attributes.
        others: Further objects.
        structure_only: Watch which modules, parameters, hooks and attributes there are, but no other values.
        gradients: Also watch which tensors take gradients.
    """

    def __init__(
        self,
        owner: nn.Module,
        names: Iterable[str],
        others: Iterable[Any] = (),
        *,
        structure_only: bool = False,
        gradients: bool = True,
    ) -> None:
        self._names = list(names)
        reach = Reach(owner, self._names, others, structure_only=structure_only)
        tables = (owner._modules, owner._parameters, owner._buffers)
        self._tables: list[Any] = [
            next((table for table in tables if name in table), vars(owner)) for name in self._names
        ]
        self._class = type(owner)
        self._from_class = operator.attrgetter(
            "__name__", *(n for n in self._names if hasattr(self._class, n))
        )
        self._tensors = reach.tensors
        self._hooks = [
            *_GLOBAL_HOOKS,
            *(getattr(module, name) for module in reach.modules for name in _HOOKS),
        ]
        self._containers = [*reach.containers, *filter(None, self._hooks)]

        # Each is a function and what it is mapped over. Those with nothing to do are left out.
        probes: list[tuple[Any, list[Any]]] = [
            (Tensor.data_ptr, reach.tensors),
            (_requires_grad, reach.tensors if gradients else []),
            (np.ndarray.tobytes, reach.arrays),
            (len, [vars(module) for module in (owner, *reach.modules)] if structure_only else []),
        ]
        self._probes = [(probe, items, list(map(probe, items))) for probe, items in probes if items]
        self._values = self._read_values()
        # For a tensor of one element, == takes a new one of equal value for the same.
        self._singles = [
            (i, x) for i, x in enumerate(self._values) if isinstance(x, Tensor) and x.numel() < 2
        ]
        self._hook_counts = self._count_hooks()
        self._next_hook = RemovableHandle.next_id

    def intact(self) -> bool:
        """Whether all is as it was."""
        try:
            values = self._read_values()
            if values != self._values:
                return False
        except (RuntimeError, ValueError, AttributeError):  # as == raises for a new tensor or array
            return False
        for index, tensor in self._singles:
            if values[index] is not tensor:
                return False
        for probe, items, expected in self._probes:
            if list(map(probe, items)) != expected:
                return False
        if self._next_hook != RemovableHandle.next_id:  # some hook has been registered, somewhere
            if self._count_hooks() != self._hook_counts:
                return False
            self._next_hook = RemovableHandle.next_id
        return True

    def _read_values(self) -> list[Any]:
        values = gc.get_referents(*self._containers)  # what all of them hold, in a single call
        values += map(dict.get, self._tables, self._names)
        values.append(self._from_class(self._class))
        return values

    def _count_hooks(self) -> list[int]:
        return [len(table or ()) for table in (*self._hooks, *(x._backward_hooks for x in self._tensors))]
