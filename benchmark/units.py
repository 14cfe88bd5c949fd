"""Does an algorithm, with no setting given, learn a small task as well in other units?

    python benchmark/units.py [ALGORITHM ...] [--seeds 0 1 2]

Each finished run is appended to results/units.jsonl, and a run that is there is skipped. The table gives
how far each algorithm gets from a random policy's score to its own plain one, as a mean over seeds.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import mean
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformAction, TransformObservation, TransformReward
from timing.tables import table

import tianshou_like as tl

RESULTS = Path(__file__).parent / "results"
CARTPOLE, PENDULUM, PUSHED_POLE = "CartPole-v1", "Pendulum-v1", "CartPole, Box"
TASKS = {
    "ppo": PUSHED_POLE,
    **dict.fromkeys(("sac", "td3", "ddpg"), PENDULUM),
    "dqn": CARTPOLE,
    **dict.fromkeys(("a2c", "trpo"), PUSHED_POLE),
    **dict.fromkeys(("tqc", "crossq", "td7", "flash_sac"), PENDULUM),
    **dict.fromkeys(("qrdqn", "rainbow", "discrete_sac"), CARTPOLE),
}
NOISE = {CARTPOLE: 1.0, PUSHED_POLE: 1.0, PENDULUM: 5.0}  # about the size of a random policy's rewards
OF_REWARDS = ("rewards x100", "rewards x0.01", "noisy rewards")
OF_ACTIONS = ("uneven bounds", "locked bounds")
CHANGES = ("observations", *OF_REWARDS, *OF_ACTIONS)
EPISODES, EVAL_SEED = 30, 1000

Run = tuple[str, str, int]
"""An algorithm, what it is tried on, and a seed."""


class PushedPole(gym.ActionWrapper[Any, Any, Any]):
    """CartPole whose action is the force on the cart."""

    def __init__(self) -> None:
        super().__init__(gym.make(CARTPOLE))
        self.action_space = Box(-1, 1, (1,))

    def action(self, action: Any) -> int:
        self.set_wrapper_attr("force_mag", 10 * abs(float(action[0])))
        return int(action[0] > 0)


def make_env(task: str, change: str) -> gym.Env[Any, Any]:
    """The task under one change of units, or "plain"."""
    env: Any = PushedPole() if task == PUSHED_POLE else gym.make(task)
    match change:
        case "observations":
            space = Box(-np.inf, np.inf, env.observation_space.shape)
            return TransformObservation(env, lambda obs: 1000 * obs + 5000, space)
        case "rewards x100":
            return TransformReward(env, lambda reward: 100 * float(reward))
        case "rewards x0.01":
            return TransformReward(env, lambda reward: 0.01 * float(reward))
        case "noisy rewards":
            return TransformReward(env, lambda reward: reward + env.np_random.normal(0, NOISE[task]))
        case "uneven bounds":
            return TransformAction(env, lambda act: env.action_space.high * (act - 600) / 500, Box(100, 1100))
        case "locked bounds":
            locked = np.array([0, 5, -300], np.float32)
            space = Box(np.append(env.action_space.low, locked), np.append(env.action_space.high, locked))
            return TransformAction(env, lambda act: act[:1], space)
    return env


def final_score(policy: tl.Policy, env: Any, episodes: int) -> float:
    """The greedy policy's mean return. Every policy gets the same first states."""
    with tl.make_envs(env, 10) as envs:
        return float(tl.evaluate(policy, envs, episodes, seed=EVAL_SEED).mean)


def score(algorithm: str, change: str, seed: int, **settings: Any) -> float:
    """What the last policy of a run scores, in the task's own rewards."""
    task = TASKS[algorithm]
    env = functools.partial(make_env, task, change)
    policy = tl.train(algorithm, env, seed=seed, eval_every=None, progress=False, **settings).policy
    test_env = functools.partial(make_env, task, "plain" if change in OF_REWARDS else change)
    return final_score(policy, test_env, EPISODES)


@functools.cache
def random_score(task: str) -> float:
    """The mean return of uniformly random actions."""
    env = make_env(task, "plain")
    env.action_space.seed(EVAL_SEED)
    total = 0.0
    for episode in range(EPISODES):
        env.reset(seed=EVAL_SEED + episode)
        is_over = False
        while not is_over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total += float(reward)
            is_over = terminated or truncated
    return total / EPISODES


def complete(path: Path, runs: Iterable[Run], measure: Callable[[str, str, int], float]) -> dict[Run, float]:
    """The score of every run in the file at `path`, once any of `runs` that it lacks is measured."""
    path.touch()
    rows = map(json.loads, path.read_text().splitlines())
    scores = {(row["algorithm"], row["case"], row["seed"]): row["score"] for row in rows}
    for run in runs:
        if run not in scores:
            start = time.process_time()
            scores[run] = round(measure(*run), 1)
            row = dict(zip(("algorithm", "case", "seed"), run), score=scores[run])
            with path.open("a") as file:
                print(json.dumps(row | {"cpu_seconds": round(time.process_time() - start, 1)}), file=file)
    return scores


def parse_arguments(description: str | None, seeds: Iterable[int]) -> argparse.Namespace:
    """The algorithms and the seeds to run."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("algorithms", nargs="*", default=list(TASKS))
    parser.add_argument(
        "--seeds", nargs="*", type=int, default=list(seeds), help="none only prints the table"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.algorithms) - set(TASKS):
        parser.error(f"unknown algorithms {sorted(unknown)}; choose from {list(TASKS)}")
    return arguments


def changes_for(algorithm: str) -> list[str]:
    """Discrete actions have no bounds to change."""
    return [change for change in CHANGES if change not in OF_ACTIONS or TASKS[algorithm] != CARTPOLE]


def summary(scores: dict[Run, float]) -> str:
    """A row for each algorithm, over the seeds that have all their runs."""
    rows = []
    for algorithm, task in TASKS.items():
        cases = ["plain", *changes_for(algorithm)]
        seeds = {seed for *_, seed in scores if all((algorithm, case, seed) in scores for case in cases)}
        if seeds:
            means = {case: mean(scores[algorithm, case, seed] for seed in seeds) for case in cases}
            floor, plain = random_score(task), means["plain"]
            row = {"Algorithm": algorithm, "Task": task, "Seeds": str(len(seeds))}
            row |= {"Random": f"{floor:.0f}", "Plain": f"{plain:.0f}"}
            shares = {case: f"{(means[case] - floor) / (plain - floor):.2f}" for case in cases}
            rows.append(row | {change.capitalize(): shares.get(change, "") for change in CHANGES})
    return table(rows)


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, range(3))
    wanted = [
        (algorithm, case, seed)
        for seed in arguments.seeds
        for algorithm in arguments.algorithms
        for case in ("plain", *changes_for(algorithm))
    ]
    print(summary(complete(RESULTS / "units.jsonl", wanted, score)))
