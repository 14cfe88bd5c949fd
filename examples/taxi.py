"""Action masks: DQN and PPO on Taxi, whose `info["action_mask"]` they honour without being told."""

from typing import Any

import gymnasium as gym

import tianshou_like as tl

# Each of the 500 states must be learnt apart, which takes more exploration than the presets have.
SETTINGS: dict[str, dict[str, Any]] = {
    "dqn": {"total_steps": 60_000, "lr": tl.Schedule(3e-3, 0, 60_000), "epsilon": tl.Schedule(1, 0.1, 30_000)}
    | {"n_step": 1, "update_per_step": 0.25, "target_every": 64},
    "ppo": {"total_steps": 150_000, "lr": 3e-3, "entropy_weight": 0.03}
    | {"batch_size": 256, "repeat": 5, "gae_lambda": 0.8},
}


class Strict(gym.Wrapper):
    """Raises on an illegal action, which Taxi itself lets pass."""

    def __init__(self) -> None:
        super().__init__(gym.make("Taxi-v4"))

    def step(self, action: int) -> Any:
        taxi = self.unwrapped
        if not taxi.action_mask(taxi.s)[action]:
            raise ValueError(f"the action {action} is illegal")
        return super().step(action)


def score(algorithm: str, seed: int = 0) -> float:
    """The last policy's mean return over 100 episodes. The best possible is about 8."""
    shared = {"num_envs": 8, "hidden_sizes": (64,), "gamma": 0.95, "eval_every": 10**6, "eval_episodes": 100}
    result = tl.train(algorithm, Strict, seed=seed, **shared, **SETTINGS[algorithm])
    return result.evaluations[-1].return_mean


if __name__ == "__main__":
    print(f"DQN {score('dqn'):.1f}, PPO {score('ppo'):.1f}")
