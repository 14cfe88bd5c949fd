"""Envs whose numbers are the same bits on every CPU. The stored runs name them."""

import sys
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo import ParallelEnv

OBSERVATIONS = {
    "box": Box(-3, 3, (5,), np.float32),
    "image": Box(0, 255, (8, 8, 1), np.uint8),
    "large-image": Box(0, 255, (36, 36), np.uint8),
    "nested": Dict(a=Box(-1, 1, (2, 2)), b=Tuple([Discrete(3, start=-1), MultiBinary(2)])),
    "image-and-box": Dict(pixels=Box(0, 255, (8, 8, 3), np.uint8), speed=Box(-3, 3, (2,))),
    "goal": Dict(achieved_goal=Box(-1, 1, (2,)), desired_goal=Box(-1, 1, (2,)), observation=Box(-3, 3, (3,))),
}
ACTIONS = {
    "box": Box(np.array([-2, 0], np.float32), np.array([2, 3], np.float32)),
    "discrete": Discrete(4),
    "offset": Discrete(3, start=-1),
    "multi-discrete": MultiDiscrete([2, 4, 3]),
    "multi-binary": MultiBinary(3),
}


class Noise(gym.Env):
    """Observes noise, and pays noise plus a little for a large action, so rounding cannot grow in the env."""

    def __init__(self, obs="box", act="box", masked=False):
        self.observation_space = OBSERVATIONS[obs]
        self.action_space = ACTIONS[act]
        self.masked = masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._draw(self.observation_space), self._info()

    def step(self, action):
        self.t += 1
        reward = 4 * self.np_random.random() - 2 + 0.25 * float(np.ravel(action)[0])
        terminated = bool(self.np_random.random() < 0.1)
        return self._draw(self.observation_space), reward, terminated, self.t == 7, self._info()

    def _info(self):
        if not self.masked:
            return {}
        mask = self.np_random.random(self.action_space.n) < 0.5
        mask[self.np_random.integers(self.action_space.n)] = True
        return {"action_mask": mask}

    def _draw(self, space):
        if isinstance(space, Dict):
            return {key: self._draw(child) for key, child in space.spaces.items()}
        if isinstance(space, Tuple):
            return tuple(self._draw(child) for child in space.spaces)
        if isinstance(space, Discrete):
            return space.start + self.np_random.integers(space.n)
        if isinstance(space, MultiBinary):
            return self.np_random.integers(2, size=space.shape).astype(space.dtype)
        share = self.np_random.integers(257, size=space.shape) / 256
        return (space.low + share * (space.high - space.low)).astype(space.dtype)


class Goals(Noise):
    """Pays for a random point that lies near the episode's goal, and ends there."""

    def __init__(self, act="box"):
        super().__init__("goal", act)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.abs(achieved_goal - desired_goal).max(-1) < 0.4

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        self.goal = obs["desired_goal"]
        return obs, info

    def step(self, action):
        obs, _, _, truncated, info = super().step(action)
        obs["desired_goal"] = self.goal
        goals = obs["achieved_goal"], self.goal, info
        return obs, float(self.compute_reward(*goals)), bool(self.compute_terminated(*goals)), truncated, info


class Team(ParallelEnv):
    """Three agents, each in a `Noise` of its own, who leave one by one."""

    metadata: ClassVar = {"name": "team"}
    possible_agents = ("a", "b", "c")

    def __init__(self, **env_kwargs):
        self.envs = {agent: Noise(**env_kwargs) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        starts = [self.envs[agent].reset(seed=seed + index) for index, agent in enumerate(self.agents)]
        return tuple(dict(zip(self.agents, column)) for column in zip(*starts))

    def step(self, actions):
        steps = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, step in steps.items() if not (step[2] or step[3])]
        return tuple(dict(zip(steps, column)) for column in zip(*steps.values()))


gym.register("Noise-v0", Noise)
gym.register("Goals-v0", Goals)
NOISE = f"{__name__}:Noise-v0"
GOALS = f"{__name__}:Goals-v0"
TEAM = f"{__name__}:Team"

# The name under which the first release's runs import this module.
sys.modules["tests.released.envs"] = sys.modules[__name__]
