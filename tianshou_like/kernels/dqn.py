"""DQN's update."""

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.core.tree import Array
from tianshou_like.kernels.acting import best_legal, epsilon_greedy
from tianshou_like.kernels.mlp import Net, backward, forward, infer
from tianshou_like.kernels.optim import Opt, step

F = np.float32


@kernel
def _q(outputs: Array, action: int, dueling: bool) -> float:
    """A dueling net puts out A(s, .) and then V(s), and Q = V + A - mean(A)."""
    return outputs[action] + outputs[-1] - outputs[:-1].mean() if dueling else outputs[action]


@kernel
def dqn_act(
    net: Net, x: Array, dueling: bool, mask: Array, epsilon: float, noise: Array, start: int, out: Array
) -> None:
    """Epsilon-greedy actions. V and mean(A) change no ranking, so a dueling net's advantages suffice."""
    epsilon_greedy(infer(net, x)[:, : net.sizes[-1] - dueling], mask, epsilon, noise, start, out)


@kernel
def dqn_update(
    net: Net,
    target: Net,
    opt: Opt,
    replay: tuple[Array, ...],
    mask_next: Array,
    double: bool,
    dueling: bool,
    huber_delta: float,
    lr: float,
) -> tuple[float, float, float, Array]:
    """One step on mean(weight * huber(Q - y)), whose slope is clip(Q - y, -delta, delta).

    Returns the loss, the gradient's norm, the mean Q and the absolute TD errors.
    """
    obs, act, rew, discount, obs_next, weight = replay
    n, n_action = len(obs), net.sizes[-1] - dueling
    ahead = forward(target, obs_next).copy()  # `net` works in the same memory
    chooser = forward(net, obs_next) if double else ahead
    errors = np.empty(n, F)
    for i in range(n):
        best = best_legal(chooser[i, :n_action], mask_next, i)
        errors[i] = rew[i] + discount[i] * _q(ahead[i], best, dueling)

    outputs = forward(net, obs)
    delta = np.zeros(outputs.shape, F)
    loss = mean_q = 0.0
    for i in range(n):
        q = _q(outputs[i], act[i], dueling)
        error = q - errors[i]
        slope = min(max(error, -huber_delta), huber_delta)
        loss += weight[i] * slope * (error - slope / 2) / n
        mean_q += q / n
        errors[i] = abs(error)
        slope *= weight[i] / n
        if dueling:
            delta[i, :n_action] = -slope / n_action
            delta[i, n_action] = slope
        delta[i, act[i]] += slope
    backward(net, obs, delta)
    return loss, step(opt, lr, F(loss)), mean_q, errors
