"""Offline updates on one core, beside d3rlpy's. Each samples its batch and standardises the observations."""

import contextlib
import io
import os
from collections.abc import Callable
from typing import Any

import d3rlpy
import numpy as np
import torch

import tianshou_like as tl
from timing.processes import CORES
from timing.tables import by_turns, table

ENV = "HalfCheetah-v5"
STEPS = 20_000
HIDDEN_SIZES = [256, 256]
BATCH_SIZE = 256
UPDATES = 150
# On both sides, all other settings default to those of the papers.
WORKS = {
    "TD3+BC": (tl.TD3BCPolicy, d3rlpy.algos.TD3PlusBCConfig),
    "IQL": (tl.IQLPolicy, d3rlpy.algos.IQLConfig),
}


def our_updater(
    cls: type[tl.Policy], envs: tl.EnvPool, buffer: tl.CachedReplayBuffer
) -> Callable[[], object]:
    """A function that samples a batch and updates on it."""
    spaces = envs.observation_space, envs.action_space
    policy = cls(*spaces, hidden_sizes=HIDDEN_SIZES, backend="fused", seed=0)
    return lambda: policy.update(buffer.sample(BATCH_SIZE, gamma=policy.gamma))


def their_updater(config: Any, steps: tl.Batch) -> Callable[[], object]:
    """The same for d3rlpy: the two calls that its `fit` makes for each update."""
    dataset = d3rlpy.dataset.MDPDataset(steps.obs, steps.act, steps.rew, steps.terminated, steps.truncated)
    scaler = d3rlpy.preprocessing.StandardObservationScaler(np.mean(steps.obs, 0), np.std(steps.obs, 0))
    layers = {
        name: d3rlpy.models.VectorEncoderFactory(HIDDEN_SIZES)
        for name in config.__dataclass_fields__
        if name.endswith("encoder_factory")
    }
    algorithm = config(batch_size=BATCH_SIZE, observation_scaler=scaler, **layers).create(device="cpu:0")
    algorithm.build_with_dataset(dataset)
    return lambda: algorithm.update(dataset.sample_transition_batch(BATCH_SIZE))


def against_d3rlpy(repeat: int) -> str:
    """Updates a second, on random steps of HalfCheetah."""
    os.sched_setaffinity(0, CORES[:1])
    torch.set_num_threads(1)
    d3rlpy.seed(0)
    buffer = tl.CachedReplayBuffer(STEPS, seed=0, obs_dtype="float32")
    jobs = {}
    with tl.make_envs(ENV, seed=0) as envs, contextlib.redirect_stdout(io.StringIO()):  # d3rlpy logs there
        anyone = tl.BCPolicy(envs.observation_space, envs.action_space)
        tl.Collector(anyone, envs, buffer, seed=0).collect(n_step=STEPS, random=True)
        for name, (cls, config) in WORKS.items():
            jobs[f"{name} ours"] = our_updater(cls, envs, buffer)
            jobs[f"{name} theirs"] = their_updater(config, buffer.transitions())
    seconds = by_turns(jobs, repeat, calls=UPDATES)
    rows = [
        {
            "Updates a second": f"{name}, 256x256, batch {BATCH_SIZE}",
            "tianshou_like": f"{1 / seconds[f'{name} ours']:,.0f}",
            "d3rlpy": f"{1 / seconds[f'{name} theirs']:,.0f}",
            "Ratio": f"{seconds[f'{name} theirs'] / seconds[f'{name} ours']:.2f}",
        }
        for name in WORKS
    ]
    return table(rows)
