"""Single updates on one core, fused and in torch."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import torch

import tianshou_like as tl
from timing.own_code import Residual, SoftQ
from timing.processes import CORES
from timing.tables import by_turns, table


def updater(
    build: Callable[..., tl.Policy], env: str, batch_size: int, **settings: Any
) -> Callable[[], object]:
    """A function that makes one update, on batches of random steps that were sampled beforehand."""
    torch.manual_seed(0)
    with tl.make_envs(env, seed=0) as envs:
        policy = build(envs.observation_space, envs.action_space, seed=0, **settings)
        buffer = tl.CachedReplayBuffer(2000, seed=0, obs_dtype="float32")
        tl.Collector(policy, envs, buffer, seed=0).collect(n_step=2000, random=True)
    batches = itertools.cycle([buffer.sample(batch_size, gamma=policy.gamma) for _ in range(50)])
    return lambda: policy.update(next(batches))


def sac_with_own_networks(observation_space: Any, action_space: Any, **settings: Any) -> tl.Policy:
    n_obs, n_act = observation_space.shape[0], action_space.shape[0]
    critics = {name: Residual(n_obs + n_act, 1) for name in ("critic1", "critic2")}
    actor = Residual(n_obs, 2 * n_act)
    return tl.SACPolicy(observation_space, action_space, actor=actor, **critics, **settings)


def compiled_updates(repeat: int) -> str:
    """Microseconds an update on both backends, for networks and algorithms of several kinds."""
    plain, normed = "SAC, 256x256, batch 256", 'The same with `norm="layer", activation="elu"`'
    works = {
        plain: (tl.SACPolicy, "HalfCheetah-v5", 256, {}),
        normed: (tl.SACPolicy, "HalfCheetah-v5", 256, {"norm": "layer", "activation": "elu"}),
        "SAC with a user's residual networks, 64 wide, batch 128": (
            sac_with_own_networks,
            "HalfCheetah-v5",
            128,
            {},
        ),
        "A user's soft Q-learning, 64x64, batch 64": (SoftQ, "CartPole-v1", 64, {}),
    }
    text, seconds = _on_both_backends(works, repeat, calls=50)
    ratio = seconds[f"{normed} fused"] / seconds[f"{plain} fused"]
    return f"{text}\n\nFused, layer norm and ELU take {ratio:.2f} times as long as plain ReLU."


def td7_update(repeat: int) -> str:
    """Microseconds an update of TD7 at the paper's sizes, on both backends."""
    works: dict[str, Any] = {"TD7, 256 wide, batch 256": (tl.TD7Policy, "HalfCheetah-v5", 256, {})}
    return _on_both_backends(works, repeat, calls=30)[0]


def _on_both_backends(works: dict[str, Any], repeat: int, calls: int) -> tuple[str, dict[str, float]]:
    """A table, and its seconds by work and backend. "fused" raises where it cannot serve."""
    os.sched_setaffinity(0, CORES[:1])
    torch.set_num_threads(1)
    jobs = {
        f"{name} {backend}": updater(build, env, batch_size, backend=backend, **settings)
        for name, (build, env, batch_size, settings) in works.items()
        for backend in ("fused", "torch")
    }
    seconds = by_turns(jobs, repeat, calls)
    rows = [
        {
            "Update": name,
            "Fused, µs": f"{1e6 * seconds[f'{name} fused']:,.0f}",
            "Torch, µs": f"{1e6 * seconds[f'{name} torch']:,.0f}",
            "Torch / fused": f"{seconds[f'{name} torch'] / seconds[f'{name} fused']:.2f}",
        }
        for name in works
    ]
    return table(rows), seconds
