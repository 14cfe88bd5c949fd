"""The default network for images."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn
from torch.nn import functional

from tianshou_like.core.seeding import resolve_seed
from tianshou_like.core.spaces import Tree, tree_leaves
from tianshou_like.nets.modules import make_orthogonal, seeded

FEATURES = 512
MIN_SIDE = 8
# Filters, kernel, stride and padding. Those of Mnih et al. 2015 need 36 pixels a side.
_NATURE = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
_SMALL = ((32, 3, 2, 1), (64, 3, 2, 1), (64, 3, 1, 1))


class Image(NamedTuple):
    """How an array holds a picture. Any axes in front, such as a stack of frames, count as more channels.

    Args:
        shape: The shape of one observation.
        channels_last: Whether it ends in (height, width, channels), or else in (height, width).
    """

    shape: tuple[int, ...]
    channels_last: bool

    @property
    def sides(self) -> tuple[int, ...]:
        """The height and the width."""
        return self.shape[-3:-1] if self.channels_last else self.shape[-2:]

    @property
    def channels(self) -> int:
        """The numbers for each pixel."""
        return math.prod(self.shape) // math.prod(self.sides)

    @property
    def layers(self) -> tuple[tuple[int, int, int, int], ...]:
        """The filters, kernel, stride and padding of each convolution."""
        return _NATURE if min(self.sides) >= 36 else _SMALL

    @property
    def n_convolved(self) -> int:
        """The outputs of the last convolution."""
        sides = list(self.sides)
        for _, kernel, stride, padding in self.layers:
            sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        return self.layers[-1][0] * math.prod(sides)


def find_image(
    shape: tuple[int, ...], dtype: npt.DTypeLike, low: npt.ArrayLike, high: npt.ArrayLike
) -> Image | None:
    """The picture in a Box, or None: bytes up to 255 on 2 to 4 axes, or values in [0, 1] on 3 or 4."""
    if np.dtype(dtype) == np.uint8 and np.all(np.equal(high, 255)):
        fits = 2 <= len(shape) <= 4
    else:
        fits = 3 <= len(shape) <= 4 and bool(np.all(np.equal(low, 0)) and np.all(np.equal(high, 1)))
    if not fits or not math.prod(shape):
        return None
    last = False
    if len(shape) > 2:  # two equal axes are the sides; failing that, the channels are the shorter end
        a, b, c = shape[-3:]
        last = b != c and (a == b or c < a)
    image = Image(shape, last)
    return image if min(image.sides) >= MIN_SIDE else None


class CNN(nn.Module):
    """The Nature CNN on each image among its inputs: 32, 64 and 64 filters, then 512 units, all with ReLU.

    It takes batched tensors, or dicts and tuples of them. An image is uint8, or floats already scaled to
    [0, 1]. The other inputs are flattened, and all are joined in their order.

    Args:
        images: The layout of each image, by its place among the inputs' leaves.
        head: A module for the joined features; None to return them.
        orthogonal: Start with orthogonal weights of gain sqrt(2) and zero biases, or else as torch does.
        seed: Seeds the weights. Torch's global generator is left as it was.
    """

    def __init__(
        self,
        images: Mapping[int, Image],
        *,
        head: nn.Module | None = None,
        orthogonal: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self._places = {place: index for index, place in enumerate(images)}
        with seeded(resolve_seed(seed)):
            self.towers = nn.ModuleList(_Tower(image, orthogonal) for image in images.values())
        self.head = head

    def forward(self, *inputs: Tree) -> Tensor:
        """The outputs, one row for each row of the inputs."""
        joined = joined_features(self, inputs)
        return joined if self.head is None else self.head(joined)


def joined_features(cnn: CNN, inputs: Tree) -> Tensor:
    """What the head of `cnn` receives for `inputs`."""
    parts = [
        cnn.towers[cnn._places[place]](leaf) if place in cnn._places else leaf.reshape(leaf.shape[0], -1)
        for place, leaf in enumerate(tree_leaves(inputs))
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class _Tower(nn.Module):
    def __init__(self, image: Image, orthogonal: bool) -> None:
        super().__init__()
        self.image = image
        widths = [image.channels, *(layer[0] for layer in image.layers)]
        convolutions = [nn.Conv2d(width, *layer) for width, layer in zip(widths, image.layers)]
        self.conv1, self.conv2, self.conv3 = convolutions
        self.linear = nn.Linear(image.n_convolved, FEATURES)
        for layer in (*convolutions, self.linear) if orthogonal else ():
            make_orthogonal(layer.get_parameter("weight"), math.sqrt(2))
            nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        if self.image.channels_last:
            x = x.movedim(x.ndim - 1, x.ndim - 3)  # ONNX takes no negative axes here
        x = self._first(x.reshape(-1, self.image.channels, *self.image.sides)).relu_()
        x = self.conv3(self.conv2(x).relu_()).relu_()
        return self.linear(x.permute(0, 2, 3, 1).flatten(1)).relu_()

    def _is_first_as_built(self) -> bool:
        conv = self.conv1
        is_patched = getattr(conv.forward, "__func__", None) is not nn.Conv2d.forward
        if conv._forward_hooks or conv._forward_pre_hooks or is_patched:
            return False
        if type(conv) is not nn.Conv2d or conv.groups != 1 or conv.padding_mode != "zeros":
            return False
        built = [(size, size) for size in (*self.image.layers[0][1:], 1)]
        return [conv.kernel_size, conv.stride, conv.padding, conv.dilation] == built

    def _first(self, x: Tensor) -> Tensor:
        """conv1. For bytes, the few weights are divided by 255 in place of the many pixels."""
        conv = self.conv1
        if x.dtype == torch.uint8 and not self._is_first_as_built():
            x = x.to(self.linear.weight.dtype) / 255
        if x.dtype != torch.uint8:
            return conv(x.contiguous(memory_format=torch.channels_last))
        weight = conv.weight / 255
        if conv.stride != (4, 4):
            x = x.to(weight.dtype, memory_format=torch.channels_last)
            return functional.conv2d(x, weight, conv.bias, conv.stride, conv.padding)
        # With each 4x4 block of pixels moved into the channels, the same sums are a 2x2 convolution of
        # stride 1, which fills the CPU's vectors far better. A block's row moves as one int32.
        rows, channels, height, width = len(x), x.shape[1], x.shape[2] // 4, x.shape[3] // 4
        words = x[..., : 4 * height, : 4 * width].contiguous().view(torch.int32)
        blocks = words.view(rows, channels, height, 4, width).permute(0, 2, 4, 1, 3).contiguous()
        x = blocks.view(torch.uint8).view(rows, height, width, -1).to(weight.dtype).permute(0, 3, 1, 2)
        weight = weight.reshape(-1, channels, 2, 4, 2, 4).permute(0, 2, 4, 1, 3, 5).flatten(3)
        return functional.conv2d(x, weight.permute(0, 3, 1, 2), conv.bias)
