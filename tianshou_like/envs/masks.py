"""Action masks: their layout, and envs that give theirs through a method."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array

MASK = "action_mask"
"""The key of a mask in an observation or in `info`."""

MASK_METHOD = "action_masks"
"""The method by which an env written for sb3-contrib gives its mask."""


def mask_sizes(space: gym.Space[Any]) -> list[int]:
    """The number of choices in each part of an action. A mask lists those of every part, one after another.

    A part of a MultiBinary has two, 0 and 1. A space that takes no mask has no parts.
    """
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * int(np.prod(space.shape)) if isinstance(space, MultiBinary) else []


def flat_mask(mask: Any, space: gym.Space[Any]) -> Array:
    """One env's mask as one row. It may also come as a row for each part of the action."""
    sizes = mask_sizes(space)
    if not sizes:
        raise UsageError(
            f"the env gives an action mask, but none can be applied to the action space {space}; "
            "masks need Discrete, MultiDiscrete or MultiBinary actions"
        )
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
