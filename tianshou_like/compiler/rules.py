"""The ATen operations that are instructions, by name.

A rule gets the emitter, the views of the operation's results, and its arguments with views for tensors.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tianshou_like.compiler.arguments import Unsupported
from tianshou_like.compiler.code import F32, F64, Instruction, View, constant, scratch
from tianshou_like.compiler.emitter import Emitter, flat
from tianshou_like.kernels import encoding as e
from tianshou_like.kernels.formulas import FORMULAS, SCALAR_FORMULAS

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or")
ELEMENTWISE = {
    name: name
    for name in (
        *("neg", "abs", "sign", "floor", "ceil", "trunc", "round", "sqrt", "exp", "expm1", "log", "log1p"),
        *("erf", "sin", "cos", "add", "sub", "mul", "div", "pow", "fmod", "remainder", "lerp", "where"),
        *("maximum", "minimum", *COMPARISONS, "relu"),
        *("threshold_backward", "tanh", "tanh_backward", "sigmoid", "sigmoid_backward", "softplus"),
        *("gelu", "gelu_backward", "silu", "silu_backward", "mish", "mish_backward"),
    )
} | {"sgn": "sign", "clamp_min": "maximum", "clamp_max": "minimum"}
"""The formula of each operation whose leading arguments are that formula's inputs."""
_ARITY = {name: len(inspect.signature(f).parameters) for name, f in (FORMULAS | SCALAR_FORMULAS).items()}

Rule = Callable[..., None]
RULES: dict[str, Rule] = {}


def elementwise(emit: Emitter, name: str, out: View, arguments: list[Any], dtype: np.dtype[Any]) -> None:
    """The rule for all of ELEMENTWISE. `dtype` is the one that torch converts the inputs to."""
    formula = "logical_or" if name == "add" and out.buffer.is_bool else ELEMENTWISE[name]
    inputs = [
        x if isinstance(x, View) else constant(np.array(x).astype(dtype), F32 if dtype == F32 else F64)
        for x in arguments[: _ARITY[formula]]
    ]
    emit.map(formula, out, *inputs, wide=dtype != F32)


def _lowers(*names: str, **options: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, lambda *args: rule(*args, **options)))
        return rule

    return register


@_lowers("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def _nothing(emit: Emitter, out: View, *_: Any) -> None:
    pass


@_lowers("zero", "zeros", "zeros_like", "new_zeros", value=0)
@_lowers("ones", "ones_like", "new_ones", value=1)
def _fill_with(emit: Emitter, out: View, *_: Any, value: float) -> None:
    emit.map("copy", out, value)


@_lowers("clone", "_to_copy", "scalar_tensor", place=0)
@_lowers("copy", "fill", "full", "full_like", place=1)
@_lowers("new_full", place=2)
def _copy(emit: Emitter, out: View, *arguments: Any, place: int) -> None:
    emit.map("copy", out, arguments[place])


@_lowers("elu")
def _elu(emit: Emitter, out: View, x: View, alpha: float, *_: Any) -> None:
    emit.map("elu", out, x, alpha)


@_lowers("elu_backward")
def _elu_backward(emit: Emitter, out: View, grad: View, alpha: float, *others: Any) -> None:
    emit.map("elu_backward", out, grad, others[-1], alpha)


@_lowers("leaky_relu")
def _leaky_relu(emit: Emitter, out: View, x: View, slope: float) -> None:
    emit.map("leaky_relu_backward", out, x, x, slope)


@_lowers("leaky_relu_backward")
def _leaky_relu_backward(emit: Emitter, out: View, grad: View, x: View, slope: float, _: bool) -> None:
    emit.map("leaky_relu_backward", out, grad, x, slope)


@_lowers("addcmul")
def _addcmul(emit: Emitter, out: View, c: View, a: View, b: View, _: float) -> None:
    emit.map("multiply_add", out, a, b, c)


@_lowers("mm", "addmm")
def _mm(emit: Emitter, out: View, *arguments: Any) -> None:
    bias, a, b = (None, *arguments) if len(arguments) == 2 else arguments[:3]
    emit.matmul(out, a, b, bias)


@_lowers("bmm")
def _bmm(emit: Emitter, out: View, a: View, b: View) -> None:
    for index in range(out.shape[0]):
        emit.matmul(out.at(index), a.at(index), b.at(index))


@_lowers("sum", opcode=e.SUM)
@_lowers("amax", opcode=e.BEST, sign=1)
@_lowers("amin", opcode=e.BEST, sign=-1)
def _reduce(emit: Emitter, out: View, x: View, axes: Any = None, *_: Any, opcode: int, sign: int = 0) -> None:
    rank = len(x.shape)
    chosen = sorted(axis % rank for axis in axes) if rank and isinstance(axes, list) and axes else range(rank)
    emit.reduce(opcode, out, _terms(emit, x, out), chosen, sign)
    _saturate(emit, out)


def _terms(emit: Emitter, x: View, out: View) -> View:
    """`x` as it is summed into `out`: for whole numbers or bools, each term is converted first."""
    if x.buffer.is_bool or (out.buffer.dtype.kind == "f" and not out.buffer.is_bool):
        return x
    terms = scratch(x.shape, out.buffer.dtype)
    terms.buffer.is_bool = out.buffer.is_bool
    emit.map("copy", terms, x)
    return terms


def _saturate(emit: Emitter, total: View) -> None:
    """A sum of bools, as a bool, is at most 1."""
    if total.buffer.is_bool:
        emit.map("ne", total, total, 0)


@_lowers("argmax", sign=1)
@_lowers("argmin", sign=-1)
def _arg_best(emit: Emitter, out: View, x: View, axis: int, _: bool, *, sign: int) -> None:
    emit.reduce(e.ARG_BEST, out, x.with_last(axis), [max(len(x.shape) - 1, 0)], sign)


@_lowers("cumsum")
def _cumsum(emit: Emitter, out: View, x: View, axis: int, _: Any) -> None:
    emit.lines(e.CUMSUM, out.with_last(axis), _terms(emit, x, out).with_last(axis))
    _saturate(emit, out)


@_lowers("sort")
def _sort(emit: Emitter, outs: Sequence[View], x: View, *options: Any) -> None:
    axis, descending = options[-2:]
    values, indices, x = (view.with_last(axis) for view in (*outs, x))
    work = scratch([3 * x.shape[-1]], F64).expand((*x.shape[:-1], 3 * x.shape[-1]))
    emit.lines(e.ARGSORT, indices, work, x, n_output=2, variant=-1 if descending else 1)
    emit.lines(e.GATHER, values, x, indices)


@_lowers("gather")
def _gather(emit: Emitter, out: View, x: View, axis: int, index: View, _: bool) -> None:
    index = index.with_last(axis)
    emit.lines(e.GATHER, out.with_last(axis), _beside(x, axis, index), index, error=_out_of_range)


@_lowers("scatter", adds=False)
@_lowers("scatter_add", adds=True)
def _scatter(
    emit: Emitter, out: View, x: View, axis: int, index: View, values: Any, *reduce: str, adds: bool
) -> None:
    if reduce:
        raise Unsupported("scatter with reduce=")
    if out != x:
        emit.map("copy", out, x)
    if not isinstance(values, View):
        values = constant(bool(values) if out.buffer.is_bool else values, F64).expand(index.shape)
    index = index.with_last(axis)
    views = (_beside(out, axis, index), _beside(values, axis, index), index)
    emit.lines(e.SCATTER, *views, variant=adds, error=_out_of_range)
    _saturate(emit, out)


def _beside(view: View, axis: int, index: View) -> View:
    """The lines of `view` along `axis` that `index` has a line for."""
    view = view.with_last(axis)
    return replace(view, shape=(*index.shape[:-1], view.shape[-1]))


def _out_of_range(_: float) -> Exception:
    return IndexError("an index in a compiled method is out of range")


@_lowers("cat")
def _cat(emit: Emitter, out: View, parts: Sequence[View], axis: int) -> None:
    offset = out.offset
    for part in parts:
        if part.size:
            emit.map("copy", replace(out, offset=offset, shape=part.shape), part)
            offset += part.shape[axis] * out.strides[axis]


@_lowers("flip")
def _flip(emit: Emitter, out: View, x: View, axes: Sequence[int]) -> None:
    flipped = {axis % len(x.shape) for axis in axes} if x.shape else set()
    offset = x.offset + sum((x.shape[axis] - 1) * x.strides[axis] for axis in flipped)
    strides = tuple(-stride if axis in flipped else stride for axis, stride in enumerate(x.strides))
    emit.map("copy", out, replace(x, offset=offset, strides=strides))


@_lowers("_assert_async")
def _require(emit: Emitter, _: None, condition: View, message: str = "an assertion failed") -> None:
    emit.lines(e.REQUIRE, condition.with_last(0), n_output=0, error=lambda _: ValueError(message))


@_lowers("native_layer_norm")
def _layer_norm(
    emit: Emitter, outs: Sequence[View], x: View, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> None:
    n_row, width = _rows_and_width(x, shape)
    given = (x, weight or constant([1] * width), bias or constant([0] * width), constant([eps]))
    inputs = [flat(emit.contiguous(view)) for view in given]
    emit.code.append(Instruction(e.LAYER_NORM, list(map(flat, outs)), inputs, sizes=(n_row, width)))


@_lowers("native_layer_norm_backward")
def _layer_norm_backward(
    emit: Emitter, outs: Sequence[View | None], grad: View, x: View, shape: Sequence[int], *others: Any
) -> None:
    mean, scale, weight = others[:3]
    n_row, width = _rows_and_width(x, shape)
    outputs = [flat(out or scratch([size])) for out, size in zip(outs, (x.size, width, width))]
    inputs = [flat(emit.contiguous(view)) for view in (grad, x, mean, scale, weight or constant([1] * width))]
    emit.code.append(Instruction(e.LAYER_NORM_BACKWARD, outputs, inputs, any(outs[1:]), (n_row, width)))


def _rows_and_width(x: View, shape: Sequence[int]) -> tuple[int, int]:
    if x.buffer.dtype != F32:
        raise Unsupported("a layer norm that is not in float32")
    return math.prod(x.shape[: -len(shape)]), math.prod(shape)
