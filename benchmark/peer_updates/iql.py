"""IQL beside d3rlpy's."""

from typing import Any

from d3rlpy.algos import IQLConfig
from d3rlpy.torch_utility import TorchMiniBatch
from d3rlpy_peer import BOX, OBS, SETTINGS, critic_weights, difference, their_algorithm, weights

import tianshou_like as tl
from peer_updates import Agreement


def compare() -> list[Agreement]:
    """The actor with its spread, the value, the critics and their targets."""
    ours = tl.IQLPolicy(OBS, BOX, tau=0.1, max_weight=1.2, **SETTINGS)  # a limit that some rows reach
    theirs = their_algorithm(IQLConfig, ours, tau=0.1, max_weight=1.2).impl
    modules = theirs.modules
    log_std = modules.policy._logstd
    modules.policy.register_forward_hook(lambda _module, _inputs, out: out._replace(logstd=log_std))

    def their_update(batch: Any) -> None:
        tensors = TorchMiniBatch.from_batch(batch, ours.gamma, compute_returns_to_go=False, device="cpu:0")
        theirs.update_actor(tensors)
        theirs.update_critic(tensors)
        theirs.update_critic_target()

    apart = difference(
        ours,
        their_update,
        [ours.log_std.detach(), *weights(ours.actor, ours.value_net), *critic_weights(ours)],
        [
            log_std.detach()[0],
            *weights(modules.policy._encoder, modules.policy._mu, modules.value_func),
            *weights(modules.q_funcs, modules.targ_q_funcs),
        ],
    )
    deliberate = (
        "Our actor's weights use V from before its step, so the peer's actor steps first. "
        "Our log std is clamped, so the peer's sigmoid on it is taken out"
    )
    return [Agreement("iql", "d3rlpy", apart, deliberate)]
