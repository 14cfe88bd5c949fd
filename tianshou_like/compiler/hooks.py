"""All use of torch's unstable hooks, which show a recorder each function and ATen operation that runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_DEFINED_BY_OTHERS = torch._C.DispatchKey.CompositeImplicitAutograd
_VIEWS_IN_ALL_BUT_NAME = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


@dataclass
class Operation:
    """One call of an ATen operation."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        self.name: str = self.op.overloadpacket.__name__.removesuffix("_")
        self.in_place = self.name != self.op.overloadpacket.__name__

    @cached_property
    def arguments(self) -> list[Any]:
        """All arguments in order, with the defaults filled in."""
        rest = self.op._schema.arguments[len(self.args) :]
        return [*self.args, *(self.kwargs.get(argument.name, argument.default_value) for argument in rest)]

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors among the arguments, also those in lists."""
        lists = (x if isinstance(x, list | tuple) else [x] for x in self.arguments)
        return [x for items in lists for x in items if isinstance(x, Tensor)]

    @property
    def is_composite(self) -> bool:
        """Whether torch defines it by other operations. Such a one shows only where autograd is off."""
        return _is_composite(self.op)

    @property
    def is_view(self) -> bool:
        """Whether it only describes memory anew."""
        return (
            self.op.is_view or self.name in _VIEWS_IN_ALL_BUT_NAME or torch.Tag.inplace_view in self.op.tags
        )

    @property
    def has_out(self) -> bool:
        """Whether it is given tensors for its results."""
        return _has_out(self.op)

    @property
    def generator(self) -> torch.Generator:
        """What it draws from, if it draws."""
        return self.kwargs.get("generator") or torch.default_generator

    def run(self) -> Any:
        """Its result."""
        return self.op(*self.args, **self.kwargs)

    def run_in_parts(self) -> Any:
        """The result of a composite operation, through the operations that define it."""
        return self.op._op_dk(_DEFINED_BY_OTHERS, *self.args, **self.kwargs)

    def try_out(self) -> Any:
        """Its result, but without its writes to tensors, and with its generator put back."""
        args = list(self.args)
        written = (3, 4) if self.name == "native_batch_norm" else (0,) if self.in_place else ()
        for place in written:
            args[place] = None if args[place] is None else args[place].clone()
        state = self.generator.get_state()
        try:
            return self.op(*args, **self.kwargs)
        finally:
            self.generator.set_state(state)


@cache
def _is_composite(op: Any) -> bool:
    has_kernel = op.has_kernel_for_dispatch_key
    return has_kernel(_DEFINED_BY_OTHERS) and not has_kernel(torch._C.DispatchKey.CPU)


@cache
def _has_out(op: Any) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def identity(generator: torch.Generator) -> int:
    """What tells generators apart. An operation gets a new Python object for its generator at each call."""
    return generator._cdata  # type: ignore[attr-defined]


class OperationHook(TorchDispatchMode):
    """Within its block, `handle` runs each ATen operation, those of a backward pass included."""

    def __init__(self, handle: Callable[[Operation], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call imports Dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._handle(Operation(op, args, kwargs or {}))


class FunctionHook(TorchFunctionMode):
    """Within its block, `handle` runs each function of torch's Python API."""

    def __init__(self, handle: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.autograd.grad:
            return self._handle(function, args, kwargs or {})
        with self:  # a backward pass may run a user's Python
            return torch.overrides.redispatch_function(function, types, args, kwargs or {})
