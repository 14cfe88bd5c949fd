"""Operations that combine many elements: statistics, softmax, batch norm, products and losses."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Axes = list[int] | None
_NONE, _MEAN = 0, 1  # how ATen numbers a loss's reduction


def _axes(x: Tensor, axes: Axes) -> list[int]:
    return list(axes) if axes else list(range(x.ndim))


def _count(x: Tensor, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in _axes(x, axes)) if x.ndim else 1


def _mean(x: Tensor, *options: Any) -> Tensor:
    if len(options) == 1:  # the mean of all takes only a dtype
        options = (None, False, *options)
    axes, keepdim, dtype = options
    return x.sum(axes, keepdim, dtype=dtype) / _count(x, axes)


def _var(x: Tensor, axes: Axes, correction: float | None, keepdim: bool) -> Tensor:
    """In float64, as in torch, so that equal values have no variance and large ones do not overflow."""
    mean = x.sum(axes, True, dtype=torch.float64) / _count(x, axes)
    freedom = _count(x, axes) - (1 if correction is None else correction)
    return (x.double() - mean).square().sum(axes, keepdim) / max(freedom, 0)


def _extreme(of_all: Callable[..., Tensor], find: Callable[..., Tensor]) -> Callable[..., Any]:
    """`max` or `min`: the value among all, or the values and indices along an axis."""

    def decompose(x: Tensor, axis: int | None = None, keepdim: bool = False) -> Any:
        if axis is None:
            return of_all(x)
        index = find(x.float() if x.dtype == torch.bool else x, axis, True)
        pair = x.gather(axis, index), index
        return pair if keepdim else tuple(part.squeeze(axis) for part in pair)

    return decompose


def _among_all(find: Callable[..., Tensor]) -> Callable[..., Any]:
    """`argmax` or `argmin` without an axis."""

    def decompose(x: Tensor, axis: int | None, keepdim: bool) -> Any:
        if axis is not None:
            return NotImplemented
        return find(x.reshape(-1), 0).reshape([1] * x.ndim if keepdim else [])

    return decompose


def _log_softmax(x: Tensor, axis: int, _: bool) -> Tensor:
    shifted = x - x.amax(axis, True)
    return shifted - shifted.exp().sum(axis, True).log()


def _softmax(x: Tensor, axis: int, _: bool) -> Tensor:
    weights = (x - x.amax(axis, True)).exp()
    return weights / weights.sum(axis, True)


def _logsumexp(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    if not x.numel():
        return x.sum(axes, keepdim).log()
    x = x if x.is_floating_point() else x.float()
    top = x.amax(axes, True)
    top = top.masked_fill(top.abs() == math.inf, 0)
    total = (x - top).exp().sum(axes, keepdim).log()
    return total + top.reshape(total.shape)


def _norm(x: Tensor, order: float, axes: Axes, keepdim: bool, dtype: Any) -> Tensor:
    sizes = x.to(dtype or x.dtype).abs()
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(sizes, _axes(x, axes), keepdim)
    if order == 0:
        return (sizes != 0).sum(axes, keepdim)
    return (sizes**order).sum(axes, keepdim) ** (1 / order)


def _channels(x: Tensor) -> tuple[list[int], list[int]]:
    """The axes that a batch norm averages over, and the shape that lays a value a channel along `x`."""
    return [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)


def _batch_norm(x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, *options: Any) -> Any:
    training, momentum, eps = options
    axes, shape = _channels(x)
    mean, var = running_mean, running_var
    if training:
        mean = x.mean(axes)
        var = (x - mean.view(shape)).square().mean(axes)
        if running_mean is not None:
            count = _count(x, axes)
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(var * (count / (count - 1)), momentum)
    scale = (var + eps).rsqrt()
    y = (x - mean.view(shape)) * (scale if weight is None else scale * weight).view(shape)
    return y if bias is None else y + bias.view(shape), mean, scale


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *others: Any) -> Any:
    running_mean, running_var, mean, scale, training, eps, _ = others
    if not training:
        mean, scale = running_mean, (running_var + eps).rsqrt()
    axes, shape = _channels(x)
    z = (x - mean.view(shape)) * scale.view(shape)
    d_bias = grad.sum(axes)
    d_weight = (grad * z).sum(axes)
    if training:
        count = _count(x, axes)
        grad = grad - (d_bias / count).view(shape) - z * (d_weight / count).view(shape)
    return grad * (scale if weight is None else scale * weight).view(shape), d_weight, d_bias


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Any:
    if beta == alpha == 1 and bias.shape == b.shape[1:] and a.ndim == 2:
        return NotImplemented
    product = a @ b if alpha == 1 else a @ b * alpha
    return product if beta == 0 else torch.add(product, bias, alpha=beta)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


def _share(x: Tensor, reduction: int) -> float:
    """Each element's weight in a loss."""
    return 1 / x.numel() if reduction == _MEAN else 1.0


def _mse_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (x - target) * (grad * (2 * _share(x, reduction)))


def _huber(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    size = (x - target).abs()
    inner = size.clamp_max(delta)
    return _reduced(inner * size.addcmul(inner, inner.new_full((), -0.5)), reduction)


def _huber_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return (x - target).clamp(-delta, delta) * (grad / x.numel() if reduction == _MEAN else grad)


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": _var,
    "std": lambda *args: _var(*args).sqrt(),
    "var_mean": lambda x, axes, less, keepdim: (_var(x, axes, less, keepdim), x.mean(axes, keepdim)),
    "std_mean": lambda x, axes, less, keepdim: (_var(x, axes, less, keepdim).sqrt(), x.mean(axes, keepdim)),
    "max": _extreme(torch.amax, torch.argmax),
    "min": _extreme(torch.amin, torch.argmin),
    "argmax": _among_all(torch.argmax),
    "argmin": _among_all(torch.argmin),
    "any": lambda x, axes=None, keepdim=False: (x != 0).sum(axes, keepdim, dtype=torch.float32) != 0,
    "all": lambda x, axes=None, keepdim=False: (x == 0).sum(axes, keepdim, dtype=torch.float32) == 0,
    "logsumexp": _logsumexp,
    "linalg_vector_norm": _norm,
    "_softmax": _softmax,
    "_softmax_backward_data": lambda grad, y, axis, _: y * (grad - (grad * y).sum(axis, True)),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda grad, y, axis, _: grad - y.exp() * grad.sum(axis, True),
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "addmm": _addmm,
    "baddbmm": _addmm,
    "mv": lambda a, b: (a @ b[:, None])[:, 0],
    "dot": lambda a, b: (a * b).sum(),
    "mse_loss": lambda x, target, reduction: _reduced((x - target).square(), reduction),
    "mse_loss_backward": _mse_backward,
    "huber_loss": _huber,
    "huber_loss_backward": _huber_backward,
}
