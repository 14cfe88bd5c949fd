"""The part of each run that counts towards a published score."""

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


def random_steps(cell: Cell) -> int:
    """The env steps that its runs take before their first update."""
    return cell.runs[0].identity.get("start_steps") or 0


def trained(cell: Cell) -> Cell:
    """`cell` without the evaluations before the first update, which on Ant may be its best."""
    runs = []
    for run in cell.runs:
        kept = run.steps > random_steps(cell)
        runs.append(replace(run, steps=run.steps[kept], values=run.values[kept]))
    return replace(cell, runs=tuple(runs))
