"""Train `auto` with the preset "fast", and write each run's return against its time to results/fast/.

Then time two threads, Stable-Baselines3 and Tianshou briefly on each env, which needs an idle machine.
Whatever has a file is skipped, and an interrupted run is resumed. docs/benchmark.md has more.
"""

import argparse
import functools
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from run_mujoco import HERE, exit_with
from speed import install_peers, vector_unit

from tianshou_like.core.files import write_text
from tianshou_like.studies.benchmark import choose_jobs, run_benchmark
from tianshou_like.studies.grid import read_sweep


def main(argv: Sequence[str] | None = None) -> int:
    """Run what the arguments choose, and return 1 if a run failed."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--envs", nargs="+", metavar="NAME", help="only these, such as Hopper Ant-v4")
    parser.add_argument("--seeds", nargs="+", metavar="S", help="only these, of 10-12")
    parser.add_argument("--steps", type=int, metavar="N", help="the budget, instead of the preset's")
    parser.add_argument("--workers", type=int, metavar="N", help="runs at a time (default: one a core)")
    parser.add_argument("--peers", help="a Python that has the peers (default: `make peers`)")
    parser.add_argument("--results", type=Path, default=HERE / "results/fast", metavar="DIR")
    parser.add_argument(
        "--runs", type=Path, default=HERE.parent / "runs/fast", metavar="DIR", help="for run directories"
    )
    parser.add_argument("--commit", help="the library's commit, where neither pip nor git knows it")
    args = parser.parse_args(argv)

    jobs = choose_jobs(read_sweep(HERE / "sweeps/fast.toml"), None, args.envs, args.seeds, args.steps)
    failures = run_benchmark(
        jobs,
        lambda job: args.results / f"{job.env}-seed{job.seed}.csv",
        args.runs,
        commit=args.commit,
        columns=["train_seconds"],
        facts=lambda job: {"vectors": vector_unit()},
        workers=args.workers,
    )
    if failures:
        return 1
    peers = functools.cache(lambda: args.peers or install_peers())
    for env in dict.fromkeys(job.env for job in jobs):
        path = args.results / f"{env}-speeds.json"
        if not path.exists():
            print(f"Timing {env} beside the peers", flush=True)
            write_text(path, json.dumps(time_briefly(peers(), env)) + "\n")
    return 0


def time_briefly(python: str, env: str) -> dict[str, float]:
    """The env steps a second that timing/fast_preset.py measures with the peers' `python`."""
    command = [python, "-m", "timing.fast_preset", env]
    folders = filter(None, [str(HERE), os.environ.get("PYTHONPATH")])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    output = subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {name: round(speed, 1) for name, speed in json.loads(output.splitlines()[-1]).items()}


if __name__ == "__main__":
    exit_with(main)
