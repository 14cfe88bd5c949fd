"""Variants set against each other, across the envs on which they have finished runs."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tianshou_like.experiments.report.cells import Cell
from tianshou_like.experiments.report.statistics import (
    ENOUGH_SEEDS,
    Estimate,
    estimate,
    interquartile_mean,
    probability_of_improvement,
)

TOO_FEW = "too few seeds to tell"
_MOST_PAIRED = 8  # variants; beyond that nobody reads every pair


@dataclass(frozen=True)
class Duel:
    """The probability that a run of `first` beats a run of `second`, over `n_env` envs."""

    first: str
    second: str
    n_env: int
    probability: Estimate

    @property
    def verdict(self) -> str:
        """What the interval allows one to say."""
        if self.probability.interval is None or self.probability.seeds < ENOUGH_SEEDS:
            return TOO_FEW
        return f"{self.first} is better" if self.probability.interval[0] > 0.5 else "no clear difference"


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
    return Comparison(envs, means, duels, notes)


def normalized_scores(cells: Sequence[Cell]) -> dict[str, dict[str, np.ndarray]]:
    """Final returns by variant and env, with 0 and 1 for the lowest and highest evaluation on that env.

    The lowest is usually an untrained policy's, so a small difference between good variants stays small.
    """
    scores: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for env, own in _by_env(cells).items():
        seen = np.concatenate([run.returns for cell in own for run in cell.runs])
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
