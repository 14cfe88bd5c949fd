"""Rainbow with its parts off beside Tianshou's C51."""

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
from tianshou.algorithm.modelfree.c51 import C51, C51Policy
from tianshou.algorithm.optim import AdamOptimizerFactory

import tianshou_like as tl
from peer_updates import Agreement

ATOMS = 51


def compare() -> list[Agreement]:
    """Rewards move some returns beyond the support."""
    settings = {"double": True, "dueling": False, "noisy": False, "n_step": 1, "max_grad_norm": None}
    settings |= {"n_atoms": ATOMS, "lr": LR, "optimizer_eps": EPS}
    settings |= {"v_min": -10.0, "v_max": 10.0, "normalize_obs": False}
    ours, other = (tl.RainbowPolicy(OBSERVATIONS, ACTIONS, seed=seed, **settings) for seed in (0, 1))
    model = ForTianshou(ours.q_net, lambda out: (out.reshape(len(out), -1, ATOMS).softmax(2), None))
    peer = C51(
        policy=C51Policy(model, ACTIONS, num_atoms=ATOMS),
        optim=AdamOptimizerFactory(lr=LR, eps=EPS),
        target_update_freq=100,
    )

    # The targets get other weights, so that a network cannot pass for its target.
    for target in (ours.q_net_target, peer.model_old.module.net):
        target.load_state_dict(other.q_net.state_dict())
    peer._iter = 1  # or its first update would begin by copying the network

    steps = random_steps()
    updates = lambda: ours.update(steps), lambda: update_tianshou(peer, steps)
    found = difference(ours.q_net.parameters, model.parameters, *updates)
    deliberate = "As in the paper, our C51 picks a' by the target. Tianshou's is ours with double=True"
    return [Agreement("rainbow, as C51", "Tianshou", found, deliberate)]
