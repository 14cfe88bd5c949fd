"""Memory: DQN answers a question about the first observation of an episode, which takes a recurrent core."""

from typing import Any

import gymnasium as gym
import numpy as np

import tianshou_like as tl


class Corridor(gym.Env):
    """A sign at the entrance says left (-1) or right (1). Turning that way 5 steps later earns 1."""

    observation_space = gym.spaces.Box(-1, 1, (2,))  # the sign, and whether the corridor ends here
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.side, self.steps = self.np_random.integers(2), 0
        return np.float32([2 * self.side - 1, 0]), {}

    def step(self, action: int) -> Any:
        self.steps += 1
        is_over = self.steps == 6
        return np.float32([0, self.steps == 5]), float(is_over and action == self.side), is_over, False, {}


def score(**memory: Any) -> float:
    """The last policy's share of right turns."""
    result = tl.train("dqn", Corridor, total_steps=4000, eval_every=4000, eval_episodes=100, seed=0, **memory)
    return result.evaluations[-1].return_mean


if __name__ == "__main__":
    print(f"Without memory {score():.2f}, with a GRU {score(recurrent='gru', seq_len=8, burn_in=0):.2f}")
