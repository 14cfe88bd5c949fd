"""Comparing variants across envs, after Agarwal et al. 2021 (arXiv:2108.13264).

Scores come as one array for each env, with the seeds along its last axis. Envs may differ in their number of
seeds, and each weighs the same. Any leading axes are kept, which is how the bootstrap does its draws at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

Scores: TypeAlias = Sequence[np.ndarray]

ENOUGH_SEEDS = 5
"""Below this, a percentile bootstrap's intervals are far too narrow, and no verdict is given."""

_DRAWS, _BATCH = 10_000, 200  # in batches, as each draw compares every seed with every other


@dataclass(frozen=True)
class Estimate:
    """A statistic, its 95% interval (None if an env has one seed), and the fewest seeds of any env."""

    value: float
    interval: tuple[float, float] | None
    seeds: int


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of the middle half of all scores. One that straddles a quartile counts in part."""
    values = np.concatenate(scores, axis=-1)
    weights = np.concatenate([np.full(env.shape[-1], 1 / (env.shape[-1] * len(scores))) for env in scores])
    order = np.argsort(values, axis=-1)
    upper = np.cumsum(weights[order], axis=-1)
    inside = np.clip(upper, 0.25, 0.75) - np.clip(upper - weights[order], 0.25, 0.75)
    return 2 * np.sum(inside * np.take_along_axis(values, order, axis=-1), axis=-1)


def probability_of_improvement(first: Scores, second: Scores) -> np.ndarray:
    """The chance that on a random env a run of `first` beats one of `second`. A tie counts half."""
    signs = [np.sign(a[..., :, None] - b[..., None, :]).mean(axis=(-2, -1)) for a, b in zip(first, second)]
    return (1 + np.mean(signs, axis=0)) / 2


def estimate(statistic: Callable[..., np.ndarray], *samples: Scores) -> Estimate:
    """A statistic with its stratified percentile bootstrap interval.

    Args:
        statistic: A function of this module.
        *samples: Its arguments. Seeds are drawn with replacement within each env of each, never across.
    """
    value, seeds = float(statistic(*samples)), min(len(env) for scores in samples for env in scores)
    if seeds < 2:
        return Estimate(value, None, seeds)
    rng = np.random.default_rng(0)  # so that the same runs always give the same report
    drawn = [
        statistic(*([rng.choice(env, (_BATCH, len(env))) for env in scores] for scores in samples))
        for _ in range(_DRAWS // _BATCH)
    ]
    low, high = np.quantile(drawn, [0.025, 0.975])
    return Estimate(value, (float(low), float(high)), seeds)
