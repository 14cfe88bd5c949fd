"""The tables and figures of the runs with the published settings."""

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from tianshou_like.studies import figures
from tianshou_like.studies.curves import Run
from tianshou_like.studies.tables import Table, duration
from tianshou_like.studies.text import count

from .results import PROTOCOL, PUBLISHED, Entry, marked, published


def headline(entries: Sequence[Entry]) -> str:
    """How much has been run, and how it stands. A cell with runs of several lengths counts once."""
    if not entries:
        return "**No run has been recorded yet.** The tables hold only the published figures."
    best_last = sorted(entries, key=lambda e: (e.cell.steps == PROTOCOL["total_steps"], e.cell.steps))
    entries = list({(entry.cell.variant, entry.cell.env): entry for entry in best_last}.values())
    full = [entry for entry in entries if entry.cell.steps == PROTOCOL["total_steps"]]
    seeds = sorted({len(entry.cell.runs) for entry in entries})
    spread = count(seeds[0], "seed") if len(seeds) == 1 else f"{seeds[0]} to {seeds[-1]} seeds"
    shorter = f", and {len(entries) - len(full)} more at another length" if full != entries else ""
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
            rows.append([marked(env), f"{steps:,}", *results, tianshou, *others])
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
            f"{run.values[-1]:.1f}",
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
        axes.set_title(marked(env))
    for entry in entries:
        if entry.reference:
            axes, edge = panels[entry.cell.env], 1.06 * entry.cell.steps
            hollow: dict[str, Any] = looks[entry.cell.variant] | {"markersize": 6, "fillstyle": "none"}
            axes.plot(edge, entry.reference.mean, **hollow, clip_on=False)
            axes.set_xlim(0, edge)


def _times(headers: Sequence[dict[str, Any]]) -> str:
    wall, cpu = (fmean(facts[key] for facts in headers) for key in ("wall_seconds", "cpu_seconds"))
    return f"{duration(wall)} ({duration(cpu)})"
