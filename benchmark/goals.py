"""How often a policy reaches its goal, with hindsight and without: the table of docs/goals.md.

    pip install gymnasium-robotics
    python benchmark/goals.py

Each finished run is a line of the results file, and is not run again. A score is that of the last policy.
"""

import argparse
import json
import runpy
import time
from pathlib import Path
from typing import Any, NamedTuple

from timing.tables import table

import tianshou_like as tl

HERE = Path(__file__).parent
BitFlip = runpy.run_path(str(HERE.parent / "examples" / "goals.py"))["BitFlip"]
EPISODES = 100


class Task(NamedTuple):
    algorithm: str
    env: Any
    success: str  # as for `log_info`
    settings: dict[str, Any]


TASKS = {
    "15 bits": Task(
        "dqn",
        lambda: BitFlip(15),
        "is_success",
        {
            "total_steps": 15_000,
            "hidden_sizes": [256],
            "gamma": 0.9,
            "step_per_collect": 16,
            "update_per_step": 0.25,
            "batch_size": 128,
            "target_every": 100,
        },
    ),
    "PointMaze_Open-v3": Task(
        "sac",
        "gymnasium_robotics:PointMaze_Open-v3",
        "success:max",
        {
            "total_steps": 15_000,
            "hidden_sizes": [64, 64],
            "gamma": 0.98,
            "lr": 2e-3,
            "num_envs": 4,
            "update_per_step": 0.5,
            "batch_size": 128,
            "start_steps": 3000,
        },
    ),
}


def run(task: Task, hindsight: bool, seed: int) -> dict[str, float]:
    started = time.process_time()
    options = {"preset": "plain", "eval_every": None, "progress": False, **task.settings}
    policy = tl.train(task.algorithm, task.env, seed=seed, hindsight=hindsight, **options).policy
    seconds = time.process_time() - started
    with tl.make_envs(task.env, 10, seed=1000 + seed) as envs:
        scores = tl.evaluate(policy, envs, EPISODES, log_info=[task.success])
    return {"success": scores.info_means[task.success], "return": scores.mean, "cpu_seconds": round(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=HERE / "results" / "goals.jsonl")
    args = parser.parse_args()
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    records = [json.loads(line) for line in lines]

    def success(name: str, hindsight: bool, seed: int) -> float:
        key = {"task": name, "hindsight": hindsight, "seed": seed, "settings": TASKS[name].settings}
        record = next((record for record in records if key.items() <= record.items()), None)
        if record is None:
            record = key | run(TASKS[name], hindsight, seed)
            with args.results.open("a") as file:
                print(json.dumps(record), file=file)
        return record["success"]

    rows = []
    for name in args.tasks:
        task = TASKS[name]
        row = {
            "Task": name,
            "Algorithm": task.algorithm.upper(),
            "Steps": f"{task.settings['total_steps']:,}",
        }
        for title, hindsight in (("With hindsight", True), ("Without", False)):
            row[title] = ", ".join(f"{EPISODES * success(name, hindsight, seed):.0f}" for seed in args.seeds)
        rows.append(row)
    print(table(rows))


if __name__ == "__main__":
    main()
