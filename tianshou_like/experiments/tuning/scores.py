"""How runs are scored: the same way in the search and in the check on fresh seeds."""

import statistics
from pathlib import Path

from tianshou_like.experiments.report.loading import read_curve
from tianshou_like.training.rundir import RunDir

__all__ = ["RUNGS", "final_return", "read_evaluations"]

RUNGS = 10
"""Trials are compared with each other after each of this many equal parts of their steps."""


def read_evaluations(run_dir: Path) -> list[tuple[int, float]]:
    """The clock and the mean return of each evaluation so far."""
    path = RunDir(run_dir).evaluations
    if not path.exists():
        return []
    return [(int(step), float(mean)) for step, mean in zip(*read_curve(path, "return_mean"))]


def final_return(run_dir: Path, budget: int) -> float:
    """The mean over the last quarter of the budget, as one evaluation alone would reward luck."""
    evaluations = read_evaluations(run_dir)
    if evaluations[-1][0] < budget:  # it stopped at its target_return
        return evaluations[-1][1]
    return statistics.fmean(mean for step, mean in evaluations if step > 0.75 * budget)
