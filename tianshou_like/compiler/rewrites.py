"""The functions of torch's Python API that a recording refuses, or spells another way.

Most take a tensor's value out of torch, where the recording of ATen operations would lose sight of it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tianshou_like.compiler.arguments import Unsupported

_USE_MINIMIZE = "use Optimizer.minimize, as .grad is Python state"
_INTO_PYTHON = ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__dlpack__")
_REFUSED: dict[Any, str] = {
    getattr(Tensor, name): f"{name} takes a tensor's value into Python"
    for name in (*_INTO_PYTHON, "apply_", "map_", "map2_", "__reduce_ex__", "__deepcopy__")
} | {
    Tensor.__bool__: "a branch depends on a tensor",
    Tensor.__repr__: "a tensor is printed",
    Tensor.backward: f"backward() is called; {_USE_MINIMIZE}",
    torch.autograd.backward: f"backward() is called; {_USE_MINIMIZE}",
    Tensor.grad.__get__: f".grad is read; {_USE_MINIMIZE}",  # type: ignore[union-attr]
    Tensor.grad.__set__: f".grad is assigned; {_USE_MINIMIZE}",  # type: ignore[union-attr]
    Tensor.data.__set__: ".data is assigned; write into it with copy_",  # type: ignore[attr-defined]
}

_SPELLED: dict[Any, Callable[..., Any]] = {}
"""Each gets the function and its arguments, and returns None if the call is fine as it is."""


def rewrite(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of `function(*args, **kwargs)`, computed so that a recording sees all of it."""
    if function in _REFUSED:
        raise Unsupported(_REFUSED[function])
    if isinstance(kwargs.get("out"), Tensor):
        return _into(function, args, **kwargs)
    if function in _SPELLED and (result := _SPELLED[function](function, *args, **kwargs)) is not None:
        return result
    return function(*args, **kwargs)


def _into(function: Any, args: Sequence[Any], /, out: Tensor, **kwargs: Any) -> Tensor:
    result = rewrite(function, args, kwargs)
    if (result.shape, result.stride(), result.dtype) != (out.shape, out.stride(), out.dtype):
        raise Unsupported(
            f"{function.__name__} has an out= of another shape, layout or dtype than its result"
        )
    return out.copy_(result)


def _spells(*names: str) -> Callable[[Any], Any]:
    """Register a spelling of the functions and tensor methods with these names, the in-place ones too."""

    def register(spelling: Any) -> Any:
        for name in (*names, *(f"{name}_" for name in names)):
            owners = [owner for owner in (torch, Tensor, functional) if hasattr(owner, name)]
            _SPELLED.update({getattr(owner, name): spelling for owner in owners})
        return spelling

    return register


# Torch reads the value of a 0-d tensor that stands where it expects a number, as a float argument may.


@_spells("add", "sub")
def _add(function: Any, *args: Any, alpha: Any = 1, **kwargs: Any) -> Any:
    if isinstance(alpha, Tensor) and len(args) == 2:
        return function(args[0], args[1] * alpha, **kwargs)
    return None


@_spells("addcmul", "addcdiv")
def _add_scaled(function: Any, *args: Any, value: Any = 1, **kwargs: Any) -> Any:
    if isinstance(value, Tensor) and len(args) == 3:
        return function(args[0], args[1] * value, args[2], **kwargs)
    return None


@_spells("clamp", "clip")
def _clamp(function: Any, input: Tensor, min: Any = None, max: Any = None, **kwargs: Any) -> Any:
    if min is None or max is None or isinstance(min, Tensor) == isinstance(max, Tensor):
        return None
    # In two calls, since from torch 2.14 on the gradient at a bound depends on whether that is a tensor.
    return function(function(input, min, None, **kwargs), None, max, **kwargs)


@_spells("full", "full_like", "new_full")
def _full(function: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2 or not isinstance(args[-1], Tensor):
        return None
    if function is torch.full:
        kwargs.setdefault("dtype", args[-1].dtype)
    return function(*args[:-1], 0, **kwargs).fill_(args[-1])


def _for_each(method: Any, function: Any, tensors: Sequence[Tensor], *others: Any, **kwargs: Any) -> Any:
    columns = [x if isinstance(x, list | tuple) else [x] * len(tensors) for x in others]
    return [rewrite(method, row, kwargs) for row in zip(tensors, *columns, strict=True)]


for _name in ("add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_", "lerp", "lerp_", "copy_", "zero_"):
    _SPELLED[getattr(torch, f"_foreach_{_name}")] = functools.partial(_for_each, getattr(Tensor, _name))


@_spells("lstm", "gru", "rnn_tanh", "rnn_relu")
def _without_cudnn(function: Any, *args: Any, **kwargs: Any) -> Any:
    """cuDNN takes all weights as one tensor over their memory, which a tape cannot name."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return function(*args, **kwargs)
    finally:
        torch.backends.cudnn.enabled = before


# These read the values of tensors without an ATen operation.


@_spells("tensor", "as_tensor", "asarray", "new_tensor", "new")
def _from_data(function: Any, *args: Any, **kwargs: Any) -> None:
    if any(map(_lists_tensors, (*args, *kwargs.values()))):
        raise Unsupported(f"{function.__name__} reads a list of tensors into Python; use torch.stack")


@_spells("__getitem__", "__setitem__")
def _subscript(function: Any, x: Tensor, index: Any, *_: Any) -> None:
    if any(map(_lists_tensors, index if isinstance(index, tuple) else [index])):
        raise Unsupported("an index is a list of tensors, which is read into Python; use torch.stack")


def _lists_tensors(data: Any) -> bool:
    return isinstance(data, list | tuple) and any(isinstance(x, Tensor) or _lists_tensors(x) for x in data)


@_spells("tensor_split")
def _tensor_split(function: Any, *args: Any, **kwargs: Any) -> None:
    if sum(isinstance(x, Tensor) for x in (*args, *kwargs.values())) > 1:
        raise Unsupported("tensor_split at places that a tensor gives")


@_spells("one_hot")
def _one_hot(function: Any, input: Tensor, num_classes: int = -1) -> Any:
    if num_classes < 0:
        return None
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input[..., None], 1)


@_spells("_is_all_true")
def _all_true(function: Any, x: Tensor) -> Any:
    """How torch.distributions validates its arguments. Each replay does so too."""
    torch.ops.aten._assert_async(x.all(), "a distribution in a compiled method got an invalid value")
    return True
