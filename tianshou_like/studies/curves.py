"""The learning curves in run directories, finished or not, grouped by env and variant."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tianshou_like.core.errors import FileFormatError, UsageError, unknown
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.settings import differences
from tianshou_like.studies.identity import (
    UNNAMED,
    Identity,
    algorithm_name,
    changes,
    decisive,
    evaluated_task,
    identity_of,
    is_code_digest,
)
from tianshou_like.studies.text import count, label
from tianshou_like.training.logs import ENV_STEPS, UPDATES, Unit, read_json, read_log, unit_of_record

RETURN = "return_mean"
_TRAINING = "train/"  # before a column of progress.csv that eval.csv has too
_MOST_POINTS = 1000  # of a drawn curve, unless a single run has more evaluations
_LARGEST = 1e100  # a standard deviation squares it


@dataclass(frozen=True, eq=False)
class Run:
    """One run's curve: its evaluation returns, or another column of its logs.

    Args:
        path: Where it was read from.
        env: The env's name.
        variant: The algorithm's name, or the name that a sweep gave the run.
        seed: Its seed, if that is known.
        identity: All that made it.
        steps: The clock at each point, ascending.
        values: The value at each.
        seconds: The wall time of each, or None where that was not logged.
        finished: Whether it reached its budget, or stopped on purpose.
        unit: What its clock counts.
        versions: Those of the libraries, and our commit, where they are known.
        log: The name of the file that has the values.
    """

    path: Path
    env: str
    variant: str
    seed: int | None
    identity: Identity
    steps: np.ndarray
    values: np.ndarray
    seconds: np.ndarray | None = None
    finished: bool = True
    unit: Unit = ENV_STEPS
    versions: dict[str, str] = field(default_factory=dict)
    log: str = "eval.csv"


def find_runs(
    folders: Sequence[Path], *, metric: str = RETURN, timed: bool = False, same_code: bool = False
) -> tuple[list[Run], list[str]]:
    """Every run at any depth of `folders`, and a note on each that had to be left out.

    Args:
        folders: Where to look.
        metric: The column to read.
        timed: Leave out the runs that logged no wall times.
        same_code: Take no notice of differences in the user's own code.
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
            run = read_run(path, metric, same_code)
            if timed and run.seconds is None:
                raise UsageError(f"{path} has no wall times in a progress.csv; plot it over {run.unit.noun}s")
            runs.append(run)
        except (UsageError, OSError) as error:
            notes.append(f"Left out: {error}.".replace("?.", "?"))
    if not runs:
        raise UsageError(f"there is nothing to report. {notes[0]}")
    if len({run.log for run in runs}) > 1:  # evaluations and training episodes are never mixed
        left_out = [run.path for run in runs if run.log != "eval.csv"]
        notes += [f"Left out: {path} has {metric} only in progress.csv." for path in left_out]
        runs = [run for run in runs if run.log == "eval.csv"]
    if sum(run.env == UNNAMED for run in runs) > 1:
        notes.append("Older runs whose env was a Python object do not record it, and are taken to share one.")
    return _apart_by_task(runs), notes


def _apart_by_task(runs: list[Run]) -> list[Run]:
    """Runs whose scores cannot be compared get envs with different names, and so axes of their own."""
    online = {run.env for run in runs if run.unit is ENV_STEPS}
    tasks = [evaluated_task(run.identity) for run in runs]
    first: dict[str, dict[str, Any]] = {}
    differing: dict[str, set[str]] = defaultdict(set)
    for run, task in zip(runs, tasks):
        differing[run.env] |= differences(first.setdefault(run.env, task), task).keys()
    seen: dict[str, list[Any]] = {}
    renamed = []
    for run, task in zip(runs, tasks):
        env = label(run.env, {name: task[name] for name in differing[run.env]}, seen)
        renamed.append(
            replace(run, env=f"{env} (offline)" if run.unit is UPDATES and run.env in online else env)
        )
    return renamed


def run_directories(folder: Path) -> list[Path]:
    """The directories in or below `folder` that hold a run, or a sweep's attempt at one."""
    return [
        path
        for path in _walk(folder, set())
        if (path / "job.json").is_file()
        or ((path / "settings.json").is_file() and (path / "eval.csv").is_file())
    ]


def read_run(path: Path, metric: str = RETURN, same_code: bool = False) -> Run:
    """The run in the directory `path`. The other arguments are those of `find_runs`."""
    if not (path / "settings.json").exists():
        raise UsageError(f"{path} has not started, or failed at its start")
    record = read_json(path / "settings.json")
    if record.get("format") != "tianshou_like.run" or record.get("format_version") != 1:
        raise FileFormatError(f"{path / 'settings.json'} is a foreign file, or that of a newer release")
    job = read_json(path / "job.json") if (path / "job.json").exists() else {}
    unit = unit_of_record(record)
    try:
        identity = identity_of(record, same_code=same_code)
        variant = mask_secrets(str(job.get("variant") or algorithm_name(record)))
        seed = (record.get("train") or record["settings"]["policy"]).get("seed")
        seed = None if seed is None else int(seed)
        total = int(np.int64(identity[unit.budget]))
        versions = record.get("versions", {}) | ({"commit": record["commit"]} if record.get("commit") else {})
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        raise FileFormatError(f"{path / 'settings.json'} is damaged: {error!r}") from None
    steps, values = read_curve(path / "eval.csv", RETURN)
    target = identity.get("target_return")
    is_on_target = isinstance(target, int | float) and len(values) and float(values[-1]) >= target
    end = steps[-1] if len(steps) else 0
    logged = times = np.empty(0)
    if (path / "progress.csv").exists():
        logged, times = read_curve(path / "progress.csv", "wall_time")
    log = "eval.csv"
    if metric != RETURN:
        log, steps, values = _read_metric(path, metric, unit)
        end = max([end, *logged[-1:]])
    if not len(steps):
        raise UsageError(f"{path} has no evaluation")
    if max(steps[-1], np.abs(values).max()) > _LARGEST:
        raise FileFormatError(f"{path} has a {metric} or a step that is too large to average")
    seconds = np.interp(steps, [0, *logged], [0, *times]) if len(logged) else None
    has_stopped = is_on_target or record.get("stopped") is True or job.get("finished") is True
    if has_stopped and end < total:
        # It stopped on purpose, and its policy stays as it is for the rest of its budget.
        later = np.linspace(steps[-1], total, 21)[1:]
        steps, values, end = np.append(steps, later), np.pad(values, (0, len(later)), "edge"), total
        seconds = None if seconds is None else np.pad(seconds, (0, len(later)), "edge")
    env = mask_secrets(str(job.get("env_label") or identity["env"]))
    finished = bool(end >= total)
    return Run(path, env, variant, seed, identity, steps, values, seconds, finished, unit, versions, log)


def _read_metric(path: Path, metric: str, unit: Unit) -> tuple[str, np.ndarray, np.ndarray]:
    """Which log has a column, eval.csv or else progress.csv, and its clock and values where it has one."""
    known = []
    for file, prefix in (("eval.csv", ""), ("progress.csv", ""), ("progress.csv", _TRAINING)):
        rows = read_log(path / file) if (path / file).exists() else []
        known += [name for name in (rows[0] if rows else ()) if not prefix]
        column = metric.removeprefix(prefix)
        if points := {row[unit.column]: row[column] for row in rows if row.get(column) is not None}:
            for step, value in points.items():
                if isinstance(value, str) or not math.isfinite(value):
                    raise FileFormatError(
                        f"{path / file} has {column}={value!r:.40} at {unit.short} {step:,}"
                    )
            return file, np.array(list(points), float), np.array(list(points.values()), float)
    raise UsageError(f"{path}: {unknown('column', metric, set(known) - {metric})}")


def read_curve(path: Path, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The clock and `column` of a log."""
    rows = read_log(path, required=[column])
    steps = np.array([row.get(ENV_STEPS.column, row.get(UPDATES.column)) for row in rows], float)
    return steps, np.array([row[column] for row in rows], float)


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
        metric: The name of what their curves show.
    """

    env: str
    variant: str
    runs: tuple[Run, ...]
    unfinished: tuple[Run, ...] = ()
    metric: str = RETURN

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
        return grid, np.array([np.interp(grid, own, run.values) for own, run in zip(points, self.runs)])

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
            slopes = np.diff(run.values) / np.diff(run.steps)
            np.add.at(bends, np.searchsorted(grid, run.steps), np.diff(slopes, prepend=0, append=0))
        rises = np.cumsum(bends[:-2]) * np.diff(grid)
        heights = np.concatenate([[0], np.cumsum(rises)])
        first_highest = np.argmax(heights >= heights.max() - 1e-9 * np.ptp(heights))  # ties, within rounding
        step = grid[first_highest]
        return Score.of(np.array([np.interp(step, run.steps, run.values) for run in self.runs]))

    def final_returns(self) -> np.ndarray:
        """Each run's mean over its evaluations in the last tenth of the steps."""
        finals = []
        for run in self.runs:
            late = run.values[(run.steps > 0.9 * self.steps) & (run.steps <= self.steps)]
            finals.append(late.mean() if len(late) else np.interp(self.steps, run.steps, run.values))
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
    variants, notes = _variants(runs)
    seeds: dict[tuple[str, str], dict[object, Run]] = defaultdict(dict)
    for run, variant in sorted(zip(runs, variants), key=lambda pair: -pair[0].steps[-1]):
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


def _variants(runs: Sequence[Run]) -> tuple[list[str], list[str]]:
    """Each run's name, with whatever differs among runs of that name on one env; and notes on their code."""
    merged: dict[tuple[str, str], Identity] = {}
    differing: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        known = merged.setdefault((run.variant, run.env), run.identity)
        differing[run.variant] |= changes(known, run.identity).keys()
        merged[run.variant, run.env] = run.identity | known
    notes = [
        f"The runs of {variant} are kept apart, as the code of their {name.removesuffix('_digest')} differs. "
        "If that changed no result, pass same_code=True or --same-code."
        for variant, names in differing.items()
        for name in sorted(filter(is_code_digest, names))
    ]
    seen: dict[str, list[Any]] = {}
    shown = [{name: decisive(run.identity).get(name) for name in differing[run.variant]} for run in runs]
    return [label(run.variant, settings, seen) for run, settings in zip(runs, shown)], notes
