"""A goal env, a buffer and a sampler, as a user's module would hold them."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import tianshou_like as tl


class Line(gym.Env):
    """Seven steps along a line. The goal is out of reach, so only hindsight sees a prize."""

    observation_space = Dict({key: Box(-99, 99, (1,)) for key in ("achieved_goal", "desired_goal")})

    def __init__(self, continuous=False, prize=1.0):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.prize = prize

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.prize * (achieved_goal == desired_goal).all(-1)

    def double_prize(self):
        self.prize *= 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.integers(5), 0
        return self.observe(), {}

    def step(self, action):
        self.place += 1 if np.sum(action) > 0 else -1
        self.steps += 1
        return self.observe(), 0.0, False, self.steps == 7, {}

    def observe(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([50])}


class Bonus(tl.CachedReplayBuffer):
    def __init__(self, *args, bonus=1.0, **options):
        super().__init__(*args, **options)
        self.bonus = bonus

    def sample(self, *args, **keywords):
        batch = super().sample(*args, **keywords)
        batch.rew += self.bonus
        return batch


class Counting(tl.Sampler):
    """Pays each batch `unit` more than the one before."""

    def __init__(self, unit=1.0):
        self.unit = unit
        self.calls = 0

    def sample(self, view, batch_size):
        self.calls += 1
        batch = super().sample(view, batch_size)
        batch.rew += self.unit * self.calls
        return batch

    def get_state(self):
        return {"calls": self.calls}

    def set_state(self, state):
        self.calls = state["calls"]
