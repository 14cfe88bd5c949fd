"""Reading our results and the published ones."""

import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.studies.baselines import read_result, runs_within
from tianshou_like.studies.curves import Cell, Run
from tianshou_like.studies.identity import decisive
from tianshou_like.training.logs import ENV_STEPS, read_text

from .lengths import random_steps, trained

BENCHMARK = Path(__file__).resolve().parents[1]
PUBLISHED = tomllib.loads(read_text(BENCHMARK / "published.toml"))
PUBLISHED_CURVES = tomllib.loads(read_text(BENCHMARK / "published_curves.toml"))
PROTOCOL = tomllib.loads(read_text(BENCHMARK / "sweeps/protocol.toml"))
ATARI, FAST = "atari", "fast"  # the folders of results/ that are no part of the protocol
_CHANGED = ("Ant-v4", "Humanoid-v4")  # since the version that the published figures are from
_NOT_CHOSEN = ("env", "total_steps", "target_entropy")  # these follow from the cell and from the env


def read_protocol(results: Path) -> dict[Run, dict[str, Any]]:
    """Every run of the protocol, with its file's header. The algorithms' own pages show the others."""
    found = {}
    paths: dict[tuple[object, ...], Path] = {}
    first: dict[tuple[str, str], tuple[Any, Path]] = {}
    for path in sorted(results.rglob("*.csv")):
        if path.relative_to(results).parts[0] in (ATARI, FAST):
            continue
        run, facts = read_result(path)
        is_online = run.unit is ENV_STEPS
        if not (is_online and facts["algorithm"] in PROTOCOL["algorithms"] and run.env in PROTOCOL["envs"]):
            continue
        for name, value in decisive(run.identity).items():
            other, where = first.setdefault((run.variant, name), (value, path))
            if other != value and name not in _NOT_CHOSEN:
                raise UsageError(
                    f"{path} has {name}={value} and {where} has {other}; one set of settings must serve "
                    "all of an algorithm's runs, so remove the stale ones"
                )
        twin = paths.setdefault((run.variant, run.env, facts["total_steps"], run.seed), path)
        if twin != path:
            raise UsageError(f"{path} and {twin} are the same seed of the same cell")
        found[run] = facts
    return found


def cells_of(runs: Iterable[Run], lengths: dict[tuple[str, str], int]) -> list[Cell]:
    """For each env and algorithm in `lengths`, all seeds that got that far, from their first update on."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.env, run.variant.lower()].append(run)
    cells = [
        Cell(env, name.upper(), runs_within(groups[env, name], steps))
        for (env, name), steps in lengths.items()
    ]
    return [trained(cell) for cell in cells if cell.runs]


def published(cell: Cell) -> dict[str, Any]:
    """The published figures after as many updates as `cell` has made, by source."""
    by_env = PUBLISHED["returns"][cell.variant.lower()].get(str(cell.steps - random_steps(cell)), {})
    return by_env.get(plain(cell.env), {})


def plain(env: str) -> str:
    """The env's name without its version."""
    return env.partition("-")[0]


def marked(env: str) -> str:
    """The env's name, with a dagger if its published figures are only loosely comparable."""
    return f"{env} †" if env in _CHANGED else env


def made_by(runs: Sequence[Run]) -> str:
    """The versions of this library that made `runs`, such as "0.1.0 (8b2ca4e, c2f7c92)"."""
    commits = defaultdict(set)
    for run in runs:
        short = re.sub(r"^([0-9a-f]{7})[0-9a-f]+", r"\1", run.versions["commit"])
        commits[run.versions.get("tianshou_like", "unknown")].add(short)
    return ", ".join(f"{version} ({', '.join(sorted(own))})" for version, own in sorted(commits.items()))
