"""TRPO beside sb3-contrib's: the actor's step with its line search, and a few steps of the critic."""

from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import TRPO
from stable_baselines3.common.distributions import kl_divergence
from stable_baselines3.common.logger import Logger

import tianshou_like as tl
from peer_updates import Agreement, relative_difference

ROWS = 512
DELIBERATE = (
    "The line search bounds KL(old, new) as the paper does, so the peer's KL(new, old) was turned round. "
    "Conjugate gradients start at 0, so the peer's random start was made 0."
)


def compare() -> list[Agreement]:
    """A Box, Discrete actions, and a region so wide that the line search has to shorten the step."""
    cases = {
        "trpo, Box": ("Pendulum-v1", 0.01),
        "trpo, Discrete": ("CartPole-v1", 0.01),
        "trpo, Box, max_kl=20": ("Pendulum-v1", 20.0),
    }
    return [
        Agreement(name, "sb3-contrib", _difference(env_id, max_kl), DELIBERATE)
        for name, (env_id, max_kl) in cases.items()
    ]


def _difference(env_id: str, max_kl: float) -> float:
    envs = tl.make_envs(env_id, seed=0)
    ours = tl.TRPOPolicy(
        envs.observation_space,
        envs.action_space,
        max_kl=max_kl,
        optimizer_eps=1e-5,
        normalize_obs=False,
        normalize_returns=False,
        seed=0,
    )
    peer = TRPO(
        "MlpPolicy",
        gym.make(env_id),
        n_steps=ROWS,
        batch_size=ROWS,  # so that the order of the rows does not matter
        n_critic_updates=3,
        target_kl=max_kl,
        device="cpu",
    )
    peer.set_logger(Logger(None, []))
    our_weights, their_weights = _paired(ours, peer)
    with torch.no_grad():
        for our, their in zip(our_weights, their_weights, strict=True):
            their.copy_(our)
    before = [weight.detach().clone() for weight in our_weights]

    buffer = tl.CachedReplayBuffer(ROWS)
    tl.Collector(ours, envs, buffer).collect(n_step=ROWS)
    batch = buffer.transitions()
    _fill(peer, batch)
    ours.update(batch, batch_size=ROWS, repeat=3)
    with (
        mock.patch("sb3_contrib.trpo.trpo.kl_divergence", lambda new, old: kl_divergence(old, new)),
        mock.patch("torch.randn_like", torch.zeros_like),
    ):
        peer.train()
    return relative_difference(before, our_weights, their_weights)


def _paired(ours: tl.TRPOPolicy, peer: TRPO) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The weights of both, in the same order."""
    nets = peer.policy
    layers = (nets.mlp_extractor.policy_net, nets.action_net, nets.mlp_extractor.value_net, nets.value_net)
    our_weights = [*ours.actor.parameters(), *ours.critic.parameters()]
    their_weights = [weight for layer in layers for weight in layer.parameters()]
    if hasattr(ours, "log_std"):
        return [*our_weights, ours.log_std], [*their_weights, nets.log_std]
    return our_weights, their_weights


def _fill(peer: TRPO, batch: tl.Batch) -> None:
    """Give the peer our steps. It computes its own values, log-probabilities and advantages."""
    with torch.no_grad():
        actions = torch.tensor(batch.sample)
        if isinstance(peer.action_space, gym.spaces.Discrete):
            actions = actions.long().flatten()
        value, log_prob, _ = peer.policy.evaluate_actions(torch.tensor(batch.obs), actions)
        next_value = peer.policy.predict_values(torch.tensor(batch.obs_next)).flatten()
    # Its collector adds the value after a time limit to the reward.
    reward = batch.rew + peer.gamma * next_value.numpy() * (batch.truncated & ~batch.terminated)
    ended = batch.terminated | batch.truncated
    starts = np.append(True, ended[:-1])
    for row in range(ROWS):
        step = batch.obs[row], batch.sample[row], reward[row], starts[row], value[row], log_prob[row]
        peer.rollout_buffer.add(*step)
    peer.rollout_buffer.compute_returns_and_advantage(next_value[-1:], ended[-1:])
