"""Kill training with SIGKILL at random moments, resume it, and compare with a run that was never stopped.

Each trial kills a fresh run once. Half of the trials wait for a save to begin, and kill inside it.
"""

import argparse
import collections
import csv
import functools
import multiprocessing
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

import tianshou_like as tl
from tianshou_like.experiments.runs import rehearse
from tianshou_like.policy import ALGORITHMS

SETTINGS = {"total_steps": 3000, "num_envs": 3, "hidden_sizes": (32, 32), "batch_size": 32, "progress": False}
SETTINGS |= {"checkpoint_every": 600, "eval_every": 500, "eval_episodes": 2, "log_every": 250}


@functools.cache
def env_for(algorithm: str) -> str | None:
    """An env whose actions the algorithm serves. None if it learns only from a dataset."""
    for env in ("CartPole-v1", "Pendulum-v1"):
        with suppress(tl.UsageError):
            rehearse(algorithm, env, eval_every=None)
            return env
    return None


def train(algorithm: str, run: Path) -> None:
    """Start a short run, in which the ring wraps."""
    replay = {"buffer_size": 1000, "start_steps": 200, "update_per_step": 0.25, "step_per_collect": 4}
    own = {"step_per_collect": 100} if ALGORITHMS[algorithm].on_policy else replay
    tl.train(algorithm, env_for(algorithm), run_dir=run, **SETTINGS | own)


def outcome(run: Path) -> list[object]:
    """The weights and optimisers of both policies, the buffer, the logs without times, and the files."""
    with (run / "progress.csv").open(newline="") as file:
        progress = [row | {"wall_time": "", "steps_per_second": ""} for row in csv.DictReader(file)]
    return [
        *(tl.load_policy(run / name).get_state() for name in ("policy.h5", "best_policy.h5")),
        vars(tl.import_dataset(run / "checkpoint.h5").transitions()),
        (run / "eval.csv").read_text(),
        progress,
        sorted(path.name for path in run.iterdir()),
    ]


def kill_once(algorithm: str, run: Path, delay: float, in_save: float | None) -> str | None:
    """Kill a run after `delay` seconds, or `in_save` seconds into the next save. None if it ended first."""
    process = multiprocessing.get_context("fork").Process(target=train, args=(algorithm, run))
    process.start()
    process.join(delay)
    if in_save is not None:
        while process.is_alive() and not any(run.glob(".*.tmp")):
            time.sleep(0.0002)
        time.sleep(in_save)
    process.kill()
    process.join()
    if process.exitcode == 0:
        return None
    if process.exitcode != -9:
        raise RuntimeError(f"{algorithm} ended by itself with status {process.exitcode}")
    if any(run.glob(".*.tmp")):
        return "inside a save"
    return "between saves" if (run / "checkpoint.h5").exists() else "before the first checkpoint"


def main(argv: list[str] | None = None) -> int:
    """Run the trials, and return 1 if any ended differently."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument(
        "--algorithms", nargs="+", choices=list(ALGORITHMS), help="by default, every online one"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # a forked child would wait for ever on the OpenMP threads of its parent
    args.algorithms = args.algorithms or list(filter(env_for, ALGORITHMS))
    for algorithm in args.algorithms:
        if env_for(algorithm) is None:
            parser.error(f"{algorithm} does not train on CartPole-v1 or Pendulum-v1 without a dataset")
    rng, moments, different = np.random.default_rng(args.seed), collections.Counter[str](), 0
    expected, seconds = {}, {}
    for algorithm in args.algorithms * 2:  # the first round loads the kernels
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            train(algorithm, Path(folder))
            seconds[algorithm], expected[algorithm] = time.perf_counter() - start, outcome(Path(folder))
    while (trial := moments.total()) < args.kills:
        turn, index = divmod(trial, len(args.algorithms))
        algorithm, in_save = args.algorithms[index], rng.uniform(0, 0.004) if turn % 2 else None
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder)
            moment = kill_once(algorithm, run, rng.uniform(0, seconds[algorithm]), in_save)
            if moment is None:
                continue
            moments[moment] += 1
            if (run / "settings.json").exists():
                tl.resume(run)
            else:  # killed before it had recorded what to run
                train(algorithm, run)
            try:
                np.testing.assert_equal(outcome(run), expected[algorithm])
            except AssertionError as error:
                different += 1
                print(f"{algorithm}, killed {moment}, differs: {error}")
    print(f"{moments.total()} kills: {', '.join(f'{n} {moment}' for moment, n in sorted(moments.items()))}")
    print(f"{moments.total() - different} ended identical, {different} different")
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
