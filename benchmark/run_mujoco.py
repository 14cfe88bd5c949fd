"""Run the MuJoCo benchmark, or some of it, and write each finished run's evaluation curve to results/.

A run that has a file in results/ is skipped, and an interrupted one is resumed. docs/benchmark.md has more.
"""

import argparse
import csv
import dataclasses
import importlib.metadata
import io
import json
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tianshou_like
from tianshou_like.cli.values import parse_value
from tianshou_like.core.errors import UsageError, check_choice, check_count
from tianshou_like.core.files import write_text
from tianshou_like.studies.curves import read_run
from tianshou_like.studies.grid import parse_seeds, read_sweep
from tianshou_like.studies.jobs import Job, read_record
from tianshou_like.studies.sweep import run_sweep
from tianshou_like.studies.text import count, folder_name
from tianshou_like.training.rundir import RunDir

HERE = Path(__file__).resolve().parent


def main(argv: Sequence[str] | None = None) -> int:
    """Run what the arguments choose, and return 1 if a run failed."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--sweep", type=Path, default=HERE / "sweeps/protocol.toml", metavar="FILE")
    source.add_argument(
        "--slice",
        dest="sweep",
        action="store_const",
        const=HERE / "sweeps/slice.toml",
        help="sweeps/slice.toml",
    )
    parser.add_argument("--algorithms", nargs="+", metavar="NAME", help="only these, such as sac td3")
    parser.add_argument("--envs", nargs="+", metavar="NAME", help="only these, such as Hopper Ant-v4")
    parser.add_argument("--seeds", nargs="+", metavar="S", help="only these, such as 0-2 7")
    parser.add_argument("--steps", type=parse_value, metavar="N", help="the budget, instead of the file's")
    parser.add_argument("--dataset", metavar="FILE", help="of offline runs, instead of the file's")
    parser.add_argument("--workers", type=int, metavar="N", help="runs at a time (default: one a core)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers instead")
    parser.add_argument("--results", type=Path, default=HERE / "results", metavar="DIR")
    parser.add_argument(
        "--runs", type=Path, default=HERE.parent / "runs/mujoco", metavar="DIR", help="for run directories"
    )
    parser.add_argument("--commit", help="the library's commit, where neither pip nor git knows it")
    parser.add_argument("--list", action="store_true", help="list the runs that are left, and start none")
    args = parser.parse_args(argv)

    jobs = read_sweep(args.sweep)
    if args.dataset is not None:
        jobs = [dataclasses.replace(job, settings=job.settings | {"dataset": args.dataset}) for job in jobs]
    jobs = choose(jobs, args.algorithms, args.envs, args.seeds, args.steps)
    left = [job for job in jobs if not result_path(args.results, job).exists()]
    print(f"{count(len(jobs), 'run')} chosen, {len(jobs) - len(left)} already in {args.results}", flush=True)
    if args.list or not left:
        for job in left:
            print(f"{job}, {job.budget():,} {job.unit.noun}s")
        return 0
    commit = args.commit or library_commit()
    failures = run_sweep(
        left,
        args.runs
        / folder_name(commit),  # so that no run begun by other code is resumed under this commit's name
        workers=args.workers,
        scheduler=args.scheduler,
        keep_checkpoints=False,
        on_finished=lambda job, run_dir: write_result(result_path(args.results, job), run_dir, commit),
    )
    print(f"{len(left) - len(failures)} finished, {len(failures)} failed")
    return 1 if failures else 0


def choose(
    jobs: list[Job], algorithms: list[str] | None, envs: list[str] | None, seeds: list[str] | None, steps: Any
) -> list[Job]:
    """The jobs that pass every filter given, in their order, with `steps` as their length if it is given."""
    for job in jobs:
        if job.variant not in (job.algorithm, "auto"):
            raise UsageError(
                f"the benchmark has one set of settings for each algorithm, so not {job.variant}"
            )

    def wanted(kind: str, names: list[str] | None) -> set[str]:
        known = {getattr(job, kind).lower(): getattr(job, kind) for job in jobs}
        known |= {re.sub(r"-v\d+$", "", name): value for name, value in known.items()}
        if names is None:
            return set(known.values())
        return {known[check_choice(kind, name.lower(), known)] for name in ",".join(names).split(",")}

    algorithm_set, env_set = wanted("algorithm", algorithms), wanted("env", envs)
    all_seeds = {job.seed for job in jobs}
    seed_set = all_seeds if seeds is None else set(parse_seeds(",".join(seeds)))
    if not seed_set <= all_seeds:
        raise UsageError(
            f"the sweep file has no seed {min(seed_set - all_seeds)}; it has {sorted(all_seeds)}"
        )
    chosen = []
    for job in jobs:
        if job.algorithm in algorithm_set and job.env in env_set and job.seed in seed_set:
            total = job.budget() if steps is None else check_count("--steps", steps)
            settings = job.settings | {job.unit.budget: total}
            chosen.append(dataclasses.replace(job, settings=settings, variant=f"{job.algorithm}-{total}"))
    if not chosen:
        raise UsageError("no run of the sweep file has such an algorithm, env and seed together")
    return chosen


def result_path(results: Path, job: Job) -> Path:
    """Where a run's curve goes."""
    return (
        results / job.algorithm / f"{job.folder.parts[0]}-{job.settings[job.unit.budget]}-seed{job.seed}.csv"
    )


def write_result(
    path: Path, run_dir: Path, commit: str, *, columns: Sequence[str] = (), **facts: Any
) -> None:
    """Write a finished run's evaluations, below lines of "# name: JSON" that say where they came from.

    `columns` names further columns of its eval.csv, and `facts` are further lines.
    """
    columns = ["return_mean", "return_std", *columns]
    job, record, run = read_record(run_dir), RunDir(run_dir).read_settings(), read_run(run_dir)
    about = {name: job[name] for name in ("algorithm", "env", "seed", "cpu_seconds", "wall_seconds")} | {
        run.unit.budget: record[run.unit.budget],
        **facts,
        "commit": commit,
        "cpu": job["cpu"],
        "blas": job["blas"],
        "versions": record["versions"],
        "settings": run.settings,
    }
    text = io.StringIO()
    text.writelines(f"# {name}: {json.dumps(value)}\n" for name, value in about.items())
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([run.unit.column, *columns])
    with RunDir(run_dir).evaluations.open(newline="") as file:
        for row in csv.DictReader(file):
            writer.writerow([row[run.unit.column], *(f"{float(row[k]):.7g}" for k in columns)])
    write_text(path, text.getvalue())


def library_commit() -> str:
    """The commit of the tianshou_like that is imported, which need not be the one beside this script."""
    package = Path(tianshou_like.__file__).resolve().parent
    for installed in importlib.metadata.distributions(name="tianshou_like", path=[str(package.parent)]):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if "vcs_info" in origin:
            return origin["vcs_info"]["commit_id"]

    def git(*arguments: str) -> str:
        try:
            return subprocess.run(["git", "-C", package, *arguments], capture_output=True, text=True).stdout
        except FileNotFoundError:
            return ""

    if not git("ls-files", "__init__.py"):  # a venv may lie inside a checkout that says nothing about it
        raise UsageError(
            f"the commit of {package} is not recorded; install it with "
            "pip install 'git+file://localhost/path/to/clone@COMMIT', or give --commit"
        )
    return git("rev-parse", "HEAD").strip() + ("-dirty" if git("status", "--porcelain", ".") else "")


def exit_with(program: Callable[[], int]) -> NoReturn:
    """Run `program`, and end with its status, or with one line on an error."""
    try:
        sys.exit(program())
    except (UsageError, ConnectionError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        print("stopped; run the same command to carry on", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    exit_with(main)
