"""Rows of steps, held as one array per field."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tianshou_like.core.spaces import Array, Tree, tree_leaves, tree_map


class Batch:
    """Steps as columns, read by attribute. `batch[rows]` selects rows and `batch["name"]` a field.

    Args:
        **fields: Arrays with one row a step: `obs`, `act`, `rew`, `terminated`, `truncated`, `obs_next`,
            `env_id`, and any extras. A value of a Dict is a dict of arrays, and of a Tuple a tuple.
            Observations and rewards are raw, and `act` is what the env received.
    """

    # Only in a buffer's `transitions()` and their slices: which rows begin a run of linked steps.
    __slots__ = ("__dict__", "__weakref__", "_starts")

    obs: Tree
    act: Tree
    rew: Array
    terminated: Array
    truncated: Array
    obs_next: Tree
    env_id: Array

    def __init__(self, /, **fields: Tree) -> None:
        self.__dict__ = fields
        self._starts: Array | None = None

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def __len__(self) -> int:
        leaves = tree_leaves(self.__dict__)
        return len(leaves[0]) if leaves else 0

    def __contains__(self, name: str) -> bool:
        return name in self.__dict__

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.__dict__[index]
        part = Batch(**tree_map(lambda column: column[index], self.__dict__))
        if self._starts is not None:
            part._starts = self._starts[index]
        return part

    def __repr__(self) -> str:
        def describe(column: Any) -> str:
            dtype = column.dtype if hasattr(column, "dtype") else np.asarray(column).dtype
            return f"{dtype}{list(np.shape(column))}"

        shapes = tree_map(describe, self.__dict__)
        return f"Batch({', '.join(f'{name}={shape}' for name, shape in shapes.items())})"
