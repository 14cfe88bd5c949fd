"""Short timings of the preset "fast" on one env, and of its peers, in env steps a second.

With the peers' Python, `python -m timing.fast_preset ENV` prints them as JSON.
"""

import json
import os
import statistics
import sys
import time
import warnings
from collections import defaultdict
from typing import Any

import gymnasium as gym
import torch
from threadpoolctl import threadpool_limits

import tianshou_like as tl
from timing.contestant import WORK, tianshou
from timing.tables import by_turns

SECONDS = 3  # the least that our training is timed for


def speeds(env: str, repeat: int) -> dict[str, float]:
    """The medians of `repeat` rounds, as "one_thread", "two_threads" and "sb3".

    The second is absent on a single core, and the third where the algorithm is not PPO.
    """
    rounds = defaultdict(list)
    for _ in range(repeat):
        speed, trainer = our_speed(env, threads=1)
        rounds["one_thread"].append(speed)
        if len(os.sched_getaffinity(0)) > 1:
            rounds["two_threads"].append(our_speed(env, threads=2)[0])
        if isinstance(trainer.policy, tl.PPOPolicy):
            rounds["sb3"].append(sb3_speed(env, trainer))
    return {name: statistics.median(values) for name, values in rounds.items()}


def our_speed(env: str, threads: int) -> tuple[float, tl.Trainer]:
    """The speed of a new run from its first update on, and its trainer."""
    trainers, steps, times = [], [], []

    def mark(trainer: tl.Trainer) -> None:
        if trainer.updates:
            steps.append(trainer.env_steps)
            times.append(time.perf_counter())
            if times[-1] - times[0] > SECONDS:
                trainer.stop()

    callbacks = [trainers.append, mark]
    tl.train("auto", env, threads=threads, seed=0, eval_every=None, progress=False, callbacks=callbacks)
    return (steps[-1] - steps[0]) / (times[-1] - times[0]), trainers[0]


def sb3_speed(env: str, ours: Any) -> float:
    """The speed of Stable-Baselines3's PPO, with the settings and steps of the trainer `ours`."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    policy, num_envs = ours.policy, ours.collector.envs.num_envs
    envs = DummyVecEnv([lambda: gym.make(env, disable_env_checker=True)] * num_envs)
    hidden = list(policy.hidden_sizes)
    model = PPO(
        "MlpPolicy",
        VecNormalize(envs, gamma=policy.gamma),
        learning_rate=policy.now(policy.lr),
        n_steps=ours.step_per_collect // num_envs,
        batch_size=ours.batch_size,
        n_epochs=ours.repeat,
        gamma=policy.gamma,
        gae_lambda=policy.gae_lambda,
        ent_coef=policy.entropy_weight,
        vf_coef=policy.value_weight,
        policy_kwargs={
            "net_arch": {"pi": hidden, "vf": list(policy.critic_hidden_sizes or hidden)},
            "log_std_init": policy.initial_log_std,
        },
        seed=0,
        device="cpu",
    )
    first = model.learn(ours.step_per_collect).num_timesteps
    start = time.perf_counter()
    last = model.learn(ours.env_steps - first, reset_num_timesteps=False).num_timesteps
    return (last - first) / (time.perf_counter() - start)


def tianshou_speed(env: str, repeat: int) -> float:
    """The median speed of Tianshou's SAC at its published settings, which make one update a step."""
    work = WORK["sac"]._replace(env=env)
    advance = tianshou("sac", work)
    advance(work.warm_up)
    return work.stretch / by_turns({"sac": lambda: advance(work.stretch)}, repeat)["sac"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        print(json.dumps(speeds(sys.argv[1], 3) | {"tianshou": tianshou_speed(sys.argv[1], 3)}))
