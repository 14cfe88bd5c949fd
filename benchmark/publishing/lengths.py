"""A long run also counts as a shorter one, so that no score leaves out a seed that got as far."""

from collections.abc import Sequence
from dataclasses import replace

from tianshou_like.studies.baselines import runs_within
from tianshou_like.studies.curves import Cell
from tianshou_like.studies.identity import changes


def with_longer_runs(cells: Sequence[Cell]) -> list[Cell]:
    """Each cell, with the seeds that it lacks taken from longer runs that have its settings."""
    widened = []
    for cell in cells:
        alike = [
            run
            for other in cells
            if (other.env, other.variant) == (cell.env, cell.variant)
            for run in other.runs
            if changes(run.identity, cell.runs[0].identity).keys() <= {cell.unit.budget}
        ]
        widened.append(replace(cell, runs=runs_within(alike, cell.steps)))
    return widened
