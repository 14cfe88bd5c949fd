"""Small envs whose right answers can be worked out on paper."""

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Observes its step number, pays 1 a step, and ends after `length` steps (None: never)."""

    def __init__(self, length=None, *, end="terminated", action_space=None):
        self.observation_space = gym.spaces.Box(0, np.inf, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(2) if action_space is None else action_space
        self.length, self.end, self.t = length, end, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.array([0], np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        self.t += 1
        over = self.t == self.length
        terminated, truncated = over and self.end != "truncated", over and self.end != "terminated"
        return np.array([self.t], np.float32), 1.0, terminated, truncated, {}


class Tagged(Counter):
    """Observes (tag, episode, step, last action), so that a row shows where it belongs.

    `on_reset(env)` and `on_step(env)` run once the counts have moved: they can sleep, raise or kill.
    """

    def __init__(self, tag=0, length=None, *, on_reset=None, on_step=None):
        super().__init__(length, action_space=gym.spaces.Discrete(100))
        self.observation_space = gym.spaces.Box(0, np.inf, (4,), np.float32)
        self.tag, self.episode, self.on_reset, self.on_step = tag, -1, on_reset, on_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        if self.on_reset:
            self.on_reset(self)
        return np.array([self.tag, self.episode, 0, 0], np.float32), {}

    def step(self, action):
        _, *result = super().step(action)
        if self.on_step:
            self.on_step(self)
        return np.array([self.tag, self.episode, self.t, action], np.float32), *result


class Masked(Counter):
    """Allows three of `n` actions, others at each step, and none at the end. Raises on an illegal one."""

    def __init__(self, length=5, *, n=5000, start=0, where="info"):
        super().__init__(length, action_space=gym.spaces.Discrete(n, start=start))
        self.where = where
        if where == "obs":
            spaces = {"t": self.observation_space, "action_mask": gym.spaces.MultiBinary(n)}
            self.observation_space = gym.spaces.Dict(spaces)

    def legal(self, t):
        mask = np.zeros(self.action_space.n, np.int8)
        mask[(7 * t + np.array([1, 2, 4])) % len(mask)] = t != self.length
        return mask

    def _show(self, obs):
        mask = {"action_mask": self.legal(self.t)}
        return ({"t": obs, **mask}, {}) if self.where == "obs" else (obs, mask)

    def reset(self, *, seed=None, options=None):
        return self._show(super().reset(seed=seed)[0])

    def step(self, action):
        assert self.legal(self.t)[action - self.action_space.start], f"{action} is illegal"
        obs, *result, _ = super().step(action)
        obs, info = self._show(obs)
        return obs, *result, info


class Bar(gym.Env):
    """A bar jumps left or right, and the second action earns 1 for saying which. One frame cannot tell."""

    observation_space, action_space = gym.spaces.Box(0, 255, (8, 8, 1), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x, self.right = 0, self.np_random.integers(3, 5), self.np_random.integers(2)
        return self._frame(self.x + (-3 if self.right else 3)), {}

    def step(self, action):
        self.t += 1
        return self._frame(self.x), float(self.t == 2 and action == self.right), self.t == 2, False, {}

    def _frame(self, column):
        frame = np.zeros((8, 8, 1), np.uint8)
        frame[:, column] = 255
        return frame
