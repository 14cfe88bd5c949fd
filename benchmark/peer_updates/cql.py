"""CQL beside d3rlpy's CQL and DiscreteCQL."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from d3rlpy.algos import CQLConfig, DiscreteCQLConfig
from d3rlpy_peer import (
    BOX,
    DISCRETE,
    OBS,
    ROWS,
    SETTINGS,
    critic_weights,
    difference,
    their_algorithm,
    weights,
)

import tianshou_like as tl
from peer_updates import Agreement


def compare() -> list[Agreement]:
    """One result for each kind of action."""
    return [on_a_box(), on_discrete_actions()]


def on_a_box() -> Agreement:
    """The actor, the critics and their targets, at a fixed temperature."""
    ours = tl.CQLPolicy(OBS, BOX, tau=0.1, alpha=0.2, **SETTINGS)
    fixed = {"initial_temperature": 0.2, "temp_learning_rate": 0.0, "alpha_learning_rate": 0.0}
    theirs = their_algorithm(CQLConfig, ours, tau=0.1, **fixed)

    rng = np.random.default_rng(1)
    noise = rng.standard_normal((2, 1 + ours.n_action_samples, ROWS, *BOX.shape), np.float32)
    noise[1, 0] = 0  # that of the target's action
    unit = rng.random(noise[0, 1:].shape, np.float32)
    ours.rng = SimpleNamespace(standard_normal=lambda *_: noise, random=lambda *_: unit)

    def their_update(batch: Any) -> None:
        normal = map(torch.from_numpy, (noise[0, 1:], noise[1, 1:], noise[0, 0]))
        uniform = torch.from_numpy(2 * unit - 1).transpose(0, 1).flatten(0, 1)
        with (
            mock.patch("torch.distributions.normal._standard_normal", side_effect=normal),
            mock.patch("torch.Tensor.uniform_", return_value=uniform),
        ):
            theirs.update(batch)

    *hidden, last_weight, last_bias = weights(ours.actor)
    mean, log_std = zip(last_weight.chunk(2), last_bias.chunk(2))
    modules = theirs.impl.modules
    apart = difference(
        ours,
        their_update,
        [*hidden, *mean, *log_std, *critic_weights(ours)],
        weights(modules.policy, modules.q_funcs, modules.targ_q_funcs),
    )
    deliberate = (
        "Our target draws its action and the peer's takes the mean, so that draw is 0. Our penalty's weight "
        "is not learned, and our temperature steps after the actor, so both are fixed"
    )
    return Agreement("cql, Box", "d3rlpy", apart, deliberate)


def on_discrete_actions() -> Agreement:
    """The Q network, beside a target that stays as it starts."""
    ours = tl.CQLPolicy(OBS, DISCRETE, tau=1e-12, **SETTINGS)
    theirs = their_algorithm(DiscreteCQLConfig, ours)
    theirs.set_grad_step(1)
    modules = theirs.impl.modules
    for our, their in zip(weights(ours.q_net_target), weights(modules.targ_q_funcs), strict=True):
        their.copy_(our)
    apart = difference(ours, theirs.update, weights(ours.q_net), weights(modules.q_funcs))
    deliberate = "Our target moves a little at each update and the peer's is copied, so both are held still"
    return Agreement("cql, Discrete", "d3rlpy", apart, deliberate)
