"""Print the resident memory at each tenth of two long runs, with logs and checkpoints on. Linux only."""

import argparse
import multiprocessing
import os
import tempfile
from pathlib import Path

import tianshou_like as tl

RUNS = {
    "ppo": {"total_steps": 5_000_000},
    "dqn": {"total_steps": 1_000_000, "buffer_size": 100_000},  # ten times its capacity
}


def resident_megabytes() -> float:
    """The memory of this process that is in RAM."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure(algorithm: str) -> None:
    """Train on CartPole, and print one row of a Markdown table."""
    settings, readings = RUNS[algorithm], []

    def read(trainer: tl.Trainer) -> None:
        if trainer.env_steps >= (len(readings) + 1) * settings["total_steps"] / 10:
            readings.append(f"{resident_megabytes():.1f}")

    with tempfile.TemporaryDirectory() as folder:
        options = {"run_dir": folder, "callbacks": [read], "eval_every": 50_000, "progress": False}
        tl.train(algorithm, "CartPole-v1", **options | settings)
    print(f"| {algorithm.upper()}, {settings['total_steps']:,} steps | {' | '.join(readings)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=list(RUNS), default=list(RUNS))
    algorithms = parser.parse_args().algorithms
    print(f"| MB at | {' | '.join(f'{n}0%' for n in range(1, 11))} |\n|---|{'---:|' * 10}", flush=True)
    for name in algorithms:  # each in a process of its own, so that neither inherits the other's heap
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name,))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
