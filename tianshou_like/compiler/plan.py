"""Tidies a recording's instructions, gives them memory, and writes them as a table for the kernels."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tianshou_like.compiler.blocking import block_chains
from tianshou_like.compiler.code import Buffer, Instruction, View, uses_of
from tianshou_like.compiler.narrowing import narrow_products
from tianshou_like.core.tree import Array
from tianshou_like.kernels import encoding as e
from tianshou_like.kernels.formulas import CODES
from tianshou_like.kernels.machine import RELU

_CACHE_LINE = 64


class Plan:
    """Instructions that are ready to run, from the address `start` to `end`.

    Args:
        code: The instructions as recorded.
        inputs: What is filled in before a run.
        results: What is read after it.
    """

    def __init__(self, code: list[Instruction], inputs: Sequence[View], results: Sequence[View]) -> None:
        code = narrow_products(_drop_unused(code, results), results)
        self.code = block_chains(_fuse_relus(code, results), [*inputs, *results])
        self._offsets, size = _allocate(self.code, inputs, results)
        padded = np.zeros(size + _CACHE_LINE, np.uint8)
        self._memory = padded[-padded.ctypes.data % _CACHE_LINE :]
        self._base = self._memory.ctypes.data
        rows = [self._encode(instruction) for instruction in self.code]
        self._table = np.array([field for row in rows for field in row], np.int64)
        self.start = self._table.ctypes.data
        self.end = self.start + self._table.nbytes
        self._addresses = (self.start + 8 * np.cumsum([0, *map(len, rows)])).tolist()

    def array(self, view: View) -> Array:
        """A view in scratch memory, for NumPy."""
        dtype = view.buffer.dtype
        offset = self._offsets[view.buffer] + view.offset * dtype.itemsize
        return np.ndarray(view.shape, dtype, self._memory, offset, [s * dtype.itemsize for s in view.strides])

    def error(self, address: int) -> Exception:
        """Why the instruction at `address` failed."""
        instruction = self.code[self._addresses.index(address)]
        first = instruction.inputs[0]
        assert instruction.error is not None
        return instruction.error(0.0 if first.buffer.address else float(self.array(first).flat[0]))

    def _encode(self, instruction: Instruction) -> list[int]:
        fields = [0, 0, int(instruction.variant), *instruction.sizes, *[0] * (3 - len(instruction.sizes))]
        for view in instruction.operands:
            buffer, itemsize = view.buffer, view.buffer.dtype.itemsize
            start = self._base + self._offsets[buffer] if buffer.address is None else buffer.address
            steps = [0] * (4 - len(view.strides)) + [stride * itemsize for stride in view.strides]
            fields += [start + view.offset * itemsize, e.DTYPES.index(buffer.dtype), view.shape[-1], *steps]
        fields[e.OPCODE], fields[e.FIELDS] = instruction.opcode, len(fields)
        return fields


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


def _allocate(
    code: list[Instruction], inputs: Sequence[View], results: Sequence[View]
) -> tuple[dict[Buffer, int], int]:
    """The offset of each scratch buffer, and the bytes needed.

    A buffer takes the place of the latest one of its size that fell out of use, which is still in the cache.
    """
    last_use = {buffer: indices[-1] for buffer, indices in uses_of(code, results).items()}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    top = 0

    def room(buffer: Buffer) -> int:
        return -(-buffer.size * buffer.dtype.itemsize // _CACHE_LINE) * _CACHE_LINE

    def place(views: Iterable[View]) -> None:
        nonlocal top
        for buffer in (view.buffer for view in views):
            if buffer.address is None and buffer not in offsets:
                if not free[room(buffer)]:
                    free[room(buffer)].append(top)
                    top += room(buffer)
                offsets[buffer] = free[room(buffer)].pop()

    place(inputs)
    for index, instruction in enumerate(code):
        buffers = dict.fromkeys(view.buffer for view in instruction.operands)
        ending = [buffer for buffer in buffers if buffer.address is None and last_use[buffer] == index]
        out = instruction.operands[0]
        if instruction.opcode == e.MAP and out.buffer not in offsets and out.is_whole:
            # An elementwise result may overwrite an input that is laid out as it is.
            for buffer in ending:
                views = [view for view in instruction.inputs if view.buffer is buffer]
                if buffer in offsets and all(x.is_whole and x.size == out.size for x in views):
                    offsets[out.buffer] = offsets[buffer]
                    ending.remove(buffer)
                    break
        place(instruction.operands)
        for buffer in ending:
            free[room(buffer)].append(offsets[buffer])
    place(results)
    return offsets, top
