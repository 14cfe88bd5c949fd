"""Tidies a recording's instructions, gives them memory, and writes them as a table for the kernels."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tianshou_like.compiler.blocking import block_chains
from tianshou_like.compiler.code import Buffer, Instruction, View, uses_of
from tianshou_like.compiler.narrowing import narrow_products
from tianshou_like.compiler.scheduling import deal, prerequisites
from tianshou_like.compiler.threads import Tracks
from tianshou_like.core.spaces import Array
from tianshou_like.kernels import encoding as e
from tianshou_like.kernels import machine
from tianshou_like.kernels.formulas import CODES
from tianshou_like.kernels.matmul import link

_CACHE_LINE = 64


def tidy(code: list[Instruction], inputs: Sequence[View], results: Sequence[View]) -> list[Instruction]:
    """The instructions of a recording after every pass. They are taken over; the rest is as for `Plan`."""
    code = narrow_products(_drop_unused(code, results), results)
    return block_chains(_fuse_relus(code, results), [*inputs, *results])


class Plan:
    """Instructions that are ready to run.

    Args:
        code: The instructions.
        inputs: What is filled in before a run.
        results: What is read after it.
        threads: The most threads that may share a run.
    """

    def __init__(
        self, code: list[Instruction], inputs: Sequence[View], results: Sequence[View], *, threads: int = 1
    ) -> None:
        link()
        self.code, track_of = deal(code, threads)
        self._offsets, size = _allocate(self.code, track_of, inputs, results)
        padded = np.zeros(size + _CACHE_LINE, np.uint8)
        self._memory = padded[-padded.ctypes.data % _CACHE_LINE :]
        self._base = self._memory.ctypes.data
        rows = [self._encode(instruction) for instruction in self.code]
        self._table = np.array([field for row in rows for field in row], np.int64)
        self._addresses = (self._table.ctypes.data + 8 * np.cumsum([0, *map(len, rows)])).tolist()
        self._tracks = None
        if any(track_of):
            earlier = prerequisites(self.code, lambda buffer: (None, self._address(buffer)))
            self._tracks = Tracks(self._addresses, track_of, earlier)

    def run(self) -> None:
        """Run the instructions, and raise the error of one that fails."""
        failed = self._tracks.run() if self._tracks else machine.run(self._addresses[0], self._addresses[-1])
        if failed:
            raise self._error(failed)

    def array(self, view: View) -> Array:
        """A view in scratch memory, for NumPy."""
        dtype = view.buffer.dtype
        offset = self._offsets[view.buffer] + view.offset * dtype.itemsize
        return np.ndarray(view.shape, dtype, self._memory, offset, [s * dtype.itemsize for s in view.strides])

    def _error(self, address: int) -> Exception:
        """Why the instruction at `address` failed."""
        instruction = self.code[self._addresses.index(address)]
        first = instruction.inputs[0]
        assert instruction.error is not None
        return instruction.error(0.0 if first.buffer.address else float(self.array(first).flat[0]))

    def _address(self, buffer: Buffer) -> int:
        return self._base + self._offsets[buffer] if buffer.address is None else buffer.address

    def _encode(self, instruction: Instruction) -> list[int]:
        fields = [0, 0, int(instruction.variant), *instruction.sizes, *[0] * (3 - len(instruction.sizes))]
        for view in instruction.operands:
            buffer, itemsize = view.buffer, view.buffer.dtype.itemsize
            start = self._address(buffer)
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
            product.variant |= machine.RELU
            fused.add(index)
    return [instruction for index, instruction in enumerate(code) if index not in fused]


def _allocate(
    code: list[Instruction], track_of: Sequence[int], inputs: Sequence[View], results: Sequence[View]
) -> tuple[dict[Buffer, int], int]:
    """The offset of each scratch buffer, and the bytes needed.

    A buffer takes the place of the latest one of its size that fell out of use, which is still in the cache.
    That one must have been used on the same track alone, or the tracks would have to wait for each other.
    """
    last_use = {
        buffer: indices[-1]
        for buffer, indices in uses_of(code, results).items()
        if indices[-1] < len(code) and len({track_of[index] for index in indices}) == 1
    }
    offsets: dict[Buffer, int] = {}
    free: dict[tuple[int, int], list[int]] = defaultdict(list)
    top = 0

    def room(buffer: Buffer) -> int:
        return -(-buffer.size * buffer.dtype.itemsize // _CACHE_LINE) * _CACHE_LINE

    def place(views: Iterable[View], track: int) -> None:
        nonlocal top
        for buffer in (view.buffer for view in views):
            if buffer.address is None and buffer not in offsets:
                if not free[track, room(buffer)]:
                    free[track, room(buffer)].append(top)
                    top += room(buffer)
                offsets[buffer] = free[track, room(buffer)].pop()

    place(inputs, 0)
    for index, (instruction, track) in enumerate(zip(code, track_of)):
        buffers = dict.fromkeys(view.buffer for view in instruction.operands)
        ending = [buffer for buffer in buffers if buffer.address is None and last_use.get(buffer) == index]
        out = instruction.operands[0]
        if instruction.opcode == e.MAP and out.buffer not in offsets and out.is_whole:
            # An elementwise result may overwrite an input that is laid out as it is.
            for buffer in ending:
                views = [view for view in instruction.inputs if view.buffer is buffer]
                if buffer in offsets and all(x.is_whole and x.size == out.size for x in views):
                    offsets[out.buffer] = offsets[buffer]
                    ending.remove(buffer)
                    break
        place(instruction.operands, track)
        for buffer in ending:
            free[track, room(buffer)].append(offsets[buffer])
    place(results, 0)
    return offsets, top
