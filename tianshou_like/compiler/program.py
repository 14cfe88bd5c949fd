"""Replays a tape on the CPU's kernels: gives its instructions memory, and writes them as a table."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tianshou_like.compiler.arguments import convert
from tianshou_like.compiler.code import Buffer, Instruction, View, uses_of
from tianshou_like.compiler.lowering import Lowering
from tianshou_like.compiler.passes import tidy
from tianshou_like.compiler.scheduling import Tracks, could_share, deal, prerequisites
from tianshou_like.compiler.tape import Name, Tape
from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array
from tianshou_like.kernels import encoding as e
from tianshou_like.kernels import machine
from tianshou_like.kernels.matmul import link

_CACHE_LINE = 64


class Program:
    """Runs a tape on other arguments.

    Args:
        tape: What to run.
        leaves: Arrays and floats that it could be run on.
        parameters: What its results may depend on.
        numpy: Return arrays, and floats for 0-d ones, in place of tensors.
    """

    def __init__(self, tape: Tape, leaves: list[Any], parameters: Sequence[Tensor], *, numpy: bool) -> None:
        lowered = Lowering(tape, leaves)
        written = {view.buffer for instruction in lowered.emit.code for view in instruction.outputs}
        self._changed = [index for index, view in enumerate(lowered.arguments) if view.buffer in written]
        inputs = [*lowered.arguments, *lowered.numbers]
        results = [*(view for view, _ in lowered.results), *(inputs[index] for index in self._changed)]
        code = tidy(lowered.emit.code, inputs, results)
        self._new_plan = partial(Plan, code, inputs, results)
        self._could_share = could_share(code)
        self._input_views = lowered.arguments
        self._number_views = list(zip(lowered.numbers, tape.numbers.values()))
        names: list[Name] = []
        convert(tape.result, Name, names.append)
        self._result_views = [
            (view, dtype, parameters if name in tape.differentiable else ())
            for name, (view, dtype) in zip(names, lowered.results)
        ]
        self._outline = tape.result
        self._numpy = numpy
        self._draws = lowered.draws
        self._lock = threading.Lock()
        self._lay_out(torch.get_num_threads() if self._could_share else 1)

    def _lay_out(self, threads: int) -> None:
        """Make a plan for `threads` threads, and find the arguments and results in its memory."""
        self._threads = 0  # so that the next run starts over if this is interrupted
        self._plan = plan = self._new_plan(threads=threads)
        self._inputs = [(index, _writable(plan.array(view))) for index, view in enumerate(self._input_views)]
        self._numbers = [(_writable(plan.array(view)), compute) for view, compute in self._number_views]
        readers = [
            _reader(plan.array(view), dtype, self._numpy, parameters)
            for view, dtype, parameters in self._result_views
        ]
        self._read = _assembler(self._outline, iter(readers))
        self._threads = threads

    def run(self, leaves: Sequence[Any]) -> Any:
        """The method's result for these arrays and floats. It uses at most as many threads as torch may."""
        for index in self._changed:
            if sum(np.shares_memory(leaves[index], leaf) for leaf in leaves) > 1:
                raise UsageError("a compiled method writes to an argument that overlaps another; pass a copy")
        with self._lock:
            if self._could_share and self._threads != torch.get_num_threads():
                self._lay_out(torch.get_num_threads())
            for index, place in self._inputs:
                place[...] = leaves[index]
            for place, compute in self._numbers:
                place[...] = compute()
            for draw in self._draws:
                draw()
            if failed := self._plan.run():
                raise self._plan.error(failed)
            for index in self._changed:
                leaves[index][...] = self._inputs[index][1]
            return self._read()


class Plan:
    """Instructions that are ready to run.

    Args:
        code: The instructions.
        inputs: What is filled in before a run.
        results: What is read after it.
        threads: The most threads that may share a run.

    Attributes:
        run: Runs the instructions. It returns the address of one that failed, or 0.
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
        self.run: Callable[[], int] = partial(machine.run, self._addresses[0], self._addresses[-1])
        if any(track_of):
            earlier = prerequisites(self.code, lambda buffer: (None, self._address(buffer)))
            self.run = Tracks(self._addresses, track_of, earlier).run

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


def _writable(array: Array) -> Any:
    """`array`, or for a single float64 its memory, which takes a float faster."""
    return array.data if array.shape == () and array.dtype == np.float64 else array


def _assembler(outline: Any, readers: Iterator[Callable[[], Any]]) -> Callable[[], Any]:
    """A function that builds the method's result, faster than a walk over `outline` would."""
    if isinstance(outline, Name):
        return next(readers)
    if isinstance(outline, dict):
        pairs = [(name, _assembler(item, readers)) for name, item in outline.items()]
        return lambda: {name: read() for name, read in pairs}
    if isinstance(outline, tuple | list):
        parts = [_assembler(item, readers) for item in outline]
        make = getattr(outline, "_make", type(outline))
        return lambda: make([read() for read in parts])
    return lambda: outline


def _reader(
    array: Array, dtype: np.dtype[Any], numpy: bool, parameters: Sequence[Tensor]
) -> Callable[[], Any]:
    """A function that copies one result out of scratch memory."""
    copy = array.copy if array.dtype == dtype else lambda: array.astype(dtype, order="C")
    if numpy:
        if array.ndim:
            return copy
        return array.item if array.dtype == dtype else lambda: bool(array.item())  # stored as a float
    if parameters:
        return lambda: NoGraph.apply(torch.from_numpy(copy()), *parameters)
    return lambda: torch.from_numpy(copy())


class NoGraph(torch.autograd.Function):
    """A replay keeps no graph. Without this, a loss built on its result would silently lack a gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *parameters: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        raise UsageError("a compiled method's result cannot be differentiated; call minimize inside it")
