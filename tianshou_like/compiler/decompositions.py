"""The ATen operations that are written in terms of simpler ones, by name.

Each gets all of the operation's arguments in order. One that returns NotImplemented leaves it to `lowering`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tianshou_like.core.recording import Unsupported

aten = torch.ops.aten

FROM_TORCH = frozenset(
    (
        *("binary_cross_entropy", "binary_cross_entropy_backward", "binary_cross_entropy_with_logits"),
        *("nll_loss_forward", "nll_loss_backward", "smooth_l1_loss", "smooth_l1_loss_backward"),
        *("log_sigmoid_backward", "hardsigmoid", "hardsigmoid_backward", "hardswish", "hardswish_backward"),
        *("hardtanh_backward", "glu", "glu_backward", "_prelu_kernel", "_prelu_kernel_backward"),
    )
)
"""Those whose decompositions torch supplies. Some of them import SymPy, which takes a second."""


def _axes(x: Tensor, axes: Sequence[int] | None) -> list[int]:
    return list(axes) if axes else list(range(x.ndim))


def _count(x: Tensor, axes: Sequence[int] | None) -> int:
    return math.prod(x.shape[axis] for axis in _axes(x, axes)) if x.ndim else 1


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


def _share(x: Tensor, reduction: int) -> float:
    return 1 / x.numel() if reduction == 1 else 1.0


def _mean(x: Tensor, *options: Any) -> Tensor:
    axes, keepdim, dtype = options if len(options) == 3 else (None, False, *options)
    return x.sum(axes, keepdim, dtype=dtype) / _count(x, axes)


def _var(x: Tensor, axes: Sequence[int] | None, correction: float | None, keepdim: bool) -> Tensor:
    """The mean is taken in float64, as in torch, so that equal values have no variance."""
    mean = x.sum(axes, True, dtype=torch.float64) / _count(x, axes)
    freedom = _count(x, axes) - (1 if correction is None else correction)
    return (x - mean.to(x.dtype)).square().sum(axes, keepdim) / max(freedom, 0)


def _pow(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or not x.is_floating_point():
        return NotImplemented
    if exponent in (-0.5, -1, -2, -1.5):
        return 1 / x**-exponent
    if exponent in (1.5, 2, 3):
        return x ** (exponent - 1) * x if exponent != 2 else x * x
    return x.sqrt() if exponent == 0.5 else x.clone() if exponent == 1 else NotImplemented


def _div(a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding is None:
        return NotImplemented
    dtype = torch.result_type(a, b)
    a = a if dtype.is_floating_point else a.double()
    return ((a / b).trunc() if rounding == "trunc" else ((a - a % b) / b).round()).to(dtype)


def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _extreme(of_all: Callable[..., Tensor], find: Callable[..., Tensor]) -> Callable[..., Any]:
    def decompose(x: Tensor, axis: int | None = None, keepdim: bool = False) -> Any:
        if axis is None:
            return of_all(x)
        index = find(x, axis, True)
        pair = x.gather(axis, index), index
        return pair if keepdim else tuple(part.squeeze(axis) for part in pair)

    return decompose


def _flat_argument(find: Callable[..., Tensor]) -> Callable[..., Any]:
    def decompose(x: Tensor, axis: int | None, keepdim: bool) -> Any:
        if axis is not None:
            return NotImplemented
        return find(x.reshape(-1), 0).reshape([1] * x.ndim * keepdim)

    return decompose


def _log_softmax(x: Tensor, axis: int, _: bool) -> Tensor:
    shifted = x - x.amax(axis, True)
    return shifted - shifted.exp().sum(axis, True).log()


def _softmax(x: Tensor, axis: int, _: bool) -> Tensor:
    weights = (x - x.amax(axis, True)).exp()
    return weights / weights.sum(axis, True)


def _logsumexp(x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    top = x.amax(axes, True)
    top = top.masked_fill(top.abs() == math.inf, 0)
    total = (x - top).exp().sum(axes, keepdim).log()
    return total + top.reshape(total.shape)


def _norm(x: Tensor, order: float, axes: Sequence[int] | None, keepdim: bool, dtype: Any) -> Tensor:
    sizes = x.to(dtype or x.dtype).abs()
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(sizes, _axes(x, axes), keepdim)
    if order == 0:
        return (sizes != 0).sum(axes, keepdim, dtype=sizes.dtype)
    return (sizes**order).sum(axes, keepdim) ** (1 / order)


def _huber(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    size = (x - target).abs()
    inner = size.clamp_max(delta)
    return _reduced(inner * (size - 0.5 * inner), reduction)


def _gelu_gate(x: Tensor) -> Tensor:
    return (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str) -> Any:
    if approximate == "none":
        return NotImplemented
    gate, slope = _gelu_gate(x), math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)
    return grad * 0.5 * (1 + gate + x * (1 - gate * gate) * slope)


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    if scale == input_scale == 1:
        return NotImplemented
    return scale * torch.where(x > 0, x, alpha * (x * input_scale).expm1())


def _elu_backward(
    grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Any:
    if is_result and scale == input_scale == 1:
        return NotImplemented
    below = x + alpha * scale if is_result else alpha * scale * (x * input_scale).exp()
    return grad * torch.where(x > 0, scale, input_scale * below)


def _batch_norm(x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, *options: Any) -> Any:
    training, momentum, eps = options
    axes, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    mean, var = running_mean, running_var
    if training:
        mean = x.mean(axes)
        var = (x - mean.view(shape)).square().mean(axes)
        if running_mean is not None:
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(var * (_count(x, axes) / (_count(x, axes) - 1)), momentum)
    scale = (var + eps).rsqrt()
    y = (x - mean.view(shape)) * (scale if weight is None else scale * weight).view(shape)
    return y if bias is None else y + bias.view(shape), mean.clone(), scale


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *others: Any) -> Any:
    _, _, mean, scale, training, _, wanted = others
    axes, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    z = (x - mean.view(shape)) * scale.view(shape)
    d_bias, d_weight = grad.sum(axes), (grad * z).sum(axes)
    if training:
        grad = grad - (d_bias / _count(x, axes)).view(shape) - z * (d_weight / _count(x, axes)).view(shape)
    dx = grad * (scale if weight is None else scale * weight).view(shape)
    return tuple(part if is_wanted else None for part, is_wanted in zip((dx, d_weight, d_bias), wanted))


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Any:
    if beta == alpha == 1 and bias.shape == b.shape[1:] and a.ndim == 2:
        return NotImplemented
    return alpha * (a @ b) if beta == 0 else torch.add(a @ b * alpha, bias, alpha=beta)


def _into_zeros(grad: Tensor, shape: Sequence[int], part: Callable[[Tensor], Tensor]) -> Tensor:
    whole = grad.new_zeros(shape)
    part(whole).copy_(grad)
    return whole


def _along(index: Tensor, axis: int, shape: Sequence[int]) -> Tensor:
    """A list of indices for `axis`, repeated over the other axes of `shape`."""
    lengths = [-1 if other == axis % len(shape) else n for other, n in enumerate(shape)]
    return index.reshape([-1 if n == -1 else 1 for n in lengths]).expand(lengths)


def _flat_index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """For each element of x[indices], its place in the flattened `x`."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("indexing by a mask, whose result's shape depends on data; use torch.where")
    steps = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    chosen: Any = 0
    for axis, index in given.items():
        n = x.shape[axis]
        chosen = chosen + torch.where((index < -n) | (index >= n), -x.numel(), index % n * steps[axis])
    # The indexed axes give way to those of the indices: in place if they are adjacent, or else in front.
    before = min(given) if max(given) - min(given) < len(given) else 0
    spans = [torch.arange(x.shape[axis]) * steps[axis] for axis in range(x.ndim) if axis not in given]
    places = torch.zeros((), dtype=torch.int64)
    for part in (*spans[:before], chosen, *spans[before:]):
        places = places.reshape(places.shape + (1,) * part.ndim) + part
    return places


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    places = _flat_index(x, indices)
    return x.reshape(-1).gather(0, places.reshape(-1)).reshape(places.shape)


def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, adds: bool, *_: Any) -> Tensor:
    if len(indices) == 1 and indices[0].dtype == torch.bool and values.numel() == 1:
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        return torch.where(mask, x + values if adds else values, x)
    places = _flat_index(x, indices)
    put = torch.scatter_add if adds else torch.scatter
    return put(x.reshape(-1), 0, places.reshape(-1), values.expand(places.shape).reshape(-1)).view(x.shape)


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    shape = [1] * (len(counts) - x.ndim) + list(x.shape)
    spaced = x.reshape([length for n in shape for length in (1, n)])
    tiled = spaced.expand([length for pair in zip(counts, shape) for length in pair])
    return tiled.clone(memory_format=torch.contiguous_format).view([a * b for a, b in zip(counts, shape)])


def _topk(x: Tensor, k: int, axis: int, largest: bool, _: bool) -> tuple[Tensor, ...]:
    return tuple(part.narrow(axis, 0, k).clone() for part in x.sort(dim=axis, descending=largest))


def _of_bools(operation: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda a, *others: operation(a, *others) if a.dtype == torch.bool else NotImplemented


def _normal(mean: Any, std: Any, *options: Any) -> Any:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if not tensors:
        return NotImplemented
    return (
        torch.empty_like(sum(tensors[1:], tensors[0]).contiguous()).normal_(generator=options[0]) * std + mean
    )


def _bernoulli(x: Tensor, *options: Any) -> Any:
    chance, generator = options if len(options) == 2 else (x, *options)
    if not isinstance(chance, Tensor):
        return NotImplemented
    return (torch.empty_like(x, dtype=chance.dtype).uniform_(generator=generator) < chance).to(x.dtype)


def _multinomial(weights: Tensor, count: int, _: bool, generator: Any) -> Any:
    if count != 1:
        return NotImplemented
    race = weights / torch.empty_like(weights).exponential_(generator=generator)
    aten._assert_async((weights >= 0).all() & (weights.sum(-1) > 0).all(), "multinomial needs probabilities")
    return race.argmax(-1, True)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    # Elementwise
    "add": lambda a, b, alpha: NotImplemented if alpha == 1 else a + b * alpha,
    "sub": lambda a, b, alpha: NotImplemented if alpha == 1 else a - b * alpha,
    "rsub": lambda a, b, alpha: aten.sub(
        b if isinstance(b, Tensor) else torch.tensor(b, dtype=torch.result_type(a, b)), a, alpha=alpha
    ),
    "addcmul": lambda c, a, b, value: NotImplemented if value == 1 else torch.addcmul(c, a * value, b),
    "addcdiv": lambda c, a, b, value: c + value * a / b,
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "pow": _pow,
    "round": lambda x, digits=0: (x * 10.0**digits).round() / 10.0**digits if digits else NotImplemented,
    "reciprocal": lambda x: torch.ones((), dtype=x.dtype) / x,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "exp2": lambda x: 2.0**x,
    "atanh": lambda x: 0.5 * (x.log1p() - (-x).log1p()),
    "xlogy": lambda a, b: torch.where((a == 0) & (b == b), 0, a * torch.as_tensor(b).log()),
    "logaddexp": lambda a, b: torch.stack(torch.broadcast_tensors(a, b)).logsumexp(0),
    "clamp": _clamp,
    "hardtanh": _clamp,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "logical_not": lambda x: x == 0,
    "logical_xor": lambda a, b: (a != 0) != (b != 0),
    "bitwise_not": _of_bools(torch.logical_not),
    "bitwise_and": _of_bools(lambda a, b: torch.logical_and(a, torch.as_tensor(b))),
    "bitwise_or": _of_bools(lambda a, b: torch.logical_or(a, torch.as_tensor(b))),
    "bitwise_xor": _of_bools(torch.ne),
    # Activations and norms
    "elu": _elu,
    "elu_backward": _elu_backward,
    "gelu": lambda x, approximate: NotImplemented if approximate == "none" else 0.5 * x * (1 + _gelu_gate(x)),
    "gelu_backward": _gelu_backward,
    "softplus_backward": lambda g, x, beta, limit: torch.where(x * beta > limit, g, g * (x * beta).sigmoid()),
    "log_sigmoid_forward": lambda x: (x.clamp_max(0) - (-x.abs()).exp().log1p(), x.new_empty(0)),
    "_softmax": _softmax,
    "_softmax_backward_data": lambda grad, y, axis, _: y * (grad - (grad * y).sum(axis, True)),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda grad, y, axis, _: grad - y.exp() * grad.sum(axis, True),
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    # Reductions
    "mean": _mean,
    "var": _var,
    "std": lambda *args: _var(*args).sqrt(),
    "var_mean": lambda x, axes, less, keepdim: (_var(x, axes, less, keepdim), x.mean(axes, keepdim)),
    "std_mean": lambda x, axes, less, keepdim: (_var(x, axes, less, keepdim).sqrt(), x.mean(axes, keepdim)),
    "max": _extreme(torch.amax, torch.argmax),
    "min": _extreme(torch.amin, torch.argmin),
    "argmax": _flat_argument(torch.argmax),
    "argmin": _flat_argument(torch.argmin),
    "any": lambda x, axes=(), keepdim=False: (x != 0).amax(() if axes is None else axes, keepdim),
    "all": lambda x, axes=(), keepdim=False: (x != 0).amin(() if axes is None else axes, keepdim),
    "logsumexp": _logsumexp,
    "linalg_vector_norm": _norm,
    # Products
    "addmm": _addmm,
    "baddbmm": _addmm,
    "mv": lambda a, b: (a @ b[:, None])[:, 0],
    "dot": lambda a, b: (a * b).sum(),
    # Losses
    "mse_loss": lambda x, target, reduction: _reduced((x - target).square(), reduction),
    "mse_loss_backward": lambda grad, x, target, reduction: (
        (x - target) * (grad * (2 * _share(x, reduction)))
    ),
    "huber_loss": _huber,
    "huber_loss_backward": lambda grad, x, target, reduction, delta: (
        (x - target).clamp(-delta, delta) * (grad * _share(x, reduction))
    ),
    # Shapes and indices
    "stack": lambda parts, axis: torch.cat([part.unsqueeze(axis) for part in parts], axis),
    "repeat": _repeat,
    "select_backward": lambda grad, shape, *at: _into_zeros(grad, shape, lambda whole: whole.select(*at)),
    "slice_backward": lambda grad, shape, *at: _into_zeros(grad, shape, lambda whole: aten.slice(whole, *at)),
    "index": _index,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "index_select": lambda x, axis, index: x.gather(axis, _along(index.long(), axis, x.shape)),
    "index_add": lambda x, axis, index, values, alpha: x.scatter_add(
        axis, _along(index.long(), axis, x.shape), values * alpha
    ),
    "embedding": lambda table, index, *_: table.index_select(0, index.reshape(-1)).view(*index.shape, -1),
    "embedding_dense_backward": lambda grad, index, n, padding, by_count: (
        NotImplemented
        if by_count
        else grad.new_zeros(n, grad.shape[-1]).index_add(
            0, index.reshape(-1), (grad * (index != padding)[..., None]).reshape(-1, grad.shape[-1])
        )
    ),
    "topk": _topk,
    # Draws that depend on data, in the way that torch makes them from draws that do not
    "normal": _normal,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
}
