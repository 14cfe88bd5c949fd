"""What a user would plug into a run."""

import gymnasium as gym
import numpy as np

import tianshou_like as tl
from tests.toy_envs import Counter


class Doubled(tl.DQNPolicy):
    """DQN with other defaults.

    Args:
        boost: How hard it
            tries, in %.
    """

    def __init__(self, observation_space, action_space, *, boost=1.0, table=None, **settings):
        settings.setdefault("double", True)
        settings.setdefault("gamma", 0.9)
        super().__init__(observation_space, action_space, dueling=True, **settings)
        self.boost = boost
        self.table = table


class Scaled(gym.RewardWrapper):
    def __init__(self, env, factor=2.0):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return reward * self.factor


def five(length=5):
    return Counter(length)


class Tally(tl.Callback):
    """Records how often it was called, across resumes."""

    def __init__(self, name="calls"):
        self.name = name
        self.calls = 0

    def __call__(self, trainer):
        self.calls += 1
        trainer.record(self.name, self.calls)

    def get_state(self):
        return {"calls": np.array(self.calls)}

    def set_state(self, state):
        self.calls = int(state["calls"])


class Longer(tl.Callback):
    """A curriculum: episodes grow by one step after each evaluation."""

    def on_evaluation(self, trainer, record):
        for envs in (trainer.collector.envs, trainer.test_envs):
            envs.set_attr("length", envs.get_attr("length")[0] + 1)


def constant(trainer, value=1):
    trainer.record("constant", value)


def make_constant(value=7):
    return lambda trainer: constant(trainer, value)


class StepsToFile(tl.Logger):
    def __init__(self, name="steps.txt"):
        self.name = name

    def set_run(self, settings, run_dir):
        self.path = run_dir / self.name

    def log(self, env_step, values):
        if "train/updates" in values:
            with self.path.open("a") as file:
                file.write(f"{env_step} ")
