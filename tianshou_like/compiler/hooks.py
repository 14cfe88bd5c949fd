"""All use of torch's unstable hooks, which show a recorder each function and ATen operation that runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tianshou_like.compiler.arguments import tensors_in

without_functions = torch._C.DisableTorchFunction
"""A context in which no `FunctionHook` and no `__torch_function__` runs."""

without_operation_hooks = _disable_current_modes
without_autocast = torch._C._DisableAutocast

MODES = [torch._C._is_any_autocast_enabled, torch._C.is_inference_mode_enabled, torch.is_anomaly_enabled]
"""They read the switches of this thread that change which operations a call makes."""

_DEFINED_BY_OTHERS = torch._C.DispatchKey.CompositeImplicitAutograd
_VIEWS_IN_ALL_BUT_NAME = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_BATCH_NORMS = ("native_batch_norm.default", "cudnn_batch_norm.default", "miopen_batch_norm.default")

# `torch.autograd.grad` without its call of the hooks, so that they stay on during the backward pass.
# `torch.overrides.redispatch_function` does the same, but only from torch 2.13 on.
_grad = FunctionType(
    torch.autograd.grad.__code__,
    vars(torch.autograd) | {"has_torch_function": lambda _: False},
    argdefs=torch.autograd.grad.__defaults__,
)


@dataclass
class Operation:
    """One call of an ATen operation."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        name = self.op.overloadpacket.__name__
        self.name: str = name.removesuffix("_")
        self.in_place = self.name != name

    @cached_property
    def arguments(self) -> list[Any]:
        """All arguments in order, with the defaults filled in."""
        rest = self.op._schema.arguments[len(self.args) :]
        return [*self.args, *(self.kwargs.get(argument.name, argument.default_value) for argument in rest)]

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors among the arguments, also those in lists."""
        return tensors_in(self.arguments)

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
    def written(self) -> list[Tensor]:
        """The tensors that it writes to."""
        return [x for place in _written_places(self.op) for x in tensors_in(self.arguments[place])]

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers."""
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @property
    def generator(self) -> torch.Generator:
        """What it draws from, if it draws."""
        return next((x for x in self.arguments if isinstance(x, torch.Generator)), torch.default_generator)

    def run(self) -> Any:
        """Its result."""
        return self.op(*self.args, **self.kwargs)

    def try_out(self) -> Any:
        """Its result, but without its writes to tensors."""
        args = list(self.args)
        for place in _written_places(self.op):
            args[place] = None if args[place] is None else args[place].clone()
        return self.op(*args, **self.kwargs)


@cache
def _is_composite(op: Any) -> bool:
    """Whether torch defines it by other operations."""
    has_kernel = op.has_kernel_for_dispatch_key
    return has_kernel(_DEFINED_BY_OTHERS) and not has_kernel(torch._C.DispatchKey.CPU)


@cache
def _written_places(op: Any) -> list[int]:
    if op.__name__ in _BATCH_NORMS:  # their schemas do not say so of the running statistics
        return [3, 4]
    return [place for place, x in enumerate(op._schema.arguments) if x.alias_info and x.alias_info.is_write]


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
        with without_functions():
            if not _is_composite(op):
                return self._handle(Operation(op, args, kwargs or {}))
            with self:  # such a one shows only where autograd is off
                return op._op_dk(_DEFINED_BY_OTHERS, *args, **(kwargs or {}))


class FunctionHook(TorchFunctionMode):
    """Within its block, `handle` runs each function of torch's Python API."""

    def __init__(self, handle: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.autograd.grad:
            return self._handle(function, args, kwargs or {})
        with self:  # a backward pass may run a user's Python
            return _grad(*args, **(kwargs or {}))
