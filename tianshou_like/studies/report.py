"""`report`: tables and figures in files with fixed names, so that no user's text decides a path."""

import base64
import html
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError, check_choice, check_flag, require, unknown
from tianshou_like.core.files import PathLike, replacing
from tianshou_like.studies import figures
from tianshou_like.studies.baselines import baseline_cells
from tianshou_like.studies.comparison import ENOUGH_SEEDS, TOO_FEW, Comparison, Duel, Estimate, compare
from tianshou_like.studies.curves import RETURN, Cell, Score, find_runs, group
from tianshou_like.studies.tables import Table, as_csv, duration, escape_markdown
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
        metric: The column that the scores are of.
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
    metric: str = RETURN


@dataclass(frozen=True)
class Report:
    """What `report` found. It prints as Markdown, and a notebook shows it with its figures.

    Args:
        page: The HTML page, beside which lie the figures and the CSV files.
        returns: One row for each env, variant and metric. `pandas.DataFrame` takes them as they are.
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
class _Section:
    name: str  # of its CSV file
    title: str
    text: str
    table: Table
    csv: str
    figure: Callable[[Any], object] | None = None
    figure_name: str = ""


def report(
    folders: PathLike | Sequence[PathLike],
    *,
    out: PathLike = "report",
    x: str = "steps",
    format: str = "png",
    baselines: str | Sequence[str] = (),
    metric: str | Sequence[str] = RETURN,
    labels: Mapping[str, str] | Sequence[str] = (),
    band: str = "std",
    same_code: bool = False,
) -> Report:
    """Plot, tabulate and compare runs, and write one self-contained page on them.

    Args:
        folders: A run directory or a folder that holds some at any depth, or a list of those.
        out: The folder to write to.
        x: What the curves run over: "steps", which offline are updates, or "time".
        format: The figures' format: "png", "svg" or "pdf".
        baselines: Algorithms whose benchmark runs are added, on the envs and within the steps of yours.
        metric: A column of eval.csv or else of progress.csv, or a list of them. "train/" before a name takes
            it from progress.csv. Variants are compared by the return, or without that by the first.
        labels: What to call variants, envs and metrics: a dict, or a list of texts such as "sac=SAC".
        band: What is shaded around a mean: "std" for a standard deviation, "ci" for its 95% interval.
        same_code: Take runs whose own code differs, or has wrappers that a baseline lacks, for the same.
    """
    band = check_choice("band", band, figures.BANDS)
    same_code = check_flag("same_code", same_code)
    baselines, metrics = _listed(baselines), _listed(metric) or [RETURN]
    metrics = list(dict.fromkeys([RETURN] * (bool(baselines) or RETURN in metrics) + metrics))
    if baselines and x == "time":
        raise UsageError("the baselines ran on other machines, so they can only be plotted over steps")
    x = check_choice("x", x, ("steps", "time"))
    kind = check_choice("format", format, _KINDS)
    paths = [check_path("each of folders", name) for name in _listed(folders)]
    if not paths:
        raise UsageError("folders is empty; give at least one folder of runs")
    out = check_path("out", out)
    require("matplotlib", "plot")
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file; a report needs a directory")

    cells, notes = _read_cells(paths, metrics, timed=x == "time", same_code=same_code)
    theirs, baseline_notes = baseline_cells(baselines, [c for c in cells if c.metric == RETURN], same_code)
    names = _new_names(labels, cells + theirs)
    all_cells = [
        replace(cell, env=names[cell.env], variant=names[cell.variant])
        for cell in sorted(cells + theirs, key=lambda cell: cell.env)
    ]
    cells = [cell for cell in all_cells if cell.metric == metrics[0]]
    comparison = compare(cells)
    drawn, figure_notes = _choose_drawn(cells)
    notes += baseline_notes + _on_versions(cells) + comparison.notes + figure_notes
    if few := sum(len(cell.runs) < ENOUGH_SEEDS for cell in cells):
        notes[:0] = [
            f"There are {TOO_FEW} variants apart in {few} of the {count(len(cells), 'row')} of returns: "
            f"with under {ENOUGH_SEEDS}, spreads and intervals are too narrow, and with one there are none."
        ]
    looks = figures.styles(sorted({cell.variant for cell in drawn}))
    rows = [_row(cell) for cell in all_cells]
    shown = {(cell.env, cell.variant) for cell in drawn}
    drawn = [replace(c, metric=names[c.metric]) for c in all_cells if (c.env, c.variant) in shown]
    clock = "steps" if x == "steps" else "seconds"
    sections = [
        _returns(rows, names, partial(figures.draw_curves, cells=drawn, looks=looks, x=clock, band=band))
    ]
    if comparison.means:
        sections.append(_means(comparison, looks))
    if comparison.duels:
        sections.append(_duels(comparison))
    texts = _write(sections, notes, out, kind)
    return Report(out / _PAGE, tuple(rows), comparison.means, tuple(comparison.duels), tuple(notes), *texts)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _read_cells(paths: list[Path], metrics: list[str], **options: bool) -> tuple[list[Cell], list[str]]:
    """The cells of each metric in turn, and notes. The first metric decides which runs there are."""
    for metric in metrics:
        if not isinstance(metric, str):
            raise UsageError(f"a metric is the name of a column, got {metric!r:.80}")
    runs, notes = find_runs(paths, metric=metrics[0], **options)
    first, cell_notes = group(runs)
    cells = [replace(cell, metric=metrics[0]) for cell in first]
    for metric in metrics[1:]:
        found = {run.path: run for run in find_runs(paths, metric=metric, **options)[0]}
        for cell in first:
            if own := tuple(found[run.path] for run in cell.runs if run.path in found):
                cells.append(Cell(cell.env, cell.variant, own, metric=metric))
            if missing := len(cell.runs) - len(own):
                notes.append(
                    f"{cell.variant} on {cell.env}: {metric} is missing from {count(missing, 'run')}."
                )
    return cells, notes + cell_notes


def _new_names(labels: Mapping[str, str] | Sequence[str], cells: Sequence[Cell]) -> dict[str, str]:
    """What to show for the name of each env, variant and metric."""
    names = {name: name for cell in cells for name in (cell.variant, cell.env, cell.metric)}
    pairs = (
        [f"{old}={new}" for old, new in labels.items()] if isinstance(labels, Mapping) else _listed(labels)
    )
    for pair in map(str, pairs):
        # Both sides may have an "=" of their own.
        old = max((name for name in names if pair.startswith(f"{name}=")), key=len, default=None)
        if old is None:
            raise UsageError(
                f"a label is NAME=LABEL; {unknown('name', pair.rpartition('=')[0] or pair, names)}"
            )
        names[old] = pair.removeprefix(f"{old}=")
    for name, uses in Counter(names.values()).items():
        if uses > 1:
            raise UsageError(f"the label {name!r} stands for two names, which must stay apart")
    return names


def _on_versions(cells: Sequence[Cell]) -> list[str]:
    found = Counter(
        name for name, _ in {(k, str(v)) for c in cells for run in c.runs for k, v in run.versions.items()}
    )
    names = ", ".join(sorted(name for name, n_value in found.items() if n_value > 1))
    return [f"The runs were made with different versions of the libraries: {names}."] * bool(names)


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
    latex = [f"% {section.title}\n{section.table.latex()}\n" for section in sections]
    files["tables.tex"] = "\n".join(latex).encode(errors="replace")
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
    return Returns(
        cell.env, cell.variant, len(cell.runs), env_steps, cell.finished, *scores, updates, cell.metric
    )


def _clock_of(row: Returns) -> str:
    """The field that says where `row` is scored."""
    return "env_steps" if row.updates is None else "updates"


def _returns(rows: Sequence[Returns], names: Mapping[str, str], draw: Callable[[Any], object]) -> _Section:
    titles = {"env_steps": "Env steps", "updates": "Updates"}
    used = {_clock_of(row) for row in rows}
    clocks = [name for name in titles if name in used]
    has_metrics = any(row.metric != RETURN for row in rows)
    texts = ["Env", "Variant", *["Metric"] * has_metrics]
    scores = ["Final", "Peak"] if has_metrics else ["Final return", "Peak return"]
    numbers = ["Seeds", *map(titles.__getitem__, clocks), *scores, "Wall time"]
    needed = {"updates": "updates" in used, "metric": has_metrics}
    columns = [column.name for column in fields(Returns) if needed.get(column.name, True)]
    shown = []
    for row in rows:
        mark = "" if row.finished else " (unfinished)"
        steps = [f"{getattr(row, name):,}{mark}" if name == _clock_of(row) else "" for name in clocks]
        final = str(Score(row.final_mean, row.final_std))
        peak = str(Score(row.peak_mean, row.peak_std))
        what = [row.env, row.variant, names[row.metric]][: len(texts)]
        shown.append([*what, str(row.seeds), *steps, final, peak, duration(row.wall_seconds)])
    return _Section(
        "returns",
        "Returns",
        "Means over seeds, ± one standard deviation over seeds; no curve is smoothed. The final score is "
        "the mean over the last tenth of the run. The peak is the highest point of the mean curve, and "
        "flatters where seeds are few. The wall time is that of one run.",
        Table(texts + numbers, shown, numbers),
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
        f"The mean of the middle half of the final scores on {', '.join(comparison.envs)}. On each env, "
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
        "The chance that a run of A has a higher final score than a run of B, on one of the envs that they "
        "share. A tie counts half. A wins where the whole interval is above 0.5; that takes no "
        "account of how many pairs are compared, or of how large the difference is.",
        Table(header, shown, header[2:6]),
        as_csv(["a", "b", "probability", "low", "high", "seeds", "envs", "verdict"], exact),
    )


def _shown(estimate: Estimate) -> list[str]:
    interval = "{:.2f} to {:.2f}".format(*estimate.interval) if estimate.interval else "none"
    return [f"{estimate.value:.2f}", interval, str(estimate.seeds)]


def _exact(estimate: Estimate) -> list[object]:
    return [estimate.value, *(estimate.interval or (None, None)), estimate.seeds]
