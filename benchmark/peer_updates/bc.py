"""BC beside d3rlpy's BC and DiscreteBC."""

from d3rlpy.algos import BCConfig, DiscreteBCConfig
from d3rlpy_peer import BOX, DISCRETE, OBS, SETTINGS, difference, their_algorithm, weights

import tianshou_like as tl
from peer_updates import Agreement


def compare() -> list[Agreement]:
    """One result for each kind of action."""
    cases = [
        ("bc, Box", BOX, BCConfig, {}, ""),
        ("bc, Discrete", DISCRETE, DiscreteBCConfig, {"beta": 0.0}, "No penalty on the logits: `beta=0`"),
    ]
    results = []
    for name, space, config, settings, deliberate in cases:
        ours = tl.BCPolicy(OBS, space, **SETTINGS)
        theirs = their_algorithm(config, ours, **settings)
        apart = difference(ours, theirs.update, weights(ours.actor), weights(theirs.impl.modules.imitator))
        results.append(Agreement(name, "d3rlpy", apart, deliberate))
    return results
