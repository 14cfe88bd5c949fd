"""The passes that make a recording's instructions cheaper, without changing their results."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tianshou_like.compiler.code import Buffer, Instruction, View, scratch, uses_of
from tianshou_like.compiler.emitter import Emitter
from tianshou_like.kernels import encoding as e
from tianshou_like.kernels.formulas import CODES
from tianshou_like.kernels.machine import FLIP_A, FLIP_B, RELU

MIN_SAVED = 64  # columns; fewer do not pay for a copy of the right-hand matrix
_STRIDED = (e.MAP, e.MAP_ANY, e.COPY, e.SUM, e.BEST, e.ARG_BEST)
LARGE = 150_000  # elements; a few smaller arrays fit the second-level cache as they are
BLOCKS = range(4_000, 40_001)  # the elements that a block may have


def tidy(code: list[Instruction], inputs: Sequence[View], results: Sequence[View]) -> list[Instruction]:
    """The instructions of a recording after every pass. The list `code` is taken over."""
    code = narrow_products(_drop_unused(code, results), results)
    return block_chains(_fuse_relus(code, results), [*inputs, *results])


def _drop_unused(code: list[Instruction], results: Iterable[View]) -> list[Instruction]:
    needed = {view.buffer for view in results}
    kept = []
    for instruction in reversed(code):
        written = [view.buffer for view in instruction.outputs]
        if instruction.error or any(buffer in needed or buffer.address is not None for buffer in written):
            needed.update(view.buffer for view in instruction.inputs)
            kept.append(instruction)
    return kept[::-1]


def _fuse_relus(code: list[Instruction], results: Iterable[View]) -> list[Instruction]:
    """Let a matrix product apply the ReLU that follows it, where nothing else needs its own result."""
    uses = uses_of(code, results)
    fused = set()
    for index, instruction in enumerate(code):
        if (instruction.opcode, instruction.variant) != (e.MAP, CODES["relu"]):
            continue
        out, x = instruction.operands
        first, *later = uses[x.buffer]
        is_only_use = later == [index] and uses[out.buffer][0] == index
        is_in_place = out.buffer is x.buffer and later[:1] == [index]
        product = code[first]
        is_product = product.opcode == e.MATMUL and product.outputs[0] == x
        if is_product and x.is_whole and out.is_whole and (is_only_use or is_in_place):
            product.outputs[0] = out
            product.variant |= RELU
            fused.add(index)
    return [instruction for index, instruction in enumerate(code) if index not in fused]


def narrow_products(code: list[Instruction], results: Sequence[View]) -> list[Instruction]:
    """`code` with each product cut down to the range of columns that later instructions read.

    The gradient of a layer over joined inputs is one product, though often only one of the inputs needs it.
    """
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


def block_chains(code: list[Instruction], kept: Sequence[View]) -> list[Instruction]:
    """`code` with each chain of large elementwise instructions run block by block, to stay in the cache.

    What only a chain uses shrinks to a block, unless it is `kept`.
    """
    uses = uses_of(code, kept)
    blocked: list[Instruction] = []
    chain: dict[int, Instruction] = {}
    for index, instruction in enumerate(code):
        members = list(chain.values())
        if members and not _is_large(instruction) and _may_go_first(instruction, members):
            blocked.append(instruction)
            continue
        if members and not (_is_large(instruction) and _block_size([*members, instruction])):
            blocked += _in_blocks(chain, uses)
            chain = {}
        if _is_large(instruction):
            chain[index] = instruction
        else:
            blocked.append(instruction)
    return blocked + _in_blocks(chain, uses)


def _shape(instruction: Instruction) -> tuple[int, ...]:
    """The indices that it walks through. A sum's result lacks the last."""
    return instruction.inputs[0].shape


def _is_large(instruction: Instruction) -> bool:
    return instruction.opcode in (e.MAP, e.SUM) and instruction.inputs[0].size >= LARGE


def _written(code: Sequence[Instruction]) -> set[Buffer]:
    return {view.buffer for instruction in code for view in instruction.outputs}


def _touched(code: Sequence[Instruction]) -> set[Buffer]:
    return {view.buffer for instruction in code for view in instruction.operands}


def _may_go_first(instruction: Instruction, chain: Sequence[Instruction]) -> bool:
    """Whether it is independent of `chain`. Two lasting tensors may share memory without sharing a buffer."""
    own = [instruction]
    if instruction.error or any(buffer.address is not None for buffer in _written([*chain, instruction])):
        return False
    return not (_written(own) & _touched(chain) or _touched(own) & _written(chain))


def _block_size(chain: Sequence[Instruction]) -> int | None:
    """The most elements by which all of `chain` can advance together, if there is such a number."""
    total = math.prod(_shape(chain[0]))
    if any(math.prod(_shape(instruction)) != total for instruction in chain):
        return None
    for buffer in _written(chain):
        views = [view for instruction in chain for view in instruction.operands if view.buffer is buffer]
        is_in_step = all(view.is_whole and view.size == total for view in views)
        if buffer.address is not None or not (is_in_step or len(views) == 1):
            return None
    sizes = (total // count for count in range(2, total // BLOCKS.start + 1) if total % count == 0)
    fitting = (size for size in sizes if all(_cut(instruction, size) for instruction in chain))
    return next((size for size in fitting if size in BLOCKS), None)


def _cut(instruction: Instruction, size: int) -> tuple[int, int] | None:
    """The axis that blocks of `size` elements divide, and the length that each takes of it."""
    shape = _shape(instruction)
    for axis in range(len(shape) - (instruction.opcode == e.SUM)):
        length, rest = divmod(size, math.prod(shape[axis + 1 :]))
        if length:
            return None if rest or shape[axis] % length else (axis, length)
    return None


def _in_blocks(chain: dict[int, Instruction], uses: dict[Buffer, list[int]]) -> list[Instruction]:
    """The instructions of `chain`, which are keyed by their place, once for each block."""
    members = list(chain.values())
    size = _block_size(members) if len(members) > 1 else None
    if size is None:
        return members
    total = math.prod(_shape(members[0]))
    private = [
        buffer
        for buffer in _written(members)
        if len(uses[buffer]) > 1 and chain.keys() >= set(uses[buffer]) and buffer.size == total
    ]
    blocked: list[Instruction] = []
    for pieces in zip(*(_pieces(instruction, size) for instruction in members)):
        small = {buffer: replace(buffer, size=size) for buffer in private}
        for piece in pieces:
            for views in (piece.outputs, piece.inputs):
                views[:] = [
                    replace(view, buffer=small[view.buffer], offset=0) if view.buffer in small else view
                    for view in views
                ]
        blocked += pieces
    return blocked


def _pieces(instruction: Instruction, size: int) -> Iterator[Instruction]:
    """The instruction for each block, in order."""
    axis, length = _cut(instruction, size) or (0, 0)
    shape = _shape(instruction)
    sizes = (1, 1, 1, *(length, *shape[axis + 1 :])[:-1])[-3:]
    for *outer, block in np.ndindex(*shape[:axis], shape[axis] // length):
        corner = (*outer, block * length)
        views = [
            View(
                view.buffer,
                view.offset + sum(index * stride for index, stride in zip(corner, view.strides)),
                (length, *view.shape[axis + 1 :]),
                view.strides[axis:],
            )
            for view in instruction.operands
        ]
        yield replace(instruction, outputs=views[:1], inputs=views[1:], sizes=sizes)
