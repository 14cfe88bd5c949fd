"""A report's files. Their names are fixed, so that no name of a user's decides where anything is written."""

import base64
import html
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError, check_choice, require
from tianshou_like.core.files import replacing
from tianshou_like.experiments.report import figures
from tianshou_like.experiments.report.cells import Cell, group
from tianshou_like.experiments.report.comparison import TOO_FEW, Comparison, compare
from tianshou_like.experiments.report.loading import find_runs
from tianshou_like.experiments.report.statistics import ENOUGH_SEEDS, Estimate
from tianshou_like.experiments.report.tables import Table, as_csv, duration, escape_markdown
from tianshou_like.experiments.text import count

PAGE = "index.html"
_KINDS = ("png", "svg", "pdf")
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Training report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% } div { overflow-x: auto } li { overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: left; border-bottom: 1px solid #ddd }
th { border-color: #222 } .n { text-align: right; white-space: nowrap }
ul { background: #fdf6e3; border-left: 4px solid #e69f00; padding: .6rem 1rem .6rem 2rem }
</style>
<h1>Training report</h1>"""


@dataclass(frozen=True)
class _Section:
    name: str  # of its CSV file
    title: str
    text: str
    table: Table
    csv: str
    figure: Callable[[Any], object] | None = None
    figure_name: str = ""


def write_report(folders: Sequence[Path], out: Path, *, x: str = "steps", kind: str = "png") -> str:
    """Write figures, tables and one self-contained page on some runs, and return the tables as Markdown.

    Args:
        folders: Run directories, or folders that hold some at any depth.
        out: The folder to write to.
        x: What the curves run over: "steps" or "time".
        kind: The figures' format: "png", "svg" or "pdf".
    """
    x, kind = check_choice("x", x, ("steps", "time")), check_choice("format", kind, _KINDS)
    require("matplotlib", "plot")
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file; a report needs a directory")
    runs, notes = find_runs(folders)
    for run in runs:
        if x == "time" and run.seconds is None:
            raise UsageError(f"{run.path} has no wall times in a progress.csv; plot it over env steps")
    cells, remarks = group(runs)
    comparison = compare(cells)
    notes = _on_seeds(cells) + notes + remarks + comparison.notes
    looks = figures.styles(sorted({cell.variant for cell in cells}))
    sections = [_returns(cells, looks, "steps" if x == "steps" else "seconds")]
    sections += [_means(comparison, looks)] if comparison.means else []
    sections += [_duels(comparison)] if comparison.duels else []

    files: dict[str, bytes] = {}
    page, markdown = [_HEAD], ["# Training report"]
    if notes:
        page.append("<ul>" + "".join(f"<li>{html.escape(note)}</li>" for note in notes) + "</ul>")
        markdown.append("\n".join(f"- {escape_markdown(note)}" for note in notes))
    for section in sections:
        page += [f"<h2>{section.title}</h2>", f"<p>{html.escape(section.text)}</p>"]
        if section.figure:
            drawn = {key: figures.render(section.figure, key) for key in {"svg", kind}}
            files[f"{section.figure_name}.{kind}"] = drawn[kind]
            source = f"data:image/svg+xml;base64,{base64.b64encode(drawn['svg']).decode()}"
            page.append(f'<p><img alt="A plot of the table below: {section.title}" src="{source}"></p>')
        page.append(f"<div>{section.table.html()}</div>")
        markdown += [f"## {section.title}", escape_markdown(section.text), section.table.markdown()]
        files[f"{section.name}.csv"] = section.csv.encode(errors="replace")
    files[PAGE] = "\n".join([*page, "</html>\n"]).encode(errors="replace")
    files["tables.md"] = ("\n\n".join(markdown) + "\n").encode(errors="replace")

    # What an earlier report wrote and this one does not would pass for part of this one.
    for name in {"aggregate.csv", "improvement.csv", f"aggregate.{kind}"} - set(files):
        (out / name).unlink(missing_ok=True)
    for name, data in files.items():
        with replacing(out / name) as temporary:
            temporary.write_bytes(data)
    return files["tables.md"].decode()


def _on_seeds(cells: Sequence[Cell]) -> list[str]:
    few = [cell for cell in cells if len(cell.runs) < ENOUGH_SEEDS]
    if not few:
        return []
    return [
        f"There are {TOO_FEW} variants apart in {len(few)} of the {count(len(cells), 'row')} of returns: "
        f"with under {ENOUGH_SEEDS}, spreads and intervals are too narrow, and with one there are none."
    ]


def _returns(cells: Sequence[Cell], looks: dict[str, Any], x: str) -> _Section:
    header = ["Env", "Variant", "Seeds", "Env steps", "Final return", "Peak return", "Wall time"]
    columns = ["env", "variant", "seeds", "env_steps", "finished", "final_mean", "final_std", "peak_mean"]
    shown, exact = [], []
    for cell in cells:
        final, peak, seconds = cell.final(), cell.peak(), cell.wall_time()
        steps = f"{cell.steps:,}" + ("" if cell.finished else " (unfinished)")
        shown.append(
            [cell.env, cell.variant, str(len(cell.runs)), steps, str(final), str(peak), duration(seconds)]
        )
        scores = [final.mean, final.std, peak.mean, peak.std, seconds]
        exact.append([cell.env, cell.variant, len(cell.runs), cell.steps, cell.finished, *scores])
    return _Section(
        "returns",
        "Returns",
        "Means over seeds, ± one standard deviation over seeds; no curve is smoothed. The final return is "
        "the mean over the last tenth of the steps. The peak is the highest point of the mean curve, and "
        "flatters where seeds are few. The wall time is that of one run.",
        Table(header, shown, header[2:]),
        as_csv([*columns, "peak_std", "wall_seconds"], exact),
        partial(figures.draw_curves, cells=cells, looks=looks, x=x),
        "curves",
    )


def _means(comparison: Comparison, looks: dict[str, Any]) -> _Section:
    header = ["Variant", "Interquartile mean", "95% interval", "Seeds", "Caution"]
    shown, exact = [], []
    for variant, mean in comparison.means.items():
        caution = TOO_FEW if mean.seeds < ENOUGH_SEEDS else ""
        shown.append([variant, *_shown(mean), caution])
        exact.append([variant, *_exact(mean), len(comparison.envs), caution])
    columns = len(header) if any(row[-1] for row in shown) else -1
    return _Section(
        "aggregate",
        "Across envs",
        f"The mean of the middle half of the final returns on {', '.join(comparison.envs)}. On each env, "
        "0 is the lowest and 1 the highest evaluation of any finished run here, so the figures compare only "
        "within this report. Intervals are from a bootstrap over the seeds of each env. Seeds are the fewest "
        "of any env.",
        Table(header[:columns], [row[:columns] for row in shown], header[1:4]),
        as_csv(["variant", "iqm", "low", "high", "seeds", "envs", "caution"], exact),
        partial(figures.draw_means, means=comparison.means, looks=looks),
        "aggregate",
    )


def _duels(comparison: Comparison) -> _Section:
    header = ["A", "B", "P(A beats B)", "95% interval", "Seeds", "Envs", "Verdict"]
    duels = comparison.duels
    shown = [[d.first, d.second, *_shown(d.probability), str(d.n_env), d.verdict] for d in duels]
    exact = [[d.first, d.second, *_exact(d.probability), d.n_env, d.verdict] for d in duels]
    return _Section(
        "improvement",
        "Probability of improvement",
        "The chance that a run of A has a higher final return than a run of B, on one of the envs that they "
        "share. A tie counts half. A is called better where the whole interval is above 0.5; that takes no "
        "account of how many pairs are compared, or of how large the difference is.",
        Table(header, shown, header[2:6]),
        as_csv(["a", "b", "probability", "low", "high", "seeds", "envs", "verdict"], exact),
    )


def _shown(estimate: Estimate) -> list[str]:
    interval = "{:.2f} to {:.2f}".format(*estimate.interval) if estimate.interval else "none"
    return [f"{estimate.value:.2f}", interval, str(estimate.seeds)]


def _exact(estimate: Estimate) -> list[object]:
    return [estimate.value, *(estimate.interval or (None, None)), estimate.seeds]
