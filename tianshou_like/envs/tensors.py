"""Moving a simulator's arrays to NumPy and back, without importing its framework."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tianshou_like.core.spaces import Array, Tree, tree_leaves, tree_map


def as_tree(value: Any) -> Tree:
    """`value` with each mapping in it, such as a TensorDict, as a dict."""
    if isinstance(value, Mapping):
        return {key: as_tree(item) for key, item in value.items()}
    return tuple(map(as_tree, value)) if isinstance(value, tuple) else value


def is_tensor(value: Any) -> bool:
    """Whether `value` is one of torch's."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_host(tree: Tree) -> Tree:
    """`tree` with NumPy arrays, which may share memory with it. All that lies on a device takes one copy."""
    tree = tree_map(_readable, as_tree(tree))
    remote = [leaf for leaf in tree_leaves(tree) if is_tensor(leaf) and not leaf.is_cpu]
    copies = dict(zip(map(id, remote), _download(remote)))
    return tree_map(lambda leaf: copies.get(id(leaf), leaf), tree) if remote else tree


def _readable(value: Any) -> Any:
    """An array as NumPy's, but a tensor on a device as it is, in a dtype that NumPy has."""
    if not is_tensor(value):
        return np.asarray(value) if hasattr(value, "__array_namespace__") else value
    value = value.detach().float() if value.dtype is sys.modules["torch"].bfloat16 else value.detach()
    return value.numpy() if value.is_cpu else value


def _download(tensors: list[Any]) -> list[Array]:
    if not tensors:
        return []
    torch = sys.modules["torch"]
    flat = [tensor.reshape(-1).clone(memory_format=torch.contiguous_format) for tensor in tensors]
    packed = torch.cat([tensor.view(torch.uint8) for tensor in flat]).cpu().numpy()
    parts = np.split(packed, np.cumsum([tensor.nbytes for tensor in flat])[:-1])
    dtypes = [torch.empty(0, dtype=tensor.dtype, device="cpu").numpy().dtype for tensor in tensors]
    return [part.view(dtype).reshape(one.shape) for part, dtype, one in zip(parts, dtypes, tensors)]


def like(example: Any, array: Array) -> Any:
    """`array` in the framework and on the device of `example`. On a CPU the two may share memory."""
    if is_tensor(example):
        return sys.modules["torch"].from_numpy(array).to(example.device)
    return example.__array_namespace__().asarray(array) if hasattr(example, "__array_namespace__") else array


def without_gradients() -> AbstractContextManager[Any]:
    """A simulator with a network in it would otherwise build one graph over all its steps."""
    return sys.modules["torch"].no_grad() if sys.modules.get("torch") else nullcontext()
