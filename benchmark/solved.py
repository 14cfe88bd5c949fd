"""Does each classic preset end at its solved score, on seeds that were not used to tune it?

    python benchmark/solved.py [ALGORITHM ...] [--seeds 10 11 ...]

Each finished run is appended to results/solved.jsonl, and a run that is there is skipped. A score is the mean
return of the run's last policy over 100 episodes. Tune on other seeds, such as those from 100 up.
"""

from statistics import median

from timing.tables import table
from units import CARTPOLE, PENDULUM, RESULTS, TASKS, Run, complete, final_score, parse_arguments

import tianshou_like as tl

ENVS = {algorithm: PENDULUM if task == PENDULUM else CARTPOLE for algorithm, task in TASKS.items()}
SOLVED = {CARTPOLE: 475, PENDULUM: -200}  # Gymnasium gives none for Pendulum, where random scores -1,200
EPISODES = 100


def score(algorithm: str, env: str, seed: int) -> float:
    """That of the policy that `train` returns and saves."""
    policy = tl.train(algorithm, env, seed=seed, eval_every=None, progress=False).policy
    return final_score(policy, env, EPISODES)


def summary(scores: dict[Run, float]) -> str:
    """A row for each algorithm that has runs."""
    rows = []
    for algorithm, env in ENVS.items():
        if found := [value for (name, *_), value in scores.items() if name == algorithm]:
            solved = f"{sum(value >= SOLVED[env] for value in found)} of {len(found)}"
            row = {"Algorithm": algorithm, "Env": env, "Solved": solved}
            rows.append(row | {"Median": f"{median(found):.0f}", "Worst": f"{min(found):.0f}"})
    return table(rows)


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, range(10, 20))
    wanted = [(name, ENVS[name], seed) for name in arguments.algorithms for seed in arguments.seeds]
    print(summary(complete(RESULTS / "solved.jsonl", wanted, score)))
