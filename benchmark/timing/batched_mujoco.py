"""What `batched=True` gains on MuJoCo: in collecting, and in PPO's whole loop beside Stable-Baselines3."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from threadpoolctl import threadpool_limits

import tianshou_like as tl
from timing.tables import by_turns, table

COLLECTING_TARGETS = {"HalfCheetah-v5": 1.8, "Walker2d-v5": 1.6, "Ant-v5": 1.25}
ENV, TOTAL_STEPS = "Walker2d-v5", 4 * 8192  # a run's first rollout and update are not timed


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
        rounds = []
        for _ in range(repeat):
            ours, trainer = our_speed(threads=1)
            rounds.append((ours, sb3_speed(trainer), our_speed(threads=2)[0]))
    one_thread, sb3, two_threads = map(statistics.median, zip(*rounds))
    rows.append(row(f"PPO's fast preset on {ENV}: ours / Stable-Baselines3", one_thread, sb3, 2.3))
    if len(os.sched_getaffinity(0)) > 1:
        rows.append(row("The same: two threads / one", two_threads, one_thread, 1.5))
    return table(rows)


def row(case: str, speed: float, baseline: float, target: float) -> dict[str, str]:
    speeds = f"{speed:,.0f} / {baseline:,.0f}"
    return {"Case": case, "Steps a second": speeds, "Ratio": f"{speed / baseline:.2f}", "Target": str(target)}


def collecting(envs: tl.EnvPool) -> Callable[[], object]:
    policy = tl.PPOPolicy(envs.observation_space, envs.action_space, seed=0)
    buffer = tl.CachedReplayBuffer(100_000, envs.num_envs, obs_dtype="float32")
    collector = tl.Collector(policy, envs, buffer, seed=0)
    return lambda: collector.collect(n_step=2048)


def our_speed(threads: int) -> tuple[float, tl.Trainer]:
    """The env steps a second of a new run, and its trainer."""
    marks = []  # after each update
    tl.train(
        "ppo",
        ENV,
        preset="fast",
        batched=True,
        threads=threads,
        total_steps=TOTAL_STEPS,
        seed=0,
        eval_every=None,
        progress=False,
        callbacks=[lambda trainer: marks.append((trainer, trainer.env_steps, time.perf_counter()))],
    )
    (trainer, first, start), (_, last, end) = marks[0], marks[-1]
    return (last - first) / (end - start), trainer


def sb3_speed(ours: Any) -> float:
    """The env steps a second of Stable-Baselines3's PPO, with the settings of the trainer `ours`."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    policy, num_envs = ours.policy, ours.collector.envs.num_envs
    model = PPO(
        "MlpPolicy",
        VecNormalize(DummyVecEnv([lambda: gym.make(ENV, disable_env_checker=True)] * num_envs)),
        learning_rate=policy.lr.start,
        n_steps=ours.step_per_collect // num_envs,
        batch_size=ours.batch_size,
        n_epochs=ours.repeat,
        gae_lambda=policy.gae_lambda,
        ent_coef=policy.entropy_weight,
        vf_coef=policy.value_weight,
        policy_kwargs={
            "net_arch": {"pi": list(policy.hidden_sizes), "vf": list(policy.critic_hidden_sizes)},
            "log_std_init": policy.initial_log_std,
        },
        seed=0,
        device="cpu",
    )
    first = model.learn(ours.step_per_collect).num_timesteps
    start = time.perf_counter()
    last = model.learn(TOTAL_STEPS - first, reset_num_timesteps=False).num_timesteps
    return (last - first) / (time.perf_counter() - start)
