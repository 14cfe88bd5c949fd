"""From an env's observations to a network's features."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from torch import Tensor

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Leaf, assemble, leaves
from tianshou_like.core.tree import Array, Tree
from tianshou_like.learning.actions import Choices
from tianshou_like.learning.frames import stacked_space
from tianshou_like.nets.cnn import FEATURES, find_image


@dataclass(frozen=True)
class ImageFeatures:
    """Rows of features whose `images` are still as the env gave them, beside the `flat` float32 rest."""

    images: list[Array]
    flat: Array

    def __len__(self) -> int:
        return len(self.flat)

    def __getitem__(self, rows: Any) -> "ImageFeatures":
        return ImageFeatures([image[rows] for image in self.images], self.flat[rows])


Features: TypeAlias = Array | ImageFeatures


class ObservationCodec:
    """Turns observations into rows of `size` float32 features, and leaves any `images` for a CNN.

    Discrete values become one-hot, bytes that range up to 255 are scaled to [0, 1], and the rest is cast.

    Args:
        space: The space of one observation.
        frame_stack: Above 1, each array comes as a stack of this many.
    """

    def __init__(self, space: Space[Any], frame_stack: int = 1) -> None:
        self._frames = leaves(space)
        self._frame_stack = frame_stack
        self._has_dict_second = isinstance(space, Tuple) and isinstance(space[-1], Dict)
        self.space = space if frame_stack == 1 else stacked_space(space, frame_stack)
        self._all = leaves(self.space)
        self.images = {
            place: image._replace(shape=self._all[place].shape)
            for place, leaf in enumerate(self._frames)
            if isinstance(leaf.space, Box)
            and (image := find_image(leaf.shape, leaf.dtype, leaf.space.low, leaf.space.high))
        }
        self._leaves = [leaf for place, leaf in enumerate(self._all) if place not in self.images]
        self._choices = [Choices(leaf.space) if _is_categorical(leaf) else None for leaf in self._leaves]
        self._shapes = [
            (int(choices.bounds[-1]),) if choices else leaf.shape or (1,)
            for leaf, choices in zip(self._leaves, self._choices)
        ]
        self._widths = [math.prod(shape) for shape in self._shapes]
        self.size = sum(self._widths)
        self.encoded_size = self.size + FEATURES * len(self.images)  # after the default CNN
        self._bytes = {leaf.path for leaf in self._all if _is_pixels(leaf)}
        kinds = [isinstance(leaf.space, Box) and leaf.path not in self._bytes for leaf in self._leaves]
        self.continuous = np.repeat(np.array(kinds, bool), self._widths)  # what is worth normalising
        self._plain_shape = self.space.shape if isinstance(space, Box) and any(kinds) else None
        self._is_flat = not self.images and not self._leaves[0].path and len(self._shapes[0]) == 1

    def __call__(self, obs: Tree) -> Any:
        """The `Features` of a batch of observations: without images, an array of shape (rows, size)."""
        if type(obs) is np.ndarray and obs.shape[1:] == self._plain_shape:
            features = obs.astype(np.float32, order="C")
            return features if features.ndim == 2 else features.reshape(-1, self.size)
        parts = [self._encode(*pair, obs) for pair in zip(self._leaves, self._choices)]
        if not self.images:
            return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        images = [np.require(self._pick(self._all[place], obs), None, ("C", "W")) for place in self.images]
        return ImageFeatures(images, np.concatenate([np.zeros((len(images[0]), 0), np.float32), *parts], 1))

    def zeros(self, rows: int) -> Features:
        """Features that are all zero."""
        images = [np.zeros((rows, *self._all[i].shape), self._all[i].dtype) for i in self.images]
        flat = np.zeros((rows, self.size), np.float32)
        return ImageFeatures(images, flat) if images else flat

    def batch_of_one(self, obs: Tree) -> Tree:
        """One observation with a batch axis in front."""
        is_pair_with_dict = isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict)
        if is_pair_with_dict and not self._has_dict_second:
            raise UsageError("got (obs, info), as env.reset() returns them; give the observation alone")
        arrays = [np.asarray(leaf.pick(obs)) for leaf in self._frames]
        for leaf, array in zip(self._frames, arrays):
            if array.ndim == len(leaf.shape) + 1 and array.shape[1:] == leaf.shape:
                raise UsageError(
                    f"{leaf.name('obs')} has shape {array.shape}, but predict takes one observation, "
                    f"of shape {leaf.shape}; for several use predict_batch"
                )
        return assemble(self.space, [array[None] for array in arrays])

    def unflatten(self, features: Any) -> Tree:
        """Features nested and shaped as the space is, which is how networks receive them."""
        return features if self._is_flat else assemble(self.space, self._split(features))

    def with_images(
        self, features: ImageFeatures, to_tensor: Callable[[Array], Tensor], *, keep_bytes: bool
    ) -> Tree:
        """Like `unflatten`. Images become floats in [0, 1], unless their bytes are kept."""
        flat = to_tensor(features.flat)
        parts = self._split(flat)
        for place, array in zip(self.images, features.images):
            image = to_tensor(array)
            if not self.is_scaled(self._all[place]):
                image = image.to(flat.dtype)
            elif not (keep_bytes and image.dtype == torch.uint8):
                image = image.to(flat.dtype, copy=True).mul_(1 / 255)
            parts.insert(place, image)
        return assemble(self.space, parts)

    def is_scaled(self, leaf: Leaf) -> bool:
        """Whether the values of `leaf` are divided by 255."""
        return leaf.path in self._bytes

    def _split(self, features: Any) -> list[Any]:
        parts = zip(pairwise(accumulate(self._widths, initial=0)), self._shapes)
        return [features[:, start:end].reshape(len(features), *shape) for (start, end), shape in parts]

    def _pick(self, leaf: Leaf, obs: Tree) -> Array:
        values = np.asarray(leaf.pick(obs))
        if values.ndim == 0 or values.shape[1:] != leaf.shape:
            name, shape, frames = leaf.name("obs"), values.shape[1:], self._frame_stack
            frame = leaf.shape[frames > 1 :]
            if (frames > 1 and values.ndim and shape == frame) or (shape and shape[1:] == frame):
                raise UsageError(
                    f"{name} has shape {shape}, but a policy with frame_stack={frames} takes {leaf.shape}; "
                    "if it comes from a buffer, give that the same frame_stack"
                )
            hint = "; it needs a batch axis in front" if values.shape == leaf.shape else ""
            raise UsageError(f"{name} has shape {shape}, but its space has {leaf.shape}{hint}")
        return values

    def _encode(self, leaf: Leaf, choices: "Choices | None", obs: Tree) -> Array:
        values = self._pick(leaf, obs)
        if choices is None:
            features = values.astype(np.float32, order="C").reshape(-1, math.prod(leaf.shape))
            return features * np.float32(1 / 255) if leaf.path in self._bytes else features
        columns = choices.from_env(values, leaf.name("obs")) + choices.bounds[:-1]
        features = np.zeros((len(values), choices.bounds[-1]), np.float32)
        features[np.arange(len(values))[:, None], columns] = 1
        return features


def _is_categorical(leaf: Leaf) -> bool:
    return isinstance(leaf.space, Discrete | MultiDiscrete)


def _is_pixels(leaf: Leaf) -> bool:
    return isinstance(leaf.space, Box) and leaf.dtype == np.uint8 and bool((leaf.space.high == 255).all())
