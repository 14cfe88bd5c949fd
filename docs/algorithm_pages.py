"""Fill in the algorithms' pages from their declarations and from benchmark/results.

Run `python -m docs.algorithm_pages` in the repository's root; with names, it writes only those pages. The
text under a line `<!-- settings -->` or `<!-- curves -->` is replaced, as far as the `<!-- end -->` that
this adds.
"""

import argparse
import functools
import re
from collections import defaultdict
from pathlib import Path

from benchmark.publishing.lengths import trained, with_longer_runs
from benchmark.publishing.pictures import small_png
from tianshou_like import Policy, Schedule, TrainingDefaults, UsageError
from tianshou_like.core.other_names import NAMES
from tianshou_like.learning.settings import declared, is_network
from tianshou_like.policy import ALGORITHMS
from tianshou_like.studies import figures
from tianshou_like.studies.baselines import read_result
from tianshou_like.studies.curves import Cell
from tianshou_like.studies.identity import changes
from tianshou_like.studies.tables import Table

DOCS = Path(__file__).resolve().parent
OVERVIEW = DOCS / "algorithms.md"
MIGRATING = DOCS / "migrating.md"
RESULTS = DOCS.parent / "benchmark/results"
END = "<!-- end -->"
MOST_PANELS = 3


def page_path(name):
    return DOCS / "algorithms" / f"{name}.md"


def current_overview():
    """The text of algorithms.md, with the settings that every policy has."""
    return filled(_read(OVERVIEW), "settings", settings_table(declared(Policy)))


def current_migrating():
    """The text of migrating.md, with the names that the errors translate."""
    rows = ["| There | Here | Difference |", "|---|---|---|"]
    for row in NAMES:
        theirs = f"`{row.theirs}`" + (f" ({row.only_in})" if row.only_in else "")
        ours = ", ".join(f"`{name}`" for name in row.ours.split(", ") if name)
        difference = row.difference[:1].upper() + row.difference[1:].replace("*", r"\*")
        rows.append(f"| {theirs} | {ours or 'None'} | {difference} |")
    return filled(_read(MIGRATING), "names", "\n".join(rows))


def current_page(name):
    """The text of an algorithm's page, with its settings and its scores."""
    text = filled(_read(page_path(name)), "settings", settings_section(name))
    return filled(text, "curves", curves_section(name, read_cells(RESULTS / name)))


def filled(text, marker, block):
    """`text` with `block` under the line `<!-- marker -->`, in place of what was written there before."""
    opening = f"<!-- {marker} -->"
    earlier = rf"(?:(?!<!--).)*{END}"
    text, found = re.subn(
        rf"^{opening}(?:{earlier})?", lambda _: f"{opening}\n\n{block}\n\n{END}", text, flags=re.M | re.S
    )
    if found != 1:
        raise UsageError(f"the page {text.splitlines()[0]!r} needs the line {opening} once, and has {found}")
    return text


def settings_section(name):
    """The settings that an algorithm adds or changes, and what the trainer does with it by default."""
    cls, shared = ALGORITHMS[name], declared(Policy)
    own = {key: one for key, one in declared(cls).items() if key not in shared}
    changed = {
        key: declared(cls)[key] for key in shared if _row(key, declared(cls)[key]) != _row(key, shared[key])
    }
    networks_last = sorted((own | changed).items(), key=lambda item: is_network(item[1]))
    usual = vars(TrainingDefaults())
    trainer = [f"`{key}={value}`" for key, value in vars(cls.defaults).items() if value != usual[key]]
    sentences = [
        f"`{cls.__name__}` adds these to [the settings of every policy](../algorithms.md#every-policy).",
        "A setting marked ↘ also takes a schedule. One marked † is fixed once the policy is built.",
        *([f"The trainer's defaults are {', '.join(trainer)}."] if trainer else []),
        f"[The presets](../../tianshou_like/experiments/presets/{name}.toml) change some.",
    ]
    return "\n".join([*sentences, "", settings_table(dict(networks_last))])


def settings_table(settings):
    rows = [_row(name, one) for name, one in settings.items()]
    return "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows])


def read_cells(folder):
    """The runs in `folder` in cells of seeds, with the longest first. A cell's variant names any dataset."""
    groups = defaultdict(list)
    for path in sorted(folder.glob("*.csv")):
        run, facts = read_result(path)
        dataset = facts.get("dataset") or run.identity.get("dataset") or ""
        groups[-facts[run.unit.budget], run.env, dataset].append(run)
    for first, *others in groups.values():
        for run in others:
            if changes(run.identity, first.identity):
                raise UsageError(
                    f"{run.path} and {first.path} differ in their settings; remove the stale one"
                )
    if len({run.unit for runs in groups.values() for run in runs}) > 1:
        raise UsageError(f"{folder} mixes curves over env steps with curves over updates")
    cells = [Cell(env, dataset, tuple(runs)) for (_, env, dataset), runs in sorted(groups.items())]
    return with_longer_runs(cells)


def curves_section(name, cells):
    """The plot, and a row of scores for each cell."""
    if not cells:
        return "No run has been recorded."
    counted = f"{cells[0].unit.noun}s"
    datasets = ["Dataset"] if any(cell.variant for cell in cells) else []
    scores = [counted.capitalize(), "Seeds", "Peak", "Last tenth"]
    rows = [
        [
            cell.env,
            *([cell.variant] if datasets else []),
            *(f"{cell.steps:,}", str(len(cell.runs)), str(trained(cell).peak()), str(cell.final())),
        ]
        for cell in cells
    ]
    blocks = [
        f"![Evaluation returns over {counted}]({name}.png)",
        Table(["Env", *datasets, *scores], rows, scores).markdown(),
        "Lines and scores are means over seeds, with one standard deviation. "
        "The peak is the highest point of the mean curve.\n"
        f"Each file in `benchmark/results/{name}/` gives its run's settings, commit and processor.",
    ]
    return "\n\n".join(blocks)


def draw(cells, figure):
    """A panel for each of the first few envs, with the longest runs on each dataset."""
    envs = list(dict.fromkeys(cell.env for cell in cells))[:MOST_PANELS]
    longest = {}
    for cell in cells:
        if cell.env in envs:
            longest.setdefault((cell.env, cell.variant), cell)
    looks = figures.styles(list(dict.fromkeys(variant for _, variant in longest)))
    figures.draw_curves(figure, list(longest.values()), looks)
    if not any(looks):  # there is no dataset to name
        figure.legends.clear()
        figure.set_figheight(2.4)


def _row(name, one):
    marks = "&nbsp;↘" * (Schedule in one.kinds) + "&nbsp;†" * one.fixed
    meaning = one.meaning.replace("|", "&#124;")
    return f"| `{name}`{marks} | {_code(one.default)} | {meaning} |"


def _code(value):
    if isinstance(value, Schedule):
        return f"`Schedule({value.start:g}, {value.end:g}, {value.horizon})`"
    return f'`"{value}"`' if isinstance(value, str) else f"`{value}`"


def _read(path):
    return path.read_text(encoding="utf-8")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ALGORITHMS))
    names = parser.parse_args(argv).names
    for name in names:
        if name not in ALGORITHMS or not page_path(name).exists():
            parser.error(f"{name} needs a line in core/catalog.py, and the page {page_path(name)}")
    OVERVIEW.write_text(current_overview(), encoding="utf-8")
    MIGRATING.write_text(current_migrating(), encoding="utf-8")
    for name in names:
        page_path(name).write_text(current_page(name), encoding="utf-8")
        plot = page_path(name).with_suffix(".png")
        if cells := read_cells(RESULTS / name):
            plot.write_bytes(small_png(functools.partial(draw, cells)))
        else:
            plot.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
