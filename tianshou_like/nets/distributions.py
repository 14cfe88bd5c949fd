"""Log-probabilities, entropies and divergences as plain functions, far cheaper than torch.distributions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0


def gaussian(mean: Tensor, log_std: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of `sample`, and the entropy, for a `log_std` that all rows share."""
    constant = log_std.sum() + HALF_LOG_2PI * len(log_std)
    z = (sample - mean) / log_std.exp()
    return torch.add(-constant, z.square().sum(1), alpha=-0.5), constant + 0.5 * len(log_std)


def categorical(
    logits: Tensor, counts: Sequence[int], sample: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of `sample`, and the mean entropy, for independent choices of `counts`."""
    log_prob: Any = 0
    entropy: Any = 0
    for k, span in enumerate(log_softmaxes(logits, counts, mask)):
        log_prob = log_prob + span.gather(1, sample[:, k, None].long())[:, 0]
        entropy = entropy - (span.exp() * span).sum() / len(span)
    return log_prob, entropy


def sample_categorical(
    logits: Tensor, counts: Sequence[int], uniform: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """An index for each choice, drawn by its column of `uniform`, and each row's log-probability."""
    indices = []
    log_prob: Any = 0
    for k, span in enumerate(log_softmaxes(logits, counts, mask)):
        chances = span.exp()
        passed = (chances.cumsum(1) <= uniform[:, k, None]).sum(1, keepdim=True)
        # Rounding may leave the chances short of 1. The rest goes to the last possible value.
        places = torch.arange(span.shape[1], dtype=span.dtype, device=span.device)
        indices.append(torch.minimum(passed, ((chances > 0) * places).argmax(1, keepdim=True)))
        log_prob = log_prob + span.gather(1, indices[-1])[:, 0]
    return torch.cat(indices, 1), log_prob


def log_softmaxes(logits: Tensor, counts: Sequence[int], mask: Tensor | None = None) -> list[Tensor]:
    """The log-probabilities of each choice's values. Those that `mask` forbids get about -1e30."""
    if mask is not None:
        logits = torch.where(mask, logits, -1e30)  # finite, so that p log p is 0 and not NaN
    spans = [logits] if len(counts) == 1 else logits.split(list(counts), 1)
    return [span.log_softmax(1) for span in spans]


def mean_and_log_std(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The two halves of an actor's outputs, with the second held within [-20, 2]."""
    mean, log_std = outputs.chunk(2, 1)
    return mean, log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """tanh(mean + std * noise) and its log-probability (Haarnoja et al. 2018, appendix C)."""
    u = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - u - functional.softplus(-2 * u))  # log(1 - tanh(u)^2) without underflow
    return u.tanh(), -(0.5 * noise.square() + HALF_LOG_2PI + log_std + log_slope).sum(1)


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
