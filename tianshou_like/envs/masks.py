"""Action masks: their layout, random actions that obey them, and envs that give them through a method."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array, Tree, assemble, leaves, tree_leaves

MASK = "action_mask"
"""The key of a mask in an observation or in `info`."""

MASK_METHOD = "action_masks"
"""The method by which an env written for sb3-contrib gives its mask."""


def mask_sizes(space: gym.Space[Any]) -> list[int]:
    """The number of choices in each part of an action. A mask lists those of every part, one after another.

    A part of a MultiBinary has two, 0 and 1. A space that takes no mask has no parts.
    """
    if isinstance(space, Dict | Tuple):
        children = space.values() if isinstance(space, Dict) else space
        return [size for child in children for size in mask_sizes(child)]
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * int(np.prod(space.shape)) if isinstance(space, MultiBinary) else []


def flat_mask(mask: Any, space: gym.Space[Any]) -> Array:
    """One env's mask as one row. It may also come as a row for each part of the action, or nested."""
    sizes = mask_sizes(space)
    if not sizes:
        raise UsageError(
            f"the env gives an action mask, but none can be applied to the action space {space}; "
            "masks need Discrete, MultiDiscrete or MultiBinary actions"
        )
    if is_nested_mask(mask, space):
        return joined_mask(mask, space)
    if isinstance(mask, list | tuple) and [np.shape(part) for part in mask] == [(size,) for size in sizes]:
        return np.concatenate(mask)
    try:
        given = np.asarray(mask)
    except ValueError:  # ragged
        given = np.asarray(None)
    has_row_for_each_part = given.shape[:-1] == space.shape and {given.shape[-1:]} == {(n,) for n in sizes}
    if given.shape != (sum(sizes),) and not has_row_for_each_part:
        got = f"has shape {given.shape}" if given.ndim else f"is {mask!r:.60}"
        parts = "" if len(sizes) == 1 else f": for each part of {space} in turn, one flag for each choice"
        raise UsageError(f"{MASK} {got}, expected {(sum(sizes),)}{parts}")
    return given.ravel()


def is_nested_mask(mask: Any, space: gym.Space[Any]) -> bool:
    """Whether `mask` is a dict or a tuple as `space` is."""
    return isinstance(mask, dict | tuple) and isinstance(space, Dict | Tuple)


def joined_mask(mask: Tree, space: gym.Space[Any], rows: tuple[int, ...] = ()) -> Array:
    """A mask that is nested like `space` as flat rows. A Box needs no entry, and None allows every value."""
    parts = []
    for leaf in leaves(space):
        if n := sum(mask_sizes(leaf.space)):
            given = leaf.pick(mask, MASK)
            arrays = [np.ones((*rows, n), bool)] if given is None else tree_leaves(given)
            parts.append(np.concatenate([np.reshape(array, (*rows, -1)) for array in arrays], -1))
            if parts[-1].shape[-1] != n:
                raise UsageError(
                    f"{leaf.name(MASK)} has {parts[-1].shape[-1]} flags, expected {n}: "
                    f"one for each value of each choice in {leaf.space}"
                )
    return np.concatenate(parts, -1)


def allows_an_action(mask: Array, space: gym.Space[Any]) -> Array:
    """For each row of `mask`, whether every part of the action has a legal choice."""
    if isinstance(space, Discrete):
        return np.logical_or.reduce(mask, axis=1)
    parts = np.logical_or.reduceat(mask, np.cumsum([0, *mask_sizes(space)[:-1]]), axis=1)
    return np.logical_and.reduce(parts, axis=1)


def random_actions(
    space: gym.Space[Any], n: int, rng: np.random.Generator, mask: Array | None = None
) -> Tree:
    """Draw `n` actions: uniform where `space` is bounded, normal or exponential along an axis that is not.

    `space.sample()` would draw from a generator that no checkpoint holds.
    """
    if isinstance(space, Dict | Tuple):
        drawn, start = [], 0
        for leaf in leaves(space):
            width = sum(mask_sizes(leaf.space))
            own = mask[:, start : start + width] if width and mask is not None else None
            drawn.append(random_actions(leaf.space, n, rng, own))
            start += width
        return assemble(space, drawn)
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


def with_mask_in_info(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """`env`, wrapped if it has an `action_masks` method so that its masks come with `info`."""
    return _MaskInInfo(env) if env.has_wrapper_attr(MASK_METHOD) else env


class _MaskInInfo(gym.Wrapper[Any, Any, Any, Any]):
    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return obs, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        # A finished game may have no answer, and no target needs one.
        return obs, reward, terminated, truncated, info if terminated else self._with_mask(info)

    def _with_mask(self, info: dict[str, Any] | None) -> dict[str, Any]:
        if info and MASK in info:
            return info
        found = self.env.get_wrapper_attr(MASK_METHOD)
        return {**(info or {}), MASK: found() if callable(found) else found}
