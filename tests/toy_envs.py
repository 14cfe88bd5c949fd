"""Small envs whose right answers can be worked out on paper."""

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Observes its step number, pays 1 a step, and ends after `length` steps (None: never)."""

    def __init__(self, length=None, *, end="terminated", action_space=None):
        self.observation_space = gym.spaces.Box(0, np.inf, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(2) if action_space is None else action_space
        self.length, self.end, self.t = length, end, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.array([0], np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        self.t += 1
        over = self.t == self.length
        terminated, truncated = over and self.end != "truncated", over and self.end != "terminated"
        return np.array([self.t], np.float32), 1.0, terminated, truncated, {}
