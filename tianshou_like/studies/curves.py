"""The learning curves in run directories, finished or not, grouped by env and variant."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tianshou_like.core.errors import FileFormatError, UsageError, check_count
from tianshou_like.core.settings import declared, differences
from tianshou_like.studies.text import count, label, show
from tianshou_like.training.logs import ENV_STEPS, UPDATES, Unit, read_log, read_text, unit_of_record

_UNNAMED = "unnamed env"
_MOST_POINTS = 1000  # of a drawn curve, unless a single run has more evaluations
_LARGEST = 1e100  # a standard deviation squares it


@dataclass(frozen=True, eq=False)
class Run:
    """One run's evaluations.

    Args:
        path: Where it was read from.
        env: The env's name.
        variant: The algorithm's name, or the name that a sweep gave the run.
        seed: Its seed, if that is known.
        settings: What it was run with, its budget included.
        steps: The clock at each evaluation, ascending.
        returns: The mean return of each.
        seconds: The wall time of each, or None where that was not logged.
        finished: Whether it reached its budget.
        unit: What its clock counts.
    """

    path: Path
    env: str
    variant: str
    seed: int | None
    settings: dict[str, Any]
    steps: np.ndarray
    returns: np.ndarray
    seconds: np.ndarray | None = None
    finished: bool = True
    unit: Unit = ENV_STEPS

    def decisive_settings(self) -> dict[str, Any]:
        """The settings that affect what it learns."""
        incidental, optional = _kinds_of_settings()
        settings = self.settings | {name: self.settings.get(name) or None for name in optional}
        return {name: value for name, value in settings.items() if name not in incidental}


@cache
def _kinds_of_settings() -> tuple[set[str], set[str]]:
    """The settings that do not affect learning, and those that are off unless a run records them."""
    # These import torch, which a report on runs that differ only in their seeds does without.
    from tianshou_like.experiments.settings import RunSettings, declarations
    from tianshou_like.policy import ALGORITHMS

    known = declarations(*ALGORITHMS.values())
    incidental = {name for name, one in known.items() if one.affects != "learning"}
    optional = {name for name, one in declared(RunSettings).items() if not one.default}
    return incidental, optional | {"callbacks", "encoder", "normalize_obs", "weight_decay", "wrappers"}


def find_runs(folders: Sequence[Path], *, timed: bool = False) -> tuple[list[Run], list[str]]:
    """Every run at any depth of `folders`, and a note on each that had to be left out.

    Args:
        folders: Where to look.
        timed: Leave out the runs that logged no wall times.
    """
    paths: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(
                f"{folder} is not a directory" if folder.exists() else f"{folder} does not exist"
            )
        found = run_directories(folder)
        if not found:
            raise UsageError(
                f"{folder} holds no run: there is no settings.json with an eval.csv in or below it"
            )
        paths |= {path.resolve(): path for path in found}
    runs, notes = [], []
    for path in paths.values():
        try:
            run = read_run(path)
            if timed and run.seconds is None:
                raise UsageError(f"{path} has no wall times in a progress.csv; plot it over {run.unit.noun}s")
            runs.append(run)
        except (UsageError, OSError) as error:
            notes.append(f"Left out: {error}.")
    if not runs:
        raise UsageError(f"there is nothing to report. {notes[0]}")
    if sum(run.env == _UNNAMED for run in runs) > 1:
        notes.append("Runs whose env was a Python object do not record it, and are taken to share one env.")
    return _apart_by_unit(runs), notes


def _apart_by_unit(runs: list[Run]) -> list[Run]:
    """Where an env has runs of both kinds, its offline runs get a name, and so axes, of their own."""
    online = {run.env for run in runs if run.unit is ENV_STEPS}
    return [
        replace(run, env=f"{run.env} (offline)") if run.unit is UPDATES and run.env in online else run
        for run in runs
    ]


def run_directories(folder: Path) -> list[Path]:
    """The directories in or below `folder` that hold a run, or a sweep's attempt at one."""
    return [
        path
        for path in _walk(folder, set())
        if (path / "job.json").is_file()
        or ((path / "settings.json").is_file() and (path / "eval.csv").is_file())
    ]


def read_run(path: Path) -> Run:
    """The run in the directory `path`."""
    if not (path / "settings.json").exists():
        raise UsageError(f"{path} has not started, or failed at its start")
    record = read_json(path / "settings.json")
    if record.get("format") != "tianshou_like.run" or record.get("format_version") != 1:
        raise FileFormatError(f"{path / 'settings.json'} is a foreign file, or that of a newer release")
    try:
        env, variant, seed, settings = _describe(record)
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        raise FileFormatError(f"{path / 'settings.json'} is damaged: {error!r}") from None
    if (path / "job.json").exists():
        job = read_json(path / "job.json")
        variant = str(job.get("variant", variant))
        env = str(job.get("env_label") or env)
    steps, returns = read_curve(path / "eval.csv", "return_mean")
    if not len(steps):
        raise UsageError(f"{path} has no evaluation")
    if max(steps[-1], np.abs(returns).max()) > _LARGEST:
        raise FileFormatError(f"{path / 'eval.csv'} holds a number that is too large to average")
    seconds = None
    if (path / "progress.csv").exists():
        logged, times = read_curve(path / "progress.csv", "wall_time")
        seconds = np.interp(steps, [0, *logged], [0, *times]) if len(logged) else None
    unit = unit_of_record(record)
    total, target = settings[unit.budget], settings.get("target_return")
    if isinstance(target, int | float) and float(returns[-1]) >= target and steps[-1] < total:
        # It stopped on purpose, and its policy stays as it is for the rest of its budget.
        later = np.linspace(steps[-1], total, 21)[1:]
        steps, returns = np.append(steps, later), np.pad(returns, (0, len(later)), "edge")
        seconds = None if seconds is None else np.pad(seconds, (0, len(later)), "edge")
    return Run(path, env, variant, seed, settings, steps, returns, seconds, bool(steps[-1] >= total), unit)


def read_curve(path: Path, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The clock and `column` of a log."""
    rows = read_log(path, required=[column])
    steps = np.array([row.get(ENV_STEPS.column, row.get(UPDATES.column)) for row in rows], float)
    return steps, np.array([row[column] for row in rows], float)


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    text = read_text(path)
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is damaged: {error}") from None
    if not isinstance(record, dict):
        raise FileFormatError(f"{path} is damaged: it holds no JSON object")
    return record


def _describe(record: dict[str, Any]) -> tuple[str, str, int | None, dict[str, Any]]:
    """The env, the algorithm, the seed and the flat settings in a run's settings.json."""
    parts, recipe = record["settings"], record.get("train")
    algorithm = parts["policy"]["class"].removesuffix("Policy").lower() or "policy"
    if recipe:
        env, seed = recipe["env"], recipe["seed"]
        # Two classes may share a name.
        settings = recipe["settings"] | {"algorithm": recipe.get("algorithm", algorithm)}
    else:  # composed by hand
        env, seed = _UNNAMED, parts["policy"].get("seed")
        settings = parts["buffer"] | parts["trainer"] | parts["policy"]
    seed = None if seed is None else int(seed)
    env = env or settings.get("test_env")
    env = _UNNAMED if env == "<custom>" else show(env)
    if "dataset" in record:  # its folder does not matter, and its contents do
        name = os.path.basename(settings.get("dataset", "<custom>")).replace("<custom>", "buffer")
        settings = settings | {"dataset": f"{name}@{record['dataset']['checksum'][:8]}"}
    budget = unit_of_record(record).budget
    total = check_count(budget, record[budget], 0)
    if total >= 2**63:
        raise ValueError(f"{budget} is too large")
    return env, algorithm, seed, settings | {budget: total}


def _walk(folder: Path, seen: set[Path]) -> list[Path]:
    """`folder` and all below it, through links too, as people gather runs by linking them."""
    if folder.resolve() in seen or not os.access(folder, os.R_OK | os.X_OK):
        return []
    seen.add(folder.resolve())
    children = [path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")]
    return [folder, *(path for child in children for path in _walk(child, seen))]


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
    by_name: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in runs:
        by_name[run.variant, run.env].append(run)
    differing: dict[str, set[str]] = defaultdict(set)
    for (variant, _), own in by_name.items():
        if all(run.settings == own[0].settings for run in own):
            continue
        seen: dict[str, Any] = {}
        for settings in map(Run.decisive_settings, own):
            differing[variant] |= differences(seen, settings).keys()
            seen = settings | seen
    return [
        label(run.variant, {name: run.settings.get(name) for name in differing[run.variant]}) for run in runs
    ]
