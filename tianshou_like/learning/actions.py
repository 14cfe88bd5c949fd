"""Between an env's actions and a network's: values in [-1, 1], or indices that count from 0.

Both kinds of action have `decode`, which is the torch code that acting and export share, and `cast`, which
gives its result the space's dtype and shape on the host.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, distributions

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array, Tree, tree_leaves
from tianshou_like.data import Batch
from tianshou_like.kernels.arrays import count_from_zero
from tianshou_like.nets.distributions import log_softmaxes

MAX_WIDTH = 2e9
"""Bounds that lie this far apart stand for none, as the largest float32 does, and give no usable scale."""
_CPU = torch.device("cpu")


class _Constants:
    """Fixed arrays that torch code reads. They are copied to a device once."""

    def __init__(self, *arrays: Array) -> None:
        self._copies = {_CPU: tuple(torch.tensor(array) for array in arrays)}

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        if device not in self._copies:
            self._copies[device] = tuple(tensor.to(device) for tensor in self._copies[_CPU])
        return self._copies[device]


class BoxActions:
    """Maps [-1, 1] onto each bounded dimension of a Box. An unbounded dimension is left unscaled.

    Args:
        space: The action space.
        trim: Leave out the dimensions whose bounds are equal, so that `size` counts the others; and shift a
            dimension with one bound so far that [-1, 1] lies inside it.
    """

    def __init__(self, space: Box, *, trim: bool = False) -> None:
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        bounded = high / 2 - low / 2 < MAX_WIDTH / 2
        self.is_bounded = bool(bounded.all())
        shift = np.zeros(low.size).clip(low + 1, high - 1) if trim else 0
        start, end = np.where(bounded, low, shift - 1), np.where(bounded, high, shift + 1)
        self.centre, self.radius = start / 2 + end / 2, end / 2 - start / 2
        is_free = (low < high) | (not (trim and (low < high).any()))
        self.size = self.n_output = int(is_free.sum())
        self.shape = space.shape
        self._free = slice(None) if is_free.all() else is_free
        self._dtype = np.dtype(space.dtype)
        self._is_float32 = self._dtype == np.float32
        self._is_vector = self._is_float32 and len(space.shape) == 1
        self._inverse = 1 / np.where(self.radius > 0, self.radius, np.inf)
        table = np.array(
            [self.centre, self.radius, low, high], np.float32 if self._is_float32 else np.float64
        )
        self._table = _Constants(*table)
        self._columns = None if is_free.all() else _Constants((np.cumsum(is_free) - 1).clip(0))

    def widen(self, unit: Tensor) -> Tensor:
        """Rows of `size` numbers with a column for every dimension. A locked one repeats its neighbour."""
        unit = unit.reshape(-1, self.size)
        return unit if self._columns is None else unit.index_select(1, *self._columns.on(unit.device))

    def decode(self, unit: Tensor, mask: Tensor | None = None) -> Tensor:
        """Rows of values in [-1, 1] as rows of actions inside the space."""
        # Other dtypes are scaled in float64, which not every device has.
        unit = unit.float() if self._is_float32 else unit.cpu().double()
        centre, radius, low, high = self._table.on(unit.device)
        act = (centre + radius * self.widen(unit)).clamp(low, high)
        return act if self._dtype.kind == "f" else act.round()

    def cast(self, rows: Array) -> Array:
        """A result of `decode` in the space's dtype and shape."""
        return rows if self._is_vector else rows.astype(self._dtype).reshape(-1, *self.shape)

    def to_env(self, unit: Array) -> Array:
        """An array of values in [-1, 1] as actions inside the space."""
        if unit.ndim != 2 or unit.shape[1] != self.size:
            raise UsageError(f"actions need the shape (rows, {self.size}), got {unit.shape}")
        return self.cast(self.decode(torch.from_numpy(unit.copy())).numpy())

    def from_env(self, act: Array) -> Array:
        """Actions as float32 rows in [-1, 1]."""
        try:
            rows = np.reshape(act, (len(act), len(self.centre)))
        except ValueError:
            raise UsageError(f"act needs the shape {self.shape} in each row, got {np.shape(act)}") from None
        return ((rows - self.centre) * self._inverse)[:, self._free].astype(np.float32, order="C")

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
        self.n_output = int(self.bounds[-1])
        self._shape = (-1, *(space.shape or ()))
        self._indices_are_values = isinstance(space, Discrete) and not space.start
        self._offsets = _Constants(self.starts, self.bounds[:-1] - self.starts)

    def decode(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Rows of values of the space: for scores the best that `mask` allows, and for indices those."""
        if outputs.is_floating_point():
            scores = outputs.reshape(-1, self.n_output)
            scores = scores if mask is None else torch.where(mask, scores, -math.inf)
            outputs = torch.stack([span.argmax(1) for span in scores.split(self.counts.tolist(), 1)], 1)
        starts, _ = self._offsets.on(outputs.device)
        return outputs.reshape(-1, self.size) + starts

    def cast(self, rows: Array) -> Array:
        """A result of `decode` in the space's dtype and shape."""
        return rows.astype(self.space.dtype, copy=False).reshape(self._shape)

    def one_hot(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Rows of values of the space, with a column for each value of each choice."""
        _, first_columns = self._offsets.on(values.device)
        columns = values.reshape(-1, self.size) + first_columns
        return columns.new_zeros((columns.shape[0], self.n_output), dtype=dtype).scatter_(1, columns, 1.0)

    def to_env(self, indices: Array) -> Array:
        """An array of indices as values of the space."""
        if self._indices_are_values and indices.ndim == 1 and indices.dtype == self.space.dtype:
            return indices
        return self.cast(indices + self.starts)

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
        if mask.shape != (rows, self.n_output):
            raise UsageError(f"a mask needs shape {(rows, self.n_output)}, got {mask.shape}")
        return mask


def action_codec(space: Space[object], *, trim: bool = False) -> BoxActions | Choices:
    """The one of the two that serves `space`. `trim` is as for `BoxActions`."""
    if isinstance(space, Box):
        return BoxActions(space, trim=trim)
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        return Choices(space)
    raise UsageError(
        f"no algorithm serves the action space {space}; "
        "wrap the env to take a Box, Discrete, MultiDiscrete or MultiBinary"
    )


def needs_trimming(space: Space[object]) -> bool:
    """Whether `trim` makes a difference to this action space."""
    if not isinstance(space, Box):
        return False
    plain, trimmed = BoxActions(space), BoxActions(space, trim=True)
    return plain.size != trimmed.size or bool((plain.centre != trimmed.centre).any())


def legal_actions(choices: Choices | None, obs: Tree, mask: Array | None) -> Array | None:
    """The checked `mask`, or else the `action_mask` within a batch of observations, or None."""
    if choices is None:
        return None if mask is None else np.asarray(mask, bool)
    if mask is None and isinstance(obs, dict):
        mask = obs.get("action_mask")
    if mask is not None and np.ndim(mask) > 2:  # a row for each choice
        mask = np.reshape(mask, (len(mask), -1))
    return choices.check_mask(mask, len(tree_leaves(obs)[0]))


def taken_mask(choices: Choices, batch: Batch, indices: Array) -> Array | None:
    """The checked `mask` of `batch`, if it has one. It must allow the actions taken, given as `indices`."""
    mask = choices.check_mask(vars(batch).get("mask"), len(indices))
    if mask is not None:
        allowed = np.take_along_axis(mask, indices + choices.bounds[:-1], 1).all(1)
        if not allowed.all():
            raise UsageError(f"act holds {batch.act[allowed.argmin()]} in a row whose mask forbids it")
    return mask


def box_distribution(actions: BoxActions, mean: Tensor, log_std: Tensor, *, squashed: bool) -> Any:
    """A Gaussian where the action range is [-1, 1], perhaps through tanh, as one over the env's actions."""
    centre, radius = (mean.new_tensor(row).reshape(actions.shape) for row in (actions.centre, actions.radius))
    mean, std = (actions.widen(x.expand_as(mean)).reshape(-1, *actions.shape) for x in (mean, log_std.exp()))
    if not squashed:
        normal = distributions.Normal(centre + radius * mean, radius * std, validate_args=False)
        return distributions.Independent(normal, len(actions.shape))
    transforms = [
        distributions.TanhTransform(cache_size=1),
        distributions.AffineTransform(centre, radius, cache_size=1),
    ]
    each = distributions.TransformedDistribution(distributions.Normal(mean, std), transforms)
    return distributions.Independent(each, len(actions.shape))


def choice_distribution(choices: Choices, logits: Tensor | Array, mask: Tensor | Array | None) -> Any:
    """Independent choices as a distribution over the env's actions, of those that `mask` allows."""
    legal = None if mask is None else torch.as_tensor(mask)
    spans = log_softmaxes(torch.as_tensor(logits), choices.counts.tolist(), legal)
    shape, widest = choices.space.shape or (), int(choices.counts.max())
    padded = [torch.nn.functional.pad(span, (0, widest - span.shape[1]), value=-1e30) for span in spans]
    log_probs = torch.stack(padded, 1).reshape(-1, *shape, widest)
    each: Any = distributions.Categorical(logits=log_probs)
    if isinstance(choices.space, MultiBinary):
        each = distributions.Bernoulli(probs=each.probs[..., 1])
    elif choices.starts.any():
        starts = log_probs.new_tensor(choices.starts).reshape(shape)
        each = distributions.TransformedDistribution(each, distributions.AffineTransform(starts, 1.0))
    return distributions.Independent(each, len(shape)) if shape else each
