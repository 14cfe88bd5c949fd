"""CrossQ beside sb3-contrib's: the critics, the actor, their running statistics and the temperature."""

import functools
from unittest import mock

import gymnasium as gym
import torch
from sb3_contrib import CrossQ
from sb3_contrib.common.torch_layers import BatchRenorm as TheirRenorm
from soft_agreement import ENV, EPS, EXACT_SLOPE, LR, ROWS, difference, paired, paired_actors

import tianshou_like as tl
from peer_updates import RAW, Agreement
from tianshou_like.nets import BatchRenorm

ALWAYS = (
    f"{EXACT_SLOPE} A batch's variance divides by n as in the paper, so the peer's n - 1 was changed. "
    "The peer halves the critics' loss, so our Adam got twice its epsilon. "
    "Our `betas` also serve the temperature, which a first step does not show."
)
AFTER_WARM_UP = (
    "Also, the peer adds its epsilon after applying r and d, and so loses d where a ReLU is dead. "
    "We add it first, as the paper does. So both got ELU and an epsilon of 1e-9."
)


def compare() -> list[Agreement]:
    """During the warm-up, and after it with running statistics that put some r and d at their limits."""
    return [
        Agreement("crossq, warming up", "sb3-contrib", _difference(is_warm=False), ALWAYS),
        Agreement("crossq, warmed up", "sb3-contrib", _difference(is_warm=True), AFTER_WARM_UP),
    ]


def _difference(*, is_warm: bool) -> float:
    env = gym.make(ENV)
    activation = torch.nn.ELU if is_warm else torch.nn.ReLU
    ours = tl.CrossQPolicy(
        env.observation_space,
        env.action_space,
        lr=LR,
        optimizer_eps=EPS,
        actor_every=1,
        activation=activation,
        seed=0,
        **RAW,
    )
    ours.optimizers["critic"].eps = 2 * EPS
    peer = CrossQ(
        "MlpPolicy",
        env,
        learning_rate=LR,
        buffer_size=ROWS,
        policy_delay=1,
        policy_kwargs={"net_arch": [256, 256], "activation_fn": activation},
        device="cpu",
    )
    if is_warm:
        _end_warm_up(ours, peer)
    pairs = paired_actors(ours.actor, peer.actor)
    for critic, theirs in zip(ours.critics.networks(), peer.critic.q_networks, strict=True):
        pairs += paired(critic, theirs)
    with mock.patch.object(torch.Tensor, "var", functools.partialmethod(torch.var, correction=0)):
        return difference(ours, peer, pairs, next_action_first=True)


def _end_warm_up(ours: tl.CrossQPolicy, peer: CrossQ) -> None:
    generator = torch.Generator().manual_seed(0)
    for layer in (*ours.modules(), *peer.policy.modules()):
        if isinstance(layer, BatchRenorm):
            layer.eps = 1e-9
            layer.batches.fill_(200_000)
            layer.running_mean.normal_(generator=generator)
            layer.running_var.log_normal_(0, 1, generator=generator)
        elif isinstance(layer, TheirRenorm):
            layer.eps = 1e-9
            layer.steps.fill_(200_000)
