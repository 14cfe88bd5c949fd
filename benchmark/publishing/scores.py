"""How long the preset "fast" takes to each published score."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.studies import figures
from tianshou_like.studies.baselines import read_result
from tianshou_like.studies.curves import Cell, Run, read_curve
from tianshou_like.studies.identity import changes
from tianshou_like.studies.tables import Table
from tianshou_like.studies.text import count

from .results import FAST, PROTOCOL, PUBLISHED, made_by, marked, plain

_SEEDS = 3  # that a score must rest on
_BUDGET = 0.1  # of Tianshou's time


@dataclass(frozen=True)
class Race:
    """Our runs on one env, each with its seconds of training, and the header of each one's file."""

    cell: Cell
    facts: list[dict[str, Any]]

    @property
    def score(self) -> int:
        """The return to reach."""
        return PUBLISHED["scores"][plain(self.cell.env)]

    @property
    def tianshou_seconds(self) -> float:
        """What Tianshou's SAC would take for the steps of its published run, on the same machines."""
        return PROTOCOL["total_steps"] * fmean(facts["tianshou_step_seconds"] for facts in self.facts)

    def reached(self) -> tuple[int, float] | None:
        """The env steps and the mean seconds at which the mean curve first has the score, if it ever has."""
        steps, returns = self.cell.curves()
        [above] = np.nonzero(returns.mean(axis=0) >= self.score)
        if not len(above):
            return None
        return int(steps[above[0]]), float(self.cell.runs[0].seconds[above[0]])

    def is_won(self) -> bool:
        """Whether enough seeds reach the score within the budget."""
        reached = self.reached()
        in_time = reached is not None and reached[1] <= _BUDGET * self.tianshou_seconds
        return in_time and len(self.cell.runs) >= _SEEDS


def read_races(results: Path) -> list[Race]:
    """The results of time_to_score.py, by env. Each run has the mean times of its env's runs."""
    groups: dict[str, list[tuple[Run, dict[str, Any]]]] = defaultdict(list)
    for path in sorted(results.glob(f"{FAST}/*.csv")):
        run, facts = read_result(path)
        if not isinstance(facts.get("tianshou_step_seconds"), float):
            raise FileFormatError(f"{path} lacks Tianshou's time; time_to_score.py writes these files")
        groups[run.env].append((run, facts))
    races = []
    for env in sorted(groups, key=PROTOCOL["envs"].index):
        runs, headers = zip(*groups[env])
        for run in runs[1:]:
            _check_alike(runs[0], run)
        seconds = np.mean([read_curve(run.path, "train_seconds")[1] for run in runs], axis=0)
        timed = tuple(replace(run, seconds=seconds) for run in runs)
        races.append(Race(Cell(env, runs[0].variant, timed), list(headers)))
    return races


def _check_alike(first: Run, other: Run) -> None:
    if changes(first.identity, other.identity) or not np.array_equal(first.steps, other.steps):
        raise UsageError(f"{first.path} and {other.path} differ in their settings; remove the stale one")


def headline(races: Sequence[Race]) -> str:
    """How many scores were reached."""
    won = sum(race.is_won() for race in races)
    return (
        f"**{won} of the {count(len(PUBLISHED['scores']), 'score')} are reached within a tenth of "
        f"Tianshou's time**, by the mean of {_SEEDS} seeds on one core."
    )


def table(races: Sequence[Race]) -> Table:
    """A row for each env that was run."""
    header = ["Env", "Algorithm", "Seeds", "Score", "Minutes to it", "Tianshou's minutes", "Times as fast"]
    header += ["Env steps to it", "Peak", "Last tenth", "Whole run"]
    rows = []
    for race in races:
        cell, theirs = race.cell, f"{race.tianshou_seconds / 60:.0f}"
        times = ["not reached", theirs, "", ""]
        if reached := race.reached():
            steps, seconds = reached
            times = [f"{seconds / 60:.1f}", theirs, f"{race.tianshou_seconds / seconds:.0f}", f"{steps:,}"]
        what = [marked(cell.env), cell.variant, str(len(cell.runs)), str(race.score)]
        whole = f"{cell.wall_time() / 60:.1f} min"
        rows.append([*what, *times, str(cell.peak()), str(cell.final()), whole, made_by(cell.runs)])
    return Table([*header, "Version"], rows, header[2:])


def draw(races: Sequence[Race], figure: Any) -> None:
    """Return against time, with each score as a level line."""
    looks = figures.styles(sorted({race.cell.variant for race in races}))
    panels = figures.draw_curves(figure, [race.cell for race in races], looks, x="seconds")
    for race in races:
        axes = panels[race.cell.env]
        axes.set_title(marked(race.cell.env))
        axes.axhline(race.score, color="0.3", linewidth=0.8, linestyle=":")
