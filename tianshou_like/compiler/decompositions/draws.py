"""Random draws that depend on tensors, made as torch makes them from draws that do not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_require = torch.ops.aten._assert_async


def _normal(mean: Any, std: Any, generator: Any) -> Tensor:
    if isinstance(std, Tensor):
        _require((std >= 0).all(), "torch.normal needs a std of 0 or more")
    tensors = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))
    noise = tensors[0].new_empty(tensors[0].shape)
    return noise.normal_(generator=generator) * std + mean


def _bernoulli(x: Tensor, *options: Any) -> Tensor:
    """Either `x` holds the chances, or it is filled in place by those in the first of `options`."""
    *given, generator = options
    chance = given[0] if given else x
    _require(((chance >= 0) & (chance <= 1)).all(), "bernoulli needs probabilities")
    # In place, the draws follow the order of `x` in memory.
    uniform = torch.empty_like(x, dtype=chance.dtype) if given else x.new_empty(x.shape)
    return uniform.uniform_(generator=generator) < chance


def _multinomial(weights: Tensor, count: int, replaces: bool, generator: Any) -> Tensor:
    total = weights.sum(-1)
    _require((weights >= 0).all() & ((total > 0) & total.isfinite()).all(), "multinomial needs probabilities")
    if replaces and count > 1:
        bounds = (weights.cumsum(-1) / total[..., None])[..., None, :-1]
        uniform = weights.new_empty((*total.shape, count, 1), dtype=torch.float64)
        return (bounds < uniform.uniform_(generator=generator)).sum(-1)
    race = weights / torch.empty_like(weights).exponential_(generator=generator)
    return race.argmax(-1, True) if count == 1 else race.topk(count).indices


DRAWS: dict[str, Callable[..., Any]] = {
    "normal": _normal,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
}
