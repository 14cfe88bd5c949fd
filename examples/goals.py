"""Learn from a reward that comes only at the goal, with hindsight."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary

import tianshou_like as tl


class BitFlip(gym.Env):
    """Flip one bit a step until all match the goal, in at most as many steps as there are bits."""

    def __init__(self, bits=10):
        self.observation_space = Dict({"achieved_goal": MultiBinary(bits), "desired_goal": MultiBinary(bits)})
        self.action_space = Discrete(bits)

    # These two use the last axis, so they serve one step and a whole batch alike.
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.goal = self.draw()
        while (self.bits == self.goal).all():
            self.bits = self.draw()
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.bits, self.goal, {})
        arrived = self.compute_terminated(self.bits, self.goal, {})
        return self.observe(), reward, arrived, self.steps == len(self.bits), {"is_success": arrived}

    def draw(self):
        return self.np_random.integers(2, size=self.action_space.n, dtype=np.int8)

    def observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}


if __name__ == "__main__":
    settings = {"preset": "plain", "hidden_sizes": [128], "gamma": 0.9, "target_every": 100}
    policy = tl.train("dqn", BitFlip, hindsight=True, total_steps=8000, **settings).policy
    scores = tl.evaluate(policy, tl.make_envs(BitFlip, 10, seed=1), 100, log_info=["is_success"])
    print(f"arrived in {100 * scores.info_means['is_success']:.0f} of 100 episodes")
