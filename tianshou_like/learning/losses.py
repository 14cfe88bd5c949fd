"""Losses and their targets, as pure functions of tensors."""

import torch
from torch import Tensor
from torch.nn import functional

from tianshou_like.core.errors import UsageError


def _check_rows(**tensors: Tensor) -> None:
    """A column beside a row would broadcast to a square, and silently give another loss."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if len({shape[-1:] for shape in shapes.values() if shape}) > 1:
        raise UsageError(f"a loss needs its tensors to end in one axis of rows, got the shapes {shapes}")


def squared_td_loss(q: Tensor, td_target: Tensor, weight: Tensor) -> Tensor:
    """The sum over critics of mean(weight (Q - y)^2), for `q` of shape (critics, rows)."""
    _check_rows(q=q, td_target=td_target, weight=weight)
    return (weight * (q - td_target).square()).mean(-1).sum()


def huber_td_loss(q: Tensor, td_target: Tensor, weight: Tensor, delta: float | None) -> Tensor:
    """mean(weight huber(Q - y)): half the square up to `delta`, and linear beyond. None is no limit."""
    _check_rows(q=q, td_target=td_target, weight=weight)
    if delta is None:
        return (weight * (q - td_target).square()).mean() / 2
    return (weight * functional.huber_loss(q, td_target, reduction="none", delta=delta)).mean()


def quantile_huber_loss(quantiles: Tensor, td_target: Tensor, weight: Tensor, delta: float = 1.0) -> Tensor:
    """The mean of |tau - 1(u < 0)| huber(u) / delta over all pairs u = y - quantile (Dabney et al. 2018).

    Args:
        quantiles: Of shape (..., rows, N), for the fractions tau = (i + 0.5) / N.
        td_target: Samples y of the return, of shape (rows, M).
        weight: Each row's importance weight.
        delta: Where the loss turns linear. The larger it is, the further their mean may be from the return's.
    """
    _check_rows(quantiles=quantiles[..., 0], td_target=td_target[..., 0], weight=weight)
    count = quantiles.shape[-1]
    tau = (torch.arange(count, dtype=quantiles.dtype, device=quantiles.device)[:, None] + 0.5) / count
    estimate, sample = torch.broadcast_tensors(quantiles[..., None], td_target[:, None])
    huber = functional.huber_loss(estimate, sample, reduction="none", delta=delta)
    pairs = (torch.where(sample < estimate, 1 - tau, tau) * huber).flatten(-2)
    return (weight * pairs.sum(-1)).mean() / (pairs.shape[-1] * delta)


def temperature_loss(log_alpha: Tensor, entropy: float | Tensor, target_entropy: float | Tensor) -> Tensor:
    """Lowers alpha while the entropy is above its target (Haarnoja et al. 2018, equation 18)."""
    entropy = entropy.detach() if isinstance(entropy, Tensor) else entropy
    return log_alpha.sum() * (entropy - target_entropy)


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    """The mean squared error of the worse of `value` and its self within `clip` of `old_value`."""
    _check_rows(value=value, old_value=old_value, target=target)
    clipped = value.clamp(old_value - clip, old_value + clip)
    return torch.maximum((value - target).square(), (clipped - target).square()).mean()


def standardized(advantage: Tensor) -> Tensor:
    """`advantage` with mean 0 and standard deviation 1. Equal values give 0, and a single one stays."""
    if len(advantage) < 2:
        return advantage
    # Equal values give exactly 0 here. Their rounded mean might differ from them.
    shifted = advantage - advantage[0]
    centred = shifted - shifted.mean()
    return centred / ((centred.square().sum() / (len(advantage) - 1)).sqrt() + 1e-8)


def project_onto_support(returns: Tensor, probs: Tensor, low: float, high: float) -> Tensor:
    """Share each return's probability between the two atoms around it (Bellemare et al. 2017, equation 7).

    Args:
        returns: Of shape (rows, N). One beyond the support counts as its nearer end.
        probs: Their probabilities.
        low: The first of N evenly spaced atoms.
        high: The last.

    Returns:
        The atoms' probabilities, of shape (rows, N).
    """
    if returns.ndim != 2 or returns.shape != probs.shape or returns.shape[1] < 2:
        raise UsageError(
            "returns and probs need one shape (rows, atoms) with 2 atoms or more, "
            f"got {tuple(returns.shape)} and {tuple(probs.shape)}"
        )
    last = returns.shape[1] - 1
    place = ((returns - low) * (last / (high - low))).clamp(0, last)
    # A NaN gets a valid index, so that it reaches the loss, where the optimiser reports it.
    lower = torch.where(place > 0, place, 0).floor().clamp_max(last - 1)
    # The upper atom is the next one, not the ceiling, which would lose a return that lies on an atom.
    upper_share = probs * (place - lower)
    index = lower.long()
    projected = torch.zeros_like(upper_share).scatter_add_(1, index, probs - upper_share)
    projected[:, 1:].scatter_add_(1, index, upper_share)
    return projected
