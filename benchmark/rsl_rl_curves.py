"""Our PPO beside rsl_rl's on one rsl_rl `VecEnv`, at equal settings. Run it with the Python of `make peers`.

It prints the mean reward a step over each few iterations, as the mean and the range over the seeds.
"""

import argparse
from typing import Any

import numpy as np
import torch
from rsl_rl.env import VecEnv
from timing.batches import ROLLOUT, Motors, rsl_rl_runner
from timing.tables import table

import tianshou_like as tl

POINTS = 6


class Recorded(Motors, VecEnv):
    """Keeps the mean reward of each step, so that both libraries are measured by the simulator itself."""

    def __init__(self, num_envs: int, seed: int) -> None:
        super().__init__(num_envs, seed=seed)
        self.rewards: list[float] = []

    def step(self, actions: torch.Tensor) -> Any:
        result = super().step(actions)
        self.rewards.append(float(result[1].mean()))
        return result


def curve(library: str, seed: int, args: argparse.Namespace) -> np.ndarray:
    sim = Recorded(args.num_envs, seed)
    if library == "rsl_rl":
        torch.manual_seed(seed)
        rsl_rl_runner(sim, args.hidden_sizes).learn(args.iterations, init_at_random_ep_len=True)
    else:
        settings = {"preset": "batched", "hidden_sizes": args.hidden_sizes, "progress": False}
        tl.train("ppo", sim, total_steps=args.iterations * ROLLOUT * args.num_envs, seed=seed, **settings)
    return np.reshape(sim.rewards, (POINTS, -1)).mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-envs", type=int, default=256)
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--hidden-sizes", type=int, nargs="+", default=[64, 64])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for library in ("tianshou_like", "rsl_rl"):
        curves = np.array([curve(library, seed, args) for seed in range(args.seeds)])
        cells = [f"{point.mean():.3f} ({point.min():.3f} to {point.max():.3f})" for point in curves.T]
        ends = [str(args.iterations * (index + 1) // POINTS) for index in range(POINTS)]
        rows.append({"Up to iteration": library, **dict(zip(ends, cells))})
    print(table(rows))


if __name__ == "__main__":
    main()
