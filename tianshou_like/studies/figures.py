"""A report's figures. Variants differ in colour, dashes and marker, so they stay apart in grey print."""

import io
import itertools
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tianshou_like.core.errors import require
from tianshou_like.studies.comparison import ENOUGH_SEEDS, Estimate, interval_radius
from tianshou_like.studies.curves import RETURN, Cell

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette for colour-blind readers, less the yellow, which is faint on white.
_COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_DASHES = ["-", (0, (5, 1.5)), (0, (1.2, 1.2)), (0, (5, 1.2, 1.2, 1.2))]
_MARKERS = ["o", "s", "^", "D", "v"]  # 7, 4 and 5 share no factor, so 140 variants all look different
BANDS = {"std": "± one standard deviation", "ci": "the 95% confidence interval of that mean"}
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.9",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "legend.title_fontsize": 8,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "text.parse_math": False,  # a name may hold dollar signs
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "tianshou_like",  # the same data give the same file
}


def render(draw: Callable[["Figure"], object], kind: str) -> bytes:
    """A figure as a "png", "svg" or "pdf" file. It needs no screen, and leaves matplotlib's state alone.

    Args:
        draw: Fills an empty figure, as `draw_curves` and `draw_means` do.
        kind: The file format.
    """
    require("matplotlib", "plot")
    from matplotlib import style
    from matplotlib.figure import Figure

    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    with style.context(["default", _STYLE]), io.BytesIO() as file:
        figure = Figure(layout="constrained")
        draw(figure)
        figure.savefig(file, format=kind, dpi=200, metadata=undated, bbox_inches="tight")
        return file.getvalue()


def styles(variants: Sequence[str]) -> dict[str, dict[str, Any]]:
    """How each variant is drawn, as keywords of `plot`."""
    return {
        variant: {"color": _COLORS[i % 7], "linestyle": _DASHES[i % 4], "marker": _MARKERS[i % 5]}
        for i, variant in enumerate(variants)
    }


def draw_curves(
    figure: "Figure",
    cells: Sequence[Cell],
    looks: Mapping[str, dict[str, Any]],
    *,
    x: str = "steps",
    band: str = "std",
) -> dict[str, "Axes"]:
    """Draw each cell's mean with a band, in a panel for each env and metric. Return each env's first panel.

    Args:
        figure: An empty figure.
        cells: What to draw. The panels follow their order.
        looks: A result of `styles`.
        x: "steps" or "seconds".
        band: A key of `BANDS`.
    """
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter, MaxNLocator

    envs = list(dict.fromkeys(cell.env for cell in cells))
    variants = {cell.variant for cell in cells}
    shown = [variant for variant in looks if variant in variants]
    metrics = list(dict.fromkeys(cell.metric for cell in cells))
    columns = len(metrics) if len(metrics) > 1 else 2 if len(envs) == 4 else min(len(envs), 3)
    rows, width = math.ceil(len(envs) * len(metrics) / columns), max(4.5, 3.1 * columns)
    longest = max(len(line) for variant in shown for line in _wrapped(variant, 60).split("\n"))
    across = max(1, min(len(shown), int(width / (0.8 + 0.07 * longest))))
    figure.set_size_inches(width, 2.5 * rows + 0.4 + 0.2 * math.ceil(len(shown) / across))

    panels: dict[str, Axes] = {}
    for i, (env, metric) in enumerate(itertools.product(envs, metrics)):
        own = [cell for cell in cells if (cell.env, cell.metric) == (env, metric)]
        if not own:
            continue
        axes = figure.add_subplot(rows, columns, i + 1)
        panels.setdefault(env, axes)
        last = max(getattr(run, x)[-1] for cell in own for run in (*cell.runs, *cell.unfinished))
        unit, scale = ("h", 3600) if last > 10_000 else ("min", 60) if last > 300 else ("s", 1)
        for cell in own:
            offset = shown.index(cell.variant) / len(shown)
            _draw_cell(axes, cell, looks[cell.variant], x, 1 if x == "steps" else scale, offset, band)
        counted = f"{own[0].unit.noun}s".capitalize()
        axes.set(title=_wrapped(env, 36), xlabel=counted if x == "steps" else f"Wall time ({unit})")
        name = "Evaluation return" if metric == RETURN else _wrapped(metric, 30)
        axes.set(ylabel="" if i % columns and len(metrics) == 1 else name, xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        if x == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    handles = [Line2D([], [], **looks[variant]) for variant in shown]
    names = [_wrapped(variant, 60) for variant in shown]
    legend = figure.legend(handles, names, loc="outside lower center", ncols=across, handlelength=4)
    if any(len(cell.runs) > 1 for cell in cells):
        legend.set_title(f"Lines: the mean over seeds. Bands: {BANDS[band]}.")
    return panels


def draw_means(figure: "Figure", means: Mapping[str, Estimate], looks: Mapping[str, dict[str, Any]]) -> None:
    """Draw each variant's interquartile mean with its interval. A hollow mark rests on too few seeds."""
    figure.set_size_inches(6.2, 0.9 + 0.34 * len(means))
    axes = figure.add_subplot()
    for row, (variant, mean) in enumerate(means.items()):
        color = looks[variant]["color"]
        if mean.interval:
            axes.plot(mean.interval, [row, row], color=color, linewidth=7, alpha=0.35, solid_capstyle="butt")
        face = color if mean.seeds >= ENOUGH_SEEDS else "white"
        axes.plot(mean.value, row, marker=looks[variant]["marker"], color=color, mfc=face, markersize=6)
    axes.set_yticks(range(len(means)), [_wrapped(variant, 40) for variant in means])
    few = "\nHollow marks: too few seeds to tell" * any(mean.seeds < ENOUGH_SEEDS for mean in means.values())
    axes.set(xlim=(-0.02, 1.02), ylim=(len(means) - 0.5, -0.5))
    axes.set_xlabel(f"Interquartile mean of normalised scores, with 95% interval{few}")
    axes.grid(visible=False, axis="y")


def _draw_cell(
    axes: "Axes", cell: Cell, look: dict[str, Any], x: str, scale: float, offset: float, band: str
) -> None:
    grid, returns = cell.curves(x)
    grid, mean = grid / scale, returns.mean(axis=0)
    # About five markers, staggered so that those of curves that coincide can all be seen.
    marked = np.unique(np.searchsorted(grid, grid[0] + (np.arange(5) + offset) / 5 * (grid[-1] - grid[0])))
    axes.plot(grid, mean, **look, markevery=marked.tolist())
    if len(returns) > 1:
        radius = returns.std(axis=0, ddof=1) if band == "std" else interval_radius(returns)
        if len(grid) > 1:
            axes.fill_between(
                grid, mean - radius, mean + radius, color=look["color"], alpha=0.18, linewidth=0
            )
        else:
            axes.errorbar(grid, mean, radius, color=look["color"], linewidth=0.8)
    for run in cell.unfinished:
        thin: dict[str, Any] = {
            "marker": "." if len(run.values) == 1 else "",
            "linewidth": 0.6,
            "alpha": 0.7,
        }
        axes.plot(getattr(run, x) / scale, run.values, **(look | thin))


def _wrapped(name: str, width: int) -> str:
    # matplotlib hides a label that begins with an underscore, and no font has control characters.
    printable = "".join(c if c.isprintable() else " " for c in name)
    text = textwrap.fill(printable, width, break_on_hyphens=False, max_lines=8)
    return f" {text}" if text.startswith("_") else text
