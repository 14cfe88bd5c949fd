"""Envs for `check` and `tune`, named as package.module:factory."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Lever(gym.Env):
    """Pays `prize` whatever is done, so a search over `env_kwargs` has a known answer.

    A prize of 0 is paid as NaN. While a file named "broken" exists it raises. While one named "slow" does,
    it dawdles from step 30 on and leaves its pid. While one named "lucky" does, small prizes pay most.
    """

    def __init__(self, prize=1.0):
        self.observation_space, self.action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)
        self.prize, self.steps = prize, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        self.steps += 1
        if Path("broken").exists():
            raise RuntimeError("the lever broke")
        if self.steps >= 30 and Path("slow").exists():
            Path(f"{os.getpid()}.pid").touch()
            time.sleep(0.05)
        luck = 100 / self.prize if Path("lucky").exists() else 0
        return 1, self.prize + luck or np.nan, True, False, {}


class Swapped(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, truncated, terminated, info


def pole():
    return gym.make("CartPole-v1")
