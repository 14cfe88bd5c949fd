"""Train on an env of your own, here with a Dict observation."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

import tianshou_like as tl


class Reach(gym.Env):
    """Move a point on a plane to a goal. Every step on the way costs the distance left."""

    observation_space = Dict({"position": Box(-1, 1, (2,)), "goal": Box(-1, 1, (2,))})
    action_space = Box(-0.1, 0.1, (2,))  # any bounds: the policy rescales to them

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # draw from self.np_random only, and runs repeat and resume exactly
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return {"position": self.position, "goal": self.goal}, {}

    def step(self, action):
        self.position = (self.position + action).clip(-1, 1)
        distance = float(np.linalg.norm(self.goal - self.position))
        # Arriving terminates. Running out of time is a truncation, left to max_episode_steps.
        return {"position": self.position, "goal": self.goal}, -distance, distance < 0.1, False, {}


if __name__ == "__main__":
    policy = tl.train("ppo", Reach, total_steps=30_000, max_episode_steps=50).policy
    lengths = tl.evaluate(policy, tl.make_envs(Reach, 10, seed=1, max_episode_steps=50), 100).lengths
    print(f"arrived in {(lengths < 50).sum()} of 100 episodes")
