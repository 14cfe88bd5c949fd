"""Operations on each element alone, activations among them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _tensor(value: Any, other: Any) -> Tensor:
    """`value`, which may be a number, in the dtype that an operation on it and `other` works in."""
    return torch.as_tensor(value, dtype=torch.result_type(value, other))


def _div(a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding is None:
        return NotImplemented
    a, b = _tensor(a, b), _tensor(b, a)
    if not a.is_floating_point():
        rest = a.fmod(b) if rounding == "trunc" else a % b
        return (a - rest).double() / b
    if rounding == "trunc":
        return (a / b).trunc()
    rest = a.fmod(b)
    towards_zero = ((a - rest) / b).round()
    is_above = (rest != 0) & ((rest < 0) != (b < 0))
    return torch.where(b == 0, a / b, towards_zero - is_above.to(a.dtype))


def _pow(x: Any, exponent: Any) -> Any:
    """The usual powers, without the C library."""
    if isinstance(exponent, Tensor) or not x.is_floating_point():
        return NotImplemented
    if exponent in (-0.5, -1, -2):
        return (x**-exponent).reciprocal()
    if exponent == 0.5:
        return x.sqrt()
    if exponent in (1, 2, 3):
        return math.prod([x] * (int(exponent) - 1), start=x)
    return NotImplemented


def _round(x: Tensor, digits: int = 0) -> Any:
    if digits == 0:
        return NotImplemented
    scale = 10.0 ** abs(digits)
    return (x * scale).round() / scale if digits > 0 else (x / scale).round() * scale


def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _logit(x: Tensor, eps: float | None) -> Tensor:
    x = x if x.is_floating_point() else x.float()
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return (x / (1 - x)).log()


def _logit_backward(grad: Tensor, x: Tensor, eps: float | None) -> Tensor:
    low, outside = (0.0, math.nan) if eps is None else (eps, 0.0)
    return torch.where((x < low) | (x > 1 - low), outside, grad / (x * (1 - x)))


def _nan_to_num(x: Tensor, nan: float | None, above: float | None, below: float | None) -> Tensor:
    if not x.is_floating_point():
        return x
    limits = torch.finfo(x.dtype)
    y = torch.where(x == math.inf, limits.max if above is None else above, x)
    y = torch.where(x == -math.inf, limits.min if below is None else below, y)
    return torch.where(x.isnan(), nan or 0.0, y)


def _gelu_gate(x: Tensor) -> Tensor:
    return (_GELU_SCALE * (x + _GELU_CUBIC * x**3)).tanh()


def _gelu(x: Tensor, approximate: str) -> Any:
    return NotImplemented if approximate == "none" else 0.5 * x * (1 + _gelu_gate(x))


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str) -> Any:
    if approximate == "none":
        return NotImplemented
    gate = _gelu_gate(x)
    slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
    return grad * 0.5 * (1 + gate + x * (1 - gate * gate) * slope)


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    if scale == input_scale == 1:
        return NotImplemented
    return scale * torch.where(x > 0, x, alpha * (x * input_scale).expm1())


def _elu_backward(
    grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Any:
    if is_result and scale == input_scale == 1:
        return NotImplemented
    below = x + alpha * scale if is_result else alpha * scale * (x * input_scale).exp()
    return grad * torch.where(x > 0, scale, input_scale * below)


def _of_bools(operation: Callable[..., Tensor]) -> Callable[..., Any]:
    """A bitwise operation, which is covered only where it is a logical one."""

    def decompose(*operands: Any) -> Any:
        tensors = list(map(torch.as_tensor, operands))
        return operation(*tensors) if all(x.dtype == torch.bool for x in tensors) else NotImplemented

    return decompose


POINTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha: NotImplemented if alpha == 1 else a + _tensor(b, a) * alpha,
    "sub": lambda a, b, alpha: NotImplemented if alpha == 1 else a - _tensor(b, a) * alpha,
    "rsub": lambda a, b, alpha: torch.sub(_tensor(b, a), a, alpha=alpha),
    "addcmul": lambda c, a, b, value: NotImplemented if value == 1 else torch.addcmul(c, a * value, b),
    "addcdiv": lambda c, a, b, value: c + value * a / b,
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "pow": _pow,
    "round": _round,
    "reciprocal": lambda x: torch.ones((), dtype=x.dtype) / x,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "exp2": lambda x: 2.0**x,
    "tan": lambda x: x.sin() / x.cos(),
    "atanh": lambda x: 0.5 * (x.log1p() - (-1.0 * x).log1p()),
    "logit": _logit,
    "logit_backward": _logit_backward,
    "xlogy": lambda a, b: torch.where((a == 0) & (b == b), 0, a * _tensor(b, a).log()),
    "logaddexp": lambda a, b: torch.stack(torch.broadcast_tensors(a, b)).logsumexp(0),
    "clamp": _clamp,
    "hardtanh": _clamp,
    "nan_to_num": _nan_to_num,
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "logical_not": lambda x: x == 0,
    "logical_xor": lambda a, b: (a != 0) != (b != 0),
    "bitwise_not": _of_bools(torch.logical_not),
    "bitwise_and": _of_bools(torch.logical_and),
    "bitwise_or": _of_bools(torch.logical_or),
    "bitwise_xor": _of_bools(torch.ne),
    "threshold": lambda x, threshold, value: x.masked_fill(x <= threshold, value),
    "elu": _elu,
    "elu_backward": _elu_backward,
    "celu": lambda x, alpha: torch.ops.aten.elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "softplus_backward": lambda g, x, beta, limit: torch.where(x * beta > limit, g, g * (x * beta).sigmoid()),
    "log_sigmoid_forward": lambda x: (x.clamp_max(0) - (-x.abs()).exp().log1p(), (-x.abs()).exp()),
}
