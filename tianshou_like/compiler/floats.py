"""The 0-d tensors that stand for Python floats in a recording, made to behave as floats do."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tianshou_like.compiler.arguments import convert
from tianshou_like.compiler.rewrites import rewrite

# What torch calls for `a += b` and its kin. On a float, that makes a new one.
_AUGMENTED = {
    "add_": operator.add,
    "sub_": operator.sub,
    "mul_": operator.mul,
    "div_": operator.truediv,
    "pow_": operator.pow,
    "remainder_": operator.mod,
    "floor_divide_": operator.floordiv,
}
_OPERATORS = {
    *("add", "sub", "mul", "div", "pow", "remainder", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"),
    *("__rsub__", "__rdiv__", "__rpow__", "__rmod__", "__floordiv__", "__rfloordiv__", "__eq__"),
}


class Floats:
    """Among themselves they are float64 and never change. One that meets a tensor takes its precision."""

    def __init__(self) -> None:
        self._known: dict[int, Tensor] = {}

    def add(self, tensor: Tensor) -> None:
        """Let `tensor` stand for a float."""
        self._known[id(tensor)] = tensor

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a function of torch's Python API, some of whose arguments may stand for floats."""
        tensors: list[Tensor] = []
        convert((args, kwargs), Tensor, tensors.append)
        others = [tensor for tensor in tensors if id(tensor) not in self._known]
        if len(others) == len(tensors):
            return rewrite(function, args, kwargs)
        name = function.__name__
        if name in _AUGMENTED and id(args[0]) in self._known:
            function, name = _AUGMENTED[name], "add"
        if not others and name in _OPERATORS and function is not getattr(torch, name, None):
            result = function(*args, **kwargs)
            if result.is_floating_point():
                self.add(result)
            return result
        is_wide = kwargs.get("dtype") == torch.float64 or any(x.dtype == torch.float64 for x in others)
        dtype = torch.float64 if is_wide else torch.float32

        def as_tensor(x: Tensor) -> Tensor:
            return x.to(dtype, copy=True) if id(x) in self._known else x

        return rewrite(function, *convert((args, kwargs), Tensor, as_tensor))
