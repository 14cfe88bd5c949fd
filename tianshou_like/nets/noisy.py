"""Linear layers with learned, factorised Gaussian noise (Fortunato et al. 2018)."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from tianshou_like.core.errors import UsageError, check_number

# Not attributes of the layers: a compiled method may assign none, and a file should hold no noise.
_NOISE: ContextVar[Mapping[nn.Module, Tensor] | None] = ContextVar("each noisy layer's noise", default=None)


class NoisyLinear(nn.Module):
    """A linear layer whose weight is `weight` + `weight_sigma` outer(f(e_out), f(e_in)) within `perturbed`.

    Its bias is then `bias` + `bias_sigma` f(e_out), and f(e) = sign(e) sqrt|e|. Elsewhere it has no noise.

    Args:
        linear: The layer whose weight and bias it takes over, as the means.
        sigma: Each standard deviation starts at this, over the root of the number of inputs.
    """

    def __init__(self, linear: nn.Linear, *, sigma: float = 0.5) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.weight = linear.weight
        self.bias = linear.bias
        start = check_number("sigma", sigma, 0) / math.sqrt(self.in_features)
        self.weight_sigma = nn.Parameter(torch.full_like(linear.weight, start))
        self.bias_sigma = None if linear.bias is None else nn.Parameter(torch.full_like(linear.bias, start))

    def forward(self, x: Tensor) -> Tensor:
        """The outputs for `x`, whose last axis holds the inputs."""
        noise = (_NOISE.get() or {}).get(self)
        if noise is None:
            return functional.linear(x, self.weight, self.bias)
        if noise.ndim == 2 and x.shape[:-1] != noise.shape[:1]:  # its rows are not the observations'
            noise = noise[0]
        noise_in, noise_out = noise.split([self.in_features, self.out_features], -1)
        if noise.ndim == 2:  # the same sums, without a weight matrix for each row
            spread = functional.linear(x * noise_in, self.weight_sigma, self.bias_sigma)
            return torch.addcmul(functional.linear(x, self.weight, self.bias), spread, noise_out)
        weight = torch.addcmul(self.weight, self.weight_sigma, noise_out[:, None] * noise_in)
        bias = None if self.bias_sigma is None else torch.addcmul(self.bias, self.bias_sigma, noise_out)
        return functional.linear(x, weight, bias)

    def extra_repr(self) -> str:
        """What printing a network shows."""
        return f"in_features={self.in_features}, out_features={self.out_features}"


def make_noisy(net: nn.Module, *, sigma: float = 0.5) -> nn.Module:
    """`net`, changed so that a `NoisyLinear` stands in for each `nn.Linear` that is not frozen."""
    plain = (layer for layer in net.modules() if type(layer) is nn.Linear and layer.weight.requires_grad)
    noisy: dict[nn.Module, nn.Module] = {layer: NoisyLinear(layer, sigma=sigma) for layer in plain}
    if net in noisy:
        return noisy[net]
    for path, layer in list(net.named_modules(remove_duplicate=False)):
        if layer in noisy:
            parent, _, name = path.rpartition(".")
            setattr(net.get_submodule(parent), name, noisy[layer])
    return net


def noise_size(net: nn.Module) -> int:
    """How many standard normal numbers `perturbed` takes for `net`; 0 if it has no noisy layer."""
    return sum(_widths(net).values())


@contextmanager
def perturbed(net: nn.Module, noise: Tensor | None) -> Iterator[None]:
    """Let the noisy layers of `net` use `noise` within the block.

    Args:
        net: A network.
        noise: Standard normal numbers: `noise_size(net)` of them for one draw of the weights, or a row of
            them for each row of the inputs. None is no noise.
    """
    if noise is None:
        yield
        return
    widths = _widths(net)
    if noise.ndim not in (1, 2) or noise.shape[-1] != sum(widths.values()):
        raise UsageError(
            f"the network's noisy layers take {sum(widths.values())} numbers, or rows of them; "
            f"got the shape {tuple(noise.shape)}"
        )
    scaled = noise.sign() * noise.abs().sqrt()
    shares = dict(zip(widths, scaled.split(list(widths.values()), -1)))
    token = _NOISE.set({**(_NOISE.get() or {}), **shares})
    try:
        yield
    finally:
        _NOISE.reset(token)


def _widths(net: nn.Module) -> dict[nn.Module, int]:
    layers = (layer for layer in net.modules() if isinstance(layer, NoisyLinear))
    return {layer: layer.in_features + layer.out_features for layer in layers}
