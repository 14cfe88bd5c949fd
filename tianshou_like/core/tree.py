"""Trees of arrays: a Dict observation is a dict of arrays, a Tuple a tuple, nested to any depth."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Tree: TypeAlias = Any
"""An array, or a dict or tuple of trees."""


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each leaf of `tree`, together with the same leaf of each of `others`."""
    if isinstance(tree, dict):
        return {key: tree_map(function, tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(tree_map(function, item, *(other[i] for other in others)) for i, item in enumerate(tree))
    return function(tree, *others)


def tree_leaves(tree: Tree) -> list[Any]:
    """The leaves of `tree`, depth first."""
    if isinstance(tree, dict | tuple):
        children = tree.values() if isinstance(tree, dict) else tree
        return [leaf for child in children for leaf in tree_leaves(child)]
    return [tree]
