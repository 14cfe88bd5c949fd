"""Regenerate the figures and tables of docs/benchmark.md from the curves in results/ and published.toml."""

import argparse
import io
import json
import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import replacing, write_text
from tianshou_like.experiments.report import figures
from tianshou_like.experiments.report.cells import Cell, Score
from tianshou_like.experiments.report.loading import Run, read_curve
from tianshou_like.experiments.report.tables import Table, duration
from tianshou_like.experiments.text import count, read_text
from tianshou_like.training.units import ENV_STEPS, unit_of_record

HERE = Path(__file__).resolve().parent
BEGIN, END = "<!-- benchmark/publish.py writes from here -->", "<!-- to here -->"
PUBLISHED = tomllib.loads(read_text(HERE / "published.toml"))
PROTOCOL = tomllib.loads(read_text(HERE / "sweeps/protocol.toml"))
ATARI = "atari"  # the folder of results/ that is no part of the MuJoCo protocol
CHANGED = ("Ant-v4", "Humanoid-v4")  # since the version that the published figures are from
_FACTS = {
    **{"algorithm": str, "env": str, "seed": int, "commit": str, "cpu": str},
    **{"cpu_seconds": float, "wall_seconds": float, "versions": dict, "settings": dict},
}
_NOT_CHOSEN = ("total_steps", "target_entropy")  # these follow from the cell and from the env


@dataclass(frozen=True)
class Entry:
    """Our runs of one algorithm on one env for one number of steps, and the header of each one's file."""

    cell: Cell
    facts: list[dict[str, Any]]

    @property
    def reference(self) -> Score | None:
        """Tianshou's peak within the same number of steps."""
        found = published(self.cell.variant.lower(), self.cell.env, self.cell.steps).get("tianshou")
        return None if found is None else Score(*found)


def main(argv: Sequence[str] | None = None) -> int:
    """Rewrite the generated part of the page, and the figures beside it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "results", metavar="DIR")
    parser.add_argument("--page", type=Path, default=HERE.parent / "docs/benchmark.md", metavar="FILE")
    args = parser.parse_args(argv)
    before, _, rest = read_text(args.page).partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise UsageError(f"{args.page} lacks the lines {BEGIN} and {END}")
    entries = read_entries(args.results)

    blocks, images = [headline(entries)], {}
    for steps in sorted({entry.cell.steps for entry in entries}, reverse=True):
        name = f"{args.page.stem}-{steps}.png"
        images[name] = figures.render(partial(draw, [e for e in entries if e.cell.steps == steps]), "png")
        blocks.append(f"![Evaluation returns over {steps:,} env steps]({name})")
    if entries:
        blocks.append(
            "Lines are means over seeds, unsmoothed, and bands are one standard deviation. The hollow mark "
            "at a panel's right edge is Tianshou's peak for the algorithm with that mark."
        )
    for algorithm in PROTOCOL["algorithms"]:
        blocks += [f"### {algorithm.upper()}", table(algorithm, entries).markdown()]
        if algorithm in PUBLISHED["papers"]:
            blocks.append(f"Paper: {PUBLISHED['papers'][algorithm]}.")
    if games := [read_result(path) for path in sorted(args.results.glob(f"{ATARI}/*/*.csv"))]:
        name = f"{args.page.stem}-pong.png"
        cells = [Cell(run.env, f"{run.variant}, seed {run.seed}", (run,)) for run, _ in games]
        looks = figures.styles([cell.variant for cell in cells])
        images[name] = figures.render(lambda figure: figures.draw_curves(figure, cells, looks), "png")
        blocks += ["### Pong", f"![Evaluation returns on Pong]({name})", game_table(games).markdown()]
    if headers := [*(facts for entry in entries for facts in entry.facts), *(facts for _, facts in games)]:
        blocks += ["### Code and hardware", provenance(headers).markdown()]

    for old in args.page.parent.iterdir():
        if re.fullmatch(rf"{re.escape(args.page.stem)}-(\d+|pong)\.png", old.name) and old.name not in images:
            old.unlink()
    for name, image in images.items():
        with replacing(args.page.parent / name) as temporary:
            temporary.write_bytes(compact(image))
    write_text(args.page, "\n\n".join([before + BEGIN, *blocks, END + after]))
    print(blocks[0])
    return 0


def read_entries(results: Path) -> list[Entry]:
    """Every result of the protocol, grouped and in its order. The algorithms' own pages show the others."""
    groups: dict[tuple[int, int, int], dict[int, tuple[Run, dict[str, Any]]]] = defaultdict(dict)
    first: dict[tuple[str, str], tuple[Any, Path]] = {}
    for path in sorted(set(results.rglob("*.csv")) - set(results.glob(f"{ATARI}/*/*.csv"))):
        run, facts = read_result(path)
        is_online = run.unit is ENV_STEPS
        if not (is_online and facts["algorithm"] in PROTOCOL["algorithms"] and run.env in PROTOCOL["envs"]):
            continue
        for name, value in run.decisive_settings().items():
            other, where = first.setdefault((run.variant, name), (value, path))
            if other != value and name not in _NOT_CHOSEN:
                raise UsageError(
                    f"{path} has {name}={value} and {where} has {other}; one set of settings must serve "
                    "all of an algorithm's runs, so remove the stale ones"
                )
        order = PROTOCOL["envs"].index(run.env), PROTOCOL["algorithms"].index(facts["algorithm"])
        twin, _ = groups[*order, -facts["total_steps"]].setdefault(facts["seed"], (run, facts))
        if twin is not run:
            raise UsageError(f"{path} and {twin.path} are the same seed of the same cell")
    entries = []
    for _, by_seed in sorted(groups.items()):
        runs, headers = zip(*by_seed.values())
        entries.append(Entry(Cell(runs[0].env, runs[0].variant, runs), list(headers)))
    return entries


def read_result(path: Path) -> tuple[Run, dict[str, Any]]:
    """A file of run_mujoco.py's: its curve, and the facts above it."""
    try:
        facts = {name: json.loads(text) for name, text in re.findall(r"(?m)^# (\w+): (.*)$", read_text(path))}
    except json.JSONDecodeError as error:
        raise FileFormatError(f"{path} has a damaged header: {error.doc!r:.60} is not JSON") from None
    unit = unit_of_record(facts)
    for name, kind in (_FACTS | {unit.budget: int}).items():
        if not isinstance(facts.get(name), kind):
            raise FileFormatError(
                f"{path} lacks a valid line '# {name}: ...'; run_mujoco.py writes these files"
            )
    steps, returns = read_curve(path, "return_mean")
    total, target = facts[unit.budget], facts["settings"].get("target_return")
    if not len(steps) or (steps[-1] != total and (target is None or returns[-1] < target)):
        raise FileFormatError(f"{path} is cut off: it has no evaluation at {unit.short} {total:,}")
    variant = facts["algorithm"].upper()
    return Run(
        path, facts["env"], variant, facts["seed"], facts["settings"], steps, returns, unit=unit
    ), facts


def published(algorithm: str, env: str, steps: int) -> dict[str, Any]:
    """The published figures for a cell, by source."""
    return PUBLISHED["returns"][algorithm].get(str(steps), {}).get(env.partition("-")[0], {})


def headline(entries: Sequence[Entry]) -> str:
    """How much has been run, and how it stands."""
    if not entries:
        return "**No run has been recorded yet.** The tables hold only the published figures."
    full = [entry for entry in entries if entry.cell.steps == PROTOCOL["total_steps"]]
    seeds = sorted({len(entry.cell.runs) for entry in entries})
    spread = count(seeds[0], "seed") if len(seeds) == 1 else f"{seeds[0]} to {seeds[-1]} seeds"
    shorter = f", and {count(len(entries) - len(full), 'cell')} at another length" if full != entries else ""
    text = (
        f"**{len(full)} of the {len(PROTOCOL['algorithms']) * len(PROTOCOL['envs'])} cells have been run at "
        f"{PROTOCOL['total_steps']:,} env steps{shorter}**, with {spread} each where Tianshou has 10."
    )
    judged = [(entry, entry.reference.mean) for entry in entries if entry.reference]
    if judged:
        above = sum(round(entry.cell.peak().mean, 1) > mean for entry, mean in judged)
        level = sum(round(entry.cell.peak().mean, 1) == mean for entry, mean in judged)
        text += (
            f" Of {count(len(judged), 'cell')} with a published figure, the peak is above Tianshou's mean "
            f"in {above}, equal to it in {level} and below it in {len(judged) - above - level}."
        )
    return text


def table(algorithm: str, entries: Sequence[Entry]) -> Table:
    """A row for each env at the protocol's length, and one for each other length that was run."""
    header = ["Env", "Steps", "Seeds", "Peak", "Last tenth", "Wall (CPU) time", "Tianshou"]
    versions = PUBLISHED["versions"]
    quoted = {"spinning_up": "Spinning Up", "paper": "Paper"} if algorithm in PUBLISHED["papers"] else {}
    rows = []
    for env in PROTOCOL["envs"]:
        ours = {e.cell.steps: e for e in entries if (e.cell.variant, e.cell.env) == (algorithm.upper(), env)}
        for steps in sorted({PROTOCOL["total_steps"], *ours}, reverse=True):
            theirs, entry = published(algorithm, env, steps), ours.get(steps)
            version = "v2" if env.partition("-")[0] in versions["tianshou_v2"] else versions["tianshou"]
            tianshou = "{} ± {} ({})".format(*theirs["tianshou"], version) if theirs else ""
            results = ["0", "not run", "", ""]
            if entry:
                scores = [str(entry.cell.peak()), str(entry.cell.final())]
                results = [str(len(entry.cell.runs)), *scores, _times(entry.facts)]
            others = [theirs.get(source, "") for source in quoted]
            rows.append([_marked(env), f"{steps:,}", *results, tianshou, *others])
    header += [f"{name} ({versions[source]})" for source, name in quoted.items()]
    return Table(header, rows, header[1:])


def game_table(games: Sequence[tuple[Run, dict[str, Any]]]) -> Table:
    """A row for each Atari run."""
    header = ["Algorithm", "Env", "Seed", "Steps", "Last evaluation", "Wall (CPU) time"]
    rows = [
        [
            run.variant,
            run.env,
            str(run.seed),
            f"{run.steps[-1]:,.0f}",
            f"{run.returns[-1]:.1f}",
            _times([facts]),
        ]
        for run, facts in games
    ]
    return Table(header, rows, header[2:])


def provenance(headers: Sequence[dict[str, Any]]) -> Table:
    """What the runs were made with."""
    times: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for facts in headers:
        versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
        commit = re.sub(r"^([0-9a-f]{10})[0-9a-f]+", r"\1", facts["commit"])
        times[commit, facts["cpu"], versions].append(facts["cpu_seconds"])
    rows = [[str(len(seconds)), duration(sum(seconds)), *key] for key, seconds in sorted(times.items())]
    return Table(["Runs", "CPU time", "Commit", "Processor", "Versions"], rows, ["Runs", "CPU time"])


def draw(entries: Sequence[Entry], figure: Any) -> None:
    """Our curves, with Tianshou's peaks at the right edge."""
    looks = figures.styles([algorithm.upper() for algorithm in PROTOCOL["algorithms"]])
    panels = figures.draw_curves(figure, [entry.cell for entry in entries], looks)
    for env, axes in panels.items():
        axes.set_title(_marked(env))
    for entry in entries:
        if entry.reference:
            axes, edge = panels[entry.cell.env], 1.06 * entry.cell.steps
            hollow: dict[str, Any] = looks[entry.cell.variant] | {"markersize": 6, "fillstyle": "none"}
            axes.plot(edge, entry.reference.mean, **hollow, clip_on=False)
            axes.set_xlim(0, edge)


def compact(png: bytes) -> bytes:
    """The picture in 256 colours, at about half the size: git keeps every version of it."""
    from PIL import Image  # comes with matplotlib

    with Image.open(io.BytesIO(png)) as picture, io.BytesIO() as file:
        picture.convert("RGB").quantize(256).save(file, "png", optimize=True, dpi=picture.info["dpi"])
        return file.getvalue()


def _times(headers: Sequence[dict[str, Any]]) -> str:
    wall, cpu = (fmean(facts[key] for facts in headers) for key in ("wall_seconds", "cpu_seconds"))
    return f"{duration(wall)} ({duration(cpu)})"


def _marked(env: str) -> str:
    return f"{env} †" if env in CHANGED else env


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
