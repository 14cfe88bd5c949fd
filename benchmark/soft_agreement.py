"""What the comparisons of TQC and CrossQ with sb3-contrib share: one state, one batch and one noise."""

import copy
from typing import Any
from unittest import mock

import numpy as np
import torch
from peer_updates import relative_difference
from stable_baselines3.common.distributions import DiagGaussianDistribution, SquashedDiagGaussianDistribution
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor, nn

import tianshou_like as tl

ENV, ROWS, LR = "HalfCheetah-v5", 256, 1e-2
EPS = 0.1  # Adam's. With the usual one, a first step would show only each gradient's sign.
EXACT_SLOPE = "We take the exact log(1 - tanh^2), so the peer's 1e-6 inside that logarithm was taken out."
Pairs = list[tuple[Tensor, Tensor]]


def paired(ours: nn.Module, theirs: nn.Module) -> Pairs:
    """Each of our parameters and running statistics with the peer's. Both list them in the same order."""
    return list(zip(_floats(ours), _floats(theirs), strict=True))


def paired_actors(ours: Any, theirs: Any) -> Pairs:
    """The same for the actors. Our last layer is the peer's two."""
    last = ours.layers[-1]
    halves = zip(last.weight.detach().chunk(2), last.bias.detach().chunk(2))
    our_heads = [tensor for half in halves for tensor in half]
    heads = zip(our_heads, [*_floats(theirs.mu), *_floats(theirs.log_std)], strict=True)
    return [*paired(ours.layers[:-1], theirs.latent_pi), *heads]


def _floats(net: nn.Module) -> list[Tensor]:
    return [tensor for tensor in net.state_dict().values() if tensor.is_floating_point()]


def difference(ours: Any, peer: Any, pairs: Pairs, *, next_action_first: bool) -> float:
    """Give the peer our side of `pairs`, update both once, and compare.

    Args:
        ours: Our policy.
        peer: Their model.
        pairs: All that an update changes, but for the temperature.
        next_action_first: Whether the peer draws the next action before the actor's own.
    """
    pairs = [*pairs, (ours.log_alpha.detach(), peer.log_ent_coef.detach())]
    for our, their in pairs:
        their.copy_(our)
    before = [our.clone() for our, _ in pairs]
    for optimizer in (peer.actor.optimizer, peer.critic.optimizer, peer.ent_coef_optimizer):
        optimizer.param_groups[0]["eps"] = EPS
    peer.set_logger(Logger(None, []))

    batch = _steps(ours)
    noise = list(torch.tensor(copy.deepcopy(ours.rng).standard_normal((2, *batch.act.shape), np.float32)))
    ours.update(batch)
    fields = batch.obs, batch.act, batch.obs_next, batch.terminated[:, None], batch.rew[:, None]
    samples = ReplayBufferSamples(*(torch.tensor(field, dtype=torch.float32) for field in fields))
    draws = noise if next_action_first else noise[::-1]
    with (
        mock.patch.object(peer.replay_buffer, "sample", return_value=samples),
        mock.patch("torch.distributions.normal._standard_normal", side_effect=draws),
        mock.patch.object(SquashedDiagGaussianDistribution, "log_prob", _exact_log_prob),
    ):
        peer.train(1, ROWS)
    return relative_difference(before, *zip(*pairs))


def _exact_log_prob(distribution: Any, act: Tensor, unsquashed: Tensor) -> Tensor:
    log_slope = torch.distributions.TanhTransform().log_abs_det_jacobian(unsquashed, act)
    return DiagGaussianDistribution.log_prob(distribution, unsquashed) - log_slope.sum(1)


def _steps(policy: tl.Policy) -> tl.Batch:
    """Random steps, a tenth of which are marked as terminal."""
    buffer = tl.CachedReplayBuffer(ROWS, obs_dtype="float32")
    with tl.make_envs(ENV, seed=0) as envs:
        tl.Collector(policy, envs, buffer, seed=0).collect(n_step=ROWS, random=True)
    steps = buffer.transitions()
    fields = {name: getattr(steps, name) for name in ("obs", "act", "rew", "obs_next", "truncated")}
    return tl.Batch(**fields, terminated=np.arange(ROWS) % 10 == 0)
