"""Distributions of the return on a fixed support of evenly spaced atoms."""

import torch
from torch import Tensor

from tianshou_like.core.errors import UsageError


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
    projected = torch.zeros_like(probs).scatter_add_(1, index, probs - upper_share)
    projected[:, 1:].scatter_add_(1, index, upper_share)
    return projected
