"""Between an env's actions and a network's: values in [-1, 1], or indices that count from 0."""

import math

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Array
from tianshou_like.kernels.arrays import count_from_zero, rescale

MAX_WIDTH = 2e9
"""Bounds that lie this far apart stand for none, as the largest float32 does, and give no usable scale."""


class BoxActions:
    """Maps [-1, 1] onto each bounded dimension of a Box. An unbounded dimension is left unscaled.

    Args:
        space: The action space.
    """

    def __init__(self, space: Box) -> None:
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        bounded = high / 2 - low / 2 < MAX_WIDTH / 2
        self.is_bounded = bool(bounded.all())
        start, end = np.where(bounded, low, -1), np.where(bounded, high, 1)
        centre, radius = start / 2 + end / 2, end / 2 - start / 2
        self.size = low.size
        self.shape = space.shape
        self._dtype = np.dtype(space.dtype)
        self.table = np.stack([centre, radius, low, high])
        self.is_plain = space.shape == (self.size,) and self._dtype == np.float32
        self._centre = centre
        self._inverse = 1 / np.where(radius > 0, radius, np.inf)

    def to_env(self, unit: Array) -> Array:
        """Rows of float32 values as actions inside the space."""
        if unit.ndim != 2 or unit.shape[1] != self.size:
            raise UsageError(f"actions need the shape (rows, {self.size}), got {unit.shape}")
        act = np.empty(unit.shape, np.float32 if self.is_plain else np.float64)
        rescale(unit, self.table, act)
        if self.is_plain:
            return act
        return (act if self._dtype.kind == "f" else act.round()).astype(self._dtype).reshape(-1, *self.shape)

    def from_env(self, act: Array) -> Array:
        """Actions as float32 rows in [-1, 1]."""
        try:
            rows = np.reshape(act, (len(act), self.size))
        except ValueError:
            raise UsageError(f"act needs {self.size} numbers a row, got the shape {np.shape(act)}") from None
        return ((rows - self._centre) * self._inverse).astype(np.float32)

    def check_mask(self, mask: Array | None, rows: int) -> None:
        """Refuse any mask."""
        if mask is not None:
            raise UsageError("action masks need a Discrete, MultiDiscrete or MultiBinary space, not a Box")


class Choices:
    """A Discrete, MultiDiscrete or MultiBinary space as independent choices, each counted from 0.

    Args:
        space: The space.
    """

    def __init__(self, space: Discrete | MultiDiscrete | MultiBinary) -> None:
        self.space = space
        self.size = math.prod(space.shape or ())
        if isinstance(space, MultiBinary):
            counts, starts = np.full(self.size, 2), np.zeros(self.size)
        else:
            counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
            starts = np.ravel(space.start)
        self.counts, self.starts = counts.astype(np.int64), starts.astype(np.int64)
        self.bounds = np.concatenate([[0], np.cumsum(self.counts)])  # where each choice's logits lie
        self._shape = (-1, *(space.shape or ()))
        self._are_values = isinstance(space, Discrete) and not space.start  # whether indices need no change

    def to_env(self, indices: Array) -> Array:
        """Rows of indices as values of the space."""
        if self._are_values and indices.ndim == 1 and indices.dtype == self.space.dtype:
            return indices
        return (indices + self.starts).astype(self.space.dtype).reshape(self._shape)

    def from_env(self, values: Array, name: str = "act") -> Array:
        """Values of the space as int64 rows of indices."""
        indices = np.array(values, np.int64, order="C").reshape(-1, self.size)
        outside = count_from_zero(indices, self.starts, self.counts)
        if outside >= 0:
            raise UsageError(f"{name} holds {indices.flat[outside]}, outside {self.space}")
        return indices

    def check_mask(self, mask: Array | None, rows: int) -> Array | None:
        """`mask` as bools, with a column for each value of each choice in turn."""
        if mask is None:
            return None
        mask = np.array(mask, bool, order="C")
        if mask.shape != (rows, self.bounds[-1]):
            raise UsageError(f"a mask needs shape {(rows, int(self.bounds[-1]))}, got {mask.shape}")
        return mask


def action_codec(space: Space[object]) -> BoxActions | Choices:
    """The one of the two that serves `space`."""
    if isinstance(space, Box):
        return BoxActions(space)
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        return Choices(space)
    raise UsageError(
        f"no algorithm serves the action space {space}; "
        "wrap the env to take a Box, Discrete, MultiDiscrete or MultiBinary"
    )
