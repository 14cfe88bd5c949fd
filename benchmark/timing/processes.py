"""Short programs, each in a Python process of its own."""

import os
import subprocess
import sys
import time

CORES = sorted(os.sched_getaffinity(0))


def _first_update(algorithm: str, env: str, settings: str) -> str:
    return f"import tianshou_like as tl\ntl.train({algorithm!r}, {env!r}, eval_every=None, {settings})"


FIRST_UPDATES = {
    "DQN on CartPole-v1": _first_update("dqn", "CartPole-v1", "total_steps=4, start_steps=0"),
    "PPO on CartPole-v1": _first_update("ppo", "CartPole-v1", "total_steps=64"),
    "SAC on HalfCheetah-v5": _first_update("sac", "HalfCheetah-v5", "total_steps=1, start_steps=0"),
}


def evaluate_after(code: str, expression: str, cores: list[int], **variables: str) -> str:
    """Run `code` on `cores`, with the environment `variables`, and return `expression` as it prints."""
    variables["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode, and so has torch
    code += f"\nimport os, time; print({expression}, flush=True); os._exit(0)"
    done = subprocess.run(
        [sys.executable, "-P", "-c", code],  # -P keeps a package in the current folder from being imported
        env=os.environ | variables,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{code}\nfailed:\n{done.stderr}")
    return done.stdout.splitlines()[-1]


def seconds(code: str, cores: list[int], **variables: str) -> float:
    """The time from starting Python to the end of `code`."""
    start = time.time()
    return float(evaluate_after(code, "time.time()", cores, **variables)) - start


def peak_megabytes(code: str, cores: list[int], **variables: str) -> float:
    """The most memory that `code` had in RAM."""
    kibibytes = "open('/proc/self/status').read().split('VmHWM:')[1].split()[0]"
    return int(evaluate_after(code, kibibytes, cores, **variables)) * 1024 / 1e6
