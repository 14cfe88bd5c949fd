"""The distribution that an actor's outputs stand for: one head for each kind of action, and their product.

A head samples, and gives log-probabilities, the entropy and KL divergences, in torch code that the compiler
replays. `action_distribution` gives users the same as torch's own distributions.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import MultiBinary
from torch import Tensor, distributions, nn

from tianshou_like.core.spaces import Array, Tree, assemble
from tianshou_like.learning.actions import Actions, BoxActions, Choices
from tianshou_like.nets.distributions import (
    categorical,
    categorical_kl,
    gaussian,
    gaussian_kl,
    log_softmaxes,
    sample_categorical,
)


class GaussianHead(NamedTuple):
    """A diagonal Gaussian for each row, with a `log_std` that all rows share."""

    mean: Tensor
    log_std: Tensor

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The sample that standard normal `noise` gives, and each row's log-probability."""
        sample = self.mean + self.log_std.exp() * noise
        return sample, self.log_prob_and_entropy(sample)[0]

    def log_prob_and_entropy(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's log-probability of `sample`, and the mean entropy."""
        return gaussian(self.mean, self.log_std, sample)

    def kl(self, new: Any) -> Tensor:
        """Each row's KL(self || new), for another head of the same actions."""
        return gaussian_kl(self.mean, self.log_std, new.mean, new.log_std)


class CategoricalHead(NamedTuple):
    """Independent choices of `counts` values, among those that `mask` allows. Its noise is uniform."""

    logits: Tensor
    counts: list[int]
    mask: Tensor | None

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        return sample_categorical(self.logits, self.counts, noise, self.mask)

    def log_prob_and_entropy(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        return categorical(self.logits, self.counts, sample, self.mask)

    def kl(self, new: Any) -> Tensor:
        return categorical_kl(self.logits, new.logits, self.counts, self.mask)


class JointHead(NamedTuple):
    """Independent heads. In a sample, and in the noise, each has as many columns as `sizes` says."""

    heads: list[Any]
    sizes: list[int]

    def sample(self, noise: Tensor) -> tuple[Tensor, Any]:
        samples, log_probs = zip(*(head.sample(x) for head, x in zip(self.heads, noise.split(self.sizes, 1))))
        return torch.cat([sample.to(noise.dtype) for sample in samples], 1), sum(log_probs)

    def log_prob_and_entropy(self, sample: Tensor) -> tuple[Any, Any]:
        parts = zip(self.heads, sample.split(self.sizes, 1))
        log_probs, entropies = zip(*(head.log_prob_and_entropy(part) for head, part in parts))
        return sum(log_probs), sum(entropies)

    def kl(self, new: Any) -> Any:
        return sum(head.kl(other) for head, other in zip(self.heads, new.heads))


def action_head(
    actions: Actions, outputs: Tensor, log_std: Any, mask: Tensor | None
) -> GaussianHead | CategoricalHead | JointHead:
    """The head for an actor's `outputs`. Only Boxes use `log_std`, and only choices `mask`."""
    mean, logits = actions.by_kind(outputs.reshape(-1, actions.n_output))
    if actions.choices is None:
        return GaussianHead(mean, log_std)
    of_choices = CategoricalHead(logits, actions.choices.counts.tolist(), mask)
    if actions.box is None:
        return of_choices
    return JointHead([GaussianHead(mean, log_std), of_choices], [actions.box.size, actions.choices.size])


def head_noise(actions: Actions, rng: np.random.Generator, rows: int) -> Array:
    """The noise that the head of `actions` samples by."""
    if actions.box and actions.choices:
        return np.hstack([head_noise(actions.box, rng, rows), head_noise(actions.choices, rng, rows)])
    return (rng.standard_normal if actions.box else rng.random)((rows, actions.size), np.float32)


class TanhOfMeans(nn.Module):
    """Passes the outputs for the Boxes of `actions` through tanh, and leaves the logits as they are."""

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        self.actions = actions

    def forward(self, outputs: Tensor) -> Tensor:
        return self.actions.on_boxes(torch.tanh, outputs)


def action_distribution(actions: Any, outputs: Tensor, log_std: Any, mask: Array | None) -> Tree:
    """What `action_head` stands for, over the env's actions, and nested like the space."""
    mean, logits = actions.by_kind(outputs)
    actions.check_mask(mask, len(outputs))
    of_boxes = actions.box and box_distribution(actions.box, mean, log_std.detach().to(mean), squashed=False)
    of_choices = actions.choices and choice_distribution(actions.choices, logits, mask)
    if of_boxes and of_choices:
        return assemble(actions.space, actions.merged(of_boxes, of_choices))
    return of_boxes or of_choices


def box_distribution(actions: BoxActions, mean: Tensor, log_std: Tensor, *, squashed: bool) -> Tree:
    """A Gaussian where the action range is [-1, 1], perhaps through tanh, as one over the env's actions.

    For a Dict or Tuple, there is one for each Box, nested like the space.
    """
    scales = [mean.new_tensor(row)[None] for row in (actions.centre, actions.radius)]
    moments = [actions.widen(x.expand_as(mean)) for x in (mean, log_std.exp())]
    found = []
    for centre, radius, mean, std in zip(*map(actions.split, scales + moments)):
        each: Any = distributions.Normal(centre + radius * mean, radius * std, validate_args=False)
        if squashed:
            transforms = [
                distributions.TanhTransform(cache_size=1),
                distributions.AffineTransform(centre[0], radius[0], cache_size=1),
            ]
            each = distributions.TransformedDistribution(distributions.Normal(mean, std), transforms)
        found.append(distributions.Independent(each, mean.ndim - 1))
    return assemble(actions.space, found)


def choice_distribution(choices: Choices, logits: Tensor | Array, mask: Tensor | Array | None) -> Tree:
    """Independent choices as a distribution over the env's actions, of those that `mask` allows.

    For a Dict or Tuple, there is one for each part, nested like the space.
    """
    legal = None if mask is None else torch.as_tensor(mask)
    spans = log_softmaxes(torch.as_tensor(logits), choices.counts.tolist(), legal)
    found = []
    for leaf, columns in zip(choices.leaves, choices.columns):
        widest = int(choices.counts[columns].max())
        padded = [nn.functional.pad(x, (0, widest - x.shape[1]), value=-1e30) for x in spans[columns]]
        each: Any = distributions.Categorical(logits=torch.stack(padded, 1).reshape(-1, *leaf.shape, widest))
        if isinstance(leaf.space, MultiBinary):
            each = distributions.Bernoulli(probs=each.probs[..., 1])
        elif np.any(leaf.space.start):
            shift = distributions.AffineTransform(padded[0].new_tensor(leaf.space.start), 1.0)
            each = distributions.TransformedDistribution(each, shift)
        found.append(distributions.Independent(each, len(leaf.shape)) if leaf.shape else each)
    return assemble(choices.space, found)
