"""A CartPole that misbehaves while a file in the current folder tells it to, and a heavy callback."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import tianshou_like as tl


class Moody(gym.Wrapper):
    """From step 100 on, if a file named `mood` exists: "raise", "die", or "dawdle" and leave its pid."""

    def __init__(self, mood="none"):
        super().__init__(gym.make("CartPole-v1"))
        self.mood, self.steps = mood, 0

    def step(self, action):
        self.steps += 1
        if self.steps >= 100 and Path(self.mood).exists():
            if self.mood == "raise":
                raise RuntimeError("the pole fell off")
            if self.mood == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            Path(f"{os.getpid()}.pid").touch()
            time.sleep(0.02)
        return super().step(action)


class Ballast(tl.Callback):
    """Makes a checkpoint 340 MB, and notes the step at which each attempt at its run starts."""

    def on_start(self, trainer):
        with open("starts", "a") as file:
            print(trainer.env_steps, file=file)

    def get_state(self):
        return {"ballast": np.arange(85_000_000, dtype=np.int32)}

    def set_state(self, state):
        assert np.array_equal(state["ballast"], self.get_state()["ballast"])
