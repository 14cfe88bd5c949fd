"""Undoes what a call did to a module in Python, so that recording it leaves no trace."""

import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from tianshou_like.compiler.arguments import convert
from tianshou_like.compiler.watch import Reach

_MISSING = object()


class Snapshot:
    """A module's attributes and all that they hold, to be put back after a call."""

    def __init__(self, owner: nn.Module) -> None:
        own = (vars(owner), owner._modules, owner._parameters, owner._buffers)
        reach = Reach(owner, [name for table in own for name in table])
        self.modules = [owner, *reach.modules]
        self._containers = [(container, container.copy()) for container in (*own, *reach.containers)]
        self._tensors = [(tensor, tensor.requires_grad) for tensor in reach.tensors]
        self._arrays = [(array, array.copy()) for array in reach.arrays]
        self._generators = [(one, _generator_state(one)) for one in (*reach.generators, np.random, random)]

    def undo(self) -> Iterator[str]:
        """Put back what has been assigned since, and name each such attribute or container."""
        for tensor, requires_grad in self._tensors:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
                yield "requires_grad"
        for array, values in self._arrays:
            if array.tobytes() != values.tobytes():
                array[...] = values
                yield "an array"
        for container, before in self._containers:
            if changed := _changes(container, before):
                container.clear()
                refill = container.extend if isinstance(container, list | deque) else container.update
                refill(before)
                yield from changed

    def rewind(self) -> bool:
        """Put back the generators that the recorder does not, and return whether any had moved."""
        moved = [
            (one, state) for one, state in self._generators if not _is_same(_generator_state(one), state)
        ]
        for generator, state in moved:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif hasattr(generator, "set_state"):
                generator.set_state(state)
            else:
                generator.setstate(state)
        return bool(moved)


def _changes(container: Any, before: Any) -> list[str]:
    if isinstance(container, dict):
        keys = [
            key for key in container | before if container.get(key, _MISSING) is not before.get(key, _MISSING)
        ]
        return list(map(str, keys))
    arranged = sorted if isinstance(container, set) else list
    return (
        [] if arranged(map(id, container)) == arranged(map(id, before)) else [f"a {type(container).__name__}"]
    )


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


def _is_same(state: Any, other: Any) -> bool:
    if isinstance(state, Tensor):
        return state.equal(other)
    return convert(state, np.ndarray, np.ndarray.tobytes) == convert(other, np.ndarray, np.ndarray.tobytes)
