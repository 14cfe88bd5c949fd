"""From operations on views of any layout to instructions in the layouts that the kernels take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tianshou_like.compiler.arguments import Unsupported
from tianshou_like.compiler.code import (
    F32,
    F64,
    I64,
    Buffer,
    Instruction,
    View,
    constant,
    merge_axes,
    scratch,
)
from tianshou_like.kernels import encoding as e
from tianshou_like.kernels.formulas import CODES, FORMULAS
from tianshou_like.kernels.lines import EXACT
from tianshou_like.kernels.machine import FLIP_A, FLIP_B
from tianshou_like.kernels.matmul import FEW_COLUMNS, scratch_size
from tianshou_like.kernels.simd import LANES

Error = Callable[[float], Exception]


class Emitter:
    """Collects the instructions of one recording."""

    def __init__(self) -> None:
        self.code: list[Instruction] = []
        self._known_exact: set[Buffer] = set()  # int64 buffers whose values need no further check

    def map(self, formula: str, out: View, *inputs: View | float, wide: bool = False) -> None:
        """out = formula(*inputs), broadcast. It is computed in float32, or with `wide` in float64."""
        if formula == "copy" and out.buffer.is_bool and not _is_bool(inputs[0]):
            formula, inputs, wide = "ne", (inputs[0], 0), True
        if formula in ("mul", "pow") and out.buffer.dtype not in (F32, F64, I64):
            product = scratch(out.shape, I64)  # where it is checked, before it wraps around
            self.map(formula, product, *inputs)
            formula, inputs = "copy", (product,)
        wide = wide or formula not in FORMULAS or out.buffer.dtype != F32
        given = [x if isinstance(x, View) else constant(x, F64 if wide else F32) for x in inputs]
        # The output's memory is walked in order.
        order = sorted(range(len(out.shape)), key=lambda axis: -out.strides[axis])
        views = [view.expand(out.shape).permute(order) for view in (out, *given)]
        target, *sources = (view.with_last(-1) for view in merge_axes(views, len(order)))
        is_dense = target.shape[-1] == 1 or target.strides[-1] == 1
        if formula == "copy" and (wide or not is_dense or not _suits_vectors(sources[0])):
            self.lines(e.COPY, target, *sources)
        elif wide or not is_dense:
            self.lines(e.MAP_ANY, target, *sources, variant=CODES[formula])
        else:
            sources = [x if _suits_vectors(x) else self.contiguous(x) for x in sources]
            target = replace(target, strides=(*target.strides[:-1], 1))
            self.lines(e.MAP, target, *sources, variant=CODES[formula])

    def contiguous(self, view: View) -> View:
        """`view`, or a copy of it, as float32 in C order."""
        if view.is_contiguous and view.buffer.dtype == F32:
            return view
        copy = scratch(view.shape)
        self.map("copy", copy, view)
        return copy

    def lines(
        self,
        opcode: int,
        *views: View,
        n_output: int = 1,
        variant: int = 0,
        error: Error | None = None,
    ) -> None:
        """An instruction over the last axis of `views`, for each index of their other axes."""
        out, inputs = views[0], views[n_output:]
        for view in inputs[:1] if opcode in (e.GATHER, e.SCATTER) else inputs:  # but for their indices
            self._require_exact(view)
        self._append_lines(opcode, views, n_output, variant, error)
        if n_output:
            self._known_exact.discard(out.buffer)
            self._require_exact(out)

    def _require_exact(self, view: View) -> None:
        """Have a replay fail rather than round an integer, as the kernels take each through float64."""
        if view.buffer.dtype != I64 or view.buffer in self._known_exact:
            return
        if view.is_contiguous and view.size == view.buffer.size:
            self._known_exact.add(view.buffer)
            view = flat(view)
        self._append_lines(e.REQUIRE, [view], 0, EXACT, _inexact)

    def _append_lines(
        self, opcode: int, views: Sequence[View], n_output: int, variant: int, error: Error | None
    ) -> None:
        if not views[0].size:
            return
        merged = merge_axes(views, len(views[0].shape) - 1)
        *outer, _ = merged[0].shape
        if len(outer) > 3:
            for index in range(outer[0]):
                self._append_lines(opcode, [view.at(index) for view in merged], n_output, variant, error)
            return
        sizes = (1,) * (3 - len(outer)) + tuple(outer)
        self.code.append(Instruction(opcode, merged[:n_output], merged[n_output:], variant, sizes, error))

    def reduce(self, opcode: int, out: View, x: View, axes: Sequence[int], variant: int = 0) -> None:
        """Reduce `x` over `axes` into `out`, which is contiguous."""
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        (x,) = merge_axes([x.permute([*axes, *kept])], len(axes))
        n_reduced = len(x.shape) - len(kept)
        if n_reduced == 0:
            x, n_reduced = x.expand((1, *x.shape)), 1
        for _ in range(n_reduced - 1):  # axes that do not lie in line go one after another
            part = scratch(x.shape[1:], F64)
            self._reduce_first(opcode, part, x, variant)
            x = part
        self._reduce_first(opcode, out.reshape(*x.shape[1:]), x, variant)

    def _reduce_first(self, opcode: int, out: View, x: View, variant: int) -> None:
        if opcode == e.SUM and out.size > 1 and x.is_contiguous and x.buffer.dtype == out.buffer.dtype == F32:
            sizes = (x.shape[0], out.size)
            self.code.append(Instruction(e.SUM_COLUMNS, [flat(out)], [flat(x)], sizes=sizes))
        else:
            self.lines(opcode, out.reshape(*out.shape, 1), x.with_last(0), variant=variant)

    def matmul(self, out: View, a: View, b: View, bias: View | None = None) -> None:
        """out = a @ b + bias, where `out` is contiguous."""
        if any(view.buffer.dtype != F32 for view in (out, a, b)):
            raise Unsupported("a matrix product that is not in float32")
        (m, k), n = a.shape, b.shape[1]
        if not m * k * n:
            self.map("copy", out, bias or 0.0)
            return
        if bias is None and n <= FEW_COLUMNS < LANES <= m and not a.is_contiguous:
            # The gradient of a layer with few inputs. Its columns fill a vector, and its rows do not.
            transposed = scratch((n, m))
            self.matmul(transposed, b.permute([1, 0]), a.permute([1, 0]))
            self.lines(e.COPY, out.permute([1, 0]), transposed)
            return
        (a, flip_a), (b, flip_b) = self._matrix(a), self._matrix(b)
        bias = constant([]) if bias is None else self.contiguous(bias)
        outputs = [flat(out), scratch([scratch_size(m, k, flip_a)])]
        variant = FLIP_A * flip_a + FLIP_B * flip_b
        self.code.append(Instruction(e.MATMUL, outputs, [a, b, bias], variant, (m, k, n)))

    def _matrix(self, view: View) -> tuple[View, bool]:
        """A matrix's memory, and whether that holds its transpose."""
        if not view.is_contiguous and view.permute([1, 0]).is_contiguous:
            return flat(view), True
        return flat(self.contiguous(view)), False


def flat(view: View) -> View:
    """The memory of a view without gaps, as one line."""
    return view.reshape(math.prod(view.shape))


def _inexact(_: float) -> Exception:
    return OverflowError("an integer in a compiled method is undefined or beyond 2**53; use backend='torch'")


def _is_bool(x: View | float) -> bool:
    return x.buffer.is_bool if isinstance(x, View) else x in (0, 1)


def _suits_vectors(view: View) -> bool:
    return view.buffer.dtype == F32 and view.strides[-1] in (0, 1)
