"""Action masks: DQN and PPO on Taxi, whose `info["action_mask"]` they honour without being told."""

import sys
from typing import Any

import gymnasium as gym

import tianshou_like as tl

SETTINGS: dict[str, dict[str, Any]] = {
    "dqn": {"total_steps": 100_000},
    "ppo": {"total_steps": 300_000},
}


class Strict(gym.Wrapper[Any, Any, Any, Any]):
    """Raises on an illegal action, which Taxi itself only punishes."""

    def step(self, action: int) -> Any:
        taxi: Any = self.unwrapped
        if not taxi.action_mask(taxi.s)[action]:
            raise ValueError(f"the action {action} is illegal")
        return super().step(action)


if __name__ == "__main__":
    seed = int(sys.argv[1]) if sys.argv[1:] and sys.argv[1].isdigit() else 0
    for algorithm, settings in SETTINGS.items():
        result = tl.train(
            algorithm,
            lambda: Strict(gym.make("Taxi-v4")),
            seed=seed,
            eval_every=10**6,
            eval_episodes=100,
            **settings,
        )
        print(f"{algorithm}: return {result.evaluations[-1].return_mean:.1f}")
