"""Reading our results and the published ones."""

import tomllib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.studies.baselines import read_result
from tianshou_like.studies.curves import Cell, Run, Score
from tianshou_like.studies.identity import decisive
from tianshou_like.training.logs import ENV_STEPS, read_text

from .lengths import with_longer_runs

BENCHMARK = Path(__file__).resolve().parents[1]
PUBLISHED = tomllib.loads(read_text(BENCHMARK / "published.toml"))
PROTOCOL = tomllib.loads(read_text(BENCHMARK / "sweeps/protocol.toml"))
ATARI, FAST = "atari", "fast"  # the folders of results/ that are no part of the protocol
_CHANGED = ("Ant-v4", "Humanoid-v4")  # since the version that the published figures are from
_NOT_CHOSEN = ("env", "total_steps", "target_entropy")  # these follow from the cell and from the env


@dataclass(frozen=True)
class Entry:
    """Our runs of one algorithm on one env for one number of steps.

    `cell` includes the first part of longer runs. `facts` has the headers of the runs of just this length.
    """

    cell: Cell
    facts: list[dict[str, Any]]

    @property
    def reference(self) -> Score | None:
        """Tianshou's peak within the same number of steps."""
        found = published(self.cell.variant.lower(), self.cell.env, self.cell.steps).get("tianshou")
        return None if found is None else Score(*found)


def read_entries(results: Path) -> list[Entry]:
    """Every result of the protocol, grouped and in its order. The algorithms' own pages show the others."""
    groups: dict[tuple[int, int, int], dict[int, tuple[Run, dict[str, Any]]]] = defaultdict(dict)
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
        order = PROTOCOL["envs"].index(run.env), PROTOCOL["algorithms"].index(facts["algorithm"])
        twin, _ = groups[*order, -facts["total_steps"]].setdefault(facts["seed"], (run, facts))
        if twin is not run:
            raise UsageError(f"{path} and {twin.path} are the same seed of the same cell")
    cells = []
    headers = []
    for _, by_seed in sorted(groups.items()):
        runs, own_headers = zip(*by_seed.values())
        cells.append(Cell(runs[0].env, runs[0].variant, runs))
        headers.append(list(own_headers))
    return list(map(Entry, with_longer_runs(cells), headers))


def published(algorithm: str, env: str, steps: int) -> dict[str, Any]:
    """The published figures for a cell, by source."""
    return PUBLISHED["returns"][algorithm].get(str(steps), {}).get(env.partition("-")[0], {})


def marked(env: str) -> str:
    """The env's name, with a dagger if its published figures are only loosely comparable."""
    return f"{env} †" if env in _CHANGED else env
