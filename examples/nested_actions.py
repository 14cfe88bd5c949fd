"""Dict and Tuple actions: each day PPO picks a supplier, an amount, a delivery slot and the packing."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import tianshou_like as tl

SETTINGS: dict[str, Any] = {"num_envs": 8, "gamma": 0.0, "lr": 1e-3, "batch_size": 256}


class Orders(gym.Env):
    """Goods sell at 2 a unit, up to the demand. Each mistake in delivery or packing halves the sales."""

    observation_space = Dict(
        demand=Box(20, 80, (1,)), prices=Box(0.2, 1.4, (3,)), slot=MultiDiscrete([4, 2]), needs=MultiBinary(2)
    )
    action_space = Dict(
        supplier=Discrete(3, start=1),
        amount=Box(0, 100, (1,)),
        shipping=Tuple([MultiDiscrete([4, 2]), MultiBinary(2)]),  # the shop and the hour; chilled and padded
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day = 0
        return self.next_day()

    def next_day(self) -> tuple[Any, dict[str, Any]]:
        rng = self.np_random
        self.obs = {
            "demand": rng.uniform(20, 80, 1).astype(np.float32),
            "prices": rng.uniform(0.2, 1.4, 3).astype(np.float32),
            "slot": rng.integers([4, 2]),
            "needs": rng.integers(2, size=2, dtype=np.int8),
        }
        self.in_stock = np.arange(3) != rng.integers(3)
        return self.obs, {"action_mask": {"supplier": self.in_stock, "shipping": (None, None)}}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        supplier, amount, (slot, packing) = action["supplier"] - 1, action["amount"][0], action["shipping"]
        if not self.in_stock[supplier]:
            raise ValueError(f"supplier {supplier + 1} is sold out")
        mistakes = (slot != self.obs["slot"]).sum() + (packing < self.obs["needs"]).sum()
        sold = min(amount, self.obs["demand"][0]) * 0.5**mistakes
        profit = 2 * sold - (self.obs["prices"][supplier] + 0.15 * packing.sum()) * amount
        self.day += 1
        obs, info = self.next_day()
        return obs, float(profit), self.day == 20, False, info


def best_action(obs: Any, mask: Any) -> Any:
    """The whole demand from the cheapest supplier in stock. A flat mask follows the order of the space."""
    supplier = 1 + np.where(mask[:3], obs["prices"], np.inf).argmin()
    return {"supplier": supplier, "amount": obs["demand"], "shipping": (obs["slot"], obs["needs"])}


def share_of_best(policy: Any, seed: int = 1000) -> float:
    """The policy's mean return as a share of the best possible, on the same 100 episodes."""
    with tl.make_envs(Orders, 10) as envs:
        ours, best = (tl.evaluate(player, envs, 100, seed=seed).mean for player in (policy, best_action))
    return ours / best


if __name__ == "__main__":
    trained = tl.train("ppo", Orders, total_steps=30_000, seed=0, eval_every=None, **SETTINGS).policy
    print(f"{100 * share_of_best(trained):.0f}% of the best return")
