"""Runs grouped by env and variant, and the curve and scores of each group."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tianshou_like.experiments.report.loading import Run
from tianshou_like.experiments.text import count, label
from tianshou_like.training.units import Unit

_MOST_POINTS = 1000  # of a drawn curve, unless a single run has more evaluations


@dataclass(frozen=True)
class Score:
    """A mean over seeds, with their sample standard deviation (None for one seed)."""

    mean: float
    std: float | None

    @classmethod
    def of(cls, values: np.ndarray) -> "Score":
        """The score of one value for each seed."""
        return cls(float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None)

    def __str__(self) -> str:
        size = abs(self.mean)
        digits = ".0f" if size >= 1000 else ".1f" if size >= 10 else ".2f" if size >= 1 else ".3g"
        return f"{self.mean:{digits}}" + ("" if self.std is None else f" ± {self.std:{digits}}")


@dataclass(frozen=True)
class Cell:
    """The seeds of one variant on one env.

    Args:
        env: The env's name.
        variant: The variant's name.
        runs: The runs that count: the finished ones, or all if none has finished.
        unfinished: The runs that do not count.
    """

    env: str
    variant: str
    runs: tuple[Run, ...]
    unfinished: tuple[Run, ...] = ()

    @property
    def finished(self) -> bool:
        """Whether the runs that count have finished."""
        return all(run.finished for run in self.runs)

    @property
    def unit(self) -> Unit:
        """What the clock of its runs counts. All the cells of an env have the same."""
        return self.runs[0].unit

    def curves(self, x: str = "steps") -> tuple[np.ndarray, np.ndarray]:
        """A grid over "steps" or "seconds", and the return of each run on it (runs, points).

        The grid holds the runs' evaluations over the range that all runs cover, thinned where the runs have
        a great many different ones. Between a run's own evaluations its return is interpolated linearly.
        """
        points = [getattr(run, x) for run in self.runs]
        grid = _shared_grid(points)
        most = max(_MOST_POINTS, *map(len, points))
        if len(grid) > most:
            grid = grid[np.linspace(0, len(grid) - 1, most).round().astype(int)]
        return grid, np.array([np.interp(grid, own, run.returns) for own, run in zip(points, self.runs)])

    @cached_property
    def steps(self) -> int:
        """The point of the clock that all its runs have reached."""
        return int(min(run.steps[-1] for run in self.runs))

    def peak(self) -> Score:
        """The highest point of the mean curve, which is not the mean of each seed's highest point."""
        grid = _shared_grid([run.steps for run in self.runs])
        # The sum of the curves bends only at evaluations. Adding up the bends finds its highest point
        # without interpolating every run at the steps of every other.
        bends = np.zeros(len(grid) + 1)
        for run in self.runs:
            slopes = np.diff(run.returns) / np.diff(run.steps)
            np.add.at(bends, np.searchsorted(grid, run.steps), np.diff(slopes, prepend=0, append=0))
        rises = np.cumsum(bends[:-2]) * np.diff(grid)
        heights = np.concatenate([[0], np.cumsum(rises)])
        first_highest = np.argmax(heights >= heights.max() - 1e-9 * np.ptp(heights))  # ties, within rounding
        step = grid[first_highest]
        return Score.of(np.array([np.interp(step, run.steps, run.returns) for run in self.runs]))

    def final_returns(self) -> np.ndarray:
        """Each run's mean over its evaluations in the last tenth of the steps."""
        finals = []
        for run in self.runs:
            late = run.returns[(run.steps > 0.9 * self.steps) & (run.steps <= self.steps)]
            finals.append(late.mean() if len(late) else np.interp(self.steps, run.steps, run.returns))
        return np.array(finals)

    def final(self) -> Score:
        """The mean over the last tenth of the steps."""
        return Score.of(self.final_returns())

    def wall_time(self) -> float | None:
        """The mean seconds that a run took to get to `steps`, if all logged it."""
        times = [
            np.interp(self.steps, run.steps, run.seconds) for run in self.runs if run.seconds is not None
        ]
        return float(np.mean(times)) if len(times) == len(self.runs) else None


def group(runs: Sequence[Run]) -> tuple[list[Cell], list[str]]:
    """The cells, by env and then variant, and notes on the runs that do not count in full."""
    notes = []
    seeds: dict[tuple[str, str], dict[object, Run]] = defaultdict(dict)
    for run, variant in sorted(zip(runs, _variants(runs)), key=lambda pair: -pair[0].steps[-1]):
        kept = seeds[run.env, variant].setdefault(run.path if run.seed is None else run.seed, run)
        if kept is not run:
            notes.append(f"Left out: {run.path} repeats the settings and the seed of {kept.path}.")
    cells = []
    for (env, variant), by_seed in sorted(seeds.items()):
        members = sorted(by_seed.values(), key=lambda run: run.seed or 0)  # the bootstrap draws by position
        finished = tuple(run for run in members if run.finished)
        others = tuple(run for run in members if not run.finished)
        cells.append(Cell(env, variant, finished, others) if finished else Cell(env, variant, others))
        if finished and others:
            notes.append(
                f"{variant} on {env}: {count(len(others), 'unfinished run')} drawn thin and not scored."
            )
        elif others:
            notes.append(
                f"{variant} on {env}: no run has finished, so it is scored at {cells[-1].unit.short} "
                f"{cells[-1].steps:,} and compared with no other."
            )
    return cells, notes


def _shared_grid(points: Sequence[np.ndarray]) -> np.ndarray:
    """All of the runs' points that lie in the range which every run covers."""
    end = min(own[-1] for own in points)
    start = min(max(own[0] for own in points), end)
    grid = np.unique(np.concatenate(points))
    return grid[(start <= grid) & (grid <= end)]


def _variants(runs: Sequence[Run]) -> list[str]:
    """Each run's name, with any setting in which runs of that name differ on one env."""
    first: dict[tuple[str, str, str], object] = {}
    differing: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        for name, value in run.decisive_settings().items():
            if first.setdefault((run.variant, run.env, name), value) != value:
                differing[run.variant].add(name)
    return [
        label(run.variant, {name: run.settings.get(name) for name in differing[run.variant]}) for run in runs
    ]
