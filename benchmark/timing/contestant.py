"""One library's side of a race: for each line "WORK STRETCHES", trains further and prints its steps a second.

Run by speed.py as `python contestant.py LIBRARY THREADS`, with the interpreter that has that library.
"""

import importlib.metadata
import inspect
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np


class Work(NamedTuple):
    env: str
    num_envs: int
    hidden: int
    batch: int
    step_per_collect: int
    warm_up: int  # env steps, the random ones included
    stretch: int  # env steps in one timing


WORK = {
    "sac": Work("HalfCheetah-v5", 1, 256, 256, 1, 1050, 200),
    "td3": Work("HalfCheetah-v5", 1, 256, 256, 1, 1050, 300),
    "ppo": Work("HalfCheetah-v5", 8, 64, 64, 2048, 2048, 6144),
    "dqn": Work("CartPole-v1", 1, 64, 64, 4, 2000, 6000),
    "lstm": Work("CartPole-v1", 8, 64, 256, 1024, 2048, 4096),
    "pong": Work("PongNoFrameskip-v4", 8, 512, 256, 1024, 1024, 1024),
    "dqn-pong": Work("PongNoFrameskip-v4", 1, 512, 32, 4, 1100, 400),
    "tqc": Work("HalfCheetah-v5", 1, 256, 256, 1, 1020, 100),
    "crossq": Work("HalfCheetah-v5", 1, 256, 256, 1, 1006, 24),
    "qrdqn": Work("CartPole-v1", 1, 64, 32, 4, 1200, 800),
    "qrdqn-zoo": Work("CartPole-v1", 1, 256, 64, 256, 1280, 1536),
    "trpo": Work("HalfCheetah-v5", 1, 64, 128, 2048, 2048, 4096),
}
START_STEPS, BUFFER_SIZE, LR, EPSILON = 1000, 100_000, 3e-4, 0.05
DEVICE = os.environ.get("TIMED_DEVICE", "cpu")
Advance = Callable[[int], object]


class Equal(NamedTuple):
    """The same settings in our words and in sb3-contrib's, beside the sizes in `WORK`."""

    cls: str
    policy: dict[str, Any]
    trainer: dict[str, Any]
    contrib: dict[str, Any]


_REPLAY = {"learning_starts": START_STEPS, "buffer_size": BUFFER_SIZE}
_EPSILON = {"exploration_initial_eps": EPSILON, "exploration_final_eps": EPSILON}
# sb3-contrib's defaults. "qrdqn-zoo" has RL Baselines3 Zoo's settings for CartPole-v1.
CONTRIB = {
    "tqc": Equal("TQC", {"lr": 3e-4, "n_critics": 2, "n_quantiles": 25, "n_dropped": 2}, {}, _REPLAY),
    "crossq": Equal(
        "CrossQ", {"lr": 1e-3, "critic_hidden_sizes": (1024, 1024), "actor_every": 3}, {}, _REPLAY
    ),
    "qrdqn": Equal(
        "QRDQN",
        {"lr": 5e-5, "n_quantiles": 200, "epsilon": EPSILON, "target_every": 2500},
        {"update_per_step": 1 / 4},
        _REPLAY | _EPSILON,
    ),
    "qrdqn-zoo": Equal(
        "QRDQN",
        {"lr": 2.3e-3, "n_quantiles": 10, "epsilon": EPSILON, "target_every": 128},
        {"update_per_step": 1 / 2},
        _REPLAY
        | _EPSILON
        | {"learning_rate": 2.3e-3, "train_freq": 256, "gradient_steps": 128, "target_update_interval": 10}
        | {"policy_kwargs": {"net_arch": [256, 256], "n_quantiles": 10}},
    ),
    "trpo": Equal(
        "TRPO",
        {"lr": 1e-3, "cg_steps": 15, "normalize_obs": False, "normalize_returns": False},
        {"repeat": 10},
        {},
    ),
}


def ours(name: str, work: Work, backend: str, threads: int | None) -> Advance:
    import tianshou_like as tl

    if name in CONTRIB:
        return ours_beside_contrib(name, work, backend, threads)
    envs = tl.make_envs(work.env, work.num_envs, seed=0)
    plain_ppo = {"recompute_advantages": False, "normalize_obs": False, "normalize_returns": False}
    atari = {"hidden_sizes": (), "frame_stack": 4, "reward_clip": 1.0}
    cls, options = {
        "sac": (tl.SACPolicy, {}),
        "td3": (tl.TD3Policy, {}),
        "dqn": (tl.DQNPolicy, {"epsilon": EPSILON}),
        "ppo": (tl.PPOPolicy, plain_ppo),
        "lstm": (tl.PPOPolicy, plain_ppo | {"recurrent": "lstm", "recurrent_size": work.hidden}),
        "pong": (tl.PPOPolicy, plain_ppo | atari),
        "dqn-pong": (tl.DQNPolicy, atari | {"epsilon": EPSILON}),
    }[name]
    options = {"hidden_sizes": (work.hidden,) * 2, "lr": LR, "seed": 0, "backend": backend} | options
    policy = cls(envs.observation_space, envs.action_space, device=DEVICE, **_as_the_peers(cls) | options)
    loop = {"update_per_step": 1 / work.step_per_collect}
    if policy.on_policy:
        loop = {"repeat": 10 if name == "ppo" else 4}
    return _our_loop(policy, envs, work, threads, loop)


def ours_beside_contrib(name: str, work: Work, backend: str, threads: int | None) -> Advance:
    import tianshou_like as tl

    envs, equal = tl.make_envs(work.env, work.num_envs, seed=0), CONTRIB[name]
    options = {"hidden_sizes": (work.hidden,) * 2, "seed": 0, "backend": backend} | equal.policy
    cls = getattr(tl, f"{equal.cls}Policy")
    policy = cls(envs.observation_space, envs.action_space, **_as_the_peers(cls) | options)
    return _our_loop(policy, envs, work, threads, equal.trainer)


def _as_the_peers(cls: type) -> dict[str, Any]:
    """No normalisers, and DQN's Huber loss. An older release of ours may lack some of these settings."""
    plain = {"normalize_obs": False, "normalize_rewards": False, "huber_delta": 1.0}
    return {name: value for name, value in plain.items() if name in inspect.signature(cls).parameters}


def _our_loop(policy: Any, envs: Any, work: Work, threads: int | None, loop: dict[str, Any]) -> Advance:
    import tianshou_like as tl

    size = work.step_per_collect if policy.on_policy else BUFFER_SIZE
    buffer = tl.CachedReplayBuffer(size, work.num_envs, obs_dtype="float32", frame_stack=policy.frame_stack)
    if not policy.on_policy:
        loop = loop | {"start_steps": START_STEPS}
    trainer = tl.Trainer(
        policy,
        tl.Collector(policy, envs, buffer),
        step_per_collect=work.step_per_collect,
        batch_size=work.batch,
        threads=threads,
        progress=False,
        **loop,
    )
    return lambda steps: trainer.run(trainer.env_steps + steps)


def stable_baselines_beyond_mlps(name: str, work: Work) -> Advance:
    import ale_py
    from stable_baselines3 import DQN, PPO
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    options = {"n_steps": work.step_per_collect // work.num_envs, "n_epochs": 4}
    if name == "dqn-pong":
        options = _REPLAY | _EPSILON | {"train_freq": 4, "target_update_interval": 1000}
    options |= {"batch_size": work.batch, "learning_rate": LR, "seed": 0, "device": DEVICE}
    making = {"n_envs": work.num_envs, "env_kwargs": {"disable_env_checker": True}}
    if name == "lstm":
        from sb3_contrib import RecurrentPPO

        sizes = {"lstm_hidden_size": work.hidden, "net_arch": [work.hidden] * 2}
        model = RecurrentPPO(
            "MlpLstmPolicy", make_vec_env(work.env, **making), policy_kwargs=sizes, **options
        )
    else:
        gym.register_envs(ale_py)
        cls = PPO if name == "pong" else DQN
        model = cls("CnnPolicy", VecFrameStack(make_atari_env(work.env, **making), 4), **options)
    return lambda steps: model.learn(steps, reset_num_timesteps=False)


def stable_baselines(name: str, work: Work, package: str) -> Advance:
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv

    if name in ("lstm", "pong", "dqn-pong"):
        return stable_baselines_beyond_mlps(name, work)
    envs = DummyVecEnv([lambda: gym.make(work.env, disable_env_checker=True)] * work.num_envs)
    if name in CONTRIB:
        cls = getattr(importlib.import_module("sb3_contrib"), CONTRIB[name].cls)
        model = cls("MlpPolicy", envs, batch_size=work.batch, seed=0, device="cpu", **CONTRIB[name].contrib)
        return lambda steps: model.learn(steps, reset_num_timesteps=False)
    options: dict[str, Any] = {"learning_starts": START_STEPS, "buffer_size": BUFFER_SIZE}
    if name == "ppo":
        options = {"n_steps": work.step_per_collect // work.num_envs, "n_epochs": 10}
    elif name == "dqn":
        options |= {"train_freq": 4, "exploration_initial_eps": EPSILON, "target_update_interval": 1000}
    elif name == "td3":
        options["action_noise"] = NormalActionNoise(np.zeros(6), np.full(6, 0.1))
    model = getattr(importlib.import_module(package), name.upper())(
        "MlpPolicy",
        envs,
        learning_rate=LR,
        batch_size=work.batch,
        policy_kwargs={"net_arch": [work.hidden] * 2},
        seed=0,
        device=DEVICE,
        **options,
    )
    return lambda steps: model.learn(steps, reset_num_timesteps=False)


def tianshou(name: str, work: Work) -> Advance:
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.torch_utils import policy_within_training_step

    def make() -> gym.Env[Any, Any]:
        return gym.make(work.env, disable_env_checker=True)

    algorithm = _tianshou_algorithm(name, make(), [work.hidden] * 2)
    buffer = VectorReplayBuffer(BUFFER_SIZE, work.num_envs)
    collector = Collector(algorithm, DummyVectorEnv([make] * work.num_envs), buffer, exploration_noise=True)
    collector.reset()

    def advance(steps: int) -> None:
        # Its trainer's loop without the logging, and without a scan of the whole buffer at each collect.
        if name != "ppo" and not len(buffer):
            collector.collect(n_step=START_STEPS, random=True)
            steps -= START_STEPS
        with policy_within_training_step(algorithm.policy):
            for _ in range(steps // work.step_per_collect):
                collector.collect(n_step=work.step_per_collect)
                if name == "ppo":
                    algorithm.update(buffer=buffer, batch_size=work.batch, repeat=10)
                    collector.reset_buffer(keep_statistics=True)
                else:
                    algorithm.update(buffer=buffer, sample_size=work.batch)

    return advance


def _tianshou_algorithm(name: str, env: Any, hidden: list[int]) -> Any:
    import torch
    from tianshou.algorithm import DQN, PPO, SAC, TD3, modelfree
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.exploration import GaussianNoise
    from tianshou.utils.net import continuous
    from tianshou.utils.net.common import Net

    adam, space = AdamOptimizerFactory(lr=LR), {"action_space": env.action_space}
    trunk = {"state_shape": env.observation_space.shape, "hidden_sizes": hidden}
    if name == "dqn":
        net = Net(action_shape=int(env.action_space.n), **trunk)
        policy = modelfree.dqn.DiscreteQLearningPolicy(model=net, eps_training=EPSILON, **space)
        return DQN(policy=policy, optim=adam, target_update_freq=250, is_double=False, huber_loss_delta=1.0)
    shape = {"action_shape": env.action_space.shape}
    if name == "ppo":
        trunks = [Net(activation=torch.nn.Tanh, **trunk) for _ in range(2)]
        policy = modelfree.reinforce.ProbabilisticActorPolicy(
            actor=continuous.ContinuousActorProbabilistic(preprocess_net=trunks[0], unbounded=True, **shape),
            dist_fn=lambda pair: torch.distributions.Independent(torch.distributions.Normal(*pair), 1),
            **space,
        )
        critic = continuous.ContinuousCritic(preprocess_net=trunks[1])
        return PPO(policy=policy, critic=critic, optim=adam, max_grad_norm=0.5, ent_coef=0.0)
    twins = {
        key: continuous.ContinuousCritic(preprocess_net=Net(concat=True, **trunk, **shape))
        for key in ("critic", "critic2")
    }
    optimizers = {"policy_optim": adam, "critic_optim": adam, "critic2_optim": adam}
    if name == "td3":
        actor = continuous.ContinuousActorDeterministic(preprocess_net=Net(**trunk), **shape)
        policy = modelfree.ddpg.ContinuousDeterministicPolicy(
            actor=actor, exploration_noise=GaussianNoise(sigma=0.1), **space
        )
        return TD3(policy=policy, **twins, **optimizers)
    actor = continuous.ContinuousActorProbabilistic(
        preprocess_net=Net(**trunk), unbounded=True, conditioned_sigma=True, **shape
    )
    alpha = modelfree.sac.AutoAlpha(-6.0, 0.0, adam)
    return SAC(policy=modelfree.sac.SACPolicy(actor=actor, **space), alpha=alpha, **twins, **optimizers)


def limit(name: str, work: Work) -> Advance:
    """Bare env steps, and the update's dense multiply-adds done as large square BLAS products."""
    envs = [gym.make(work.env, disable_env_checker=True) for _ in range(work.num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    envs[0].action_space.seed(0)
    actions = [envs[0].action_space.sample() for _ in range(997)]

    def size(n_in: int, n_out: int) -> int:
        return work.hidden * (n_in + work.hidden + n_out)

    def fit(n_in: int, n_out: int) -> int:
        """Forward, the weights' gradients, and the gradients of all layers' inputs but the first's."""
        return 3 * size(n_in, n_out) - work.hidden * n_in

    critic, to_action = size(23, 1), size(6, 1)
    per_step = {
        "sac": 256 * (size(17, 12) + 4 * critic + 2 * fit(23, 1) + to_action + fit(17, 12)),
        "td3": 256 * (size(17, 6) + 2 * critic + 2 * fit(23, 1) + (critic + to_action + fit(17, 6)) / 2),
        "ppo": 10 * (fit(17, 6) + fit(17, 1)) + size(17, 6) + size(17, 1),
        "dqn": 64 * (size(4, 2) + fit(4, 2)) / 4 + size(4, 2),
    }[name]
    square, out = np.full((256, 256), 0.5, np.float32), np.empty((256, 256), np.float32)

    def advance(steps: int) -> None:
        for step in range(steps):
            env = envs[step % len(envs)]
            if any(env.step(actions[step % len(actions)])[2:4]):
                env.reset()
        for _ in range(round(min(steps, work.stretch) * per_step / 256**3)):
            np.dot(square, square, out=out)

    return advance


def versions() -> dict[str, str]:
    names = {"tianshou_like", "stable_baselines3", "sbx_rl", "tianshou", "jax", "torch", "numba", "mujoco"}
    found = {d.name.replace("-", "_"): d.version for d in importlib.metadata.distributions()}
    return {
        name: found[name]
        for name in sorted((names | {"ale_py", "gymnasium", "numpy", "sb3_contrib"}) & set(found))
    }


def main(library: str, threads: int | None) -> None:
    warnings.simplefilter("ignore")
    if threads and library in ("sb3", "sbx", "tianshou"):
        import torch

        torch.set_num_threads(threads)
        torch.backends.cudnn.allow_tf32 = False  # as under our precision="float32"
    build: Callable[[str, Work], Advance] = {
        "auto": lambda name, work: ours(name, work, "auto", threads),
        "fused": lambda name, work: ours(name, work, "fused", threads),
        "torch": lambda name, work: ours(name, work, "torch", threads),
        "sb3": lambda name, work: stable_baselines(name, work, "stable_baselines3"),
        "sbx": lambda name, work: stable_baselines(name, work, "sbx"),
        "tianshou": tianshou,
        "limit": limit,
    }[library]
    runs: dict[str, Advance] = {}
    for line in sys.stdin:
        name, _, stretches = line.strip().partition(" ")
        answer = None
        if name == "versions":
            answer = versions()
        elif name not in runs:
            runs[name] = build(name, WORK[name])
            runs[name](WORK[name].warm_up)
        else:
            steps = int(stretches) * WORK[name].stretch
            start = time.perf_counter()
            runs[name](steps)
            answer = steps / (time.perf_counter() - start)
        print("answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) or None)
