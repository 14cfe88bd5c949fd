"""The tables and figures of the runs with the published settings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from tianshou_like.studies import figures
from tianshou_like.studies.curves import Cell, Run
from tianshou_like.studies.grid import read_sweep
from tianshou_like.studies.tables import Table, duration

from .lengths import random_steps
from .results import BENCHMARK, PROTOCOL, PUBLISHED, PUBLISHED_CURVES, made_by, marked, plain, published

# The env steps of each env and algorithm, in the order of the tables.
FULL = {(env, name): PROTOCOL["total_steps"] for env in PROTOCOL["envs"] for name in PROTOCOL["algorithms"]}
_JOBS = {(job.env, job.algorithm): job for job in read_sweep(BENCHMARK / "sweeps/table.toml")}
SHORT = {key: _JOBS[key].budget() for key in FULL if key in _JOBS}

_BELOW = "▼"
_LOOKS = figures.styles([name.upper() for name in PROTOCOL["algorithms"]])
_SCORES = ["Seeds", "Peak", "Tianshou's peak", "Last tenth"]
_QUOTED = {"spinning_up": "Spinning Up", "paper": "Paper"}


def headline(cells: Sequence[Cell], n_cell: int) -> str:
    """How many of `n_cell` cells have been run, and how they stand."""
    few = sum(len(cell.runs) < 3 for cell in cells)
    seeds = f"All {n_cell} cells have at least three seeds"
    if few or len(cells) < n_cell:
        seeds = (
            f"Of the {n_cell} cells, {len(cells) - few} have at least three seeds, {few} have fewer, and "
            f"{n_cell - len(cells)} have not been run"
        )
    return (
        f"**{seeds}.** {_BELOW} marks a peak below Tianshou's mean less one standard deviation, "
        f"which {sum(map(_is_below, cells))} of them have."
    )


def short_table(cells: Sequence[Cell]) -> Table:
    """A row for each env and off-policy algorithm."""
    numbers = ["Updates", *_SCORES]
    rows = [
        [marked(c.env), c.variant, f"{c.steps - random_steps(c):,}", *_scores(c), made_by(c.runs)]
        for c in cells
    ]
    return Table(["Env", "Algorithm", *numbers, "Version"], rows, numbers)


def full_table(cells: Sequence[Cell], headers: Mapping[Any, dict[str, Any]]) -> Table:
    """A row for each env of one algorithm. `headers` has that of each run's file, by its path."""
    sources = [source for source in _QUOTED if any(source in published(cell) for cell in cells)]
    quoted = [f"{_QUOTED[source]} ({PUBLISHED['versions'][source]})" for source in sources]
    numbers = [*_SCORES, *quoted, "CPU time"]
    rows = []
    for cell in cells:
        others = [published(cell).get(source, "") for source in sources]
        time = duration(fmean(headers[run.path]["cpu_seconds"] for run in cell.runs))
        rows.append([marked(cell.env), *_scores(cell), *others, time, made_by(cell.runs)])
    return Table(["Env", *numbers, "Version"], rows, numbers)


def _scores(cell: Cell) -> list[str]:
    peak = f"{_BELOW} {cell.peak()}" if _is_below(cell) else str(cell.peak())
    theirs = published(cell).get("tianshou")
    return [str(len(cell.runs)), peak, "{} ± {}".format(*theirs) if theirs else "", str(cell.final())]


def _is_below(cell: Cell) -> bool:
    mean, std = published(cell).get("tianshou", (-np.inf, 0))
    return round(cell.peak().mean, 1) < round(mean - std, 1)  # as the published figures are rounded


def game_table(games: Sequence[tuple[Run, dict[str, Any]]]) -> Table:
    """A row for each Atari run."""
    numbers = ["Seed", "Steps", "Last evaluation", "CPU time"]
    rows = []
    for run, facts in games:
        scores = [f"{run.steps[-1]:,.0f}", f"{run.values[-1]:.1f}", duration(facts["cpu_seconds"])]
        rows.append([run.variant, run.env, str(run.seed), *scores, made_by([run])])
    return Table(["Algorithm", "Env", *numbers, "Version"], rows, numbers)


def machines(headers: Sequence[dict[str, Any]]) -> Table:
    """The processors and the other libraries that the runs were made with."""
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for facts in headers:
        others = [f"{name} {one}" for name, one in facts["versions"].items() if name != "tianshou_like"]
        times[facts["cpu"], ", ".join(others)].append(facts["cpu_seconds"])
    rows = [[str(len(seconds)), duration(sum(seconds)), *key] for key, seconds in sorted(times.items())]
    return Table(["Runs", "CPU time", "Processor", "Libraries"], rows, ["Runs", "CPU time"])


def draw_full(cells: Sequence[Cell], figure: Any) -> None:
    """Our curves, with Tianshou's peaks at the right edge."""
    panels = figures.draw_curves(figure, cells, _LOOKS)
    for cell in cells:
        axes, edge = panels[cell.env], 1.06 * cell.steps
        axes.set(title=marked(cell.env), xlim=(0, edge))
        if theirs := published(cell).get("tianshou"):
            hollow: dict[str, Any] = _LOOKS[cell.variant] | {"markersize": 6, "fillstyle": "none"}
            axes.plot(edge, theirs[0], **hollow, clip_on=False)


def draw_short(cells: Sequence[Cell], figure: Any) -> None:
    """A panel for each cell, with our curve in front of Tianshou's. An env is a row."""
    envs = list(dict.fromkeys(cell.env for cell in cells))
    names = [name for name in _LOOKS if any(cell.variant == name for cell in cells)]
    figure.set_size_inches(3.1 * len(names), 1.4 * len(envs) + 0.7)
    panels = figure.subplots(len(envs), len(names), squeeze=False)
    for cell in cells:
        axes = panels[envs.index(cell.env), names.index(cell.variant)]
        theirs = PUBLISHED_CURVES[cell.variant.lower()][plain(cell.env)]
        updates = theirs["every"] * np.arange(1, len(theirs["mean"]) + 1)
        _draw_band(axes, updates, np.array(theirs["mean"]), np.array(theirs["std"]), "0.45")
        steps, returns = cell.curves()
        std = returns.std(axis=0, ddof=1) if len(returns) > 1 else 0
        _draw_band(axes, steps - random_steps(cell), returns.mean(axis=0), std, _LOOKS[cell.variant]["color"])
        axes.set(title=f"{cell.variant} on {marked(cell.env)}", xlim=(0, cell.steps - random_steps(cell)))
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(5, steps=[1, 2, 5]))
    for axes in panels[-1]:
        axes.set_xlabel("Updates")
    figure.supylabel("Evaluation return", size="medium")
    handles = [Patch(color=_LOOKS[name]["color"], label=f"Our {name}") for name in names]
    figure.legend(
        handles=[*handles, Patch(color="0.45", label="Tianshou, 10 seeds")],
        title=f"Lines: the mean over seeds. Bands: {figures.BANDS['std']}.",
        loc="outside lower center",
        ncols=len(names) + 1,
    )


def _draw_band(axes: Any, x: np.ndarray, mean: np.ndarray, radius: np.ndarray | float, color: str) -> None:
    axes.fill_between(x, mean - radius, mean + radius, color=color, alpha=0.2, linewidth=0)
    axes.plot(x, mean, color=color, linewidth=1.1)
