"""Gymnasium spaces as array layouts and as JSON, and their values as trees of arrays.

In a tree, a Dict observation is a dict of arrays and a Tuple a tuple, nested to any depth.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tianshou_like.core.errors import FileFormatError, UsageError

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


@dataclass(frozen=True)
class Leaf:
    """One array of a possibly nested space. `path` leads to it, and `dtype` has the native byte order."""

    path: tuple[str | int, ...]
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        """The bytes of one value."""
        return math.prod(self.shape) * self.dtype.itemsize

    def name(self, root: str) -> str:
        """How to spell this leaf in a message, such as obs['arm'][0]."""
        return root + "".join(f"[{key!r}]" for key in self.path)

    def pick(self, tree: Tree, root: str = "obs") -> Any:
        """This leaf's value in `tree`."""
        try:
            for key in self.path:
                tree = tree[key]
        except (KeyError, IndexError, TypeError):
            raise UsageError(f"{self.name(root)} is in the space but missing from the value") from None
        return tree


def leaves(space: Space[Any], path: tuple[str | int, ...] = ()) -> list[Leaf]:
    """The arrays that a value of `space` consists of, depth first. Refuses spaces of no fixed size."""
    if isinstance(space, Dict):
        return [leaf for key, child in space.spaces.items() for leaf in leaves(child, (*path, key))]
    if isinstance(space, Tuple):
        return [leaf for i, child in enumerate(space.spaces) for leaf in leaves(child, (*path, i))]
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return [Leaf(path, space, tuple(space.shape or ()), np.dtype(space.dtype).newbyteorder("="))]
    raise UsageError(
        f"the space {space} is not supported; use Box, Discrete, MultiDiscrete, MultiBinary, "
        "or a Dict or Tuple of them"
    )


def assemble(space: Space[Any], values: Iterable[Any]) -> Tree:
    """Nest `values`, one for each of `leaves(space)`, the way `space` is nested."""

    def nest(node: Space[Any], remaining: Iterator[Any]) -> Tree:
        if isinstance(node, Dict):
            return {key: nest(child, remaining) for key, child in node.spaces.items()}
        if isinstance(node, Tuple):
            return tuple(nest(child, remaining) for child in node.spaces)
        return next(remaining)

    return nest(space, iter(values))


def space_to_json(space: Space[Any]) -> dict[str, Any]:
    """Describe `space` with lists, strings and numbers."""
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [[key, space_to_json(item)] for key, item in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(item) for item in space.spaces]}
    (leaf,) = leaves(space)
    if isinstance(space, Box):
        low, high = (b.flat[0] if b.size and (b == b.flat[0]).all() else b for b in (space.low, space.high))
        fields = {"type": "Box", "shape": list(leaf.shape), "low": low.tolist(), "high": high.tolist()}
    elif isinstance(space, Discrete):
        fields = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    elif isinstance(space, MultiDiscrete):
        fields = {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    else:
        fields = {"type": "MultiBinary", "n": np.asarray(leaf.space.n).tolist()}
    dtype = np.dtype(space.dtype)
    return {**fields, "dtype": dtype.name if dtype.isnative else dtype.str}


MAX_SPACE_ELEMENTS = 2**27
"""The most numbers in a space read from a file, over all its arrays."""


def space_from_json(data: dict[str, Any]) -> Space[Any]:
    """The inverse of `space_to_json`. A space that is too large is refused before any of it is built."""
    count = _count_elements(data)
    if count > MAX_SPACE_ELEMENTS:
        raise FileFormatError(f"a space of {count:,} numbers is past the limit of {MAX_SPACE_ELEMENTS:,}")
    return _build(data)


def _count_elements(data: dict[str, Any]) -> int:
    """The numbers that `data` declares by a shape, and so without spelling them out."""
    kind = data["type"]
    if kind == "Dict":
        return sum(_count_elements(item) for _, item in data["spaces"])
    if kind == "Tuple":
        return sum(_count_elements(item) for item in data["spaces"])
    if kind in ("Box", "MultiBinary"):
        shape = np.ravel(data["shape" if kind == "Box" else "n"])
        return abs(math.prod(int(length) for length in shape))
    return 1


def _build(data: dict[str, Any]) -> Space[Any]:
    kind = data["type"]
    if kind == "Dict":
        # JSON turns a key that is a tuple into a list.
        pairs: Any = [(tuple(k) if isinstance(k, list) else k, _build(item)) for k, item in data["spaces"]]
        return Dict(pairs)
    if kind == "Tuple":
        return Tuple([_build(item) for item in data["spaces"]])
    dtype = np.dtype(data["dtype"])
    if kind == "Box":
        shape = tuple(data["shape"])
        return Box(np.full(shape, data["low"], dtype), np.full(shape, data["high"], dtype), dtype=dtype)
    if kind == "Discrete":
        options = {} if dtype == np.int64 else {"dtype": dtype}  # older Gymnasium has int64 alone
        return Discrete(data["n"], start=data["start"], **options)
    if kind == "MultiDiscrete":
        return MultiDiscrete(data["nvec"], dtype=dtype, start=data["start"])
    if kind == "MultiBinary":
        return MultiBinary(data["n"])
    raise UsageError(f"unknown kind of space {kind!r}")
