"""Train `auto` with the preset "fast", and write each run's return against its time to results/fast/.

Tianshou's SAC is timed after each run, on the same machine. A run that has a file is skipped, and an
interrupted one is resumed. docs/benchmark.md has more.
"""

import argparse
import subprocess
from collections.abc import Sequence
from pathlib import Path

from run_mujoco import HERE, choose, exit_with, library_commit, write_result
from speed import install_peers, vector_unit

from tianshou_like.studies.grid import read_sweep
from tianshou_like.studies.jobs import Job
from tianshou_like.studies.sweep import run_sweep
from tianshou_like.studies.text import count, folder_name


def main(argv: Sequence[str] | None = None) -> int:
    """Run what the arguments choose, and return 1 if a run failed."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--envs", nargs="+", metavar="NAME", help="only these, such as Hopper Ant-v4")
    parser.add_argument("--seeds", nargs="+", metavar="S", help="only these, of 0-2")
    parser.add_argument("--steps", type=int, metavar="N", help="the budget, instead of the preset's")
    parser.add_argument("--workers", type=int, metavar="N", help="runs at a time (default: one a core)")
    parser.add_argument("--peers", help="a Python that has Tianshou (default: `make peers`)")
    parser.add_argument("--results", type=Path, default=HERE / "results/fast", metavar="DIR")
    parser.add_argument(
        "--runs", type=Path, default=HERE.parent / "runs/fast", metavar="DIR", help="for run directories"
    )
    parser.add_argument("--commit", help="the library's commit, where neither pip nor git knows it")
    args = parser.parse_args(argv)

    def path_of(job: Job) -> Path:
        return args.results / f"{job.env}-seed{job.seed}.csv"

    jobs = choose(read_sweep(HERE / "sweeps/fast.toml"), None, args.envs, args.seeds, args.steps)
    left = [job for job in jobs if not path_of(job).exists()]
    print(f"{count(len(jobs), 'run')} chosen, {len(jobs) - len(left)} already in {args.results}", flush=True)
    if not left:
        return 0
    commit = args.commit or library_commit()
    peers = args.peers or install_peers()

    def record(job: Job, run_dir: Path) -> None:
        facts = {"tianshou_step_seconds": tianshou_pace(peers, job.env), "vectors": vector_unit()}
        write_result(path_of(job), run_dir, commit, columns=["train_seconds"], **facts)

    folder = args.runs / folder_name(commit)
    failures = run_sweep(left, folder, workers=args.workers, keep_checkpoints=False, on_finished=record)
    print(f"{len(left) - len(failures)} finished, {len(failures)} failed")
    return 1 if failures else 0


def tianshou_pace(python: str, env: str) -> float:
    """The CPU seconds that Tianshou's SAC takes for one env step and its update."""
    command = [python, str(HERE / "timing/tianshou_pace.py"), env]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return round(float(output.splitlines()[-1]), 5)


if __name__ == "__main__":
    exit_with(main)
