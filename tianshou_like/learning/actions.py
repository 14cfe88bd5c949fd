"""Between an env's actions and a network's: values in [-1, 1], or indices that count from 0.

Each kind of action has `decode`, which is the torch code that acting and export share, and `cast`, which
gives its result the space's dtypes, shapes and nesting on the host.
"""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from torch import Tensor

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array, Tree, assemble, leaves, tree_leaves
from tianshou_like.data import Batch
from tianshou_like.envs.masks import MASK, is_nested_mask, joined_mask, mask_sizes
from tianshou_like.envs.tensors import to_host
from tianshou_like.kernels.arrays import count_from_zero
from tianshou_like.nets.gpu import on_device
from tianshou_like.nets.step import RECORDING

MAX_WIDTH = 2e9
"""Bounds that lie this far apart stand for none, as the largest float32 does, and give no usable scale."""
_CPU = torch.device("cpu")


class _Constants:
    """Fixed arrays that torch code reads. They are copied to a device once."""

    def __init__(self, *arrays: Array) -> None:
        self._copies = {_CPU: tuple(torch.tensor(array) for array in arrays)}

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        if device in self._copies:
            return self._copies[device]
        copies = tuple(tensor.to(device) for tensor in self._copies[_CPU])
        return copies if RECORDING.get() else self._copies.setdefault(device, copies)  # it may change nothing


class Actions:
    """What every kind of action shares. The networks see one row for a whole action, however it is nested.

    In that row come the dimensions of all Boxes and then all choices, each in the order of the space.

    Attributes:
        box: The Boxes of the space as one, or None.
        choices: Its discrete parts as one, or None.
        size: The numbers in an action as the networks see it.
        n_output: The outputs of an actor: one for each dimension of a Box, and for each value of a choice.
        is_bounded: Whether there are only Boxes, and all have bounds.
    """

    box: "BoxActions | None" = None
    choices: "Choices | None" = None
    size: int
    n_output: int
    is_bounded = False

    def __init__(self, space: Space[Any]) -> None:
        self.space, self.leaves = space, leaves(space)
        ends = accumulate((math.prod(leaf.shape) for leaf in self.leaves), initial=0)
        self.columns = [slice(*pair) for pair in pairwise(ends)]  # of each leaf in a row of the env's values
        self._is_nested = isinstance(space, Dict | Tuple)
        self._dtype, self._shape = space.dtype, (-1, *(space.shape or ()))

    def decode(self, outputs: Tensor, mask: Tensor | None = None) -> Any:
        """The env's values for an actor's outputs."""
        raise NotImplementedError

    def decode_sample(self, sample: Tensor) -> Any:
        """The env's values for the sample of a head."""
        return self.decode(sample)

    def by_kind(self, rows: Any) -> tuple[Any, Any]:
        """The columns of `rows` for the Boxes and those for the choices; None for a kind that is absent."""
        return (rows, None) if self.box else (None, rows)

    def on_boxes(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """`rows`, with `function` applied to the columns for the Boxes."""
        return function(rows) if self.box else rows

    def split(self, values: Any) -> list[Any]:
        """A result of `decode`, as a tensor or an array for each leaf of the space."""
        return [values[:, x].reshape(-1, *leaf.shape) for leaf, x in zip(self.leaves, self.columns)]

    def cast(self, values: Any) -> Tree:
        """A result of `decode` in the space's dtypes, shapes and nesting."""
        if not self._is_nested:
            return _as_type(values, self._dtype).reshape(self._shape)
        return assemble(
            self.space,
            [_as_type(x, leaf.dtype, copy=True) for leaf, x in zip(self.leaves, self.split(values))],
        )

    def pick(self, act: Tree) -> list[Array]:
        """A batch of the env's actions as flat rows, for each leaf of the space."""
        parts: list[Array] = []
        for leaf, columns in zip(self.leaves, self.columns):
            values = leaf.pick(act, "act")
            values = to_host(values) if isinstance(values, Tensor) else values
            try:
                parts.append(
                    np.reshape(values, (len(parts[0] if parts else values), columns.stop - columns.start))
                )
            except (TypeError, ValueError):
                raise UsageError(
                    f"{leaf.name('act')} needs the shape {leaf.shape} in each row, got {np.shape(values)}"
                ) from None
        return parts

    def check_mask(self, mask: Array | None, rows: int) -> Array | None:
        """`mask` as bools, with a column for each value of each choice in turn."""
        if mask is None:
            return None
        if self.choices is None:
            raise UsageError("action masks need a Discrete, MultiDiscrete or MultiBinary space, not a Box")
        mask = np.array(mask, bool, order="C")
        if mask.shape != (rows, self.choices.n_output):
            raise UsageError(f"a mask needs shape {(rows, self.choices.n_output)}, got {mask.shape}")
        return mask


class BoxActions(Actions):
    """Maps [-1, 1] onto each bounded dimension of a Box. An unbounded dimension is left unscaled.

    Args:
        space: A Box, or any nesting of Boxes.
        trim: Leave out the dimensions whose bounds are equal, so that `size` counts the others; and shift a
            dimension with one bound so far that [-1, 1] lies inside it.
    """

    def __init__(self, space: Space[Any], *, trim: bool = False) -> None:
        super().__init__(space)
        self.box, self.shape = self, space.shape
        boxes = [leaf.space for leaf in self.leaves]
        low = np.concatenate([box.low.ravel() for box in boxes], dtype=np.float64)
        high = np.concatenate([box.high.ravel() for box in boxes], dtype=np.float64)
        bounded = high / 2 - low / 2 < MAX_WIDTH / 2
        self.is_bounded = bool(bounded.all())
        shift = np.zeros(low.size).clip(low + 1, high - 1) if trim else 0
        start, end = np.where(bounded, low, shift - 1), np.where(bounded, high, shift + 1)
        self.centre, self.radius = start / 2 + end / 2, end / 2 - start / 2
        is_free = (low < high) | (not (trim and (low < high).any()))
        self.size = self.n_output = int(is_free.sum())
        self._free = slice(None) if is_free.all() else is_free
        self._is_float32 = all(box.dtype == np.float32 for box in boxes)
        self._is_vector = self._is_float32 and len(space.shape or ()) == 1
        self._inverse = 1 / np.where(self.radius > 0, self.radius, np.inf)
        table = np.array(
            [self.centre, self.radius, low, high], np.float32 if self._is_float32 else np.float64
        )
        self._table = _Constants(*table)
        self._to_unit = _Constants(
            *np.array([self.centre, self._inverse], np.float32), np.flatnonzero(is_free)
        )
        self._sources = None if is_free.all() else _Constants((np.cumsum(is_free) - 1).clip(0))
        is_whole = np.concatenate([np.full(box.low.size, box.dtype.kind != "f") for box in boxes])
        self._is_whole = _Constants(is_whole) if is_whole.any() else None

    def widen(self, unit: Tensor) -> Tensor:
        """Rows of `size` numbers with a column for every dimension. A locked one repeats its neighbour."""
        unit = unit.reshape(-1, self.size)
        return unit if self._sources is None else unit.index_select(1, *self._sources.on(unit.device))

    def decode(self, unit: Tensor, mask: Tensor | None = None) -> Tensor:
        """Rows of values in [-1, 1] as rows of actions inside the space."""
        # Other dtypes are scaled in float64, which not every device has.
        unit = unit.float() if self._is_float32 else (unit if unit.is_cuda else unit.cpu()).double()
        centre, radius, low, high = self._table.on(unit.device)
        act = (centre + radius * self.widen(unit)).clamp(low, high)
        return (
            act if self._is_whole is None else torch.where(self._is_whole.on(act.device)[0], act.round(), act)
        )

    def cast(self, values: Any) -> Tree:
        return values if self._is_vector else super().cast(values)

    def to_env(self, unit: Array) -> Tree:
        """An array of values in [-1, 1] as actions inside the space."""
        if unit.ndim != 2 or unit.shape[1] != self.size:
            raise UsageError(f"actions need the shape (rows, {self.size}), got {unit.shape}")
        return self.cast(self.decode(torch.from_numpy(unit.copy())).numpy())

    def from_env(self, act: Tree) -> Any:
        """Actions as float32 rows in [-1, 1]. A plain Box's stay on a GPU."""
        if type(act) is Tensor and on_device(act) and act.shape[1:] == self.shape:
            return self.to_unit(act.reshape(len(act), -1))
        parts = self.pick(act)
        rows = np.hstack(parts) if self._is_nested else parts[0]
        return ((rows - self.centre) * self._inverse)[:, self._free].astype(np.float32, order="C")

    def to_unit(self, values: Tensor) -> Tensor:
        """As `from_env`, in torch, for a result of `decode`."""
        centre, inverse, free = self._to_unit.on(values.device)
        return ((values.float() - centre) * inverse).index_select(1, free)


class Choices(Actions):
    """Discrete actions as independent choices, each counted from 0.

    Args:
        space: A Discrete, MultiDiscrete or MultiBinary space, or any nesting of those.
    """

    def __init__(self, space: Space[Any]) -> None:
        super().__init__(space)
        self.choices, self.counts = self, np.array(mask_sizes(space), np.int64)
        parts = [leaf.space for leaf in self.leaves]
        starts = [np.zeros(x.shape) if isinstance(x, MultiBinary) else x.start for x in parts]
        self.starts = np.concatenate([np.ravel(start).astype(np.int64) for start in starts])
        self.bounds = np.concatenate([[0], np.cumsum(self.counts)])  # where each choice's logits lie
        self.size, self.n_output = len(self.counts), int(self.bounds[-1])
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

    def one_hot(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Rows of values of the space, with a column for each value of each choice."""
        _, first_columns = self._offsets.on(values.device)
        columns = values.reshape(-1, self.size) + first_columns
        return columns.new_zeros((columns.shape[0], self.n_output), dtype=dtype).scatter_(1, columns, 1.0)

    def to_env(self, indices: Array) -> Tree:
        """An array of indices as values of the space."""
        if isinstance(indices, Tensor):
            return self.cast(self.decode(indices))
        if self._indices_are_values and indices.ndim == 1 and indices.dtype == self.space.dtype:
            return indices
        return self.cast(indices + self.starts)

    def from_env(self, values: Tree, name: str = "act") -> Array:
        """Values of the space as int64 rows of indices."""
        return self.to_indices(np.hstack(self.pick(values)) if self._is_nested else values, name)

    def to_indices(self, values: Array, name: str) -> Array:
        """As `from_env`, for values that lie in one array."""
        values = to_host(values) if isinstance(values, Tensor) else values
        indices = np.array(values, np.int64, order="C").reshape(-1, self.size)
        outside = count_from_zero(indices, self.starts, self.counts)
        if outside >= 0:
            raise UsageError(f"{name} holds {indices.flat[outside]}, outside {self.space}")
        return indices


class MixedActions(Actions):
    """A Dict or Tuple of both Boxes and choices. The arguments are those of `BoxActions`."""

    box: BoxActions
    choices: Choices

    def __init__(self, space: Space[Any], *, trim: bool = False) -> None:
        super().__init__(space)
        self._is_box = [isinstance(leaf.space, Box) for leaf in self.leaves]
        boxes, others = self._sorted([leaf.space for leaf in self.leaves])
        self.box, self.choices = BoxActions(Tuple(boxes), trim=trim), Choices(Tuple(others))
        self.size = self.box.size + self.choices.size
        self.n_output = self.box.n_output + self.choices.n_output

    def _sorted(self, parts: list[Any]) -> tuple[list[Any], list[Any]]:
        """Of one item for each leaf, those of the Boxes and the others."""
        pairs = list(zip(parts, self._is_box))
        return [part for part, is_box in pairs if is_box], [part for part, is_box in pairs if not is_box]

    def merged(self, of_boxes: Any, of_choices: Any) -> list[Any]:
        """An item for each Box and one for each discrete part, in the order of the leaves."""
        of_boxes, of_choices = iter(of_boxes), iter(of_choices)
        return [next(of_boxes if is_box else of_choices) for is_box in self._is_box]

    def by_kind(self, rows: Any) -> tuple[Any, Any]:
        return rows[:, : self.box.size], rows[:, self.box.size :]

    def on_boxes(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        of_boxes, of_choices = self.by_kind(rows)
        return torch.cat([function(of_boxes), of_choices], 1)

    def decode(self, outputs: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        unit, scores = self.by_kind(outputs.reshape(-1, self.n_output))
        return self.box.decode(unit), self.choices.decode(scores, mask)

    def decode_sample(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        unit, indices = self.by_kind(sample)
        return self.box.decode(unit), self.choices.decode(indices.long())

    def split(self, values: Any) -> list[Any]:
        return self.merged(self.box.split(values[0]), self.choices.split(values[1]))

    def to_env(self, rows: Array) -> Tree:
        """Rows of values in [-1, 1] and then indices, as actions of the space."""
        return self.cast([part.numpy() for part in self.decode_sample(torch.tensor(rows))])

    def from_env(self, act: Tree) -> Array:
        """Actions as float32 rows of values in [-1, 1] and then indices."""
        of_boxes, of_choices = self._sorted(self.pick(act))
        return np.hstack([self.box.from_env(of_boxes), self.choices.from_env(of_choices)], dtype=np.float32)


def _as_type(values: Any, dtype: Any, *, copy: bool = False) -> Any:
    """An array, or a tensor on a GPU, in a NumPy dtype."""
    return (
        values.astype(dtype, copy=copy)
        if type(values) is np.ndarray
        else values.to(getattr(torch, dtype.name))
    )


def action_codec(space: Space[Any], *, trim: bool = False) -> BoxActions | Choices | MixedActions:
    """The one of the three that serves `space`. `trim` is as for `BoxActions`."""
    is_box = [isinstance(leaf.space, Box) for leaf in leaves(space)]
    if not is_box:
        raise UsageError(f"the action space {space} is empty")
    if all(is_box):
        return BoxActions(space, trim=trim)
    return MixedActions(space, trim=trim) if any(is_box) else Choices(space)


def needs_trimming(space: Space[Any]) -> bool:
    """Whether `trim` makes a difference to this action space."""
    try:
        plain, trimmed = action_codec(space).box, action_codec(space, trim=True).box
    except UsageError:  # a policy with its own `act` may serve any space
        return False
    return bool(plain and trimmed and (plain.size != trimmed.size or (plain.centre != trimmed.centre).any()))


def legal_actions(actions: Actions | None, obs: Tree, mask: Tree) -> Array | None:
    """The checked `mask`, or else the `action_mask` within a batch of observations, or None."""
    if actions is None or actions.choices is None:
        return None if mask is None else np.asarray(mask, bool)
    if mask is None and isinstance(obs, dict):
        mask = obs.get(MASK)
    rows = len(tree_leaves(obs)[0])
    if is_nested_mask(mask, actions.space):
        mask = joined_mask(mask, actions.space, (rows,))
    elif mask is not None and np.ndim(mask) > 2:  # a row for each choice
        mask = np.reshape(mask, (len(mask), -1))
    return actions.check_mask(mask, rows)


def taken_mask(actions: Actions, batch: Batch, act: Array) -> Array | None:
    """The checked `mask` of `batch`, if it has one. It must allow `act`, a result of `from_env`."""
    if actions.choices is None or (mask := actions.check_mask(vars(batch).get("mask"), len(act))) is None:
        return None
    places = actions.by_kind(act)[1].astype(np.intp) + actions.choices.bounds[:-1]
    allowed = np.take_along_axis(mask, places, 1).all(1)
    if not allowed.all():
        raise UsageError(f"act holds {batch[allowed.argmin()].act} in a row whose mask forbids it")
    return mask
