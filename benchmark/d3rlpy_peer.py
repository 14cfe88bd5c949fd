"""What the comparisons with d3rlpy share: equal settings, equal weights and equal batches."""

from collections.abc import Iterable
from typing import Any

import d3rlpy
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from peer_updates import relative_difference
from torch import Tensor, nn

import tianshou_like as tl

ROWS = 64
UPDATES = 4
OBS = Box(-np.inf, np.inf, (11,), np.float32)
BOX = Box(-1, 1, (3,), np.float32)
DISCRETE = Discrete(5)
# With the usual epsilon, Adam's first step has only the gradient's sign. With this one it has its size too.
LR, EPS = 0.1, 1.0
SETTINGS = {"hidden_sizes": (32, 32), "lr": LR, "optimizer_eps": EPS, "normalize_obs": False, "seed": 0}


def their_algorithm(config: Any, policy: tl.Policy, **settings: Any) -> Any:
    """d3rlpy's algorithm for the class `config`, with the layers and optimisers of `SETTINGS`."""
    for name in config.__dataclass_fields__:
        if name.endswith("encoder_factory"):
            settings.setdefault(name, d3rlpy.models.VectorEncoderFactory(list(policy.hidden_sizes)))
        elif name.endswith("optim_factory"):
            settings.setdefault(name, d3rlpy.optimizers.AdamFactory(eps=EPS))
        elif name.endswith("learning_rate"):
            settings.setdefault(name, LR)
    algorithm = config(**settings).create(device="cpu:0")
    algorithm.create_impl(OBS.shape, int(DISCRETE.n) if policy.action_space == DISCRETE else BOX.shape[0])
    return algorithm


def weights(*modules: nn.Module) -> list[Tensor]:
    """The parameters of `modules`, in order."""
    return [parameter.detach() for module in modules for parameter in module.parameters()]


def critic_weights(policy: tl.Policy) -> list[Tensor]:
    """Those of our twin critics, and then of their targets."""
    return weights(policy.critic1, policy.critic2, policy.critic1_target, policy.critic2_target)


def batches(action_space: Box | Discrete) -> Iterable[tuple[tl.Batch, Any]]:
    """Random steps, of which some end their episode, in our form and in d3rlpy's."""
    rng = np.random.default_rng(0)
    for _ in range(UPDATES):
        obs, obs_next = rng.standard_normal((2, ROWS, *OBS.shape), np.float32)
        if isinstance(action_space, Discrete):
            act = rng.integers(action_space.n, size=ROWS)
        else:
            act = rng.uniform(-1, 1, (ROWS, *action_space.shape)).astype(np.float32)
        rew = rng.standard_normal(ROWS, np.float32)
        terminated = rng.random(ROWS) < 0.2
        their_act = act.reshape(ROWS, -1).astype(np.float32)
        theirs = d3rlpy.dataset.TransitionMiniBatch(
            observations=obs,
            actions=their_act,
            rewards=rew[:, None],
            next_observations=obs_next,
            next_actions=their_act,
            terminals=terminated[:, None].astype(np.float32),
            intervals=np.ones((ROWS, 1), np.float32),
            transitions=[],
        )
        yield tl.Batch(obs=obs, act=act, rew=rew, obs_next=obs_next, terminated=terminated), theirs


def difference(policy: tl.Policy, their_update: Any, ours: list[Tensor], theirs: list[Tensor]) -> float:
    """Copy `ours` into `theirs`, update both sides on each of `batches`, and compare the results.

    `their_update` takes d3rlpy's batch, and is called ahead of our update.
    """
    before = [tensor.clone() for tensor in ours]
    with torch.no_grad():
        for our, their in zip(ours, theirs, strict=True):
            their.copy_(our)
    for our_batch, their_batch in batches(policy.action_space):
        their_update(their_batch)
        policy.update(our_batch)
    return relative_difference(before, ours, theirs)
