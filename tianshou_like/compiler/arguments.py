"""The arguments and results of a compiled method: arrays and floats, in tuples, lists and dicts."""

import enum
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from tianshou_like.core.recording import Unsupported

_FLOATS = (float, np.floating)
_SELECTORS = (int, str, np.integer, np.bool_, enum.Enum, type(None))


def flatten(items: Any, leaves: list[Any]) -> list[Hashable]:
    """Append the arrays and floats within `items` to `leaves`, and return what selects their recording."""
    key: list[Hashable] = []
    for item in items:
        kind = type(item)
        if kind is ndarray:
            leaves.append(item)
            key += item.shape, item.dtype
        elif kind is float or isinstance(item, _FLOATS):
            leaves.append(item)
            key.append(float)
        elif isinstance(item, _SELECTORS):
            key += kind, item
        elif isinstance(item, tuple | list):
            key += kind, len(item), *flatten(item, leaves)
        elif isinstance(item, dict):
            key += kind, tuple(item), *flatten(item.values(), leaves)
        elif not isinstance(item, Tensor):
            raise Unsupported(f"it takes or returns a {kind.__name__}, which is no tensor or plain value")
        else:
            try:
                array = item.numpy()
            except (RuntimeError, TypeError):
                found = "needs a gradient" if item.requires_grad else f"is {item.dtype} on {item.device}"
                raise Unsupported(f"an argument {found}") from None
            leaves.append(array)
            key += array.shape, array.dtype
    return key


def convert(node: Any, kinds: Any, function: Callable[[Any], Any]) -> Any:
    """`node` with `function` applied to all within it that is one of `kinds`, in the order of `flatten`."""
    if isinstance(node, kinds):
        return function(node)
    if isinstance(node, dict):
        return {name: convert(item, kinds, function) for name, item in node.items()}
    if isinstance(node, tuple | list):
        items = [convert(item, kinds, function) for item in node]
        return type(node)._make(items) if hasattr(node, "_make") else type(node)(items)  # type: ignore[union-attr]
    return node


def replace_leaves(node: Any, leaves: Any) -> Any:
    """`node` with `leaves` in place of its arrays and floats."""
    remaining = iter(leaves)
    return convert(node, (ndarray, Tensor, *_FLOATS), lambda _: next(remaining))
