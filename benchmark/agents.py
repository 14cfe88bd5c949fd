"""PPO with one shared policy on MPE2's simple_spread, beside random play: the table of docs/agents.md.

    pip install -c constraints.txt mpe2
    python benchmark/agents.py

Each finished seed is a line of the results file, and is not run again.
"""

import argparse
import importlib.metadata
import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np

import tianshou_like as tl
from tianshou_like.core.files import write_text

RESULTS = Path(__file__).parent / "results" / "agents.jsonl"
ENV = "mpe2.simple_spread_v4:parallel_env"
SEEDS = (0, 1, 2)
TOTAL_STEPS = 240_000
SETTINGS: dict[str, Any] = {
    "num_envs": 8,
    "step_per_collect": 2400,
    "batch_size": 240,
    "repeat": 8,
    "lr": tl.Schedule(2e-3, 0, TOTAL_STEPS),
    "gamma": 0.9,
    "gae_lambda": 0.8,
    "entropy_weight": 0.01,
    "eval_every": 60_000,
    "eval_episodes": 20,
}
EPISODES = 100
N_ACTION = 5


def measure(seed: int) -> dict[str, Any]:
    """Train, and score the last policy and two baselines from the same starting positions."""
    start = time.process_time()
    result = tl.train("ppo", ENV, seed=seed, total_steps=TOTAL_STEPS, progress=False, **SETTINGS)
    record: dict[str, Any] = {"seed": seed, "cpu_seconds": round(time.process_time() - start, 1)}
    rng = np.random.default_rng(seed)
    players = {"random": lambda obs: rng.integers(N_ACTION), "still": lambda obs: 0, "ppo": result.policy}
    for name, player in players.items():
        returns = tl.evaluate(player, ENV, EPISODES, seed=seed).returns
        standard_error = returns.std(ddof=1) / math.sqrt(EPISODES)
        record[name] = {"mean": round(returns.mean(), 2), "standard_error": round(standard_error, 2)}
    record["curve"] = [[score.env_step, round(score.return_mean, 2)] for score in result.evaluations]
    record["versions"] = {name: importlib.metadata.version(name) for name in ("mpe2", "pettingzoo", "torch")}
    return record


def table(records: list[dict[str, Any]]) -> str:
    """The results as Markdown."""
    lines = ["| Seed | Random play | Standing still | PPO |", "|---|--:|--:|--:|"]
    for record in sorted(records, key=lambda record: record["seed"]):
        scores = [record[name] for name in ("random", "still", "ppo")]
        cells = [f"{score['mean']:.1f} ± {score['standard_error']:.1f}" for score in scores]
        lines.append(f"| {record['seed']} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file of finished runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, metavar="S", help="default: 0 1 2")
    args = parser.parse_args()
    text = args.results.read_text() if args.results.exists() else ""
    records = [json.loads(line) for line in text.splitlines()]
    for seed in args.seeds:
        if all(record["seed"] != seed for record in records):
            records.append(measure(seed))
            write_text(args.results, "".join(json.dumps(record) + "\n" for record in records))
    print(table(records))


if __name__ == "__main__":
    main()
