"""Does a good policy from elsewhere stay good while it trains on here?

Each case makes one good policy, and starts three runs of 10,000 steps from it with default settings.
It prints each run's evaluations, which are every 1,000 steps.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import torch

import tianshou_like as tl

QUIET = {"progress": False, "eval_every": None}


def clone(folder):
    """A clone of a CartPole expert."""
    expert = tl.train("ppo", "CartPole-v1", seed=100, **QUIET).policy
    with tl.make_envs("CartPole-v1", seed=100) as envs:
        steps = tl.record_dataset(expert, envs, 10_000)
    return tl.train("bc", dataset=steps, seed=100, **QUIET).policy


def imported(name, env, total_steps, **settings):
    """A maker of a model that Stable-Baselines3 trained."""

    def make(folder):
        import stable_baselines3 as sb3

        model = getattr(sb3, name)("MlpPolicy", env, seed=100, **copy.deepcopy(settings))  # it edits them
        model.learn(total_steps).save(folder / "model.zip")
        return tl.import_sb3(folder / "model.zip", env)

    return make


SMALL = {"learning_rate": 1e-3, "gamma": 0.98, "policy_kwargs": {"net_arch": [64, 64]}}
CASES = {
    "bc-to-ppo": (clone, "ppo", "CartPole-v1"),
    "sb3-ppo": (imported("PPO", "CartPole-v1", 40_000), "ppo", "CartPole-v1"),
    "sb3-sac": (imported("SAC", "Pendulum-v1", 10_000, **SMALL), "sac", "Pendulum-v1"),
    "sb3-td3": (imported("TD3", "Pendulum-v1", 15_000, **SMALL), "td3", "Pendulum-v1"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--keep", type=Path, help="a folder that keeps the good policies between calls")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for case in args.cases:
            make, algorithm, env = CASES[case]
            folder = (args.keep or Path(scratch)) / case
            folder.mkdir(parents=True, exist_ok=True)
            if not (start := folder / "policy.h5").exists():
                make(folder).save(start)
            before = tl.evaluate(tl.load_policy(start), env, n_episode=20, seed=0)
            print(f"{case}: starts at {before.mean:.0f}")
            for seed in args.seeds:
                settings = {"total_steps": 10_000, "eval_every": 1000, "eval_episodes": 20, "progress": False}
                result = tl.train(algorithm, env, init_from=start, seed=seed, **settings)
                scores = [round(record.return_mean) for record in result.evaluations]
                print(f"  seed {seed}: lowest {min(scores)}, of {scores}", flush=True)


if __name__ == "__main__":
    main()
