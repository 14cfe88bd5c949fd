"""From an env's observations to the networks' inputs: checked on the host, and then encoded in torch."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError, check_choice
from tianshou_like.core.spaces import Array, Leaf, Tree, assemble, leaves
from tianshou_like.learning.actions import Choices
from tianshou_like.nets.cnn import FEATURES, find_image
from tianshou_like.nets.gpu import is_remote
from tianshou_like.nets.normalize import RunningMoments

MAX_FRAMES = 1024  # as in the buffer
_STARTED = "has_frames"


class Features:
    """A checked batch of observations. It has a length, and is indexed by rows.

    Args:
        arrays: One for each array of the space. Images are as the env gave them, discrete values are int64,
            and the rest is float32. They are tensors where the observations lie on the policy's GPU.
    """

    __slots__ = ("arrays",)

    def __init__(self, arrays: list[Any]) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, rows: slice | Array | Tensor) -> "Features":
        if type(rows) is slice:
            return Features([array[rows] for array in self.arrays])
        return Features([take_rows(array, rows) for array in self.arrays])

    def __array__(self, *args: Any, **options: Any) -> Array:
        raise UsageError("features are not yet encoded; policy.inputs(features) gives the networks' tensors")


class ObservationCodec:
    """Turns observations into rows of `size` numbers, and leaves any `images` for a CNN.

    Discrete values become one-hot, bytes that range up to 255 are scaled to [0, 1], and the rest is cast.

    Args:
        space: The space of one observation.
        frame_stack: Above 1, each array comes as a stack of this many.
        ids: Integer Boxes, images apart, hold ids, which are neither scaled nor normalised.
    """

    def __init__(self, space: Space[Any], frame_stack: int = 1, *, ids: bool = False) -> None:
        self.frame_space = space
        self._frames = leaves(space)
        self._frame_stack = frame_stack
        self._ends_in_dict = isinstance(space, Tuple) and isinstance(space[-1], Dict)
        self.space = space if frame_stack == 1 else _stacked_space(space, frame_stack)
        self._leaves = leaves(self.space)
        self.images = {
            place: image._replace(shape=self._leaves[place].shape)
            for place, leaf in enumerate(self._frames)
            if isinstance(leaf.space, Box)
            and (image := find_image(leaf.shape, leaf.dtype, leaf.space.low, leaf.space.high))
        }
        self._choices = {i: Choices(leaf.space) for i, leaf in enumerate(self._leaves) if is_discrete(leaf)}
        self.integers = {
            place
            for place, leaf in enumerate(self._leaves)
            if isinstance(leaf.space, Box) and leaf.dtype.kind in "iu" and place not in self.images
        }
        self._ids = self.integers if ids else set()
        self.bytes = {i for i, leaf in enumerate(self._leaves) if _holds_bytes(leaf)} - self._ids
        self._shapes = {  # what the networks get for each array that is no image
            place: (self._choices[place].n_output,) if place in self._choices else leaf.shape or (1,)
            for place, leaf in enumerate(self._leaves)
            if place not in self.images
        }
        self._widths = [math.prod(shape) for shape in self._shapes.values()]
        self.size = sum(self._widths)
        self.encoded_size = self.size + FEATURES * len(self.images)  # after the default CNN
        is_vector = isinstance(space, Box) and len(self.space.shape or ()) == 1 and not self.bytes
        self._vector_shape = self.space.shape if is_vector else None

    def measurements(self, *, with_bytes: bool) -> Array:
        """Which of the `size` numbers are worth normalising: those of a Box, but for ids."""
        kept = self._ids if with_bytes else self._ids | self.bytes
        kinds = [isinstance(self._leaves[i].space, Box) and i not in kept for i in self._shapes]
        return np.repeat(np.array(kinds, bool), self._widths)

    def width_of(self, place: int) -> int:
        """How many of the `size` numbers come from the array at this place in the space."""
        return math.prod(self._shapes[place])

    def of_keys(self, keys: Sequence[str]) -> "ObservationCodec":
        """The codec of these keys of a Dict space; with none, this one."""
        if not keys:
            return self
        kept = [(key, part) for key, part in cast(Dict, self.frame_space).items() if key in keys]
        return ObservationCodec(Dict(kept), self._frame_stack)

    def filled(self, obs: dict[str, Tree], keys: Sequence[str], rows: tuple[int, ...]) -> dict[str, Tree]:
        """`obs`, with blanks for the missing keys that are not among `keys`. `rows` is its batch's shape."""
        blanks = assemble(self.frame_space, [_blank(leaf, rows) for leaf in self._frames])
        return {key: blank for key, blank in blanks.items() if key not in keys} | obs

    def check(self, obs: Tree, device: torch.device | None = None) -> Features:
        """The `Features` of a batch of observations, if it fits the space. Those on the GPU `device` stay."""
        if type(obs) is np.ndarray and obs.shape[1:] == self._vector_shape:
            return Features([obs.astype(np.float32, order="C")])
        arrays = [self._checked_array(place, obs, device) for place in range(len(self._leaves))]
        if len(set(map(len, arrays))) > 1:
            raise UsageError(f"the parts of obs have different numbers of rows: {list(map(len, arrays))}")
        return Features(arrays)

    def encode(
        self, parts: Sequence[Tensor], dtype: torch.dtype, moments: RunningMoments | None, *, keep_bytes: bool
    ) -> Tree:
        """The networks' inputs, nested and shaped as the space is.

        Args:
            parts: The arrays of some `Features`, as tensors.
            dtype: That of the networks.
            moments: What standardises all but the images, or None.
            keep_bytes: Leave uint8 images as they are, which the default CNN takes faster.
        """
        if self._vector_shape:
            return parts[0] if moments is None else moments.normalize(parts[0])
        inputs = {}
        if self._shapes:
            flat = self._flatten(parts, dtype)
            inputs = self.split(flat if moments is None else moments.normalize(flat))
        for place in self.images:
            if place not in self.bytes:
                inputs[place] = parts[place].to(dtype)
            elif keep_bytes and parts[place].dtype == torch.uint8:
                inputs[place] = parts[place]
            else:
                inputs[place] = parts[place].to(dtype, copy=True).mul_(1 / 255)
        return assemble(self.space, [inputs[place] for place in range(len(parts))])

    def split(self, flat: Tensor) -> dict[int, Tensor]:
        """Rows of `size` numbers as the arrays that are no images, by their places in the space."""
        spans = flat.split(self._widths, 1) if self._widths else ()
        return {place: span.reshape(-1, *shape) for (place, shape), span in zip(self._shapes.items(), spans)}

    def rows(self, features: Features) -> Any:
        """The `size` numbers of each observation, before any normalising; a tensor for features on a GPU."""
        if self._vector_shape:
            return features.arrays[0]
        if not self._shapes:
            return np.zeros((len(features), 0), np.float32)
        device = next((x.device for x in features.arrays if isinstance(x, Tensor)), None)
        parts = [torch.from_numpy(x).to(device) if type(x) is np.ndarray else x for x in features.arrays]
        rows = self._flatten(parts, torch.float32)
        return rows if device else rows.numpy()

    def example(self, rows: int) -> Features:
        """Valid features of `rows` blank observations."""
        return self.check(assemble(self.space, [_blank(leaf, (rows,)) for leaf in self._leaves]))

    def batch_of_one(self, obs: Tree) -> Tree:
        """One observation with a batch axis in front."""
        is_pair_with_dict = isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict)
        if is_pair_with_dict and not self._ends_in_dict:
            raise UsageError("got (obs, info), as env.reset() returns them; give the observation alone")
        arrays = [np.asarray(leaf.pick(obs)) for leaf in self._frames]
        for leaf, array in zip(self._frames, arrays):
            if array.ndim == len(leaf.shape) + 1 and array.shape[1:] == leaf.shape:
                raise UsageError(
                    f"{leaf.name('obs')} has shape {array.shape}, but predict takes one observation, "
                    f"of shape {leaf.shape}; for several use predict_batch"
                )
        return assemble(self.space, [array[None] for array in arrays])

    def _flatten(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        columns = []
        for place, width in zip(self._shapes, self._widths):
            if place in self._choices:
                columns.append(self._choices[place].one_hot(parts[place], dtype))
            else:
                values = parts[place].reshape(-1, width)
                columns.append(values * (1 / 255) if place in self.bytes else values)
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)

    def _checked_array(self, place: int, obs: Tree, device: torch.device | None) -> Array | Tensor:
        leaf = self._leaves[place]
        values = leaf.pick(obs)
        if isinstance(values, Tensor):  # discrete values are checked on the host
            stays = values.device == device and is_remote(values.device) and place not in self._choices
            if stays and values.ndim and values.shape[1:] == leaf.shape:
                return values.detach() if place in self.images else values.detach().float()
            values = values.numpy(force=True)
        values = np.asarray(values)
        if values.ndim == 0 or values.shape[1:] != leaf.shape:
            raise self._wrong_shape(leaf, values)
        if place in self.images:
            return np.require(values, None, ("C", "W"))
        if place in self._choices:
            return self._choices[place].from_env(values, leaf.name("obs")) + self._choices[place].starts
        return values.astype(np.float32, order="C")

    def _wrong_shape(self, leaf: Leaf, values: Array) -> UsageError:
        name, shape, frames = leaf.name("obs"), values.shape[1:], self._frame_stack
        frame = leaf.shape[frames > 1 :]
        if (frames > 1 and values.ndim and shape == frame) or (shape and shape[1:] == frame):
            return UsageError(
                f"{name} has shape {shape}, but a policy with frame_stack={frames} takes {leaf.shape}; "
                "if it comes from a buffer, give that the same frame_stack"
            )
        hint = "; it needs a batch axis in front" if values.shape == leaf.shape else ""
        return UsageError(f"{name} has shape {shape}, but its space has {leaf.shape}{hint}")


class FrameStack:
    """Stacks each env's last few observations, which travel in the policy's state.

    A stack is oldest first, and padded with the episode's first frame, as the buffer's are.

    Args:
        space: The space of one frame.
        count: The frames in a stack.
    """

    def __init__(self, space: Space[Any], count: int) -> None:
        self._space = space
        self._count = count
        self._leaves = {f"frames{i}": leaf for i, leaf in enumerate(leaves(space))}
        self.columns = {key: Column((count - 1, *x.shape), x.dtype) for key, x in self._leaves.items()}
        self.columns[_STARTED] = Column((), "bool")

    def push(self, obs: Tree, state: dict[str, Array] | None) -> tuple[Tree, dict[str, Array]]:
        """The stacks that end in the frames `obs`, and the state for the next step."""
        stacks = {}
        for key, leaf in self._leaves.items():
            frame = np.asarray(leaf.pick(obs))
            if frame.ndim == 0 or frame.shape[1:] != leaf.shape:
                hint = "give single frames, which the policy stacks itself"
                raise UsageError(
                    f"{leaf.name('obs')} has shape {frame.shape[1:]}, but its space has {leaf.shape}; "
                    + ("it needs a batch axis in front" if frame.shape == leaf.shape else hint)
                )
            stack = stacks[key] = frame[:, None].repeat(self._count, 1)
            if state:
                started = state[_STARTED]
                rows = slice(None) if started.all() else started
                stack[rows, :-1] = state[key][rows]
        kept = {key: stack[:, 1:] for key, stack in stacks.items()}
        return assemble(self._space, stacks.values()), kept | {_STARTED: np.ones(len(stack), bool)}


def take_rows(array: Any, rows: slice | Array | Tensor) -> Any:
    """`array[rows]`. For NumPy's integers, `take` is several times as fast."""
    is_fast = type(rows) is np.ndarray and rows.dtype.kind == "i" and type(array) is np.ndarray
    return array.take(rows, 0) if is_fast else array[rows]


def check_keys(keys: Any) -> tuple[str, ...]:
    """`keys`, or one key, as a tuple."""
    keys = [keys] if isinstance(keys, str) else keys
    if not (isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys)):
        raise UsageError(
            f"actor_keys and critic_keys are lists of a Dict observation's keys, got {keys!r:.80}"
        )
    return tuple(keys)


def chosen_keys(space: Space[Any], actor: Any, critic: Any) -> tuple[Sequence[str], Sequence[str]]:
    """The keys of the actor and of the critics, where None follows the groups of a robot simulator."""
    known = list(space.keys()) if isinstance(space, Dict) else []
    for key in (*(actor or ()), *(critic or ())):
        if not known:
            raise UsageError(f"actor_keys and critic_keys need a Dict observation space, not {space}")
        check_choice("key of the observations", key, known)
    group = [key for key in ("policy", "actor") if key in known and "critic" in known][:1]
    return group if actor is None else actor, (group and ["critic"]) if critic is None else critic


def is_discrete(leaf: Leaf) -> bool:
    """Whether the networks get this array one-hot."""
    return isinstance(leaf.space, Discrete | MultiDiscrete)


def _blank(leaf: Leaf, rows: tuple[int, ...]) -> Array:
    """Zeros, or the first of discrete values."""
    return np.full((*rows, *leaf.shape), leaf.space.start if is_discrete(leaf) else 0, leaf.dtype)


def _holds_bytes(leaf: Leaf) -> bool:
    return isinstance(leaf.space, Box) and leaf.dtype == np.uint8 and bool((leaf.space.high == 255).all())


def _stacked_space(space: Any, count: int) -> Space[Any]:
    """`space` with an axis of `count` frames in front of each array."""

    def stack(values: Any) -> Array:
        return np.stack([values] * count)

    if isinstance(space, Dict):
        return Dict([(key, _stacked_space(child, count)) for key, child in space.spaces.items()])
    if isinstance(space, Tuple):
        return Tuple([_stacked_space(child, count) for child in space.spaces])
    if isinstance(space, Box):
        return Box(stack(space.low), stack(space.high), dtype=np.dtype(space.dtype).type)
    if isinstance(space, MultiBinary):
        return MultiBinary((count, *space.shape))
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return MultiDiscrete(stack(counts), start=stack(space.start))
