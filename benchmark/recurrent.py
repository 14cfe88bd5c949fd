"""Returns with and without memory: the tables of docs/recurrent.md.

    python benchmark/recurrent.py                     # all tasks
    python benchmark/recurrent.py cartpole-dqn pendulum-sac pendulum-td3

Each finished run is a line of the results file, and is not run again.
"""

import argparse
import json
import platform
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import tianshou_like as tl

RESULTS = Path(__file__).parent / "results" / "recurrent.jsonl"
SEEDS = (0, 1, 2)
DELAY = 20
Variant = tuple[str | None, int | None]  # the core, and `seq_len` if it is not the default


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


def blind_pendulum() -> gym.Env[Any, Any]:
    """Pendulum-v1 with the angle's cosine and sine, but not its velocity."""
    env = gym.make("Pendulum-v1", disable_env_checker=True)
    return gym.wrappers.TransformObservation(env, lambda obs: obs[:2], gym.spaces.Box(-1, 1, (2,)))


class Task(NamedTuple):
    algorithm: str
    env: Callable[[], gym.Env[Any, Any]]
    total_steps: int
    eval_every: int
    eval_episodes: int
    goal: float
    variants: tuple[Variant, ...] = ((None, None), ("gru", None))


UNROLLS = ((None, None), *(("lstm", length) for length in (1, 4, 16, 32, None)), ("gru", None))
TASKS = {
    "recall": Task("ppo", Recall, 102_400, 10_240, 200, 0.95, UNROLLS),
    "cartpole": Task("ppo", blind_cartpole, 199_680, 13_312, 10, 475, UNROLLS),
    "pendulum-sac": Task("sac", blind_pendulum, 15_000, 1500, 20, -250),
    "pendulum-td3": Task("td3", blind_pendulum, 15_000, 1500, 20, -250),
    "cartpole-dqn": Task("dqn", blind_cartpole, 60_000, 6000, 20, 450),
    "recall-dqn": Task("dqn", Recall, 20_000, 2000, 200, 0.95),
}


def learn(task: Task, variant: Variant, seed: int) -> list[tuple[int, float]]:
    """The env step and mean return of each evaluation of a whole run, with the preset's settings."""
    curve: list[tuple[int, float]] = []

    def evaluate(trainer: tl.Trainer) -> None:
        if trainer.env_steps // task.eval_every > len(curve):
            scores = tl.evaluate(trainer.policy, test_envs, task.eval_episodes, seed=trainer.env_steps + seed)
            curve.append((trainer.env_steps, scores.mean))

    settings: dict[str, Any] = {
        name: value for name, value in zip(("recurrent", "seq_len"), variant) if value
    }
    settings |= {"total_steps": task.total_steps, "eval_every": None, "threads": 1, "progress": False}
    with tl.make_envs(task.env, 10) as test_envs:
        tl.train(task.algorithm, task.env, seed=seed, callbacks=[evaluate], **settings)
    return curve


def table(name: str, records: list[dict[str, Any]]) -> str:
    """One task's results as Markdown, with a figure for each seed."""
    task = TASKS[name]
    digits = 2 if abs(task.goal) < 1 else 0
    lines = [
        f"| Core | `seq_len` | Final return | Mean | Thousand steps to {task.goal:g} |",
        "|---|---|---|--:|---|",
    ]
    for core, length in task.variants:
        runs = [r for r in records if (r["task"], r["recurrent"], r["seq_len"]) == (name, core, length)]
        runs.sort(key=lambda record: record["seed"])
        finals = [r["curve"][-1][1] for r in runs]
        each = ", ".join(f"{final:.{digits}f}" for final in finals)
        firsts = [next((step for step, score in r["curve"] if score >= task.goal), None) for r in runs]
        reached = ", ".join("never" if step is None else f"{step / 1000:.0f}" for step in firsts)
        names = f"{core.upper()} | {length or 'Default'}" if core else "None (MLP) |"
        lines.append(f"| {names} | {each} | {statistics.mean(finals):.{digits}f} | {reached} |")
    return "\n".join([f"{name}, {task.total_steps:,} steps:", "", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"any of {', '.join(TASKS)}")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file of finished runs")
    parser.add_argument("--max-runs", type=int, help="stop after this many new runs")
    args = parser.parse_args()
    for name in set(args.tasks) - TASKS.keys():
        parser.error(f"{name!r} is none of the tasks {', '.join(TASKS)}")
    args.results.parent.mkdir(parents=True, exist_ok=True)
    text = args.results.read_text() if args.results.exists() else ""
    records = [json.loads(line) for line in text.splitlines()]
    done = {(r["task"], r["recurrent"], r["seq_len"], r["seed"]) for r in records}
    keys = [
        (name, *variant, seed) for name in args.tasks for variant in TASKS[name].variants for seed in SEEDS
    ]
    missing = [key for key in keys if key not in done]
    for count, key in enumerate(missing[: args.max_runs], 1):
        record = dict(zip(("task", "recurrent", "seq_len", "seed"), key))
        records.append(record | {"curve": learn(TASKS[key[0]], key[1:3], key[3]), "cpu": _cpu()})
        partial = args.results.with_suffix(".tmp")  # renamed, so that a kill leaves no half of a line
        partial.write_text("".join(json.dumps(record) + "\n" for record in records))
        partial.replace(args.results)
        print(f"{count} of {len(missing)}: {key}", flush=True)
    if len(missing[: args.max_runs]) == len(missing):
        print("\n\n".join(table(name, records) for name in args.tasks))


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((x.partition(": ")[2] for x in lines if x.startswith("model name")), platform.processor())


if __name__ == "__main__":
    main()
