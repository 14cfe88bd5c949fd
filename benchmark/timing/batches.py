"""Thousands of envs: collecting beside the envs' own time, and PPO's whole loop beside its peers."""

import contextlib
import io
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from threadpoolctl import threadpool_limits

import tianshou_like as tl
from timing.tables import by_turns, table

Motors = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "simulator.py"))["Motors"]
NUM_ENVS, ROLLOUT = 4096, 24  # the steps of each env between updates
Job = Callable[[], object]


def batches(repeat: int) -> str:
    """Each ratio beside its target. All is on one thread, and counts CPU time."""
    torch.set_num_threads(1)
    with threadpool_limits(1):
        collected, alone = seconds(repeat, collecting(NUM_ENVS), stepping(NUM_ENVS), calls=4)
        rows = [row(f"{ROLLOUT} steps of 4,096 CartPoles: collected / envs alone", collected, alone, "<= 8")]
        ours, sb3, rsl_rl = seconds(repeat, *(loop([64, 64]) for loop in (our_loop, sb3_loop, rsl_rl_loop)))
        rows.append(row("A PPO iteration on 4,096 envs, 64x64: Stable-Baselines3 / ours", sb3, ours, ">= 2"))
        rows.append(row("The same: rsl_rl / ours", rsl_rl, ours, ">= 1.5"))
        ours, rsl_rl = seconds(repeat, our_loop([512, 256, 128]), rsl_rl_loop([512, 256, 128]))
        rows.append(row("The same at 512-256-128: rsl_rl / ours", rsl_rl, ours, ">= 1"))
    return table(rows)


def seconds(repeat: int, *jobs: Job, calls: int = 1) -> list[float]:
    named = {str(index): job for index, job in enumerate(jobs)}
    return list(by_turns(named, repeat, calls, clock=time.process_time).values())


def row(case: str, first: float, second: float, target: str) -> dict[str, str]:
    times = f"{1000 * first:,.1f} / {1000 * second:,.1f}"
    return {"Case": case, "Milliseconds": times, "Ratio": f"{first / second:.2f}", "Target": target}


def collecting(num_envs: int) -> Job:
    envs = tl.make_envs(gym.make_vec("CartPole-v1", num_envs), seed=0)
    policy = tl.PPOPolicy(envs.observation_space, envs.action_space, seed=0)
    buffer = tl.CachedReplayBuffer(ROLLOUT * num_envs, num_envs, cache_size=ROLLOUT)
    collector = tl.Collector(policy, envs, buffer)
    return lambda: (buffer.clear(), collector.collect(n_step=ROLLOUT * num_envs))


def stepping(num_envs: int) -> Job:
    envs = gym.make_vec("CartPole-v1", num_envs)
    envs.reset(seed=0)
    actions = np.random.default_rng(0).integers(2, size=(ROLLOUT, num_envs))
    return lambda: [envs.step(action) for action in actions]


class OpenMotors(Motors):
    """The actor sees all 48 numbers too, as Stable-Baselines3 has no critic with inputs of its own."""

    def get_observations(self) -> Any:
        return {"policy": self.state}


def our_loop(
    hidden_sizes: list[int], num_envs: int = NUM_ENVS, device: str = "cpu", backend: str = "auto"
) -> Job:
    """An iteration of the trainer that `train` composes from the preset "batched"."""
    trainers: list[tl.Trainer] = []
    settings = {"hidden_sizes": hidden_sizes, "eval_every": None, "progress": False, "threads": 1}
    sim = OpenMotors(num_envs, device)
    settings |= {"device": device, "backend": backend}
    tl.train("ppo", sim, total_steps=ROLLOUT * num_envs, callbacks=[trainers.append], **settings)
    (done,), envs = trainers, tl.make_envs(sim, seed=0, stagger=True)
    collector = tl.Collector(done.policy, envs, done.collector.buffer)
    trainer = tl.Trainer(done.policy, collector, progress=False, **done.stored_settings())
    trainer.start(10**12)
    return trainer.step


def rsl_rl_runner(sim: Any, hidden_sizes: list[int]) -> Any:
    """rsl_rl's PPO at its defaults, which are those of our preset. It needs `sim` to give TensorDicts."""
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    observe = sim.get_observations
    sim.get_observations = lambda: TensorDict(observe(), [sim.num_envs])
    model = {"class_name": "MLPModel", "hidden_dims": hidden_sizes, "obs_normalization": True}
    config = {
        "num_steps_per_env": ROLLOUT,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["critic" if "critic" in observe() else "policy"]},
        "algorithm": {"class_name": "PPO"},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model.copy(),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        return OnPolicyRunner(sim, config, None, sim.device)


def rsl_rl_loop(hidden_sizes: list[int], device: str = "cpu") -> Job:
    runner = rsl_rl_runner(OpenMotors(NUM_ENVS, device), hidden_sizes)
    runner.learn(0, init_at_random_ep_len=True)
    return lambda: runner.learn(1)


def sb3_loop(hidden_sizes: list[int]) -> Job:
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize

    sim = OpenMotors(NUM_ENVS)
    sim.episode_length_buf.random_(sim.max_episode_length)

    class Adapted(VecEnv):
        """The least that Stable-Baselines3 needs: arrays, and a dict for each env."""

        close = env_is_wrapped = env_method = set_attr = None

        def get_attr(self, name: str, indices: Any = None) -> list[None]:
            return [None] * NUM_ENVS

        def reset(self) -> Any:
            return sim.state.numpy()

        def step_async(self, actions: Any) -> None:
            self.actions = torch.from_numpy(actions)

        def step_wait(self) -> Any:
            obs, rew, dones, extras = sim.step(self.actions)
            final, time_outs = extras["final_obs"]["policy"].numpy(), extras["time_outs"].numpy()
            infos: list[dict[str, Any]] = [{} for _ in range(NUM_ENVS)]
            for i in np.flatnonzero(dones.numpy()):
                infos[i] = {"terminal_observation": final[i], "TimeLimit.truncated": time_outs[i]}
            return obs["policy"].numpy(), rew.numpy(), dones.numpy(), infos

    spaces = gym.spaces.Box(-np.inf, np.inf, (48,)), gym.spaces.Box(-2, 2, (12,))
    model = PPO(
        "MlpPolicy",
        VecNormalize(Adapted(NUM_ENVS, *spaces), norm_reward=False),
        learning_rate=1e-3,
        n_steps=ROLLOUT,
        batch_size=ROLLOUT * NUM_ENVS // 4,
        n_epochs=5,
        clip_range_vf=0.2,
        ent_coef=0.01,
        vf_coef=1.0,
        max_grad_norm=1.0,
        policy_kwargs={"net_arch": hidden_sizes, "activation_fn": torch.nn.ELU},
        device="cpu",
    )
    return lambda: model.learn(ROLLOUT * NUM_ENVS, reset_num_timesteps=False)
