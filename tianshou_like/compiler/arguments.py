"""The arguments and results of a compiled method: arrays and floats, in tuples, lists and dicts."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from tianshou_like.core.recording import Unsupported

_FLOATS = (float, np.floating)
_SELECTORS = (int, str, np.integer, np.bool_, enum.Enum)
_SEQUENCES = (tuple, list)


class Deferred(NamedTuple):
    """An argument that a compiled method receives as `getattr(owner, method_name)(*arguments)`.

    That call is part of the compiled method, so it is replayed with it, and gets tensors for arrays.
    """

    method_name: str
    arguments: tuple[Any, ...]


def evaluate_deferred(owner: Any, node: Any) -> Any:
    """`node` with the value of each `Deferred` in its place."""

    def evaluate(deferred: Deferred) -> Any:
        return getattr(owner, deferred.method_name)(*evaluate_deferred(owner, deferred.arguments))

    return convert(node, Deferred, evaluate)


def flatten(items: Any, leaves: list[Any], key: list[Any]) -> None:
    """Append the arrays and floats within `items` to `leaves`, and what selects their recording to `key`."""
    for item in items:
        kind = type(item)
        if kind is ndarray:
            leaves.append(item)
            key += item.shape, item.dtype
        elif item is None:
            key.append(None)
        elif isinstance(item, _FLOATS):
            leaves.append(item)
            key.append(float)
        elif isinstance(item, _SEQUENCES):
            key += kind, len(item)
            flatten(item, leaves, key)
        elif isinstance(item, _SELECTORS):
            key += kind, item
        elif isinstance(item, dict):
            key += kind, tuple(item)
            flatten(item.values(), leaves, key)
        elif isinstance(item, Tensor):
            leaves.append(_as_array(item))
            key += leaves[-1].shape, leaves[-1].dtype
        else:
            raise Unsupported(f"it takes or returns a {kind.__name__}, which is no tensor or plain value")


def _as_array(tensor: Tensor) -> ndarray:
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):
        found = "needs a gradient" if tensor.requires_grad else f"is {tensor.dtype} on {tensor.device}"
        raise Unsupported(f"an argument {found}") from None


def convert(node: Any, kinds: Any, function: Callable[[Any], Any]) -> Any:
    """`node` with `function` applied to all within it that is one of `kinds`, in the order of `flatten`."""
    if isinstance(node, kinds):
        return function(node)
    if isinstance(node, _SEQUENCES):
        items = [convert(item, kinds, function) for item in node]
        return getattr(node, "_make", type(node))(items)
    if isinstance(node, dict):
        return {name: convert(item, kinds, function) for name, item in node.items()}
    return node


def replace_leaves(node: Any, leaves: Any) -> Any:
    """`node` with `leaves` in place of its arrays and floats."""
    remaining = iter(leaves)
    return convert(node, (ndarray, Tensor, *_FLOATS), lambda _: next(remaining))
