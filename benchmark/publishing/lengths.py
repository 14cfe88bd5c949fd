"""A long run also counts as a shorter one, so that no score leaves out a seed that got as far."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tianshou_like.studies.curves import Cell, Run


def with_longer_runs(cells: Sequence[Cell]) -> list[Cell]:
    """Each cell, with the seeds that it lacks taken from longer runs that have its settings."""
    widened = []
    for cell in cells:
        alike = [
            run
            for other in cells
            if (other.env, other.variant) == (cell.env, cell.variant)
            for run in other.runs
            if _learn_alike(run, cell.runs[0])
        ]
        widened.append(replace(cell, runs=runs_within(alike, cell.steps)))
    return widened


def runs_within(runs: Iterable[Run], steps: int) -> tuple[Run, ...]:
    """The first `steps` of each seed's shortest run that has as many."""
    longest_first = sorted(runs, key=lambda run: -run.steps[-1])
    by_seed = {run.seed: run for run in longest_first if run.steps[-1] >= steps}
    return tuple(_cut(run, steps) for _, run in sorted(by_seed.items()))


def _cut(run: Run, steps: int) -> Run:
    kept = np.append(run.steps[run.steps < steps], steps)
    return replace(run, steps=kept, returns=np.interp(kept, run.steps, run.returns))


def _learn_alike(one: Run, other: Run) -> bool:
    ours, theirs = one.decisive_settings(), other.decisive_settings()
    shared = ours.keys() & theirs.keys()  # an older run does not record the settings that came later
    return all(ours[name] == theirs[name] for name in shared - {one.unit.budget})
