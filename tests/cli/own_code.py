"""A user's module: algorithms, envs, a wrapper and a callback."""

from pathlib import Path

import gymnasium as gym

import tianshou_like as tl


class Scaled(tl.A2CPolicy):
    """A2C with a setting of its own."""

    def __init__(self, observation_space, action_space, *, rate_scale=1.0, **settings):
        settings["lr"] = 1e-3 * rate_scale
        super().__init__(observation_space, action_space, **settings)
        self.rate_scale = rate_scale


class Plain(tl.Policy):
    """Extends no built-in algorithm, and has `lr` but no `gamma`, and a default that no file can hold."""

    def __init__(self, observation_space, action_space, *, lr=0.1, hook=sorted):
        raise NotImplementedError


class A2CPolicy(tl.A2CPolicy):
    """Shares its name with a built-in algorithm."""


class Paid(gym.RewardWrapper):
    def __init__(self, env, wage=2.0):
        super().__init__(env)
        self.wage = wage

    def reward(self, reward):
        return self.wage


class Corridor(gym.Env):
    """Pays 1 on each of `length` steps."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=2, pay=1.0):
        self.length = length
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observation_space.low, {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.low, self.pay, self.steps >= self.length, False, {}


class Hall(Corridor):
    pass


class Alley(Corridor):
    pass


def stumble(trainer):
    """Notes each step that it sees, and fails at step 40 while a file named `stumble` exists."""
    if trainer.env_steps == 40 and Path("stumble").exists():
        raise RuntimeError("stumbled")
    with Path("seen").open("a") as file:
        print(trainer.env_steps, file=file)
