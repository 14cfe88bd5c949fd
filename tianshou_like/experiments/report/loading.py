"""Reading run directories, whether their runs have finished or not."""

import csv
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.experiments.text import read_json, read_text, show

_UNNAMED = "unnamed env"
# Runs that differ only in these learn alike, and so are seeds of one variant.
_INCIDENTAL = {
    *("backend", "checkpoint_every", "device", "eval_episodes", "eval_every", "log_every", "progress"),
    *("cache_size", "seed", "start_method", "step_timeout", "threads", "workers"),
    *("log_info", "loggers", "tensorboard"),
}


@dataclass(frozen=True, eq=False)
class Run:
    """One run's evaluations.

    Args:
        path: Where it was read from.
        env: The env's name.
        variant: The algorithm's name, or the name that a sweep gave the run.
        seed: Its seed, if that is known.
        settings: What it was run with, `total_steps` included.
        steps: The env step of each evaluation, ascending.
        returns: The mean return of each.
        seconds: The wall time of each, or None where that was not logged.
        finished: Whether it reached `total_steps`.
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

    def decisive_settings(self) -> dict[str, Any]:
        """The settings that bear on what it learns."""
        return {name: value for name, value in self.settings.items() if name not in _INCIDENTAL}


def find_runs(folders: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """Every run at any depth of `folders`, and a note on each that had to be left out."""
    paths: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(
                f"{folder} is not a directory" if folder.exists() else f"{folder} does not exist"
            )
        found = [path for path in _walk(folder, set()) if _holds_run(path)]
        if not found:
            raise UsageError(
                f"{folder} holds no run: there is no settings.json with an eval.csv in or below it"
            )
        paths |= {path.resolve(): path for path in found}
    runs, notes = [], []
    for path in paths.values():
        try:
            runs.append(read_run(path))
        except (UsageError, OSError) as error:
            notes.append(f"Left out: {error}.")
    if not runs:
        raise UsageError(f"there is nothing to report. {notes[0]}")
    if sum(run.env == _UNNAMED for run in runs) > 1:
        notes.append("Runs whose env was a Python object do not record it, and are taken to share one env.")
    return runs, notes


def read_run(path: Path) -> Run:
    """The run in the directory `path`."""
    if not (path / "settings.json").exists():
        raise UsageError(f"{path} has not started, or failed at its start")
    record = read_json(path / "settings.json")
    if record.get("format") != "tianshou_like.run" or record.get("format_version") != 1:
        raise FileFormatError(f"{path / 'settings.json'} is a foreign file, or that of a newer release")
    try:
        env, variant, seed, settings = _describe(record)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise FileFormatError(f"{path / 'settings.json'} is damaged: {error!r}") from None
    if (path / "job.json").exists():
        variant = str(read_json(path / "job.json").get("variant", variant))
    steps, returns = read_curve(path / "eval.csv", "return_mean")
    if not len(steps):
        raise UsageError(f"{path} has no evaluation")
    seconds = None
    if (path / "progress.csv").exists():
        logged, times = read_curve(path / "progress.csv", "wall_time")
        seconds = np.interp(steps, [0, *logged], [0, *times]) if len(logged) else None
    total, target = settings["total_steps"], settings.get("target_return")
    if isinstance(target, int | float) and returns[-1] >= target and steps[-1] < total:
        # It stopped on purpose, and its policy stays as it is for the rest of its budget.
        later = np.linspace(steps[-1], total, 21)[1:]
        steps, returns = np.append(steps, later), np.pad(returns, (0, len(later)), "edge")
        seconds = None if seconds is None else np.pad(seconds, (0, len(later)), "edge")
    return Run(path, env, variant, seed, settings, steps, returns, seconds, bool(steps[-1] >= total))


def read_curve(path: Path, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The columns `env_step` and `column` of a log, also after a spreadsheet has saved it."""
    lines = read_text(path).split("\n")
    top = next((i for i, line in enumerate(lines) if "env_step" in line.lower() and line[0] != "#"), None)
    if top is None:
        raise FileFormatError(f"{path} has no header with the column env_step")
    delimiter = max(",;\t|", key=lines[top].count)

    def cells(line: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]

    points: dict[float, float] = {}
    try:
        header = [name.lower() for name in cells(lines[top])]
        for name in ("env_step", column):
            if header.count(name) != 1:
                raise FileFormatError(f"{path} must have one column {name}, and has {header.count(name)}")
        places = header.index("env_step"), header.index(column)
        for number, line in enumerate(lines[top + 1 :], top + 2):
            row = cells(line)
            # A run that is writing, or was killed, can leave half a line.
            torn = number == len(lines) and len(row) < len(header)
            if torn or not any(row) or line.startswith("#"):
                continue
            if len(row) <= max(places) or any(row[len(header) :]):
                raise FileFormatError(f"{path}, line {number}: {len(row)} cells under {len(header)} columns")
            step, value = (_number(row[i], delimiter, f"{path}, line {number}: {header[i]}") for i in places)
            if step < 0 or not step.is_integer() or points.setdefault(step, value) != value:
                raise FileFormatError(f"{path}, line {number}: env_step {step:g} is repeated, or is no count")
            if set(row[places[0]]) & set(".,") and "e" not in row[places[0]].lower() and step < 1000:
                raise FileFormatError(
                    f"{path}, line {number}: write env_step {row[places[0]]!r} as digits only"
                )
    except csv.Error as error:
        raise FileFormatError(f"{path} is damaged: {error}") from None
    steps = sorted(points)
    return np.array(steps), np.array([points[step] for step in steps])


def _number(text: str, delimiter: str, where: str) -> float:
    try:
        # Spreadsheets that separate cells with semicolons write decimal commas.
        value = float(text.replace(",", ".") if delimiter == ";" else text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise FileFormatError(f"{where} must be a plain finite number, got {text!r}")
    return value


def _describe(record: dict[str, Any]) -> tuple[str, str, int | None, dict[str, Any]]:
    """The env, the algorithm, the seed and the flat settings in a run's settings.json."""
    parts, recipe = record["settings"], record.get("train")
    algorithm = parts["policy"]["class"].removesuffix("Policy").lower() or "policy"
    if recipe:
        env, seed, settings = recipe["env"], recipe["seed"], recipe["settings"]
    else:  # composed by hand
        env, seed = _UNNAMED, parts["policy"].get("seed")
        settings = parts["buffer"] | parts["trainer"] | parts["policy"]
    seed = None if seed is None else int(seed)
    env = _UNNAMED if env == "<custom>" else show(env)
    return env, algorithm, seed, settings | {"total_steps": int(record["total_steps"])}


def _holds_run(path: Path) -> bool:
    return (path / "job.json").is_file() or all(
        (path / name).is_file() for name in ("settings.json", "eval.csv")
    )


def _walk(folder: Path, seen: set[Path]) -> list[Path]:
    """`folder` and all below it, through links too, as people gather runs by linking them."""
    if folder.resolve() in seen or not os.access(folder, os.R_OK | os.X_OK):
        return []
    seen.add(folder.resolve())
    children = [path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")]
    return [folder, *(path for child in children for path in _walk(child, seen))]
