"""`run_benchmark`: a sweep that leaves each run's curve in a small result file, by which it is skipped."""

import csv
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError, check_choice, check_count
from tianshou_like.core.files import write_text
from tianshou_like.core.imports import is_path
from tianshou_like.core.masking import mask_secrets
from tianshou_like.experiments.settings import algorithm_label, policy_class
from tianshou_like.studies.baselines import read_result
from tianshou_like.studies.grid import parse_seeds
from tianshou_like.studies.identity import identity_of
from tianshou_like.studies.jobs import Job, read_record
from tianshou_like.studies.sweep import identify_variants, run_sweep
from tianshou_like.studies.text import count, folder_name
from tianshou_like.training.logs import read_log
from tianshou_like.training.provenance import library_commit
from tianshou_like.training.rundir import RunDir

__all__ = ["choose_jobs", "run_benchmark"]


def choose_jobs(
    jobs: Sequence[Job],
    algorithms: Sequence[str] | None = None,
    envs: Sequence[str] | None = None,
    seeds: Sequence[str] | None = None,
    steps: int | None = None,
) -> list[Job]:
    """Those of a sweep's jobs that pass every filter, in their order.

    Args:
        jobs: The sweep's jobs.
        algorithms: Names, or import paths. A class that the sweep lacks gets the runs of the algorithm that
            it extends, or else those of the first.
        envs: Ids, with or without their version.
        seeds: Numbers or ranges, such as "0-2".
        steps: The budget, in place of the sweep's.
    """
    if algorithms is not None:
        names = dict.fromkeys(job.algorithm for job in jobs)
        pairs = [_stand_in(name.strip(), list(names)) for name in ",".join(algorithms).split(",")]
        jobs = [_with_algorithm(job, new) for job in jobs for old, new in pairs if job.algorithm == old]
    if envs is not None:
        known = {name.lower(): job.env for job in jobs for name in (job.env, re.sub(r"-v\d+$", "", job.env))}
        wanted = {known[check_choice("env", name.lower(), known)] for name in ",".join(envs).split(",")}
        jobs = [job for job in jobs if job.env in wanted]
    if seeds is not None:
        numbers, offered = set(parse_seeds(",".join(seeds))), {job.seed for job in jobs}
        if not numbers & offered:
            raise UsageError(f"those runs have no seed {min(numbers)}; they have {sorted(offered)}")
        jobs = [job for job in jobs if job.seed in numbers]
    chosen = {}
    for job in jobs:
        total = job.budget() if steps is None else check_count("steps", steps)
        chosen[job.folder] = replace(
            job, settings=job.settings | {job.unit.budget: total}, suffix=f"-{total}"
        )
    return list(chosen.values())


def _stand_in(name: str, offered: list[str]) -> tuple[str, str]:
    """The algorithm among `offered` whose runs `name` gets, and `name` as a job spells it."""
    if name in offered or not is_path(name):
        return (name if name in offered else check_choice("algorithm", name.lower(), offered),) * 2
    by_class = {policy_class(one): one for one in offered}
    return next((by_class[cls] for cls in policy_class(name).__mro__ if cls in by_class), offered[0]), name


def _with_algorithm(job: Job, algorithm: str) -> Job:
    old, new = (algorithm_label(policy_class(name)) for name in (job.algorithm, algorithm))
    return replace(job, algorithm=algorithm, variant=job.variant.replace(old, new, 1))


def run_benchmark(
    jobs: Sequence[Job],
    result_path: Callable[[Job], Path],
    runs: Path,
    *,
    commit: str | None = None,
    dry_run: bool = False,
    columns: Sequence[str] = (),
    facts: Callable[[Job], Mapping[str, Any]] = lambda job: {},
    **options: Any,
) -> list[tuple[Job, str]]:
    """Run the jobs that have no result file, and return the failed ones with their reasons.

    Nothing runs if a variant would learn nothing within its budget, or differs from its recorded seeds.

    Args:
        jobs: A result of `choose_jobs`.
        result_path: Gives a job's file, whose name ends in "-seedS.csv".
        runs: The folder for run directories. Each commit of the library has its own within it.
        commit: The library's commit, where neither pip nor git knows it.
        dry_run: List the runs that are left, and start none.
        columns: Columns of eval.csv to keep beside the return.
        facts: Gives further lines for a finished job's file.
        **options: `workers` or `scheduler`, as for `sweep`.
    """
    identities = identify_variants(jobs, remote=options.get("scheduler") is not None)
    for job in {job.folder.parent: job for job in jobs}.values():
        identity, path = mask_secrets(identities[job.folder.parent]), result_path(job)
        if job.budget() <= (identity.get("start_steps") or 0):
            raise UsageError(
                f"{job.title} would make no update, as it begins with {identity['start_steps']:,} random "
                "steps; give it more steps than that"
            )
        for seed in sorted(path.parent.glob(f"{path.name.rpartition('-seed')[0]}-seed*.csv")):
            advice = "choose other folders for the results and the runs, or give the variant a name"
            job.check_unchanged(read_result(seed)[0].identity, identity, seed, advice)
    left = [job for job in jobs if not result_path(job).exists()]
    print(f"{count(len(jobs), 'run')} chosen, {len(jobs) - len(left)} already recorded", flush=True)
    if dry_run or not left:
        print(*(f"{job}, {job.budget():,} {job.unit.noun}s\n" for job in left), sep="", end="")
        return []
    commit = commit or library_commit()

    def record(job: Job, run_dir: Path) -> None:
        _write_result(result_path(job), job, RunDir(run_dir), columns, {**facts(job), "commit": commit})

    folder = runs / folder_name(commit)
    failures = run_sweep(left, folder, keep_checkpoints=False, on_finished=record, **options)
    print(f"{len(left) - len(failures)} finished, {len(failures)} failed, in {folder}")
    return failures


def _write_result(path: Path, job: Job, run: RunDir, columns: Sequence[str], facts: dict[str, Any]) -> None:
    """Write a finished run's evaluations, below lines of "# name: JSON" that say where they came from."""
    attempts, record, clock = read_record(run.path), run.read_settings(), job.unit.column
    about = {"algorithm": job.algorithm, "env": job.env, "seed": job.seed, job.unit.budget: job.budget()}
    about |= {name: attempts[name] for name in ("cpu_seconds", "wall_seconds", "cpu", "blas")}
    about |= facts | {"versions": record["versions"], "settings": identity_of(record)}
    text = io.StringIO()
    text.writelines(f"# {name}: {json.dumps(value)}\n" for name, value in mask_secrets(about).items())
    columns = ["return_mean", "return_std", *columns]
    rows = [[row[clock], *(f"{row[name]:.7g}" for name in columns)] for row in read_log(run.evaluations)]
    csv.writer(text, lineterminator="\n").writerows([[clock, *columns], *rows])
    write_text(path, text.getvalue())
