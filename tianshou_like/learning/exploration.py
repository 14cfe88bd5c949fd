"""Ways to explore: epsilon-greedy, and Gaussian or Ornstein-Uhlenbeck noise on an actor's action."""

import math
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tianshou_like.compiler import compiled
from tianshou_like.core.acting import Action, Column
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.learning.policy import network_inputs
from tianshou_like.nets.modules import acting


def gaussian_noise(rng: np.random.Generator | None, shape: tuple[int, ...]) -> Array:
    """Standard normal float32 numbers; without `rng`, as for the greedy action, zeros."""
    return np.zeros(shape, np.float32) if rng is None else rng.standard_normal(shape, np.float32)


def best_legal(q: Tensor, mask: Tensor | None) -> Tensor:
    """The index of each row's highest value among those that `mask` allows, of shape (rows, 1)."""
    return (q if mask is None else torch.where(mask, q, -math.inf)).argmax(1, keepdim=True)


def epsilon_greedy(
    best: Array, n_action: int, mask: Array | None, epsilon: float, rng: np.random.Generator
) -> None:
    """Replace each of the indices `best`, with the chance `epsilon`, by any legal one."""
    draws = rng.random(len(best))
    if len(draws) == 1 and draws.item() >= epsilon:  # the usual case, without NumPy's overhead
        return
    (rows,) = (draws < epsilon).nonzero()
    if not len(rows):
        return
    shares = draws[rows] / epsilon  # below epsilon a draw is still uniform, so it also picks the action
    if mask is None:
        best.T[..., rows] = shares * n_action  # rounded down; `best` may be flat or a column
    else:
        n_legal = mask[rows].cumsum(1)
        best.T[..., rows] = (n_legal > shares[:, None] * n_legal[:, -1:]).argmax(1)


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

    `policy` has an `actor`, `BoxActions` as `actions`, and the three noise settings of `CommonSettings`.
    """
    features = policy.features(obs)
    inputs = network_inputs(policy, features, state)
    policy.actions.check_mask(mask, len(features))
    noise = gaussian_noise(rng, (len(features), policy.actions.size))
    if rng is not None:
        noise *= policy.now(policy.noise_std)
        if policy.noise == "ou":
            keep = 1 - policy.noise_theta
            earlier: Any = state["noise"] if state else 0
            if isinstance(earlier, Tensor):  # from a simulator's device
                noise = cast(Array, torch.from_numpy(noise).to(earlier.device, non_blocking=earlier.is_cuda))
            noise = math.sqrt(1 - keep**2) * noise + keep * earlier
            state = {"noise": noise}
    return Action(policy.actions.cast(_add_to_action(policy, inputs, noise)), state)


@compiled(numpy=True, per_row=True, keep_on_device=True)
def _add_to_action(policy: Any, obs: Tree, noise: Tensor) -> Tensor:
    with acting(policy.actor):
        return policy.actions.decode(policy.actor(obs).reshape(noise.shape).tanh() + noise)
