"""SAC, TD3 and DDPG on every env, at the lengths of sweeps/table.toml."""

from collections import defaultdict
from collections.abc import Sequence

from tianshou_like.studies.baselines import runs_within
from tianshou_like.studies.curves import Cell, Score
from tianshou_like.studies.grid import read_sweep
from tianshou_like.studies.tables import Table
from tianshou_like.studies.text import count

from .results import BENCHMARK, PROTOCOL, Entry, marked, published

_BELOW = "▼"


def blocks(entries: Sequence[Entry]) -> list[str]:
    """The table, under a line on how much of it has been run."""
    seeds: dict[tuple[str, str], list[int]] = defaultdict(list)
    lengths = {}
    for job in read_sweep(BENCHMARK / "sweeps/table.toml"):
        seeds[job.algorithm, job.env].append(job.seed)
        lengths[job.env] = job.budget()
    algorithms = [name for name in PROTOCOL["algorithms"] if any(name == key[0] for key in seeds)]

    all_runs = [run for entry in entries for run in entry.cell.runs]
    rows = []
    complete = begun = below = 0
    for env in PROTOCOL["envs"]:
        steps = lengths[env]
        row = [marked(env), f"{steps:,}"]
        for algorithm in algorithms:
            theirs = Score(*published(algorithm, env, steps)["tianshou"])
            recorded = [run for run in all_runs if (run.variant, run.env) == (algorithm.upper(), env)]
            runs = runs_within([run for run in recorded if run.seed in seeds[algorithm, env]], steps)
            if not runs:
                row += ["not run", str(theirs)]
                continue
            peak = Cell(env, algorithm, runs).peak()
            ours = str(peak)
            begun += 1
            if len(runs) == len(seeds[algorithm, env]):
                complete += 1
            else:
                ours += f" ({count(len(runs), 'seed')})"
            if round(peak.mean, 1) < round(theirs.mean - theirs.std, 1):  # as the published ones are rounded
                below += 1
                ours += f" {_BELOW}"
            row += [ours, str(theirs)]
        rows.append(row)

    header = ["Env", "Steps", *(name for algorithm in algorithms for name in (algorithm.upper(), "Tianshou"))]
    summary = (
        f"Peaks within these steps, over seeds 0 to 2. Of the {len(seeds)} cells, {complete} have all three "
        f"seeds, {begun - complete} have fewer, and {len(seeds) - begun} have none. {_BELOW} marks the "
        f"{below} below Tianshou's mean less one standard deviation."
    )
    return [summary, Table(header, rows, header[1:]).markdown()]
