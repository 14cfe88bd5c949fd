"""Random actions from a generator of ours; `space.sample()` draws from one that no checkpoint holds."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from tianshou_like.core.tree import Array
from tianshou_like.envs.masks import mask_sizes

__all__ = ["random_actions"]


def random_actions(space: Space[Any], n: int, rng: np.random.Generator, mask: Array | None = None) -> Array:
    """Draw `n` actions: uniform where `space` is bounded, normal or exponential along an axis that is not.

    Args:
        space: A Box, Discrete, MultiDiscrete or MultiBinary.
        n: The number of actions.
        rng: The generator to draw from.
        mask: Which choices each row may take, in each part of a discrete action in turn.
    """
    shape = (n, *(space.shape or ()))
    if mask is not None:
        parts = np.split(mask, np.cumsum(mask_sizes(space))[:-1], axis=1) if space.shape else [mask]
        picks = np.array([_legal_choices(part, rng) for part in parts])
        return getattr(space, "start", 0) + picks.T.reshape(shape)
    if isinstance(space, Discrete):
        return int(space.start) + rng.integers(int(space.n), size=n)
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


def _legal_choices(mask: Array, rng: np.random.Generator) -> Array:
    legal = mask.cumsum(axis=1)
    return (legal > rng.integers(legal[:, -1])[:, None]).argmax(axis=1)
