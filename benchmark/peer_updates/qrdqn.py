"""QR-DQN beside sb3-contrib's."""

import gymnasium as gym
import numpy as np
import torch
from discrete_agreement import ACTIONS, EPS, LR, OBSERVATIONS, ROWS, difference, random_steps
from sb3_contrib import QRDQN
from stable_baselines3.common.logger import Logger
from torch import Tensor, nn

import tianshou_like as tl
from peer_updates import RAW, Agreement

QUANTILES = 25


def compare() -> list[Agreement]:
    """With the two libraries' default networks."""
    settings = {"n_quantiles": QUANTILES, "lr": LR, "optimizer_eps": EPS, **RAW}
    ours, other = (tl.QRDQNPolicy(OBSERVATIONS, ACTIONS, seed=seed, **settings) for seed in (0, 1))
    ours.q_net_target.load_state_dict(other.q_net.state_dict())  # so that the network cannot pass for it
    options = {
        "n_quantiles": QUANTILES,
        "optimizer_class": torch.optim.Adam,
        "optimizer_kwargs": {"eps": EPS},
    }
    env = gym.make("Acrobot-v1")
    peer = QRDQN("MlpPolicy", env, learning_rate=LR, buffer_size=ROWS, policy_kwargs=options, device="cpu")
    peer.set_logger(Logger(None, []))
    for net, theirs in ((ours.q_net, peer.quantile_net), (ours.q_net_target, peer.quantile_net_target)):
        for source, parameter in zip(_in_peers_order(net), theirs.parameters(), strict=True):
            parameter.detach().copy_(source)

    steps, buffer = random_steps(), peer.replay_buffer
    for row in range(ROWS):
        step = (column[row : row + 1] for column in (steps.obs, steps.obs_next, steps.act, steps.rew))
        done = steps.terminated[row] | steps.truncated[row]
        buffer.add(*step, done, [{"TimeLimit.truncated": steps.truncated[row]}])
    buffer.sample = lambda batch_size, env: buffer._get_samples(np.arange(batch_size), env)

    found = difference(
        lambda: _in_peers_order(ours.q_net),
        peer.quantile_net.parameters,
        lambda: ours.update(steps),
        lambda: peer.train(gradient_steps=1, batch_size=ROWS),
    )
    return [Agreement("qrdqn", "sb3-contrib", found)]


def _in_peers_order(net: nn.Module) -> list[Tensor]:
    """The parameters of `net`. Our outputs go action by action, and the peer's quantile by quantile."""
    *hidden, weight, bias = (parameter.detach() for parameter in net.parameters())
    return [*hidden, *(x.unflatten(0, (-1, QUANTILES)).transpose(0, 1).flatten(0, 1) for x in (weight, bias))]
