"""TD3+BC beside d3rlpy's."""

import copy
from typing import Any
from unittest import mock

import numpy as np
import torch
from d3rlpy.algos import TD3PlusBCConfig
from d3rlpy_peer import BOX, OBS, SETTINGS, critic_weights, difference, their_algorithm, weights

import tianshou_like as tl
from peer_updates import Agreement


def compare() -> list[Agreement]:
    """The actor, the critics and all their targets."""
    ours = tl.TD3BCPolicy(OBS, BOX, tau=0.1, **SETTINGS)
    theirs = their_algorithm(TD3PlusBCConfig, ours, tau=0.1)
    theirs.set_grad_step(1)

    def their_update(batch: Any) -> None:
        noise = copy.deepcopy(ours.rng).standard_normal(batch.actions.shape, np.float32)
        with mock.patch("torch.randn", return_value=torch.from_numpy(noise)):
            theirs.update(batch)

    modules = theirs.impl.modules
    apart = difference(
        ours,
        their_update,
        weights(ours.actor, ours.actor_target) + critic_weights(ours),
        weights(modules.policy, modules.targ_policy, modules.q_funcs, modules.targ_q_funcs),
    )
    deliberate = "Our actor first moves at the second update, so the peer's count starts at 1"
    return [Agreement("td3_bc", "d3rlpy", apart, deliberate)]
