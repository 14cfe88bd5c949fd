"""Return and speed of recurrent PPO against `seq_len`: the tables of docs/recurrent.md.

    python benchmark/recurrent.py

Each finished run is a line of the results file, and is not run again. Speeds are timed afresh at the end,
which takes a minute and needs an idle machine.
"""

import argparse
import json
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import tianshou_like as tl

RESULTS = Path(__file__).parent / "results" / "recurrent.jsonl"
SEEDS = (0, 1, 2)
DELAY = 20
Variant = tuple[str | None, int | None]  # the core and `seq_len`


class Recall(gym.Env[Any, Any]):
    """Shows a cue of -1 or 1, and pays 1 for naming it `delay` steps later. Chance earns 0.5.

    An observation holds the cue (0 after the first step), whether to answer now, and a distracting -1 or 1.
    """

    def __init__(self, delay: int = DELAY) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (3,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.t, self.cue = 0, self._sign()
        return np.array([self.cue, 0, self._sign()], np.float32), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        answered = self.t == self.delay
        self.t += 1
        obs = np.array([0, self.t == self.delay, self._sign()], np.float32)
        return obs, float(answered and 2 * action - 1 == self.cue), answered, False, {}

    def _sign(self) -> int:
        return 1 if self.np_random.random() < 0.5 else -1


def blind_cartpole() -> gym.Env[Any, Any]:
    """CartPole-v1 with the cart's position and the pole's angle, but not their velocities."""
    env = gym.make("CartPole-v1", disable_env_checker=True)
    space: Any = env.observation_space
    seen = gym.spaces.Box(space.low[::2], space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], seen)


class Task(NamedTuple):
    title: str
    env: Callable[[], gym.Env[Any, Any]]
    total_steps: int
    eval_every: int
    eval_episodes: int
    goal: float
    digits: int
    lengths: tuple[int | None, ...]


TASKS = {
    "recall": Task(
        f"Recall after {DELAY} steps", Recall, 102_400, 10_240, 200, 0.95, 2, (1, 4, 16, 32, None)
    ),
    "cartpole": Task(
        "CartPole without velocities", blind_cartpole, 199_680, 13_312, 10, 475, 0, (1, 4, 16, 32, None)
    ),
}


def train(
    task: Task, variant: Variant, seed: int, steps: int, callback: Callable[[tl.Trainer], None]
) -> None:
    """Train with the recurrent preset, or for the MLP with the classic one."""
    options = {"recurrent": variant[0], "seq_len": variant[1], "eval_every": None, "threads": 1}
    tl.train("ppo", task.env, total_steps=steps, seed=seed, callbacks=[callback], progress=False, **options)


def learn(task: Task, variant: Variant, seed: int) -> list[tuple[int, float]]:
    """The env step and mean return of each evaluation of a whole run."""
    curve = []

    def evaluate(trainer: tl.Trainer) -> None:
        if trainer.env_steps % task.eval_every == 0:
            scores = tl.evaluate(trainer.policy, test_envs, task.eval_episodes, seed=trainer.env_steps + seed)
            curve.append((trainer.env_steps, scores.mean))

    with tl.make_envs(task.env, 10) as test_envs:
        train(task, variant, seed, task.total_steps, evaluate)
    return curve


def speed(task: Task, variant: Variant, seed: int) -> float:
    """Env steps a second over the six rollouts after the first."""
    stamps = []
    train(
        task, variant, seed, 7 * 1024, lambda trainer: stamps.append((trainer.env_steps, time.perf_counter()))
    )
    steps, seconds = np.subtract(stamps[-1], stamps[0])
    return steps / seconds


def variants(task: Task) -> list[Variant]:
    """The rows of a table."""
    return [(None, None), *(("lstm", length) for length in task.lengths), ("gru", None)]


def table(name: str, records: list[dict[str, Any]]) -> str:
    """One task's results as Markdown, with a figure for each seed."""
    task = TASKS[name]
    rounds = [{variant: speed(task, variant, seed) for variant in variants(task)} for seed in SEEDS]
    lines = [
        f"| Core | `seq_len` | Final return | Thousand steps to {task.goal:g} | Steps a second |",
        "|---|---|---|---|---|",
    ]
    for core, length in variants(task):
        runs = [r for r in records if (r["task"], r["recurrent"], r["seq_len"]) == (name, core, length)]
        runs.sort(key=lambda record: record["seed"])
        finals = ", ".join(f"{r['curve'][-1][1]:.{task.digits}f}" for r in runs)
        firsts = [next((step for step, score in r["curve"] if score >= task.goal), None) for r in runs]
        reached = ", ".join("never" if step is None else f"{step / 1000:.0f}" for step in firsts)
        pace = round(statistics.median(speeds[core, length] for speeds in rounds), -2)
        names = f"{core.upper()} | {length or 'Whole episodes'}" if core else "None (MLP) |"
        lines.append(f"| {names} | {finals} | {reached} | {pace:,.0f} |")
    return "\n".join([f"{task.title}, {task.total_steps:,} steps:", "", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file of finished runs")
    parser.add_argument("--max-runs", type=int, help="stop after this many new runs")
    args = parser.parse_args()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    text = args.results.read_text() if args.results.exists() else ""
    records = [json.loads(line) for line in text.splitlines()]
    done = {(r["task"], r["recurrent"], r["seq_len"], r["seed"]) for r in records}
    keys = [
        (name, *variant, seed) for name, task in TASKS.items() for variant in variants(task) for seed in SEEDS
    ]
    missing = [key for key in keys if key not in done]
    for key in missing[: args.max_runs]:
        record = dict(zip(("task", "recurrent", "seq_len", "seed"), key))
        records.append(record | {"curve": learn(TASKS[key[0]], key[1:3], key[3]), "cpu": _cpu()})
        partial = args.results.with_suffix(".tmp")  # renamed, so that a kill leaves no half of a line
        partial.write_text("".join(json.dumps(record) + "\n" for record in records))
        partial.replace(args.results)
        print(f"{len(records)} of {len(keys)}: {key}", flush=True)
    if len(missing[: args.max_runs]) == len(missing):
        print("\n\n".join(table(name, records) for name in TASKS))


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((x.partition(": ")[2] for x in lines if x.startswith("model name")), platform.processor())


if __name__ == "__main__":
    main()
