"""What the collectors, the workers and envpool cost or gain."""

import importlib.util
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np

import tianshou_like as tl
from timing.tables import by_turns, table


class Sleeper(gym.Env[Any, Any]):
    """A step sleeps 1 ms, or 20 ms one time in ten."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> Any:
        time.sleep(0.020 if self.np_random.random() < 0.1 else 0.001)
        return np.zeros(4, np.float32), 0.0, False, False, {}


def collecting(repeat: int) -> str:
    """Each way of collecting beside its baseline."""
    with ExitStack() as stack:

        def collector(env: Any, n_step: int, kind: Any = tl.Collector, **options: Any) -> Callable[[], Any]:
            envs = stack.enter_context(tl.make_envs(env, 8, seed=0, **options))
            policy = tl.PPOPolicy(envs.observation_space, envs.action_space, seed=0)
            made = kind(policy, envs, tl.CachedReplayBuffer(100_000, 8, obs_dtype="float32"))
            return lambda: made.collect(n_step=n_step)

        cheetahs = collector("HalfCheetah-v5", 2000)
        cases = {
            "8 HalfCheetah envs: Collector / a bare loop": (2000, cheetahs, bare_loop(2000)),
            "8 Humanoid envs: two workers / one process": (
                1600,
                collector("Humanoid-v5", 1600, workers=2),
                collector("Humanoid-v5", 1600),
            ),
            "8 sleeping envs in 8 workers: AsyncCollector / Collector": (
                800,
                collector(Sleeper, 800, tl.AsyncCollector, workers=8),
                collector(Sleeper, 800, workers=8),
            ),
        }
        if importlib.util.find_spec("envpool"):
            for name in ("HalfCheetah-v5", "Hopper-v5"):
                for kind in (tl.Collector, tl.AsyncCollector):
                    pair = collector(f"envpool:{name}", 2000, kind), collector(name, 2000)
                    cases[f"8 {name} envs: envpool with {kind.__name__} / Gymnasium"] = (2000, *pair)
        rows = []
        for name, (steps, job, baseline) in cases.items():
            seconds = by_turns({"job": job, "baseline": baseline}, 3 * repeat)
            speeds = " / ".join(f"{steps / value:,.0f}" for value in seconds.values())
            rows.append(
                {
                    "Case": name,
                    "Steps a second": speeds,
                    "Ratio": f"{seconds['baseline'] / seconds['job']:.2f}",
                }
            )
    return table(rows)


def bare_loop(n_step: int) -> Callable[[], None]:
    """Step 8 HalfCheetah envs with actions like an untrained actor's, and keep nothing."""
    envs = [gym.make("HalfCheetah-v5", disable_env_checker=True) for _ in range(8)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    actions = list(
        np.random.default_rng(0).normal(0, np.exp(-0.5), (n_step, 6)).clip(-1, 1).astype(np.float32)
    )

    def run() -> None:
        for env, action in zip(envs * (n_step // 8), actions):
            if env.step(action)[3]:
                env.reset()

    return run
