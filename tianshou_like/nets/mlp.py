"""The default MLP, and putting any network behind an encoder or a choice of keys."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from tianshou_like.core.errors import UsageError, check_choice, check_count, check_number
from tianshou_like.core.seeding import resolve_seed
from tianshou_like.core.settings import check_sizes
from tianshou_like.core.spaces import Tree, tree_leaves
from tianshou_like.nets.modules import make_orthogonal, seeded

Layer: TypeAlias = str | Callable[..., nn.Module]

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
    "mish": nn.Mish,
    "silu": nn.SiLU,
}
"""The usual activations, by name."""
_RARER_ACTIVATIONS: dict[str, type[nn.Module]] = {
    cls.__name__.lower(): cls
    for cls in (
        *(nn.CELU, nn.Hardshrink, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh, nn.Identity, nn.LogSigmoid),
        *(nn.ReLU6, nn.SELU, nn.Sigmoid, nn.Softplus, nn.Softshrink, nn.Softsign, nn.Tanhshrink),
    )
}
NORMS: dict[str, type[nn.Module]] = {"layer": nn.LayerNorm, "batch": nn.BatchNorm1d, "rms": nn.RMSNorm}
"""The normalisation layers that have a name."""


class MLP(nn.Module):
    """Linear layers, each but the last followed by an optional normalisation and the activation.

    It takes any number of batched tensors, or dicts and tuples of them, and flattens and joins them.

    Args:
        in_size: The number of inputs in a row.
        hidden_sizes: The width of each hidden layer; empty for a linear map.
        out_size: The number of outputs.
        activation: "relu", "tanh", "elu", "gelu", "leaky_relu", "mish", "silu", another of torch's without
            weights in lower case, or a module class.
        norm: None, "layer", "batch", "rms", or a module class that takes the width.
        dropout: The chance of zeroing each output of a hidden linear layer, ahead of `norm`.
        input_norm: As `norm`, but ahead of every linear layer: on the inputs, and after each activation.
        orthogonal_gain: None for torch's usual uniform weights. A number gives orthogonal weights and zero
            biases, with this gain on the last layer and sqrt(2) on the others.
        seed: Seeds the weights. Torch's global generator is left as it was.
    """

    def __init__(
        self,
        in_size: int,
        hidden_sizes: Sequence[int],
        out_size: int,
        *,
        activation: Layer = "relu",
        norm: Layer | None = None,
        dropout: float = 0.0,
        input_norm: Layer | None = None,
        orthogonal_gain: float | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        sizes = (check_count("in_size", in_size), *check_sizes("hidden_sizes", hidden_sizes))
        make_activation = _resolve("activation", activation, ACTIVATIONS | _RARER_ACTIVATIONS)
        make_norm = None if norm is None else _resolve("norm", norm, NORMS)
        make_input_norm = None if input_norm is None else _resolve("input_norm", input_norm, NORMS)
        dropout = check_number("dropout", dropout, 0, 1)
        layers: list[nn.Module] = []
        # In place, a wide layer's values go through the cache once less. A user's norm may need its output.
        in_place = make_activation in (nn.ReLU, nn.ELU) and make_norm in (None, *NORMS.values())
        with seeded(resolve_seed(seed)):
            for n_in, n_out in itertools.pairwise(sizes):
                layers += [make_input_norm(n_in)] if make_input_norm else []
                layers.append(_linear(n_in, n_out, None if orthogonal_gain is None else math.sqrt(2)))
                layers += [nn.Dropout(dropout)] if dropout else []
                layers += [make_norm(n_out)] if make_norm else []
                layers.append(make_activation(inplace=True) if in_place else make_activation())
            layers += [make_input_norm(sizes[-1])] if make_input_norm else []
            layers.append(_linear(sizes[-1], check_count("out_size", out_size), orthogonal_gain))
        self.layers = nn.Sequential(*layers)

    def forward(self, *inputs: Tree) -> Tensor:
        """The outputs, of shape (rows, out_size), for all tensors in `inputs` flattened and joined."""
        return self.layers(join_rows(inputs))


def join_rows(inputs: Sequence[Tree]) -> Tensor:
    """All tensors in `inputs`, flattened and joined to the shape (rows, numbers)."""
    if len(inputs) == 1 and type(inputs[0]) is Tensor and inputs[0].ndim == 2:
        return inputs[0]
    # len(part) would fix the batch size of an exported model.
    parts = [part if part.ndim == 2 else part.reshape(part.shape[0], -1) for part in tree_leaves(inputs)]
    return torch.cat(parts, 1)


class Encoded(nn.Module):
    """head(encoder(obs), *others), where the others are such as a critic's action.

    Args:
        encoder: From observations to one row of features each. Other networks may share it.
        head: From those features, and any further inputs, to the outputs.
        trains_encoder: Whether a gradient of the outputs reaches the encoder.
    """

    def __init__(self, encoder: nn.Module, head: nn.Module, *, trains_encoder: bool = True) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.trains_encoder = trains_encoder

    def forward(self, obs: Tree, *others: Tensor) -> Tensor:
        """The head's outputs."""
        features = self.encoder(obs).flatten(1)
        return self.head(features if self.trains_encoder else features.detach(), *others)


class OnKeys(nn.Module):
    """A network that sees only some keys of a Dict observation.

    Args:
        keys: Those keys.
        net: It gets a dict of them, and any further inputs.
    """

    def __init__(self, keys: Sequence[str], net: nn.Module) -> None:
        super().__init__()
        self.keys = tuple(keys)
        self.net = net

    def forward(self, obs: Tree, *others: Tensor) -> Tensor:
        """The outputs of `net`."""
        return self.net({key: value for key, value in obs.items() if key in self.keys}, *others)


def activation_name(class_name: str) -> str | None:
    """Our name for torch's activation of this class name, if it has one."""
    known = ACTIVATIONS | _RARER_ACTIVATIONS
    return next((name for name, cls in known.items() if cls.__name__ == class_name), None)


def layer_name(layer: Any) -> Any:
    """The name of a known activation or normalisation class, which a file can hold; else `layer` itself."""
    return next((name for name, known in (ACTIVATIONS | NORMS).items() if known is layer), layer)


def _resolve(kind: str, layer: Layer, known: dict[str, type[nn.Module]]) -> Callable[..., nn.Module]:
    if isinstance(layer, nn.Module):
        raise UsageError(f"{kind} must be a name or a class such as {type(layer).__name__}, not an instance")
    return layer if callable(layer) else known[check_choice(kind, layer, known)]


def _linear(n_in: int, n_out: int, gain: float | None) -> nn.Linear:
    layer = nn.Linear(n_in, n_out)
    if gain is not None:
        make_orthogonal(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return layer
