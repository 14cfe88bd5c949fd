"""Computes only those columns of a matrix product that are read.

The gradient of a layer over joined inputs is one product, though often only one of the inputs needs it.
"""

from collections.abc import Sequence
from dataclasses import replace

from tianshou_like.compiler.code import Instruction, View, scratch, uses_of
from tianshou_like.compiler.emitter import Emitter
from tianshou_like.kernels import encoding as e
from tianshou_like.kernels.machine import FLIP_A, FLIP_B

MIN_SAVED = 64  # columns; fewer do not pay for a copy of the right-hand matrix
_STRIDED = (e.MAP, e.MAP_ANY, e.COPY, e.SUM, e.BEST, e.ARG_BEST)


def narrow_products(code: list[Instruction], results: Sequence[View]) -> list[Instruction]:
    """`code` with each product cut down to the range of columns that later instructions read."""
    uses = uses_of(code, results)
    narrowed = []
    for index, instruction in enumerate(code):
        if instruction.opcode != e.MATMUL or not instruction.outputs[0].is_whole:
            narrowed.append(instruction)
            continue
        first, *later = uses[instruction.outputs[0].buffer]
        is_private = first == index and len(code) not in later
        narrowed += _narrow(instruction, [code[i] for i in later]) if is_private else [instruction]
    return narrowed


def _narrow(product: Instruction, users: list[Instruction]) -> list[Instruction]:
    """What takes the place of `product`. The `users` of its result are pointed at the narrow one."""
    m, k, n = product.sizes
    buffer = product.outputs[0].buffer
    spans = [_columns(view, n) for user in users for view in user.operands if view.buffer is buffer]
    low = min((span.start for span in spans), default=0)
    width = max((span.stop for span in spans), default=n) - low
    # Other instructions take their operands as one line, and their shape from elsewhere.
    if n - width < MIN_SAVED or any(user.opcode not in _STRIDED for user in users):
        return [product]

    a, b, bias = product.inputs
    a = a.reshape(k, m).permute([1, 0]) if product.variant & FLIP_A else a.reshape(m, k)
    b = b.reshape(n, k).permute([1, 0]) if product.variant & FLIP_B else b.reshape(k, n)
    b = replace(b, offset=b.offset + low * b.strides[1], shape=(k, width))
    out = scratch((m, width))
    emit = Emitter()
    emit.matmul(out, a, b, replace(bias, offset=bias.offset + low, shape=(width,)) if bias.size else None)

    def moved(view: View) -> View:
        if view.buffer is not buffer:
            return view
        row, column = divmod(view.offset, n)
        strides = tuple(stride if stride % n else stride // n * width for stride in view.strides)
        return View(out.buffer, row * width + column - low, view.shape, strides)

    for user in users:
        user.outputs = list(map(moved, user.outputs))
        user.inputs = list(map(moved, user.inputs))
    return emit.code


def _columns(view: View, n: int) -> range:
    """The columns that `view` touches in a matrix of `n`; all, unless each axis runs along or down it."""
    along = [(length - 1) * stride for length, stride in zip(view.shape, view.strides) if stride % n]
    start = view.offset % n
    stop = start + sum(along) + 1
    return range(start, stop) if stop <= n and min(along, default=0) >= 0 else range(n)
