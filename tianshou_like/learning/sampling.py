"""Drawing actions from an actor's outputs, and the same distributions as torch's, in the env's units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import MultiBinary
from torch import Tensor, distributions

from tianshou_like.compiler import Executor, compiled
from tianshou_like.core.tree import Array
from tianshou_like.learning.actions import BoxActions, Choices
from tianshou_like.nets.distributions import HALF_LOG_2PI, log_softmaxes


def sample_gaussian(mean: Array, log_std: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """A sample for each row of `mean`, and its log-probability, for a `log_std` that all rows share."""
    noise = rng.standard_normal(mean.shape, np.float32)
    constant = sum(log_std.tolist()) + HALF_LOG_2PI * len(log_std)
    return mean + np.exp(log_std) * noise, -0.5 * np.vecdot(noise, noise) - constant


class ChoiceSampler(torch.nn.Module):
    """Draws from independent choices. It holds no network, so it is replayed even beside those that are not.

    Args:
        counts: The number of values of each choice.
        replays: Whether it may be replayed.
    """

    def __init__(self, counts: Sequence[int], *, replays: bool) -> None:
        super().__init__()
        self.counts = tuple(counts)
        self.executor = Executor("auto" if replays else "torch")

    @compiled(numpy=True, per_row=True)
    def sample(self, logits: Tensor, mask: Tensor | None, uniform: Tensor) -> Any:
        """An index for each choice, by its column of `uniform`, and each row's log-probability."""
        indices, log_prob = [], torch.zeros(len(logits), dtype=logits.dtype)
        for k, span in enumerate(log_softmaxes(logits, self.counts, mask)):
            chances = span.exp()
            passed = (chances.cumsum(1) <= uniform[:, k, None]).sum(1, keepdim=True)
            # Rounding may leave the chances short of 1. The rest goes to the last possible value.
            last = ((chances > 0) * torch.arange(span.shape[1], dtype=span.dtype)).argmax(1, keepdim=True)
            indices.append(torch.minimum(passed, last))
            log_prob = log_prob + span.gather(1, indices[-1])[:, 0]
        return torch.cat(indices, 1).float(), log_prob

    def follow_networks(self) -> None:
        """It has none."""

    def tensor(self, array: Array) -> Tensor:
        """An array argument as `sample` receives it in torch."""
        return torch.from_numpy(array)


def box_distribution(actions: BoxActions, mean: Tensor, log_std: Tensor, *, squashed: bool) -> Any:
    """A Gaussian where the action range is [-1, 1], perhaps through tanh, as one over the env's actions."""
    centre, radius = (mean.new_tensor(row).reshape(actions.shape) for row in actions.table[:2])
    mean, std = (x.expand_as(mean).reshape(-1, *actions.shape) for x in (mean, log_std.exp()))
    if not squashed:
        normal = distributions.Normal(centre + radius * mean, radius * std, validate_args=False)
        return distributions.Independent(normal, len(actions.shape))
    transforms = [
        distributions.TanhTransform(cache_size=1),
        distributions.AffineTransform(centre, radius, cache_size=1),
    ]
    each = distributions.TransformedDistribution(distributions.Normal(mean, std), transforms)
    return distributions.Independent(each, len(actions.shape))


def choice_distribution(choices: Choices, logits: Tensor, mask: Tensor | None) -> Any:
    """Independent choices as a distribution over the env's actions, of those that `mask` allows."""
    spans = log_softmaxes(logits, choices.counts.tolist(), mask)
    shape, widest = choices.space.shape or (), int(choices.counts.max())
    padded = [torch.nn.functional.pad(span, (0, widest - span.shape[1]), value=-1e30) for span in spans]
    logits = torch.stack(padded, 1).reshape(-1, *shape, widest)
    each: Any = distributions.Categorical(logits=logits)
    if isinstance(choices.space, MultiBinary):
        each = distributions.Bernoulli(probs=each.probs[..., 1])
    elif choices.starts.any():
        starts = logits.new_tensor(choices.starts).reshape(shape)
        each = distributions.TransformedDistribution(each, distributions.AffineTransform(starts, 1.0))
    return distributions.Independent(each, len(shape)) if shape else each
