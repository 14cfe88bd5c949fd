"""Comparing variants across envs, after Agarwal et al. 2021 (arXiv:2108.13264).

Scores come as one array of seeds for each env. Envs may differ in their number of seeds, and each weighs the
same. A bootstrap draw is a count of how often each seed was drawn, so that it costs time linear in the seeds.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tianshou_like.studies.curves import RETURN, Cell
from tianshou_like.studies.text import show

Scores: TypeAlias = Sequence[np.ndarray]  # for each env, (seeds,)
Counts: TypeAlias = Sequence[np.ndarray]  # for each env, (seeds, draws)

ENOUGH_SEEDS = 5
"""Below this, a percentile bootstrap's intervals are far too narrow, and no verdict is given."""

TOO_FEW = "too few seeds to tell"
_MOST_PAIRED = 8  # variants; beyond that nobody reads every pair
_DRAWS = 10_000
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


def interval_radius(values: np.ndarray) -> np.ndarray:
    """Half the width of Student's 95% interval for the mean over the first axis, which holds the seeds."""
    # With t = sqrt(n - 1) tan(angle), Student's density is proportional to cos(angle) ** (n - 2).
    n, edges = len(values), np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (n - 2))
    t = np.sqrt(n - 1) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
    return t * values.std(axis=0, ddof=1) / np.sqrt(n)


def _once_each(scores: Scores) -> Counts:
    return [np.ones(len(env)) for env in scores]


@functools.lru_cache(maxsize=4)
def _draws(sizes: tuple[tuple[int, ...], ...]) -> list[Counts]:
    """The draws for samples with these numbers of seeds on each env. Most variants of a report share them."""
    rng = np.random.default_rng(0)  # so that the same runs always give the same report
    return [[rng.multinomial(n, [1 / n] * n, _DRAWS).T.astype(np.uint8) for n in sample] for sample in sizes]


@dataclass(frozen=True)
class Duel:
    """The probability that a run of `first` beats a run of `second`, over `n_env` envs."""

    first: str
    second: str
    n_env: int
    probability: Estimate
    higher_is_better: bool = True

    @property
    def verdict(self) -> str:
        """What the interval allows one to say."""
        if self.probability.interval is None or self.probability.seeds < ENOUGH_SEEDS:
            return TOO_FEW
        if self.probability.interval[0] <= 0.5:
            return "no clear difference"
        return f"{self.first} is {'better' if self.higher_is_better else 'higher'}"


@dataclass(frozen=True)
class Comparison:
    """The envs that all variants share, each variant's interquartile mean over them, and the pairs."""

    envs: list[str]
    means: dict[str, Estimate]
    duels: list[Duel]
    notes: list[str]


def compare(cells: Sequence[Cell]) -> Comparison:
    """Compare the variants by their runs' final returns."""
    cells = [cell for cell in cells if cell.finished]
    scores = normalized_scores(cells)
    by_env = _by_env(cells)
    envs = [env for env, own in by_env.items() if len(own) == len(scores)]
    means = {
        variant: estimate(interquartile_mean, [own[env] for env in envs])
        for variant, own in scores.items()
        if envs
    }
    means = dict(sorted(means.items(), key=lambda item: -item[1].value))
    notes = []
    if missing := ", ".join(sorted(by_env.keys() - set(envs))):
        notes.append(
            f"The interquartile mean leaves out {missing}, where not every variant has a finished run."
        )
    for env, own in by_env.items():
        if len({cell.steps for cell in own}) > 1:
            notes.append(
                f"On {env} the variants are compared after different numbers of {own[0].unit.noun}s."
            )
        for name in ("dataset", "wrappers"):
            if len({show(cell.runs[0].identity.get(name) or None) for cell in own}) > 1:
                notes.append(f"On {env} the variants differ in their {name}.")

    if len(scores) <= _MOST_PAIRED:
        pairs = list(itertools.combinations(means or scores, 2))
    elif means:
        best, *others = means
        pairs = [(best, other) for other in others]
        notes.append(
            "As there are many variants, only the one with the highest mean is set against the others."
        )
    else:
        pairs = _pairs_with_the_best(by_env)
        notes.append("As there are many variants, only the best on each env is set against the others.")
    duels = [_duel(*pair, scores) for pair in pairs if scores[pair[0]].keys() & scores[pair[1]].keys()]
    duels = [replace(duel, higher_is_better=cells[0].metric == RETURN) for duel in duels]
    return Comparison(envs, means, duels, notes)


def normalized_scores(cells: Sequence[Cell]) -> dict[str, dict[str, np.ndarray]]:
    """Final returns by variant and env, with 0 and 1 for the lowest and highest evaluation on that env.

    The lowest is usually an untrained policy's, so a small difference between good variants stays small.
    """
    scores: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for env, own in _by_env(cells).items():
        seen = np.concatenate([run.values for cell in own for run in cell.runs])
        lowest, span = seen.min(), np.ptp(seen)
        for cell in own:
            finals = cell.final_returns()
            scaled = (finals - lowest) / span if span else np.ones_like(finals)
            # Equal returns must still tie after being averaged over different numbers of evaluations.
            scores[cell.variant][env] = np.round(scaled, 12)
    return dict(scores)


def _by_env(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    by_env = defaultdict(list)
    for cell in cells:
        by_env[cell.env].append(cell)
    return dict(sorted(by_env.items()))


def _pairs_with_the_best(by_env: dict[str, list[Cell]]) -> list[tuple[str, str]]:
    """Each env's best variant with each of its others, and no pair twice."""
    pairs: dict[frozenset[str], tuple[str, str]] = {}
    for cells in by_env.values():
        best, *others = (cell.variant for cell in sorted(cells, key=lambda cell: -cell.final().mean))
        for other in others:
            pairs.setdefault(frozenset((best, other)), (best, other))
    return list(pairs.values())


def _duel(first: str, second: str, scores: dict[str, dict[str, np.ndarray]]) -> Duel:
    """Two variants on the envs that they share, the likelier winner first."""
    envs = sorted(scores[first].keys() & scores[second].keys())
    sides = [(variant, [scores[variant][env] for env in envs]) for variant in (first, second)]
    if probability_of_improvement(sides[0][1], sides[1][1]) < 0.5:
        sides.reverse()
    (winner, a), (loser, b) = sides
    return Duel(winner, loser, len(envs), estimate(probability_of_improvement, a, b))
