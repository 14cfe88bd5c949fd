"""Exploring with a deterministic actor: Gaussian or Ornstein-Uhlenbeck noise on its action."""

import math
from typing import Any

import numpy as np

from tianshou_like.core.acting import Action, Column
from tianshou_like.core.tree import Array, Tree
from tianshou_like.learning.settings import setting

ACTOR = setting(
    None, "A module from observations to one unsquashed number an action dimension; None for an MLP."
)
NOISE = setting(
    "gaussian",
    '"gaussian", or "ou" for Ornstein-Uhlenbeck noise, which each env carries through its episode.',
    choices=("gaussian", "ou"),
    fixed=True,
)
NOISE_STD = setting(
    0.1,
    """The noise's standard deviation (for "ou", once it has settled), where the action range is [-1, 1].""",
    at_least=0,
    search={"low": 0.05, "high": 0.5, "log": True},
)
NOISE_THETA = setting(0.15, 'The share by which "ou" noise decays at each step.', above=0, at_most=1)


def noise_columns(noise: str, action_size: int) -> dict[str, Column]:
    """The `state_columns` that this kind of noise needs."""
    return {"noise": Column((action_size,))} if noise == "ou" else {}


def noisy_action(
    policy: Any,
    obs: Tree,
    state: dict[str, Array] | None,
    mask: Array | None,
    rng: np.random.Generator | None,
) -> Action:
    """tanh(actor(obs)) as the env's action; with `rng`, plus noise.

    `policy` has an `actor`, `BoxActions` as `actions`, and the settings `noise`, `noise_std` and `noise_theta`.
    """
    unit = np.tanh(policy.infer("actor", policy.features(obs)))
    policy.actions.check_mask(mask, len(unit))
    if rng is not None:
        noise = policy.now(policy.noise_std) * rng.standard_normal(unit.shape, np.float32)
        if policy.noise == "ou":
            keep = 1 - policy.noise_theta
            noise = math.sqrt(1 - keep**2) * noise + (keep * state["noise"] if state else 0)
            state = {"noise": noise}
        unit += noise
    return Action(policy.actions.to_env(unit), state)
