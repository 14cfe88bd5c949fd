"""Batch renormalisation (Ioffe 2017)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from tianshou_like.core.errors import UsageError, check_count, check_number

MAX_SCALE, MAX_SHIFT = 3.0, 5.0


class BatchRenorm(nn.Module):
    """Batch norm of rows that gives the same outputs in training as in use, unless a batch is unusual.

    In training, a row becomes r (x - mean) / std + d by the batch's statistics, where r = std / running_std
    is held within [1/3, 3] and d = (mean - running_mean) / running_std within [-5, 5]. Neither takes a
    gradient. In eval mode the running statistics serve. A learned scale and bias follow.

    Args:
        size: The numbers in a row.
        momentum: The share of each batch in the running statistics, as in torch. Flax calls 0.01 "0.99".
        eps: Added to each variance.
        warmup: The first batches, for which r is 1 and d is 0, as in plain batch norm. Their count is saved
            with the weights.
    """

    running_mean: Tensor
    running_var: Tensor
    batches: Tensor

    def __init__(
        self, size: int, *, momentum: float = 0.01, eps: float = 1e-3, warmup: int = 100_000
    ) -> None:
        super().__init__()
        self.momentum = check_number("momentum", momentum, 0, 1, above=True)
        self.eps = check_number("eps", eps, 0, above=True)
        self.warmup = check_count("warmup", warmup, 0)
        self.weight = nn.Parameter(torch.ones(check_count("size", size)))
        self.bias = nn.Parameter(torch.zeros(size))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        """The normalised rows of `x`, which has the shape (rows, size)."""
        running_std = (self.running_var + self.eps).sqrt()
        if not self.training:
            scale = self.weight / running_std
            return torch.addcmul(self.bias - self.running_mean * scale, x, scale)
        if x.ndim != 2 or len(x) < 2:
            raise UsageError(
                f"batch renormalisation learns from 2 or more flat rows, got the shape {tuple(x.shape)}; "
                "use a larger batch_size"
            )
        with torch.no_grad():
            mean = x.mean(0)
            centred = x - mean
            var = centred.square().mean(0)
            std = (var + self.eps).sqrt()
            is_warm = self.batches >= self.warmup
            r = torch.where(is_warm, std / running_std, 1).clamp(1 / MAX_SCALE, MAX_SCALE)
            d = torch.where(is_warm, (mean - self.running_mean) / running_std, 0).clamp(-MAX_SHIFT, MAX_SHIFT)
            self._track(mean, var)
        return _BatchNorm.apply(x, self.weight * r, self.weight * d + self.bias, centred, std)

    def _track(self, mean: Tensor, var: Tensor) -> None:
        is_finite = var.isfinite()  # one NaN would otherwise spoil every later output
        self.running_mean.lerp_(torch.where(is_finite, mean, self.running_mean), self.momentum)
        self.running_var.lerp_(torch.where(is_finite, var, self.running_var), self.momentum)
        self.batches.add_(1)

    def extra_repr(self) -> str:
        """The options, for `print`."""
        return f"{len(self.weight)}, momentum={self.momentum}, eps={self.eps}, warmup={self.warmup}"


class _BatchNorm(torch.autograd.Function):
    """Batch norm from statistics that are already known. Torch's own would compute them a second time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, centred: Tensor, std: Tensor) -> Tensor:
        scale = weight / std
        ctx.save_for_backward(centred, std, scale)
        return torch.addcmul(bias, centred, scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        centred, std, scale = ctx.saved_tensors
        bias_grad = grad.sum(0)
        weight_grad = (grad * centred).sum(0) / std
        through_mean = -scale * bias_grad / len(grad)
        through_std = -scale * weight_grad / (std * len(grad))
        x_grad = through_mean.addcmul(grad, scale).addcmul(centred, through_std)
        return x_grad, weight_grad, bias_grad, None, None
