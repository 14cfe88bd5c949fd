"""Whole training loops on one GPU, beside Stable-Baselines3, rsl_rl and our torch backend."""

import sys

import torch

from timing.batches import NUM_ENVS, ROLLOUT, Job, our_loop, rsl_rl_loop
from timing.processes import CORES
from timing.tables import by_turns, table
from timing.training import Contestant, race

LABELS = {"sac": "SAC", "td3": "TD3", "ppo": "PPO", "pong": "PPO on Pong", "dqn-pong": "DQN on Pong"}
HIDDEN_SIZES = [512, 256, 128]


def on_gpu(works: list[str], repeat: int, device: str) -> str:
    """Env steps a second, all in float32. With the `device` "cpu" it only tries the loops out."""
    is_gpu = device != "cpu"
    backends = {"graphs": "fused" if is_gpu else "auto", "torch": "torch"}
    contestants = {
        name: Contestant(sys.executable, library, CORES, 1, TIMED_DEVICE=device)
        for name, library in (backends | {"peer": "sb3"}).items()
    }
    speeds = race(contestants, [work for work in works if work in LABELS], repeat)
    rows = [row(LABELS[work], "Stable-Baselines3", speed) for work, speed in speeds.items()]
    if "simulator" in works:
        loops = {
            name: our_loop(HIDDEN_SIZES, device=device, backend=backend) for name, backend in backends.items()
        }
        loops["peer"] = rsl_rl_loop(HIDDEN_SIZES, device)
        seconds = by_turns(
            {name: finished(loop, is_gpu) for name, loop in loops.items()}, repeat, 5 if is_gpu else 1
        )
        speed = {name: NUM_ENVS * ROLLOUT / value for name, value in seconds.items()}
        rows.append(row(f"PPO on {NUM_ENVS:,} envs of a simulator", "rsl_rl", speed))
    name = torch.cuda.get_device_name(device) if is_gpu else "the CPU"
    return f"{table(rows)}\n\nOn {name}, torch {torch.__version__}"


def finished(loop: Job, is_gpu: bool) -> Job:
    return lambda: (loop(), is_gpu and torch.cuda.synchronize())


def row(work: str, peer: str, speed: dict[str, float]) -> dict[str, str]:
    ratios = {f"{name} / peer": f"{speed[name] / speed['peer']:.2f}" for name in ("graphs", "torch")}
    return {"Work": work, "Beside": peer} | {name: f"{value:,.0f}" for name, value in speed.items()} | ratios
