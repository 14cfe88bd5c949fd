"""A hindsight sample beside a plain one from the same buffer, with the env's own functions apart."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict

import tianshou_like as tl
from timing.tables import by_turns, table

NUM_ENVS, BATCH_SIZE = 8, 256
WIDTHS = {"observation": 10, "achieved_goal": 3, "desired_goal": 3}  # as in FetchReach


def full_buffer(size: int, length: int, ending: str, **options: Any) -> tl.CachedReplayBuffer:
    """A buffer whose ring has wrapped, with episodes of `length` steps, and running ones."""
    space = Dict({key: Box(-1, 1, (width,)) for key, width in WIDTHS.items()})
    buffer = tl.CachedReplayBuffer(
        size, NUM_ENVS, seed=0, observation_space=space, action_space=Box(-1, 1, (4,)), **options
    )
    rng, rows = np.random.default_rng(0), length * NUM_ENVS
    obs = {key: rng.random((rows, width), np.float32) for key, width in WIDTHS.items()}
    is_last = np.arange(rows) >= rows - NUM_ENVS
    episodes = tl.Batch(
        obs=obs,
        obs_next=obs,
        act=rng.random((rows, 4), np.float32),
        rew=np.zeros(rows, np.float32),
        terminated=is_last & (ending == "terminated"),
        truncated=is_last & (ending == "truncated"),
        env_id=np.tile(np.arange(NUM_ENVS), length),
    )
    for _ in range(size // rows + 2):
        buffer.add(episodes)
    buffer.add(episodes[: rows // 2])
    return buffer


def zeros(achieved: np.ndarray, desired: np.ndarray, info: object) -> np.ndarray:
    """Stands for both of an env's functions, at next to no cost."""
    return np.zeros(achieved.shape[:-1])


def case(size: int, length: int, ending: str, n_step: int, prioritized: bool, repeat: int) -> dict[str, str]:
    buffer = full_buffer(size, length, ending, prioritized=prioritized)

    def job(sampler: tl.Sampler | None) -> Any:
        def run() -> None:
            buffer.sampler = sampler
            for _ in range(200):
                buffer.sample(BATCH_SIZE, n_step=n_step, gamma=0.99)

        return run

    jobs = {name: job(tl.Hindsight(zeros, zeros, strategy=name)) for name in ("future", "final", "episode")}
    seconds = by_turns({"plain": job(None), **jobs}, 5 * repeat)
    row = {"Rows": f"{size:,}", "Episode": f"{length:,}, {ending}", "n_step": str(n_step)}
    row["Priorities"] = "yes" if prioritized else "no"
    row["Plain, us"] = f"{seconds['plain'] * 1e6 / 200:.1f}"
    return row | {f"{name}, times that": f"{seconds[name] / seconds['plain']:.2f}" for name in jobs}


def hindsight_samples(repeat: int) -> str:
    cases = (
        (10**4, 50, "truncated", 1, False),
        (10**5, 50, "truncated", 1, False),
        (10**6, 50, "truncated", 1, False),
        (10**6, 1000, "truncated", 1, False),
        (10**6, 50, "terminated", 1, False),
        (10**6, 50, "truncated", 3, False),
        (10**6, 50, "truncated", 3, True),
    )
    return table([case(*one, repeat) for one in cases])
