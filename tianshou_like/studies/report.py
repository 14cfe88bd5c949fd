"""`report`: tables and figures in files with fixed names, so that no user's text decides a path."""

import base64
import csv
import html
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError, check_choice, require
from tianshou_like.core.files import PathLike, replacing
from tianshou_like.studies import figures
from tianshou_like.studies.comparison import ENOUGH_SEEDS, TOO_FEW, Comparison, Duel, Estimate, compare
from tianshou_like.studies.curves import Cell, Score, find_runs, group
from tianshou_like.studies.text import check_path, count
from tianshou_like.training.logs import UPDATES

__all__ = ["Report", "report"]

_PAGE = "index.html"
_KINDS = ("png", "svg", "pdf")
# More than this cannot be read in one figure, and takes minutes to lay out.
_MOST_VARIANTS_DRAWN = 40
_MOST_ENVS_DRAWN = 60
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
class Returns:
    """How one variant did on one env: a row of a report's first table.

    Args:
        env: The env's name.
        variant: The variant's name.
        seeds: How many runs count.
        env_steps: The step at which they are scored, which offline is 0.
        finished: Whether they have finished.
        final_mean: The mean over the seeds of the return in the last tenth of the steps.
        final_std: Its sample standard deviation; None for one seed.
        peak_mean: The highest point of the mean curve.
        peak_std: The sample standard deviation there; None for one seed.
        wall_seconds: The mean time of one run; None where it was not logged.
        updates: Offline, the update at which they are scored; otherwise None.
    """

    env: str
    variant: str
    seeds: int
    env_steps: int
    finished: bool
    final_mean: float
    final_std: float | None
    peak_mean: float
    peak_std: float | None
    wall_seconds: float | None
    updates: int | None = None


@dataclass(frozen=True)
class Report:
    """What `report` found. It prints as Markdown, and a notebook shows it with its figures.

    Args:
        page: The HTML page, beside which lie the figures and the CSV files.
        returns: One row for each env and variant. `pandas.DataFrame` takes them as they are.
        aggregate: Each variant's interquartile mean across envs, the highest first, with its `value`,
            `interval` and `seeds`.
        improvements: Pairs of variants, with `first`, `second`, the `probability` that a run of the first
            beats one of the second, and a `verdict`.
        notes: What was left out, and what to be careful of.
        markdown: The notes and the tables.
        html: The same with the figures, as a part of a page.
    """

    page: Path
    returns: tuple[Returns, ...]
    aggregate: Mapping[str, Estimate]
    improvements: tuple[Duel, ...]
    notes: tuple[str, ...]
    markdown: str = field(repr=False)
    html: str = field(repr=False)

    def __str__(self) -> str:
        return self.markdown

    def _repr_html_(self) -> str:
        return self.html


@dataclass(frozen=True)
class Table:
    """Text under a header.

    Args:
        header: The columns' names.
        rows: One text for each column.
        numeric: The names of the columns to align right.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()

    def markdown(self) -> str:
        """With padded columns, so that it reads well in a terminal too."""
        lines = [[escape_markdown(text) for text in row] for row in [self.header, *self.rows]]
        widths = [max(3, *map(len, column)) for column in zip(*lines)]
        right = [name in self.numeric for name in self.header]
        lines.insert(1, ["-" * (width - 1) + (":" if flag else "-") for width, flag in zip(widths, right)])
        padded = [
            [t.rjust(w) if flag else t.ljust(w) for t, w, flag in zip(row, widths, right)] for row in lines
        ]
        return "\n".join(f"| {' | '.join(row)} |" for row in padded)

    def html(self) -> str:
        """As a table element, whose numeric cells have the class "n"."""
        marks = [' class="n"' if name in self.numeric else "" for name in self.header]

        def line(tag: str, row: Sequence[str]) -> str:
            return "".join(f"<{tag}{mark}>{html.escape(text)}</{tag}>" for text, mark in zip(row, marks))

        body = "\n".join(f"<tr>{line('td', row)}</tr>" for row in self.rows)
        return f"<table><thead><tr>{line('th', self.header)}</tr></thead>\n<tbody>{body}</tbody></table>"


def as_csv(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Numbers in full and None as an empty cell. Text that a spreadsheet would run gets a leading quote."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    for row in rows:
        writer.writerow(
            f"'{v}" if isinstance(v, str) and re.match(r"\s*[=+@-]|[\t\r]", v) else v for v in row
        )
    return text.getvalue()


def escape_markdown(text: str) -> str:
    """`text` on one line, without markup. An underscore inside a word is no markup, so it stays."""
    text = re.sub(r"[\x00-\x1f\x7f]", " ", text)
    text = re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return html.escape(text, quote=False)


def duration(seconds: float | None) -> str:
    """Such as "45 s", "3.2 min" or "1.5 h"; empty for None."""
    if seconds is None:
        return ""
    if seconds < 100:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@dataclass(frozen=True)
class _Section:
    name: str  # of its CSV file
    title: str
    text: str
    table: Table
    csv: str
    figure: Callable[[Any], object] | None = None
    figure_name: str = ""


def report(
    folders: PathLike | Sequence[PathLike], *, out: PathLike = "report", x: str = "steps", format: str = "png"
) -> Report:
    """Plot, tabulate and compare runs, and write one self-contained page on them.

    Args:
        folders: A run directory or a folder that holds some at any depth, or a list of those.
        out: The folder to write to.
        x: What the curves run over: "steps", which offline are updates, or "time".
        format: The figures' format: "png", "svg" or "pdf".
    """
    x = check_choice("x", x, ("steps", "time"))
    kind = check_choice("format", format, _KINDS)
    names = list(folders) if isinstance(folders, Iterable) and not isinstance(folders, str) else [folders]
    if not names:
        raise UsageError("folders is empty; give at least one folder of runs")
    paths = [check_path("each of folders", name) for name in names]
    out = check_path("out", out)
    require("matplotlib", "plot")
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file; a report needs a directory")

    runs, run_notes = find_runs(paths, timed=x == "time")
    cells, cell_notes = group(runs)
    comparison = compare(cells)
    drawn, figure_notes = _choose_drawn(cells)
    notes = run_notes + cell_notes + comparison.notes + figure_notes
    if few := sum(len(cell.runs) < ENOUGH_SEEDS for cell in cells):
        notes[:0] = [
            f"There are {TOO_FEW} variants apart in {few} of the {count(len(cells), 'row')} of returns: "
            f"with under {ENOUGH_SEEDS}, spreads and intervals are too narrow, and with one there are none."
        ]
    looks = figures.styles(sorted({cell.variant for cell in drawn}))
    rows = [_row(cell) for cell in cells]
    draw = partial(figures.draw_curves, cells=drawn, looks=looks, x="steps" if x == "steps" else "seconds")
    sections = [_returns(rows, draw)]
    if comparison.means:
        sections.append(_means(comparison, looks))
    if comparison.duels:
        sections.append(_duels(comparison))
    texts = _write(sections, notes, out, kind)
    return Report(out / _PAGE, tuple(rows), comparison.means, tuple(comparison.duels), tuple(notes), *texts)


def _write(sections: Sequence[_Section], notes: Sequence[str], out: Path, kind: str) -> tuple[str, str]:
    """Write a report's files, and return its Markdown and the content of its page."""
    files: dict[str, bytes] = {}
    page: list[str] = []
    markdown = ["# Training report"]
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
    files[_PAGE] = "\n".join([_HEAD, *page, "</html>\n"]).encode(errors="replace")
    files["tables.md"] = ("\n\n".join(markdown) + "\n").encode(errors="replace")

    # Delete the files of an earlier report that this one does not replace.
    for name in {"aggregate.csv", "improvement.csv", f"aggregate.{kind}"} - set(files):
        (out / name).unlink(missing_ok=True)
    for name, data in files.items():
        with replacing(out / name) as temporary:
            temporary.write_bytes(data)
    return files["tables.md"].decode(), "\n".join(page)


def _choose_drawn(cells: Sequence[Cell]) -> tuple[list[Cell], list[str]]:
    """The cells that the figures have room for, and a note on any that they have not."""
    notes = []
    envs = list(dict.fromkeys(cell.env for cell in cells))
    if len(envs) > _MOST_ENVS_DRAWN:
        notes.append(
            f"The curves show the first {_MOST_ENVS_DRAWN} of {len(envs):,} envs. The tables hold all."
        )
    drawn_envs = set(envs[:_MOST_ENVS_DRAWN])
    cells = [cell for cell in cells if cell.env in drawn_envs]

    # Each env's best variant comes first, then each env's second best, and so on.
    places: Counter[str] = Counter()
    ranked = []
    for cell in sorted(cells, key=lambda cell: -cell.final().mean):
        ranked.append((places[cell.env], cell.variant))
        places[cell.env] += 1
    variants = list(dict.fromkeys(variant for _, variant in sorted(ranked)))
    if len(variants) > _MOST_VARIANTS_DRAWN:
        notes.append(
            f"The figures show the best {_MOST_VARIANTS_DRAWN} of {len(variants):,} variants. "
            "The tables hold all."
        )
    drawn_variants = set(variants[:_MOST_VARIANTS_DRAWN])
    return [cell for cell in cells if cell.variant in drawn_variants], notes


def _row(cell: Cell) -> Returns:
    final = cell.final()
    peak = cell.peak()
    scores = (final.mean, final.std, peak.mean, peak.std, cell.wall_time())
    env_steps, updates = (0, cell.steps) if cell.unit is UPDATES else (cell.steps, None)
    return Returns(cell.env, cell.variant, len(cell.runs), env_steps, cell.finished, *scores, updates)


def _clock_of(row: Returns) -> str:
    """The field that says where `row` is scored."""
    return "env_steps" if row.updates is None else "updates"


def _returns(rows: Sequence[Returns], draw: Callable[[Any], object]) -> _Section:
    titles = {"env_steps": "Env steps", "updates": "Updates"}
    used = {_clock_of(row) for row in rows}
    clocks = [name for name in titles if name in used]
    header = ["Env", "Variant", "Seeds", *map(titles.__getitem__, clocks)]
    header += ["Final return", "Peak return", "Wall time"]
    columns = [column.name for column in fields(Returns) if column.name != "updates" or "updates" in used]
    shown = []
    for row in rows:
        mark = "" if row.finished else " (unfinished)"
        steps = [f"{getattr(row, name):,}{mark}" if name == _clock_of(row) else "" for name in clocks]
        final = str(Score(row.final_mean, row.final_std))
        peak = str(Score(row.peak_mean, row.peak_std))
        shown.append([row.env, row.variant, str(row.seeds), *steps, final, peak, duration(row.wall_seconds)])
    return _Section(
        "returns",
        "Returns",
        "Means over seeds, ± one standard deviation over seeds; no curve is smoothed. The final return is "
        "the mean over the last tenth of the run. The peak is the highest point of the mean curve, and "
        "flatters where seeds are few. The wall time is that of one run.",
        Table(header, shown, header[2:]),
        as_csv(columns, [[getattr(row, name) for name in columns] for row in rows]),
        draw,
        "curves",
    )


def _means(comparison: Comparison, looks: dict[str, Any]) -> _Section:
    header = ["Variant", "Interquartile mean", "95% interval", "Seeds", "Caution"]
    shown, exact = [], []
    for variant, mean in comparison.means.items():
        caution = TOO_FEW if mean.seeds < ENOUGH_SEEDS else ""
        shown.append([variant, *_shown(mean), caution])
        exact.append([variant, *_exact(mean), len(comparison.envs), caution])
    drawn = dict(list(comparison.means.items())[:_MOST_VARIANTS_DRAWN])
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
        partial(figures.draw_means, means=drawn, looks=figures.styles([*dict.fromkeys([*looks, *drawn])])),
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
