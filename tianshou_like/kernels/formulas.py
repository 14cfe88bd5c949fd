"""What each elementwise instruction computes, written once for float32 vectors and for single float64s."""

import math
from collections.abc import Callable, Sequence

from tianshou_like.kernels.values import Value, fma, where

_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # ln 2 in two parts; multiples of the first are exact
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to a whole number, which then fills its lowest bits


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The sum of coefficients[i] x^i."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _clamp(x: Value, low: Value | float, high: Value | float) -> Value:
    """A NaN in `x` stays."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """h and p such that exp(x) = 2 h (1 + p), where h is a power of two. `x` is within [-86.6, 89]."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    k = rounded - _ROUNDER
    rest = fma(k, -_LN2_LOW, fma(k, -_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(2, 8)])
    return ((rounded.bits() + 126) << 23).from_bits(), fma(rest * rest, series, rest)


def _exp(x: Value) -> Value:
    if x.is_double:
        return x.call("llvm.exp")
    half, p = _exp_parts(_clamp(x, -86.6, 89.0))
    return where(x < -86.6, 0.0, half * fma(p, 2.0, 2.0))  # denormal results would be slow


def _expm1(x: Value) -> Value:
    if x.is_double:
        return x.call("expm1")
    half, p = _exp_parts(_clamp(x, -20.0, 89.0))
    return fma(half, p, half - 0.5) * 2.0


def _log(x: Value) -> Value:
    """With x = m 2^e and s = (m - 1) / (m + 1), log x = e ln 2 + 2 atanh s."""
    if x.is_double:
        return x.call("llvm.log")
    is_denormal = x < 2.0**-126
    bits = where(is_denormal, x * 2.0**23, x).bits()
    exponent = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2), so that m is near 1
    m = (bits - (exponent << 23)).from_bits()
    e = exponent.to_float() - where(is_denormal, x.like(23.0), 0.0)
    s = (m - 1.0) / (m + 1.0)
    result = fma(e, math.log(2), s * _polynomial(s * s, [2 / n for n in range(1, 10, 2)]))
    result = where(x < math.inf, result, x)
    return where(x < 0.0, math.nan, where(x.equals(0.0), -math.inf, result))


def _log1p(x: Value) -> Value:
    """The last factor undoes the rounding of 1 + x."""
    u = x + 1.0
    return where(u.equals(1.0) | u.equals(math.inf), x, _log(u) * (x / (u - 1.0)))


def _tanh(x: Value) -> Value:
    e = _expm1(_clamp(abs(x), 0.0, 20.0) * 2.0)
    return (e / (e + 2.0)).call("llvm.copysign", x)


def _sigmoid(x: Value) -> Value:
    return 1.0 / (_exp(-x) + 1.0)


def _erf(x: Value) -> Value:
    """Its Taylor series near 0, and elsewhere formula 7.1.26 of Abramowitz and Stegun."""
    if x.is_double:
        return x.call("erf")
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
    t = 1.0 / fma(abs(x), 0.3275911, 1.0)
    tail = _polynomial(t, [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    far = (1.0 - tail * _exp(-x * x)).call("llvm.copysign", x)
    return where(abs(x) < 0.6, x * _polynomial(x * x, taylor), far)


def _remainder(a: Value, b: Value) -> Value:
    """With the sign of `b`, as in Python."""
    rest = a.fmod(b)
    return where(((rest < 0.0) & (b > 0.0)) | ((rest > 0.0) & (b < 0.0)), rest + b, rest)


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    """From the nearer end, so that weights of 0 and 1 are exact."""
    near_start = abs(weight) < 0.5
    return fma(where(near_start, weight, weight - 1.0), end - start, where(near_start, start, end))


def _normal_cdf(x: Value) -> Value:
    return fma(_erf(x * math.sqrt(0.5)), 0.5, 0.5)


def _silu_backward(grad: Value, x: Value) -> Value:
    s = _sigmoid(x)
    return grad * s * fma(x, 1.0 - s, 1.0)


def _mish_gate(x: Value) -> Value:
    """tanh(softplus(x))."""
    e = _exp(_clamp(x, -math.inf, 20.0))
    n = e * (e + 2.0)
    return n / (n + 2.0)


def _mish_backward(grad: Value, x: Value) -> Value:
    gate = _mish_gate(x)
    return grad * fma(x * _sigmoid(x), 1.0 - gate * gate, gate)


FORMULAS: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "neg": lambda x: -x,
    "abs": lambda x: abs(x),
    "sign": lambda x: where(x > 0.0, 1.0, where(x < 0.0, x.like(-1.0), 0.0)),
    "floor": lambda x: x.call("llvm.floor"),
    "ceil": lambda x: x.call("llvm.ceil"),
    "trunc": lambda x: x.call("llvm.trunc"),
    "round": lambda x: x.call("llvm.rint"),
    "sqrt": lambda x: x.call("llvm.sqrt"),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "erf": _erf,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "multiply_add": fma,
    "lerp": _lerp,
    "maximum": lambda a, b: where((a > b) | a.differs(a), a, b),
    "minimum": lambda a, b: where((a < b) | a.differs(a), a, b),
    "eq": lambda a, b: a.equals(b),
    "ne": lambda a, b: a.differs(b),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "logical_and": lambda a, b: a.differs(0.0) & b.differs(0.0),
    "logical_or": lambda a, b: a.differs(0.0) | b.differs(0.0),
    "where": lambda condition, a, b: where(condition.differs(0.0), a, b),
    "relu": lambda x: where(x < 0.0, 0.0, x),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0.0, grad),
    "leaky_relu_backward": lambda grad, x, slope: where(x > 0.0, grad, grad * slope),
    "tanh": _tanh,
    "tanh_backward": lambda grad, y: grad * fma(-y, y, 1.0),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1.0 - y) * y,
    "elu": lambda x, alpha: where(x > 0.0, x, alpha * _expm1(x)),
    "elu_backward": lambda grad, y, alpha: where(y > 0.0, grad, grad * (y + alpha)),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_backward": lambda grad, x: grad * fma(x * _exp(x * x * -0.5), 0.3989422804014327, _normal_cdf(x)),
    "silu": lambda x: x * _sigmoid(x),
    "silu_backward": _silu_backward,
    "mish": lambda x: x * _mish_gate(x),
    "mish_backward": _mish_backward,
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, _log1p(_exp(x * beta)) / beta),
}
SCALAR_FORMULAS: dict[str, Callable[..., Value]] = {
    "sin": lambda x: x.call("llvm.sin"),
    "cos": lambda x: x.call("llvm.cos"),
    "pow": lambda a, b: a.call("llvm.pow", b),
    "fmod": lambda a, b: a.fmod(b),
    "remainder": _remainder,
}
"""Those that call the C library, and so gain nothing from vectors."""
CODES = {name: code for code, name in enumerate(FORMULAS | SCALAR_FORMULAS)}
