"""Records one call of a method, and undoes what the call did in Python."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.compiler.arguments import convert, flatten
from tianshou_like.compiler.code import F64, Buffer, View, scratch
from tianshou_like.compiler.snapshot import Snapshot
from tianshou_like.core.interrupts import postponed
from tianshou_like.core.recording import RECORDING, Unsupported

_ONE_AT_A_TIME = threading.RLock()


class Result(int):
    """Stands for a tensor in what a method returned."""


class Trace:
    """What a method did in one call. The call leaves no trace itself, whether or not it can be replayed.

    Args:
        owner: The module whose method it is.
        call: Calls the method with the leaves of its arguments.
        leaves: Those arrays and floats.
    """

    @postponed()  # an interrupt inside torch's hooks would leave them in place
    def __init__(
        self,
        owner: nn.Module,
        call: Callable[[list[Any]], Any],
        leaves: list[Any],
    ) -> None:
        from tianshou_like.compiler.recorder import Recorder  # here, so that a failure of it means torch

        self.recorder = recorder = Recorder()
        self.names: dict[str, None] = {}  # the attributes that were read
        arrays = [leaf.copy() if isinstance(leaf, np.ndarray) else np.array(leaf, F64) for leaf in leaves]
        tensors = list(map(torch.from_numpy, arrays))
        self.inputs = [
            recorder.new(tensor, is_float=not isinstance(leaf, np.ndarray))
            for tensor, leaf in zip(tensors, leaves)
        ]
        before = Snapshot(owner)
        try:
            with _ONE_AT_A_TIME, self._noting_reads(owner), recorder.active():
                result = call(tensors)
        finally:
            modes = {module: module.training for module in before.modules}
            assigned = [name for name in before.undo() if name != "training"]
            has_drawn = before.rewind()
        if assigned:
            raise Unsupported(f"it changes {assigned[0]} in Python, which a replay would not")
        if has_drawn:
            raise Unsupported("it seeds a generator, or uses a generator outside torch; pass the numbers in")
        # The one effect in Python that a replay repeats.
        self.modes = {module: mode for module, mode in modes.items() if module.training != mode}
        self.results: list[tuple[View, np.dtype[Any], bool]] = []
        self.outline = convert(result, Tensor, self._note_result)
        others: list[Any] = []
        flatten([self.outline], others, [])
        if any(isinstance(other, np.ndarray) for other in others):
            raise Unsupported("it returns a NumPy array")

    def _note_result(self, tensor: Tensor) -> "Result":
        view = self.recorder.view(tensor)
        if view.buffer.address is not None:
            view, source = scratch(view.shape, view.buffer.dtype), view
            self.recorder.emit.map("copy", view, source)
        self.results.append((view, np.dtype(str(tensor.dtype).removeprefix("torch.")), tensor.requires_grad))
        return Result(len(self.results) - 1)

    @contextmanager
    def _noting_reads(self, owner: nn.Module) -> Iterator[None]:
        cls = type(owner)
        own, usual = vars(cls).get("__getattribute__"), cls.__getattribute__

        def noting(instance: Any, name: str) -> Any:
            if instance is owner and RECORDING.get() is self.recorder and name not in self.names:
                self.names[name] = None
            return usual(instance, name)

        cls.__getattribute__ = noting  # type: ignore[method-assign]
        try:
            yield
        finally:
            del cls.__getattribute__
            if own:
                cls.__getattribute__ = own  # type: ignore[method-assign]

    def holds_arrays(self) -> bool:
        """Whether arrays came into the call from outside torch. They may be new at each call."""
        return bool(self.recorder.borrowed) or self.recorder.lifted_arrays

    def fingerprint(self) -> int:
        """Equal for two traces that compute the same."""
        numbers: dict[Buffer, int] = {}

        def describe(view: View) -> tuple[Any, ...]:
            buffer = view.buffer
            if isinstance(buffer.keeper, np.ndarray):
                what: Any = buffer.keeper.tobytes()
            elif buffer in self.recorder.borrowed:
                what = torch.empty(0, dtype=torch.uint8).set_(buffer.keeper).numpy().tobytes()
            else:
                what = (
                    self.recorder.drawn.get(buffer)
                    or buffer.address
                    or numbers.setdefault(buffer, len(numbers))
                )
            return what, view.offset, view.shape, view.strides

        code = [(x.opcode, x.variant, x.sizes, *map(describe, x.operands)) for x in self.recorder.emit.code]
        return hash((*code, *(describe(result[0]) for result in self.results), repr(self.outline)))
