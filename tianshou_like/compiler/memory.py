"""Where a replay finds each tensor of a recording."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tianshou_like.compiler.code import F32, Buffer, View
from tianshou_like.core.recording import Unsupported
from tianshou_like.kernels.encoding import DTYPES

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DTYPES} | {torch.bool: np.dtype("uint8")}


class Memory:
    """One buffer for each storage, so that tensors that share memory in torch share it in a replay."""

    def __init__(self) -> None:
        self._buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()

    def new(self, tensor: Tensor) -> View:
        """Give the memory of `tensor`, which the call made or was given, a place in scratch memory."""
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.itemsize
        self._buffers[storage] = Buffer(size, scratch_dtype(tensor.dtype), is_bool=tensor.dtype == torch.bool)
        return self.view(tensor)

    def view(self, tensor: Tensor) -> View:
        """Where `tensor` is. One that the call did not make is used where it lies."""
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise Unsupported(f"a tensor on {tensor.device} with the layout {tensor.layout}")
        storage, is_bool = tensor.untyped_storage(), tensor.dtype == torch.bool
        dtype = _stored_dtype(tensor.dtype)
        if storage not in self._buffers:
            self._refuse_alias(storage.data_ptr())
            size = storage.nbytes() // tensor.itemsize
            self._buffers[storage] = Buffer(size, dtype, storage.data_ptr(), storage, is_bool)
        buffer = self._buffers[storage]
        if buffer.is_bool != is_bool or not (is_bool or buffer.dtype == dtype):
            raise Unsupported("a view of a tensor's memory as another dtype")
        return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def _refuse_alias(self, address: int) -> None:
        for storage, buffer in self._buffers.items():
            if buffer.address is None and 0 <= address - storage.data_ptr() < storage.nbytes():
                raise Unsupported("a tensor's memory is passed around torch")

    def views(self, argument: Any) -> Any:
        """`argument` with views in place of its tensors."""
        if isinstance(argument, list | tuple):
            return [self.views(item) for item in argument]
        return self.view(argument) if isinstance(argument, Tensor) else argument

    def outlives_call(self, tensor: Tensor) -> bool:
        """Whether `tensor` was there before the call, and is no argument."""
        return self.view(tensor).buffer.address is not None

    def overlap(self, a: Tensor, b: Tensor) -> bool:
        """Whether two tensors have an element in common, other than by being the same."""
        first, second = self.view(a), self.view(b)
        if first.buffer is not second.buffer or _layout(first) == _layout(second):
            return False
        return np.shares_memory(a.numpy(force=True), b.numpy(force=True))


def _layout(view: View) -> tuple[Any, ...]:
    return view.offset, [(n, stride) for n, stride in zip(view.shape, view.strides) if n != 1]


def scratch_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """How scratch memory stores the values of a tensor."""
    return F32 if dtype == torch.bool else _stored_dtype(dtype)


def _stored_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype not in _DTYPES:
        raise Unsupported(f"a tensor of {dtype}")
    return _DTYPES[dtype]
