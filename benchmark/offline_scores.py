"""Record datasets from briefly trained policies, and run sweeps/offline.toml on them.

Whatever is already there is kept. Further arguments, such as --workers, go to run_mujoco.py.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import run_mujoco

import tianshou_like as tl

SEED = 100  # none of the sweep's


class Source(NamedTuple):
    """The run whose policy explores to make a dataset, and the steps that are recorded."""

    algorithm: str
    total_steps: int
    recorded_steps: int
    settings: dict[str, Any]


SOURCES = {
    "HalfCheetah-v5": Source("sac", 40_000, 100_000, {"hidden_sizes": (128, 128), "start_steps": 3000}),
    "Pendulum-v1": Source("sac", 4000, 20_000, {}),
    "CartPole-v1": Source("dqn", 5000, 20_000, {}),
}


def dataset_of(env: str, folder: Path) -> Path:
    """The file of `env`'s dataset, which is made if it is not in `folder`."""
    source = SOURCES[env]
    run_dir = folder / env / f"{source.algorithm}-{source.total_steps}"
    dataset = run_dir.with_suffix(".h5")
    if dataset.exists():
        return dataset
    if run_dir.exists():
        tl.resume(run_dir)
    else:
        settings = {"total_steps": source.total_steps, "eval_every": None, **source.settings}
        tl.train(source.algorithm, env, seed=SEED, run_dir=run_dir, **settings)
    options = ["--stochastic", "--steps", str(source.recorded_steps), "--seed", str(SEED)]
    subprocess.run([sys.executable, "-m", "tianshou_like", "collect", run_dir, dataset, *options], check=True)
    return dataset


def main() -> int:
    """Return 1 if a run failed."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--envs", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--data", type=Path, default=run_mujoco.HERE.parent / "runs/datasets", metavar="DIR")
    args, others = parser.parse_known_args()
    sweep = run_mujoco.HERE / "sweeps/offline.toml"
    statuses = []
    for env in args.envs:
        dataset = dataset_of(env, args.data)
        statuses.append(
            run_mujoco.main([f"--sweep={sweep}", f"--envs={env}", f"--dataset={dataset}", *others])
        )
    return max(statuses)


if __name__ == "__main__":
    sys.exit(main())
