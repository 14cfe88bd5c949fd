"""The functions of torch's Python API that a recording refuses, or spells another way.

They take a tensor's value out of torch, where the recording of ATen operations would lose sight of it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tianshou_like.core.recording import Unsupported

_USE_MINIMIZE = "use Optimizer.minimize, as .grad is Python state"
_REFUSED = {
    getattr(Tensor, name): f"{name} takes a tensor's value into Python"
    for name in ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__dlpack__")
} | {
    Tensor.__bool__: "a branch depends on a tensor",
    Tensor.__repr__: "a tensor is printed",
    Tensor.backward: f"backward() is called; {_USE_MINIMIZE}",
    torch.autograd.backward: f"backward() is called; {_USE_MINIMIZE}",
    Tensor.grad.__get__: f".grad is read; {_USE_MINIMIZE}",  # type: ignore[union-attr]
    Tensor.grad.__set__: f".grad is assigned; {_USE_MINIMIZE}",  # type: ignore[union-attr]
    Tensor.data.__set__: ".data is assigned; write into it with copy_",  # type: ignore[attr-defined]
}


def rewrite(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of `function(*args, **kwargs)`, computed so that a recording sees all of it."""
    if function in _REFUSED:
        raise Unsupported(_REFUSED[function])
    if function in _SPELLED and (result := _SPELLED[function](function, *args, **kwargs)) is not None:
        return result
    return function(*args, **kwargs)


# Torch reads the value of a 0-d tensor that stands where it expects a number, as a float argument may.


def _add(function: Any, x: Any, other: Any, *, alpha: Any = 1, **_: Any) -> Any:
    return function(x, other * alpha) if isinstance(alpha, Tensor) else None


def _clamp(function: Any, x: Tensor, min: Any = None, max: Any = None, **_: Any) -> Any:
    if not (isinstance(min, Tensor) or isinstance(max, Tensor)):
        return None
    low, high = (None if bound is None else torch.as_tensor(bound) for bound in (min, max))
    # At a bound itself, the gradient goes wholly to `x`, as it does when the bounds are numbers.
    if all(bound is None or (bound.ndim == 0 and not bound.requires_grad) for bound in (low, high)):
        y = x if low is None else torch.where(x < low, low, x)
        y = y if high is None else torch.where(y > high, high, y)
        return x.copy_(y) if function.__name__.endswith("_") else y
    return None


def _one_hot(function: Any, x: Tensor, num_classes: int = -1) -> Any:
    return None if num_classes < 0 else x.new_zeros(*x.shape, num_classes).scatter_(-1, x[..., None], 1)


def _all_true(function: Any, x: Tensor) -> Any:
    """How torch.distributions validates its arguments. Each replay does so too."""
    torch.ops.aten._assert_async(x.all(), "a distribution in a compiled method got an invalid value")
    return True


_SPELLED: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.add, Tensor.add, Tensor.add_, torch.sub, Tensor.sub, Tensor.sub_), _add),
    **dict.fromkeys(
        (torch.clamp, Tensor.clamp, Tensor.clamp_, torch.clip, Tensor.clip, Tensor.clip_), _clamp
    ),
    functional.one_hot: _one_hot,
    torch._is_all_true: _all_true,
}
