"""Train `auto` with the preset "fast", and write each run's return against its time to results/fast/.

Tianshou's SAC is timed after each run, on the same machine. A run that has a file is skipped, and an
interrupted one is resumed. docs/benchmark.md has more.
"""

import argparse
import functools
import subprocess
from collections.abc import Sequence
from pathlib import Path

from run_mujoco import HERE, exit_with
from speed import install_peers, vector_unit

from tianshou_like.studies.benchmark import choose_jobs, run_benchmark
from tianshou_like.studies.grid import read_sweep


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

    peers = functools.cache(lambda: args.peers or install_peers())
    failures = run_benchmark(
        choose_jobs(read_sweep(HERE / "sweeps/fast.toml"), None, args.envs, args.seeds, args.steps),
        lambda job: args.results / f"{job.env}-seed{job.seed}.csv",
        args.runs,
        commit=args.commit,
        columns=["train_seconds"],
        facts=lambda job: {
            "tianshou_step_seconds": tianshou_pace(peers(), job.env),
            "vectors": vector_unit(),
        },
        workers=args.workers,
    )
    return 1 if failures else 0


def tianshou_pace(python: str, env: str) -> float:
    """The CPU seconds that Tianshou's SAC takes for one env step and its update."""
    command = [python, str(HERE / "timing/tianshou_pace.py"), env]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return round(float(output.splitlines()[-1]), 5)


if __name__ == "__main__":
    exit_with(main)
