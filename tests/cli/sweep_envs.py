"""A CartPole that misbehaves for as long as a file in the current folder tells it to."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym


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
