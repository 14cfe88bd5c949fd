"""Exact KL divergences from an actor's old distributions to its new ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tianshou_like.nets.distributions import log_softmaxes


def gaussian_kl(old_mean: Tensor, old_log_std: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Each row's KL(old || new) for diagonal Gaussians. A `log_std` may be one that all rows share."""
    log_ratio = old_log_std - log_std
    shift = (old_mean - mean) * (-log_std).exp()
    return (0.5 * (shift.square() + (2 * log_ratio).expm1()) - log_ratio).sum(1)


def categorical_kl(
    old_logits: Tensor, logits: Tensor, counts: Sequence[int], mask: Tensor | None = None
) -> Tensor:
    """Each row's KL(old || new) for independent choices of `counts`, among the values that `mask` allows."""
    old, new = (torch.cat(log_softmaxes(x, counts, mask), 1) for x in (old_logits, logits))
    return (old.exp() * (old - new)).sum(1)
