"""The arguments and results of a compiled method: arrays and floats, in tuples, lists and dicts."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from tianshou_like.core.errors import UsageError

FLOATS = (float, np.floating)
PLAIN = (int, str, type(None), np.integer, np.bool_, enum.Enum)
_SEQUENCES = (tuple, list)
_LEAVES = (ndarray, Tensor, *FLOATS)
# They are never converted, and `isinstance` with torch's classes is slow.
_INERT, _CONTAINERS = {int, bool, str, type(None), torch.dtype}, {tuple, list, dict}

_OPERATORS = {
    *("add", "sub", "mul", "div", "pow", "remainder", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"),
    *("__rsub__", "__rdiv__", "__rpow__", "__rmod__", "__floordiv__", "__rfloordiv__", "__eq__"),
}
_READERS = {"item", "tolist", "__float__", "__int__", "__bool__", "__format__", "__repr__"}


class Unsupported(Exception):
    """A method takes, returns or does something that a replay could not repeat. The text says what."""

    def __init__(self, what: str, line: tuple[str, int] | None = None) -> None:
        super().__init__(what)
        self.line = line  # the file and the line that does it


class Deferred(NamedTuple):
    """An argument that a compiled method receives as `getattr(owner, method_name)(*arguments)`.

    That call is part of the compiled method, so it is replayed with it, and gets tensors for arrays.
    """

    method_name: str
    arguments: tuple[Any, ...]


def evaluate_deferred(owner: Any, node: Any) -> Any:
    """`node` with the value of each `Deferred` in its place."""

    def evaluate(deferred: Deferred) -> Any:
        return getattr(owner, deferred.method_name)(*evaluate_deferred(owner, deferred.arguments))

    return convert(node, Deferred, evaluate)


def flatten(node: Any) -> list[Any]:
    """All that the tuples, lists and dicts of `node` hold."""
    if isinstance(node, (*_SEQUENCES, dict)):
        return [x for item in (node.values() if isinstance(node, dict) else node) for x in flatten(item)]
    return [node]


def leaves_of(node: Any, *, keep_tensors: bool = False) -> list[Any]:
    """The arrays and floats within `node`, with arrays for tensors unless those are kept."""
    leaves = [x for x in flatten(node) if isinstance(x, _LEAVES)]
    return leaves if keep_tensors else [as_array(x) if isinstance(x, Tensor) else x for x in leaves]


def as_array(tensor: Tensor) -> ndarray:
    """The memory of an argument."""
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):
        found = "needs a gradient" if tensor.requires_grad else f"is {tensor.dtype} on {tensor.device}"
        raise Unsupported(f"an argument {found}") from None


def convert(node: Any, kinds: Any, function: Callable[[Any], Any]) -> Any:
    """`node` with `function` applied to all within it that is one of `kinds`, in the order of `flatten`."""
    if type(node) in _INERT:
        return node
    if type(node) not in _CONTAINERS and isinstance(node, kinds):
        return function(node)
    if isinstance(node, _SEQUENCES):
        items = [convert(item, kinds, function) for item in node]
        return tuple(items) if type(node) is tuple else getattr(node, "_make", type(node))(items)
    if isinstance(node, dict):
        return {name: convert(item, kinds, function) for name, item in node.items()}
    return node


def replace_leaves(node: Any, leaves: Any) -> Any:
    """`node` with `leaves` in place of its arrays and floats."""
    remaining = iter(leaves)
    return convert(node, _LEAVES, lambda _: next(remaining))


def tensors_in(node: Any) -> list[Tensor]:
    """The tensors within `node`."""
    return [x for x in flatten(node) if isinstance(x, Tensor)]


class Float(Tensor):
    """A 0-d tensor that stands for a Python float, and behaves as one does.

    Among themselves they are float64 and never change. One that meets a tensor takes its dtype and device.
    """

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        return NotImplemented  # so that Python computes `a += b` as `a = a + b`

    __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __iadd__  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return with_floats(function, args, kwargs or {}, lambda f, args, kwargs: f(*args, **kwargs))


def as_float(value: float | Tensor) -> Tensor:
    """A number as a `Float`. A float64 tensor becomes one itself."""
    tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")
    tensor.__class__ = Float
    return tensor


def with_floats(function: Any, args: Sequence[Any], kwargs: dict[str, Any], call: Callable[..., Any]) -> Any:
    """`call(function, args, kwargs)` for a function of torch's Python API, with any `Float` made to fit."""
    tensors = tensors_in((args, kwargs))
    others = [tensor for tensor in tensors if type(tensor) is not Float]
    if len(others) == len(tensors):
        return call(function, args, kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        name = function.__name__
        if name in _READERS:
            return call(function, args, kwargs)
        if name.endswith("_") and not name.endswith("__") and args and type(args[0]) is Float:
            raise UsageError(f"{name} would change a float of a compiled method in place; clone it first")
        if not others and name in _OPERATORS and function is not getattr(torch, name, None):
            result = function(*args, **kwargs)
            return as_float(result) if isinstance(result, Tensor) and result.is_floating_point() else result
        is_wide = kwargs.get("dtype") == torch.float64 or any(x.dtype == torch.float64 for x in others)
        dtype, device = torch.float64 if is_wide else torch.float32, others[0].device if others else None
        fitted = convert((args, kwargs), Float, lambda x: x.to(device, dtype, non_blocking=True, copy=True))
        return call(function, *fitted)
