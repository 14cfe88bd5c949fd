"""Each algorithm solves a task whose reward comes late, on each backend, and PPO a real one."""

import gymnasium as gym
import numpy as np
import pytest

import tianshou_like as tl


class Lock(gym.Env):
    """Shows a fresh symbol of three at each step, and pays 1 for echoing three in a row. Chance gets 1/64.

    The first action may instead take a bribe of 0.01 and end the episode, which is all that greed sees.
    """

    observation_space = gym.spaces.MultiDiscrete([3, 4])
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = -1
        return self._next(), {}

    def _next(self):
        self.t, self.symbol = self.t + 1, self.np_random.integers(3)
        return np.array([self.symbol, self.t])

    def step(self, action):
        bribed, right = action == 3 and self.t == 0, action == self.symbol
        opened = right and self.t == 2
        return self._next(), 0.01 * bribed + 1.0 * opened, bool(opened or not right), False, {}


class Glide(gym.Env):
    """Three pushes move a point, and only then is its distance from 0 charged. Not pushing costs 0.75."""

    observation_space = gym.spaces.Box(-3, 3, (2,))
    action_space = gym.spaces.Box(2, 4, (1,))  # off centre, so that a wrong rescaling shows

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(0.5, 1) * self.np_random.choice([-1, 1]), 0
        return np.array([self.x, 0], np.float32), {}

    def step(self, action):
        self.x, self.t = self.x + (action[0] - 3) * 0.4, self.t + 1
        return np.array([self.x, self.t], np.float32), -abs(self.x) * (self.t == 3), self.t == 3, False, {}


OFF_POLICY = {"total_steps": 2400, "num_envs": 8, "start_steps": 400, "update_per_step": 0.4, "tau": 0.05}
OFF_POLICY |= {"batch_size": 64}
PPO = {"step_per_collect": 256, "batch_size": 128, "repeat": 5}
CASES = [
    ("dqn", Lock, {"total_steps": 6000, "num_envs": 4, "target_every": 25, "n_step": 1}),
    ("ppo", Lock, PPO | {"total_steps": 6000, "entropy_weight": 0.05}),
    ("a2c", Lock, {"total_steps": 10_000, "step_per_collect": 128}),
    ("ppo", Glide, PPO | {"total_steps": 6000}),
    ("a2c", Glide, {"total_steps": 10_000, "step_per_collect": 64, "entropy_weight": 0}),
    ("sac", Glide, OFF_POLICY | {"initial_alpha": 0.05}),
    ("td3", Glide, OFF_POLICY | {"noise_std": 0.3}),
    ("ddpg", Glide, OFF_POLICY | {"noise_std": 0.3}),
]


def final_return(algorithm, env, settings, backend, seed):
    lr = tl.Schedule(5e-3, 1e-3, settings["total_steps"])
    common = {"hidden_sizes": (32, 32), "lr": lr, "eval_every": 10**6, "eval_episodes": 50, "progress": False}
    result = tl.train(algorithm, env, seed=seed, backend=backend, **common | settings)
    assert result.policy.backend == backend
    return result.evaluations[-1].return_mean


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"), CASES, ids=[f"{name}-{env.__name__}" for name, env, _ in CASES]
)
@pytest.mark.long
def test_the_last_policy_solves_the_task(algorithm, env, settings, backend):
    assert final_return(algorithm, env, settings, backend, seed=0) > (0.95 if env is Lock else -0.15)


@pytest.mark.parametrize("seed", [0, 1])
def test_ppo_values_stay_in_bounds_where_short_rollouts_bootstrap_from_time_limits(seed):
    result = tl.train("ppo", "Reacher-v5", total_steps=30_720, seed=seed, progress=False)
    assert result.evaluations[-1].return_mean > -15  # with values that run away it is -20 to -50
