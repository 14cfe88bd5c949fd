"""What `batched=True` gains on MuJoCo: in collecting, and in PPO's whole loop beside Stable-Baselines3."""

from collections.abc import Callable

import torch
from threadpoolctl import threadpool_limits

import tianshou_like as tl
from timing import fast_preset
from timing.tables import by_turns, table

COLLECTING_TARGETS = {"HalfCheetah-v5": 1.8, "Walker2d-v5": 1.6, "Ant-v5": 1.25}
ENV = "Walker2d-v5"


def batched_mujoco(repeat: int) -> str:
    """Each ratio beside its target. All is on one thread, except where two are named."""
    torch.set_num_threads(1)
    rows = []
    with threadpool_limits(1):
        for name, target in COLLECTING_TARGETS.items():
            with (
                tl.make_envs(name, 64, seed=0, batched=True) as batched,
                tl.make_envs(name, 64, seed=0) as plain,
            ):
                seconds = by_turns({"batched": collecting(batched), "plain": collecting(plain)}, 3 * repeat)
            speeds = (2048 / value for value in seconds.values())
            rows.append(row(f"Collecting from 64 {name} envs: batched / plain", *speeds, target))
        fast = fast_preset.speeds(ENV, repeat)
    case = f"PPO's fast preset on {ENV}: ours / Stable-Baselines3"
    rows.append(row(case, fast["one_thread"], fast["sb3"], 2.3))
    if "two_threads" in fast:
        rows.append(row("The same: two threads / one", fast["two_threads"], fast["one_thread"], 1.5))
    return table(rows)


def row(case: str, speed: float, baseline: float, target: float) -> dict[str, str]:
    speeds = f"{speed:,.0f} / {baseline:,.0f}"
    return {"Case": case, "Steps a second": speeds, "Ratio": f"{speed / baseline:.2f}", "Target": str(target)}


def collecting(envs: tl.EnvPool) -> Callable[[], object]:
    policy = tl.PPOPolicy(envs.observation_space, envs.action_space, seed=0)
    buffer = tl.CachedReplayBuffer(100_000, envs.num_envs, obs_dtype="float32")
    collector = tl.Collector(policy, envs, buffer, seed=0)
    return lambda: collector.collect(n_step=2048)
