"""Log-probabilities and entropies as plain functions, which cost far less than torch.distributions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def gaussian(mean: Tensor, log_std: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of `sample`, and the entropy, for a `log_std` that all rows share."""
    constant = log_std.sum() + _HALF_LOG_2PI * len(log_std)
    z = (sample - mean) / log_std.exp()
    return torch.add(-constant, z.square().sum(1), alpha=-0.5), constant + 0.5 * len(log_std)


def categorical(
    logits: Tensor, counts: Sequence[int], sample: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of `sample`, and the mean entropy, for independent choices of `counts`."""
    if mask is not None:
        logits = logits.masked_fill(~mask, -1e30)  # finite, so that p log p is 0 and not NaN
    spans = [span.log_softmax(1) for span in logits.split(list(counts), 1)]
    log_prob = torch.cat([span.gather(1, sample[:, k, None].long()) for k, span in enumerate(spans)], 1)
    joined = torch.cat(spans, 1)
    return log_prob.sum(1), -(joined.exp() * joined).sum(1).mean()


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """tanh(mean + std * noise) and its log-probability (Haarnoja et al. 2018, appendix C)."""
    u = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - u - functional.softplus(-2 * u))  # log(1 - tanh(u)^2) without underflow
    return u.tanh(), -(0.5 * noise.square() + _HALF_LOG_2PI + log_std + log_slope).sum(1)
