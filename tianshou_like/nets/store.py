"""The tensors of a buffer on a device. They are made here, as buffers and collectors import no torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Tree, tree_map
from tianshou_like.envs.tensors import to_host
from tianshou_like.nets.gpu import check_device


class TensorStore:
    """Makes tensors on `device`, and copies them to and from the host. Only `download` waits."""

    def __init__(self, device: Any) -> None:
        self.device = check_device(device)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        """A tensor whose rows are yet to be written."""
        try:
            return torch.empty(shape, dtype=_torch_dtype(dtype), device=self.device)
        except (RuntimeError, TypeError) as error:  # too little memory, or a dtype that the device lacks
            raise UsageError(
                f"the buffer cannot keep {dtype}{list(shape)} on {self.device}; lower its size, or leave "
                f"device out. {str(error).splitlines()[0]}"
            ) from None

    def upload(self, value: Any, dtype: Any = None) -> Tensor:
        """An array or a tensor as a tensor on the device, in a NumPy `dtype` if one is given."""
        tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value, dtype))
        dtype = tensor.dtype if dtype is None else _torch_dtype(dtype)
        # CUDA has read the host's memory by the time that it returns. Other devices do not promise that.
        return tensor.to(self.device, dtype, non_blocking=self.device.type == "cuda")

    def download(self, tree: Tree) -> Tree:
        """`tree` with NumPy arrays for its tensors, in one copy."""
        return to_host(tree)

    def fits(self, value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
        """Whether `value` is a tensor of this shape that `upload` changes to `dtype` by rounding at most."""
        if not isinstance(value, Tensor) or value.shape != shape:
            return False
        return value.is_floating_point() if dtype.kind == "f" else value.dtype == _torch_dtype(dtype)

    def join(self, trees: Sequence[Tree]) -> Tree:
        """Trees of tensors, end to end along their rows."""
        return tree_map(lambda *parts: torch.cat(parts), *trees)


def _torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
