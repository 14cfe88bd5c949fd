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
    all_envs = sorted({cell.env for cell in cells})
    envs = [env for env in all_envs if all(env in by_env for by_env in scores.values())]
    means = {
        variant: estimate(interquartile_mean, [by_env[env] for env in envs])
        for variant, by_env in scores.items()
        if envs
    }
    means = dict(sorted(means.items(), key=lambda item: -item[1].value))
    notes = []
    if envs != all_envs:
        missing = ", ".join(env for env in all_envs if env not in envs)
        notes.append(
            f"The interquartile mean leaves out {missing}, where not every variant has a finished run."
        )
    for env in all_envs:
        if len({cell.steps for cell in cells if cell.env == env}) > 1:
            notes.append(f"On {env} the variants are compared after different numbers of env steps.")

    pairs = list(itertools.combinations(means or scores, 2))
    if means and len(means) > _MOST_PAIRED:
        pairs = pairs[: len(means) - 1]
        notes.append(
            "As there are many variants, only the one with the highest mean is set against the others."
        )
    duels = []
    for pair in pairs:
        shared = [env for env in all_envs if all(env in scores[variant] for variant in pair)]
        if shared:
            sides = [(variant, [scores[variant][env] for env in shared]) for variant in pair]
            if probability_of_improvement(sides[0][1], sides[1][1]) < 0.5:
                sides.reverse()
            (first, a), (second, b) = sides
            duels.append(Duel(first, second, len(shared), estimate(probability_of_improvement, a, b)))
    return Comparison(envs, means, duels, notes)


def normalized_scores(cells: Sequence[Cell]) -> dict[str, dict[str, np.ndarray]]:
    """Final returns by variant and env, with 0 and 1 for the lowest and highest evaluation on that env.

    The lowest is usually an untrained policy's, so a small difference between good variants stays small.
    """
    scores: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for cell in cells:
        seen = np.concatenate([run.returns for other in cells if other.env == cell.env for run in other.runs])
        span, finals = seen.max() - seen.min(), cell.final_returns()
        # Rounded, so that equal returns still tie after being averaged over different numbers of evaluations.
        scores[cell.variant][cell.env] = (
            np.round((finals - seen.min()) / span, 12) if span else finals * 0 + 1
        )
    return dict(scores)
