"""Comparing variants across envs, after Agarwal et al. 2021 (arXiv:2108.13264).

Scores come as one array of seeds for each env. Envs may differ in their number of seeds, and each weighs the
same. A bootstrap draw is a count of how often each seed was drawn, so that it costs time linear in the seeds.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

Scores: TypeAlias = Sequence[np.ndarray]  # for each env, (seeds,)
Counts: TypeAlias = Sequence[np.ndarray]  # for each env, (seeds, draws)

ENOUGH_SEEDS = 5
"""Below this, a percentile bootstrap's intervals are far too narrow, and no verdict is given."""

_DRAWS = 10_000
_DRAWS_AT_ONCE = 200
_COUNTS_AT_ONCE = 200_000  # bounds the memory of one call of a statistic


@dataclass(frozen=True)
class Estimate:
    """A statistic, its 95% interval (None if an env has one seed), and the fewest seeds of any env."""

    value: float
    interval: tuple[float, float] | None
    seeds: int


def interquartile_mean(scores: Scores, counts: Counts | None = None) -> np.ndarray:
    """The mean of the middle half of all scores. One that straddles a quartile counts in part."""
    values = np.concatenate(scores)
    order = np.argsort(values)
    shares = [count / (len(count) * len(scores)) for count in counts or _once_each(scores)]
    weights = np.concatenate(shares)[order]
    upper = np.cumsum(weights, axis=0)
    inside = np.clip(upper, 0.25, 0.75) - np.clip(upper - weights, 0.25, 0.75)
    return 2 * np.einsum("i,i...->...", values[order], inside)


def probability_of_improvement(
    first: Scores, second: Scores, first_counts: Counts | None = None, second_counts: Counts | None = None
) -> np.ndarray:
    """The chance that on a random env a run of `first` beats one of `second`. A tie counts half."""
    envs = zip(first, second, first_counts or _once_each(first), second_counts or _once_each(second))
    chances = []
    for a, b, a_counts, b_counts in envs:
        order = np.argsort(b)
        # among_lowest[k] is how many of the runs drawn are among the k lowest of b.
        among_lowest = np.zeros((len(b) + 1, *b_counts.shape[1:]))
        among_lowest[1:] = np.cumsum(b_counts[order], axis=0)
        beaten = among_lowest[np.searchsorted(b[order], a, "left")]
        beaten_or_tied = among_lowest[np.searchsorted(b[order], a, "right")]
        wins = np.sum(a_counts * (beaten + beaten_or_tied), axis=0) / 2
        chances.append(wins / (len(a) * len(b)))
    return np.mean(chances, axis=0)


def estimate(statistic: Callable[..., np.ndarray], *samples: Scores) -> Estimate:
    """A statistic with its stratified percentile bootstrap interval.

    Args:
        statistic: A function of this module.
        *samples: Its arguments. Seeds are drawn with replacement within each env of each, never across.
    """
    value = float(statistic(*samples))
    sizes = tuple(tuple(len(env) for env in scores) for scores in samples)
    seeds = min(map(min, sizes))
    if seeds < 2:
        return Estimate(value, None, seeds)
    draws = _draws(sizes)
    at_once = max(_COUNTS_AT_ONCE // sum(map(sum, sizes)), 1)
    drawn = []
    for start in range(0, _DRAWS, at_once):
        counts = [[env[:, start : start + at_once] for env in sample] for sample in draws]
        drawn.append(statistic(*samples, *counts))
    low, high = np.quantile(np.concatenate(drawn), [0.025, 0.975])
    return Estimate(value, (float(low), float(high)), seeds)


def _once_each(scores: Scores) -> Counts:
    return [np.ones(len(env)) for env in scores]


@functools.lru_cache(maxsize=4)
def _draws(sizes: tuple[tuple[int, ...], ...]) -> list[Counts]:
    """The draws for samples with these numbers of seeds on each env. Most variants of a report share them."""
    rng = np.random.default_rng(0)  # so that the same runs always give the same report
    draws = [[np.empty((n_seed, _DRAWS), np.uint8) for n_seed in sample] for sample in sizes]
    for start in range(0, _DRAWS, _DRAWS_AT_ONCE):
        for counts in itertools.chain(*draws):
            picks = rng.integers(len(counts), size=(_DRAWS_AT_ONCE, len(counts)))
            places = picks * _DRAWS_AT_ONCE + np.arange(_DRAWS_AT_ONCE)[:, None]
            tally = np.bincount(places.ravel(), minlength=places.size)
            counts[:, start : start + _DRAWS_AT_ONCE] = tally.reshape(len(counts), _DRAWS_AT_ONCE)
    return list(draws)
