"""PPO in PettingZoo envs, beside random play: the tables of docs/agents.md.

    pip install -c constraints.txt mpe2 pygame-ce
    python benchmark/agents.py

Each finished seed of a task is a line of the results file, and is not run again.
"""

import argparse
import importlib.metadata
import json
import math
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tianshou_like as tl
from tianshou_like.core.files import write_text

RESULTS = Path(__file__).parent / "results" / "agents.jsonl"
SEEDS = (0, 1, 2)

SPREAD = "mpe2.simple_spread_v4:parallel_env"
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

BOARD_GAMES = {
    "tictactoe": ("pettingzoo.classic.tictactoe_v3:env", 150_000, 0.2),
    "connect_four": ("pettingzoo.classic.connect_four_v3:env", 150_000, 0.05),
}
"""The env, the steps and the weight of the entropy."""
GAME_SETTINGS: dict[str, Any] = {
    "num_envs": 32,
    "step_per_collect": 1024,
    "batch_size": 256,
    "repeat": 4,
    "hidden_sizes": (128, 128),
    "activation": "relu",
    "recompute_advantages": False,
    "eval_every": None,
    "progress": False,
}
GAMES = 1000  # from each seat

TAG = "mpe2.simple_tag_v4:parallel_env"
PURSUERS, EVADER = ("adversary_0", "adversary_1", "adversary_2"), "agent_0"
EVADER_STEPS, PURSUER_STEPS = 20_000, 75_000
TAG_SETTINGS = GAME_SETTINGS | {"num_envs": 8, "gamma": 0.9, "gae_lambda": 0.8, "entropy_weight": 0.01}
CHASES = 200
REWARD_A_CATCH = 10  # to each pursuer


def summary(values: np.ndarray) -> dict[str, float]:
    """The mean and its standard error."""
    standard_error = values.std(ddof=1) / math.sqrt(len(values))
    return {"mean": round(values.mean(), 2), "standard_error": round(standard_error, 2)}


def spread(seed: int) -> dict[str, Any]:
    """Train, and score the last policy and two baselines from the same starting positions."""
    start = time.process_time()
    result = tl.train("ppo", SPREAD, seed=seed, total_steps=TOTAL_STEPS, progress=False, **SETTINGS)
    record: dict[str, Any] = {"cpu_seconds": round(time.process_time() - start, 1)}
    rng = np.random.default_rng(seed)
    players = {"random": lambda obs: rng.integers(N_ACTION), "still": lambda obs: 0, "ppo": result.policy}
    for name, player in players.items():
        record[name] = summary(tl.evaluate(player, SPREAD, EPISODES, seed=seed).returns)
    record["curve"] = [[score.env_step, round(score.return_mean, 2)] for score in result.evaluations]
    return record


def board_game(name: str, seed: int) -> dict[str, Any]:
    """Train against past copies alone, and count the last policy's wins and losses against random play."""
    env, steps, entropy_weight = BOARD_GAMES[name]
    settings = GAME_SETTINGS | {"lr": tl.Schedule(2e-3, 0, steps), "entropy_weight": entropy_weight}
    start = time.process_time()
    result = tl.train("ppo", env, seed=seed, total_steps=steps, opponents="past", **settings)
    record: dict[str, Any] = {"cpu_seconds": round(time.process_time() - start, 1)}
    with tl.make_envs(env) as envs:
        first, second = envs.get_attr("possible_agents")[0]
    for seat, opponent in (("first", second), ("second", first)):
        returns = tl.evaluate(result.policy, env, GAMES, seed=seed, opponents={opponent: "random"}).returns
        record[seat] = {"won": (returns > 0).mean(), "lost": (returns < 0).mean()}
    return record


def tag(seed: int) -> dict[str, Any]:
    """Train an evader against random pursuers, and then pursuers against its run. Count their catches."""

    def train(steps: int, **options: Any) -> tl.TrainResult:
        rate = tl.Schedule(2e-3, 0, steps)
        return tl.train("ppo", TAG, seed=seed, total_steps=steps, lr=rate, **TAG_SETTINGS, **options)

    def catches(pursuer: Any, evader: Any) -> dict[str, float]:
        scores = tl.evaluate(pursuer, TAG, CHASES, seed=seed, opponents={EVADER: evader})
        return summary(scores.agent_returns[PURSUERS[0]] / REWARD_A_CATCH)

    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as evader:
        start = time.process_time()
        train(EVADER_STEPS, opponents=dict.fromkeys(PURSUERS, "random"), run_dir=evader)
        pursuer = train(PURSUER_STEPS, opponents={EVADER: evader}).policy
        return {
            "cpu_seconds": round(time.process_time() - start, 1),
            "random": catches(lambda obs: rng.integers(N_ACTION), evader),
            "ppo": catches(pursuer, evader),
        }


_SEATS = {"first": "Moving first", "second": "Moving second"}
TASKS = {
    "spread": (spread, {"random": "Random play", "still": "Standing still", "ppo": "PPO"}),
    **{name: (partial(board_game, name), _SEATS) for name in BOARD_GAMES},
    "tag": (tag, {"random": "Random pursuers", "ppo": "PPO"}),
}
"""What measures one seed, and the headings of its scores."""


def table(task: str, records: list[dict[str, Any]]) -> str:
    """The results of one task as Markdown."""
    _, headings = TASKS[task]
    lines = [f"| Seed | {' | '.join(headings.values())} |", "|---|" + "--:|" * len(headings)]
    for record in sorted(records, key=lambda record: record["seed"]):
        lines.append(f"| {record['seed']} | {' | '.join(cell(task, record[name]) for name in headings)} |")
    return "\n".join(lines)


def cell(task: str, score: dict[str, float]) -> str:
    if task in BOARD_GAMES:
        return f"won {score['won']:.1%}, lost {score['lost']:.1%}"
    digits = 2 if task == "tag" else 1
    return f"{score['mean']:.{digits}f} ± {score['standard_error']:.{digits}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="default: all")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file of finished runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, metavar="S", help="default: 0 1 2")
    args = parser.parse_args()
    text = args.results.read_text() if args.results.exists() else ""
    records = [json.loads(line) for line in text.splitlines()]
    for task in args.tasks:
        for seed in args.seeds:
            if all((record["task"], record["seed"]) != (task, seed) for record in records):
                packages = ("pettingzoo", "torch") if task in BOARD_GAMES else ("mpe2", "pettingzoo", "torch")
                versions = {name: importlib.metadata.version(name) for name in packages}
                records.append({"task": task, "seed": seed, **TASKS[task][0](seed), "versions": versions})
                write_text(args.results, "".join(json.dumps(record) + "\n" for record in records))
        print(task, table(task, [record for record in records if record["task"] == task]), "", sep="\n")


if __name__ == "__main__":
    main()
