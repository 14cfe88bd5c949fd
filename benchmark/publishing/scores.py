"""How long the preset "fast" takes to each published score."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.studies import figures
from tianshou_like.studies.baselines import read_result
from tianshou_like.studies.curves import Cell, Run, read_curve
from tianshou_like.studies.identity import changes
from tianshou_like.studies.tables import Table
from tianshou_like.studies.text import count
from tianshou_like.training.logs import read_text

from .results import FAST, PROTOCOL, PUBLISHED, made_by, marked, plain

_SEEDS = 3  # that a score must rest on
_BUDGET = 0.1  # of Tianshou's time
_CONTESTANTS = ("one_thread", "two_threads", "sb3")


@dataclass(frozen=True)
class Race:
    """Our runs on one env, each with its seconds of training.

    Attributes:
        cell: The runs.
        facts: The header of each run's file.
        speeds: Env steps a second in short timings, by the names that timing/fast_preset.py gives them.
    """

    cell: Cell
    facts: list[dict[str, Any]]
    speeds: dict[str, float]

    @property
    def score(self) -> int:
        """The return to reach."""
        return PUBLISHED["scores"][plain(self.cell.env)]

    @property
    def tianshou_seconds(self) -> float:
        """What Tianshou's SAC would take for the steps of its published run."""
        return PROTOCOL["total_steps"] / self.speeds["tianshou"]

    def minutes(self, seconds: float, contestant: str) -> str:
        """How long `contestant` would take for what takes one thread of ours `seconds`, if it was timed."""
        if contestant not in self.speeds:
            return ""
        return f"{seconds * self.speeds['one_thread'] / self.speeds[contestant] / 60:.1f}"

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
        groups[run.env].append((run, facts))
    races = []
    for env in sorted(groups, key=PROTOCOL["envs"].index):
        runs, headers = zip(*groups[env])
        for run in runs[1:]:
            _check_alike(runs[0], run)
        seconds = np.mean([read_curve(run.path, "train_seconds")[1] for run in runs], axis=0)
        timed = tuple(replace(run, seconds=seconds) for run in runs)
        path = results / FAST / f"{env}-speeds.json"
        if not path.exists():
            raise FileFormatError(f"{path} is missing; time_to_score.py writes it after the runs")
        races.append(Race(Cell(env, runs[0].variant, timed), list(headers), json.loads(read_text(path))))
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


def times_table(races: Sequence[Race]) -> Table:
    """The minutes to the score, for each env that was run."""
    header = ["Env", "Algorithm", "Score", "Env steps to it", "Minutes to it", "On two threads"]
    header += ["SB3, same settings", "Tianshou's SAC"]
    rows = []
    for race in races:
        ours = ["not reached", "", "", ""]
        if reached := race.reached():
            steps, seconds = reached
            ours = [f"{steps:,}", *(race.minutes(seconds, name) for name in _CONTESTANTS)]
        what = [marked(race.cell.env), race.cell.variant, str(race.score)]
        rows.append([*what, *ours, f"{race.tianshou_seconds / 60:.0f}"])
    return Table(header, rows, header[2:])


def returns_table(races: Sequence[Race]) -> Table:
    """How far the whole runs got, for each env that was run."""
    header = ["Env", "Seeds", "Score", "Peak", "Last tenth", "Env steps", "Minutes", "Version"]
    rows = []
    for race in races:
        cell = race.cell
        returns = [str(race.score), str(cell.peak()), str(cell.final())]
        length = [f"{cell.steps:,}", f"{cell.wall_time() / 60:.1f}"]
        rows.append([marked(cell.env), str(len(cell.runs)), *returns, *length, made_by(cell.runs)])
    return Table(header, rows, header[1:-1])


def draw(races: Sequence[Race], figure: Any) -> None:
    """Return against time, with each score as a level line."""
    looks = figures.styles(sorted({race.cell.variant for race in races}))
    panels = figures.draw_curves(figure, [race.cell for race in races], looks, x="seconds")
    for race in races:
        axes = panels[race.cell.env]
        axes.set_title(marked(race.cell.env))
        axes.axhline(race.score, color="0.3", linewidth=0.8, linestyle=":")
