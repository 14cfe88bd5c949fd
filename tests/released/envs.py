"""An env for any spaces, whose numbers are the same bits on every CPU. The stored runs name it."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

OBSERVATIONS = {
    "box": Box(-3, 3, (5,), np.float32),
    "image": Box(0, 255, (8, 8, 1), np.uint8),
    "large-image": Box(0, 255, (36, 36), np.uint8),
    "nested": Dict(a=Box(-1, 1, (2, 2)), b=Tuple([Discrete(3, start=-1), MultiBinary(2)])),
    "image-and-box": Dict(pixels=Box(0, 255, (8, 8, 3), np.uint8), speed=Box(-3, 3, (2,))),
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


gym.register("Noise-v0", Noise)
NOISE = f"{__name__}:Noise-v0"
