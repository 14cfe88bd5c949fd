"""Run the MuJoCo benchmark, some of it, or your own algorithm under its protocol.

Each finished run's curve goes to a result file. A run that has one is skipped, and an interrupted one is
resumed. docs/benchmark.md and docs/comparing.md have more.
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from tianshou_like import UsageError
from tianshou_like.cli.values import parse_value
from tianshou_like.studies.benchmark import choose_jobs, run_benchmark
from tianshou_like.studies.grid import read_sweep
from tianshou_like.studies.jobs import Job
from tianshou_like.training.provenance import library_commit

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
    parser.add_argument("--algorithms", nargs="+", metavar="NAME", help="only these: sac td3 module:Name")
    parser.add_argument("--envs", nargs="+", metavar="NAME", help="only these, such as Hopper Ant-v4")
    parser.add_argument("--seeds", nargs="+", metavar="S", help="only these, such as 0-2 7")
    parser.add_argument("--steps", type=parse_value, metavar="N", help="the budget, instead of the file's")
    parser.add_argument("--dataset", metavar="FILE", help="of offline runs, instead of the file's")
    parser.add_argument("--workers", type=int, metavar="N", help="runs at a time (default: one a core)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers instead")
    parser.add_argument(
        "--results", type=Path, metavar="DIR", help="default: results/, or for your own runs RUNS/results"
    )
    parser.add_argument(
        "--runs", type=Path, metavar="DIR", help="default: runs/mujoco, or for your own runs runs/benchmark"
    )
    parser.add_argument("--commit", help="the library's commit, where neither pip nor git knows it")
    parser.add_argument("--list", action="store_true", help="list the runs that are left, and start none")
    args = parser.parse_args(argv)

    sys.path.append(os.getcwd())  # for module:Name
    jobs = read_sweep(args.sweep)
    if args.dataset is not None:
        jobs = [dataclasses.replace(job, settings=job.settings | {"dataset": args.dataset}) for job in jobs]
    jobs = choose_jobs(jobs, args.algorithms, args.envs, args.seeds, args.steps)
    commit = args.commit or library_commit()
    is_ours = args.sweep.resolve().parent == HERE / "sweeps" and all(j.variant == j.algorithm for j in jobs)
    is_ours &= "-" not in commit  # the library is a known commit, with no edit
    own = Path("runs/benchmark" + "".join(commit.partition("-dirty-")[1:]))  # one for each edit
    runs = args.runs or (HERE.parent / "runs/mujoco" if is_ours else own)
    results = args.results or (HERE / "results" if is_ours else runs / "results")

    def result_path(job: Job) -> Path:
        env, variant, seed = dataclasses.replace(job, suffix="").folder.parts
        return results / variant / f"{env}-{job.budget()}-{seed}.csv"

    options = {"workers": args.workers, "scheduler": args.scheduler, "commit": commit}
    return 1 if run_benchmark(jobs, result_path, runs, dry_run=args.list, **options) else 0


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
