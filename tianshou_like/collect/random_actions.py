"""Random actions from a generator of ours; `space.sample()` draws from one that no checkpoint holds."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from tianshou_like.core.tree import Array

__all__ = ["random_actions"]


def random_actions(space: Space[Any], n: int, rng: np.random.Generator, mask: Array | None = None) -> Array:
    """Draw `n` actions: uniform where `space` is bounded, normal or exponential along an axis that is not.

    Args:
        space: A Box, Discrete, MultiDiscrete or MultiBinary.
        n: The number of actions.
        rng: The generator to draw from.
        mask: For a Discrete space, which actions each row may take, shaped (n, actions).
    """
    shape = (n, *(space.shape or ()))
    if isinstance(space, Discrete):
        if mask is None:
            return int(space.start) + rng.integers(int(space.n), size=n)
        legal = mask.cumsum(axis=1)
        return int(space.start) + (legal > rng.integers(legal[:, -1])[:, None]).argmax(axis=1)
    if isinstance(space, MultiDiscrete):
        return space.start + rng.integers(space.nvec, size=shape)
    if not isinstance(space, Box):
        return rng.integers(2, size=shape)
    if space.low.dtype.kind != "f":
        return rng.integers(space.low, space.high, size=shape, dtype=space.low.dtype, endpoint=True)
    below, above = space.bounded_below, space.bounded_above
    low, high, share = np.where(below, space.low, 0), np.where(above, space.high, 0), rng.random(shape)
    actions = low * (1 - share) + high * share  # high - low can overflow
    if not (below & above).all():
        tail = rng.exponential(size=shape)
        choices = [actions, low + tail, high - tail]
        actions = np.select([below & above, below, above], choices, rng.normal(size=shape))
    return np.minimum(np.maximum(actions, space.low), space.high)
