"""Instructions, and the views of memory that they work on."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tianshou_like.core.spaces import Array

F32, F64, I64 = np.dtype("float32"), np.dtype("float64"), np.dtype("int64")


@dataclass(eq=False)
class Buffer:
    """A stretch of memory. Without an `address` it is scratch memory, which the plan places.

    Args:
        size: Its number of elements.
        dtype: How they are stored.
        address: Where it lies, if it belongs to a tensor that outlives the call, or is a constant.
        keeper: What keeps that memory alive: the tensor's storage, or the constant's array.
        is_bool: Whether it holds bools. In scratch memory they are stored as float32.
    """

    size: int
    dtype: np.dtype[Any]
    address: int | None = None
    keeper: Any = None
    is_bool: bool = False


@dataclass(frozen=True)
class View:
    """An array within a buffer. The offset and the strides count elements."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        """Its number of elements."""
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether it lies in C order without gaps."""
        wanted = _c_strides(self.shape)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted))

    @property
    def is_whole(self) -> bool:
        """Whether it is all of a buffer in scratch memory, in C order."""
        return self.buffer.address is None and self.is_contiguous and self.size == self.buffer.size

    def permute(self, axes: Sequence[int]) -> "View":
        """Its `axes`, in that order. One that is left out stays at index 0."""
        shape = tuple(self.shape[axis] for axis in axes)
        return View(self.buffer, self.offset, shape, tuple(self.strides[axis] for axis in axes))

    def with_last(self, axis: int) -> "View":
        """With `axis` moved to the end. A single number becomes a line of one."""
        if not self.shape:
            return self.expand((1,))
        axis %= len(self.shape)
        return self.permute([*(other for other in range(len(self.shape)) if other != axis), axis])

    def at(self, index: int) -> "View":
        """One index of the first axis."""
        return View(self.buffer, self.offset + index * self.strides[0], self.shape[1:], self.strides[1:])

    def expand(self, shape: Sequence[int]) -> "View":
        """Broadcast to `shape`."""
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides)]
        return View(self.buffer, self.offset, tuple(shape), (0,) * (len(shape) - len(own)) + tuple(own))

    def reshape(self, *shape: int) -> "View":
        """Another shape for a contiguous view."""
        return View(self.buffer, self.offset, shape, _c_strides(shape))


@dataclass
class Instruction:
    """What `kernels.encoding` lays out. `error` makes the exception for a failure from the first input."""

    opcode: int
    outputs: list[View]
    inputs: list[View]
    variant: int = 0
    sizes: tuple[int, ...] = ()
    error: Callable[[float], Exception] | None = None

    @property
    def operands(self) -> list[View]:
        """The outputs and then the inputs."""
        return self.outputs + self.inputs


def uses_of(code: list[Instruction], results: Iterable[View]) -> dict[Buffer, list[int]]:
    """The instructions that touch each buffer, in order. A result is touched once more after the last."""
    uses = defaultdict(list)
    for index, views in enumerate([*(instruction.operands for instruction in code), results]):
        for buffer in dict.fromkeys(view.buffer for view in views):
            uses[buffer].append(index)
    return uses


def scratch(shape: Sequence[int], dtype: np.dtype[Any] = F32) -> View:
    """A new contiguous array in scratch memory."""
    return View(Buffer(math.prod(shape), dtype), 0, tuple(shape), _c_strides(shape))


def constant(values: Any, dtype: np.dtype[Any] = F32) -> View:
    """A number or an array that never changes."""
    with np.errstate(over="ignore"):
        array: Array = np.array(values, dtype)
    return View(Buffer(array.size, dtype, array.ctypes.data, array), 0, array.shape, _c_strides(array.shape))


def merge_axes(views: Sequence[View], count: int) -> list[View]:
    """`views` with as few axes as possible in place of their first `count`, whose lengths they share."""
    lengths: list[int] = []
    strides: list[list[int]] = []  # of each merged axis, in each view
    for axis in range(count):
        n, steps = views[0].shape[axis], [view.strides[axis] for view in views]
        if strides and strides[-1] == [n * step for step in steps]:
            lengths[-1] *= n
            strides[-1] = steps
        elif n != 1:
            lengths.append(n)
            strides.append(steps)
    return [
        View(
            view.buffer,
            view.offset,
            (*lengths, *view.shape[count:]),
            (*(steps[i] for steps in strides), *view.strides[count:]),
        )
        for i, view in enumerate(views)
    ]


def _c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
