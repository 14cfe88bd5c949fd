"""Between an env's values and a network's: observations to features, and actions to [-1, 1] or indices."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Leaf, assemble, leaves
from tianshou_like.core.tree import Array, Tree
from tianshou_like.kernels.acting import NO_MASK, count_from_zero, rescale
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
        frames, self._frame_stack = leaves(space), frame_stack
        self.space = space if frame_stack == 1 else stacked_space(space, frame_stack)
        self._all = leaves(self.space)
        self.images = {
            place: image._replace(shape=self._all[place].shape)
            for place, leaf in enumerate(frames)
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
        return assemble(self.space, [np.asarray(leaf.pick(obs))[None] for leaf in self._all])

    def unflatten(self, features: Tensor) -> Tree:
        """Features nested and shaped as the space is, which is how networks receive them."""
        return features if self._is_flat else assemble(self.space, self._split(features))

    def with_images(self, features: ImageFeatures, device: torch.device, *, keep_bytes: bool) -> Tree:
        """Like `unflatten`. Images become floats in [0, 1] on the device, unless their bytes are kept."""
        parts = self._split(torch.as_tensor(features.flat, device=device)) if self._leaves else []
        for place, array in zip(self.images, features.images):
            image = torch.as_tensor(array, device=device)
            if self._all[place].path not in self._bytes:
                image = image.float()
            elif not (keep_bytes and image.dtype == torch.uint8):
                image = image.to(torch.float32, copy=True).mul_(1 / 255)
            parts.insert(place, image)
        return assemble(self.space, parts)

    def _split(self, features: Tensor) -> list[Tensor]:
        parts = zip(features.split(self._widths, 1), self._shapes)
        return [part.reshape(len(part), *shape) for part, shape in parts]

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
            raise UsageError(f"{name} has shape {shape}, but its space has {leaf.shape}")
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


class BoxActions:
    """Maps [-1, 1] onto each bounded dimension of a Box. An unbounded dimension is left unscaled."""

    def __init__(self, space: Box) -> None:
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        bounded = np.isfinite(low) & np.isfinite(high)
        start, end = np.where(bounded, low, -1), np.where(bounded, high, 1)
        centre, radius = start / 2 + end / 2, end / 2 - start / 2
        self.size, self._shape, self._dtype = low.size, (-1, *space.shape), np.dtype(space.dtype)
        self.table = np.stack([centre, radius, low, high])
        self.is_plain = space.shape == (self.size,) and self._dtype == np.float32
        self._centre, self._inverse = centre, 1 / np.where(radius > 0, radius, np.inf)

    def to_env(self, unit: Array) -> Array:
        """Rows of float32 values as actions inside the space."""
        act = np.empty(unit.shape, np.float32 if self.is_plain else np.float64)
        rescale(unit, self.table, act)
        if self.is_plain:
            return act
        return (act if self._dtype.kind == "f" else act.round()).astype(self._dtype).reshape(self._shape)

    def from_env(self, act: Array) -> Array:
        """Actions as float32 rows in [-1, 1]."""
        return ((np.reshape(act, (len(act), self.size)) - self._centre) * self._inverse).astype(np.float32)


class Choices:
    """A Discrete, MultiDiscrete or MultiBinary space as independent choices, each counted from 0."""

    def __init__(self, space: Discrete | MultiDiscrete | MultiBinary) -> None:
        self.space, self.size = space, math.prod(space.shape or ())
        if isinstance(space, MultiBinary):
            counts, starts = np.full(self.size, 2), np.zeros(self.size)
        else:
            counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
            starts = np.ravel(space.start)
        self.counts, self.starts = counts.astype(np.int64), starts.astype(np.int64)
        self.bounds = np.concatenate([[0], np.cumsum(self.counts)])  # where each choice's logits lie
        self._shape = (-1, *(space.shape or ()))

    def to_env(self, indices: Array) -> Array:
        """Rows of indices as values of the space."""
        return (indices + self.starts).astype(self.space.dtype).reshape(self._shape)

    def from_env(self, values: Array, name: str = "act") -> Array:
        """Values of the space as int64 rows of indices."""
        indices = np.array(values, np.int64, order="C").reshape(-1, self.size)
        outside = count_from_zero(indices, self.starts, self.counts)
        if outside >= 0:
            raise UsageError(f"{name} holds {indices.flat[outside]}, outside {self.space}")
        return indices

    def check_mask(self, mask: Array | None, rows: int) -> Array:
        """`mask` as kernels take it: a bool array of shape (rows, actions), or an empty one for None."""
        if mask is None:
            return NO_MASK
        if not isinstance(self.space, Discrete):
            raise UsageError(f"action masks need a Discrete action space, not {self.space}")
        mask = np.array(mask, bool, order="C")
        if mask.shape != (rows, self.space.n):
            raise UsageError(f"a mask needs shape {(rows, int(self.space.n))}, got {mask.shape}")
        return mask


def _is_categorical(leaf: Leaf) -> bool:
    return isinstance(leaf.space, Discrete | MultiDiscrete)


def _is_pixels(leaf: Leaf) -> bool:
    return isinstance(leaf.space, Box) and leaf.dtype == np.uint8 and bool((leaf.space.high == 255).all())
