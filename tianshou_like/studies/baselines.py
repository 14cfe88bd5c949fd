"""The benchmark's result files, each the curve of one run, and their use as baselines in a report."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tianshou_like.core.digests import PACKAGE
from tianshou_like.core.errors import FileFormatError, UsageError, check_choice
from tianshou_like.studies.curves import Cell, Run, group, read_curve
from tianshou_like.studies.identity import evaluated_task
from tianshou_like.studies.text import count, label
from tianshou_like.training.logs import read_text, unit_of_record

# setup.py copies them into a wheel. In a clone they lie beside the package.
RESULTS = PACKAGE / "results" if (PACKAGE / "results").is_dir() else PACKAGE.parent / "benchmark/results"
_FACTS = {
    **{"algorithm": str, "env": str, "seed": int, "commit": str, "cpu": str},
    **{"cpu_seconds": float, "wall_seconds": float, "versions": dict, "settings": dict},
}


def read_result(path: Path) -> tuple[Run, dict[str, Any]]:
    """A result file's curve, and the facts above it."""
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
    identity = {name: facts[name] for name in ("algorithm", "env")} | facts["settings"]
    run = Run(path, facts["env"], facts["algorithm"].upper(), facts["seed"], identity, steps, returns)
    return replace(run, unit=unit, versions=facts["versions"] | {"commit": facts["commit"]}), facts


def runs_within(runs: Iterable[Run], steps: int) -> tuple[Run, ...]:
    """The first `steps` of each seed's shortest run that has as many."""

    def cut(run: Run) -> Run:
        kept = np.append(run.steps[run.steps < steps], steps)
        identity = run.identity | {run.unit.budget: steps}
        return replace(run, identity=identity, steps=kept, values=np.interp(kept, run.steps, run.values))

    longest_first = sorted(runs, key=lambda run: -run.steps[-1])
    by_seed = {run.seed: run for run in longest_first if run.steps[-1] >= steps}
    return tuple(cut(run) for _, run in sorted(by_seed.items()))


def baseline_cells(
    names: Sequence[str], cells: Sequence[Cell], same_code: bool
) -> tuple[list[Cell], list[str]]:
    """The benchmark's runs of these algorithms on the envs and within the steps of `cells`, and notes."""
    known = sorted({path.parent.name for path in RESULTS.rglob("*.csv")} - {"fast"})
    found: list[Cell] = []
    notes = []
    for name in dict.fromkeys(check_choice("baseline", str(name).lower(), known) for name in names):
        recorded = [read_result(path)[0] for path in sorted(RESULTS.glob(f"**/{name}/*.csv"))]
        if not {run.env for run in recorded} & {cell.runs[0].identity["env"] for cell in cells}:
            envs = ", ".join(sorted({run.env for run in recorded}))
            raise UsageError(f"the benchmark has {name} on {envs}, and none of these runs is on one of those")
        for env in dict.fromkeys(cell.env for cell in cells):
            own = [cell for cell in cells if cell.env == env]
            runs = [run for run in recorded if run.env == own[0].runs[0].identity["env"]]
            wanted = max(cell.steps for cell in own)
            if not runs or wanted < runs[0].steps[0]:
                notes.append(f"The benchmark has no evaluation of {name} on {env} within {wanted:,} steps.")
                continue
            for run in (run for cell in own for run in cell.runs):
                _check_protocol(run, runs[0], same_code)
            steps = min(wanted, int(max(run.steps[-1] for run in runs)))
            same: dict[str, Any] = {"env": env, "variant": f"{name} (benchmark)", "finished": steps == wanted}
            found += group([replace(run, **same) for run in runs_within(runs, steps)])[0]
            short = (
                "" if steps == wanted else f", and only to step {steps:,}, so it is compared with no other"
            )
            notes.append(f"The benchmark has {count(len(found[-1].runs), 'seed')} of {name} on {env}{short}.")
    return found, notes


def _check_protocol(run: Run, baseline: Run, same_code: bool) -> None:
    """Refuse a run whose scores mean something else than the baseline's."""
    own, theirs = (
        evaluated_task(one.identity)
        | {name: one.identity.get(name) or None for name in ("dataset", "wrappers")}
        for one in (run, baseline)
    )
    for name in (
        name for name in own if own[name] != theirs[name] and not (same_code and name == "wrappers")
    ):
        advice = f"run it with the benchmark's {label('', {name: theirs[name]})}, or leave out baselines"
        if name == "wrappers":
            advice += ". If they change neither observations nor rewards, pass same_code=True or --same-code"
        raise UsageError(
            f"{run.path} has {label('', {name: own[name]})}, so it follows another protocol than "
            f"the benchmark's {baseline.variant}; {advice}"
        )
