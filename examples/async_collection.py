"""Collect from envs of uneven speed without waiting for the slowest."""

import time
from functools import partial

import gymnasium as gym
import numpy as np

import tianshou_like as tl


class Slow(gym.Wrapper):
    """CartPole with a pause in every step."""

    def __init__(self, seconds):
        super().__init__(gym.make("CartPole-v1"))
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


def main():
    factories = [partial(Slow, seconds) for seconds in (0.001, 0.001, 0.001, 0.01)]
    for kind in (tl.Collector, tl.AsyncCollector):
        with tl.make_envs(factories, seed=0, workers=4) as envs:
            policy = tl.DQNPolicy(envs.observation_space, envs.action_space, seed=0)
            buffer = tl.CachedReplayBuffer(size=1000, num_envs=4)
            kind(policy, envs, buffer).collect(n_step=202)
            shares = np.bincount(buffer.transitions().env_id)
            print(f"{kind.__name__} stored {len(buffer)} steps, by env {shares}")


if __name__ == "__main__":  # workers that are spawned import this file
    main()
