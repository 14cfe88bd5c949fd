"""Discrete SAC beside Tianshou's: the critics, their targets, the actor and the temperature."""

import math

from discrete_agreement import (
    ACTIONS,
    EPS,
    LR,
    OBSERVATIONS,
    ForTianshou,
    difference,
    random_steps,
    update_tianshou,
)
from tianshou.algorithm.modelfree.discrete_sac import DiscreteSAC, DiscreteSACPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha
from tianshou.algorithm.optim import AdamOptimizerFactory
from torch import nn

import tianshou_like as tl
from peer_updates import RAW, Agreement

ALPHA, RATIO, TAU = 0.5, 0.8, 0.1


def compare() -> list[Agreement]:
    """With a learned temperature."""
    settings = {"initial_alpha": ALPHA, "target_entropy_ratio": RATIO, "tau": TAU}
    settings |= {"lr": LR, "optimizer_eps": EPS, **RAW}
    ours, other = (tl.DiscreteSACPolicy(OBSERVATIONS, ACTIONS, seed=seed, **settings) for seed in (0, 1))
    adam = AdamOptimizerFactory(lr=LR, eps=EPS)
    actor = ForTianshou(ours.actor, lambda logits: (logits, None))
    peer = DiscreteSAC(
        policy=DiscreteSACPolicy(actor=actor, action_space=ACTIONS),
        policy_optim=adam,
        critic=ForTianshou(ours.critic1, nn.Identity()),
        critic_optim=adam,
        critic2=ForTianshou(ours.critic2, nn.Identity()),
        tau=TAU,
        alpha=AutoAlpha(RATIO * math.log(ACTIONS.n), math.log(ALPHA), adam),
    )

    # The targets get other weights, so that a critic cannot pass for its target.
    for target in (ours.critic1_target, peer.critic_old.module.net):
        target.load_state_dict(other.critic1.state_dict())
    for target in (ours.critic2_target, peer.critic2_old.module.net):
        target.load_state_dict(other.critic2.state_dict())

    our_parts = nn.ModuleList(
        [ours.actor, ours.critic1, ours.critic2, ours.critic1_target, ours.critic2_target]
    )
    their_parts = nn.ModuleList(
        [actor, peer.critic, peer.critic2, peer.critic_old, peer.critic2_old, peer.alpha]
    )
    steps = random_steps()
    found = difference(
        lambda: [*our_parts.parameters(), ours.log_alpha],
        their_parts.parameters,
        lambda: ours.update(steps),
        lambda: update_tianshou(peer, steps),
    )
    deliberate = "Our priority averages the critics' absolute errors, and Tianshou's their signed ones"
    return [Agreement("discrete_sac", "Tianshou", found, deliberate)]
