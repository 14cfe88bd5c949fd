"""The updates of DDPG, TD3 and SAC, whose critics take an observation and an action in [-1, 1]."""

import math

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.core.tree import Array
from tianshou_like.kernels.acting import HALF_LOG_2PI, LOG_STD_MAX, LOG_STD_MIN
from tianshou_like.kernels.mlp import Net, backward, fast_tanh, forward, input_gradient
from tianshou_like.kernels.optim import Opt, step

F = np.float32


@kernel
def _join(obs: Array, act: Array) -> Array:
    width = obs.shape[1]
    out = np.empty((len(obs), width + act.shape[1]), F)
    for i in range(len(obs)):
        for j in range(width):
            out[i, j] = obs[i, j]
        for j in range(act.shape[1]):
            out[i, width + j] = act[i, j]
    return out


@kernel
def _lowest_q(critics: tuple[Net, ...], obs: Array, act: Array) -> tuple[Array, Array]:
    """Each row's smallest Q, and which critic gave it."""
    x = _join(obs, act)
    lowest, which = np.empty(len(x), F), np.zeros(len(x), np.int64)
    for k in range(len(critics)):
        q = forward(critics[k], x)
        for i in range(len(x)):
            if k == 0 or q[i, 0] < lowest[i] or math.isnan(q[i, 0]):
                lowest[i], which[i] = q[i, 0], k
    return lowest, which


@kernel
def _q_and_slope(critics: tuple[Net, ...], obs: Array, act: Array) -> tuple[Array, Array]:
    """The smallest Q and its gradient in the action. Each critic works back over its own rows alone."""
    q, which = _lowest_q(critics, obs, act)
    slope, rows = np.empty_like(act), np.empty(len(obs), np.int64)
    for k in range(len(critics)):
        count = 0
        for i in range(len(obs)):
            rows[count] = i
            count += which[i] == k
        input_gradient(critics[k], rows[:count], slope)
    return q, slope


@kernel
def fit_critics(
    critics: tuple[Net, ...], opt: Opt, replay: tuple[Array, ...], ahead: Array, lr: float
) -> tuple[float, float, float, Array]:
    """One step on the sum over critics of mean(weight * (Q - rew - discount * ahead)^2).

    Returns the loss, the gradient's norm, the mean Q and the mean absolute TD errors.
    """
    obs, act, rew, discount, _, weight = replay
    x, n = _join(obs, act), len(obs)
    errors, delta = np.zeros(n, F), np.empty((n, 1), F)
    loss = mean_q = 0.0
    for k in range(len(critics)):
        q = forward(critics[k], x)
        for i in range(n):
            error = q[i, 0] - (rew[i] + discount[i] * ahead[i])
            loss += weight[i] * error * error / n
            mean_q += q[i, 0] / (n * len(critics))
            errors[i] += abs(error) / len(critics)
            delta[i, 0] = 2 * weight[i] * error / n
        backward(critics[k], x, delta)
    return loss, step(opt, lr, F(loss)), mean_q, errors


@kernel
def deterministic_value(actor: Net, critics: tuple[Net, ...], obs: Array, noise: Array) -> Array:
    """min Q(s, clip(tanh(actor(s)) + noise, -1, 1))."""
    act = forward(actor, obs)
    for i in range(len(act)):
        for j in range(act.shape[1]):
            act[i, j] = min(max(fast_tanh(act[i, j]) + noise[i, j], F(-1)), F(1))
    return _lowest_q(critics, obs, act)[0]


@kernel
def fit_deterministic_actor(
    actor: Net, critics: tuple[Net, ...], opt: Opt, obs: Array, lr: float
) -> tuple[float, float]:
    """One step on -mean Q(s, a) with a = tanh(u), so dL/du = -dQ/da (1 - a^2) / n."""
    act, n = forward(actor, obs), len(obs)
    for i in range(n):
        for j in range(act.shape[1]):
            act[i, j] = math.tanh(act[i, j])  # the exact one: 1 - a^2 magnifies any error near the ends
    q, delta = _q_and_slope(critics, obs, act)
    for i in range(n):
        for j in range(act.shape[1]):
            delta[i, j] *= (act[i, j] * act[i, j] - F(1)) / n
    backward(actor, obs, delta)
    loss = -q.mean()
    return loss, step(opt, lr, F(loss))


@kernel
def squash(outputs: Array, noise: Array) -> tuple[Array, Array]:
    """a = tanh(u) for u = mean + std * noise, and log pi(a).

    With e = exp(-2|u|), |a| = (1 - e) / (1 + e) and 1 - a^2 = e (2 / (1 + e))^2, which cannot underflow
    inside the logarithm.
    """
    n, width = noise.shape
    act, log_prob = np.empty((n, width), F), np.empty(n, F)
    for i in range(n):
        total = 0.0
        for j in range(width):
            log_std = min(max(outputs[i, width + j], F(LOG_STD_MIN)), F(LOG_STD_MAX))
            u = outputs[i, j] + np.exp(log_std) * noise[i, j]
            e = np.exp(F(-2) * abs(u))
            act[i, j] = math.copysign((1 - e) / (1 + e), u)
            total -= 0.5 * noise[i, j] ** 2 + log_std + HALF_LOG_2PI
            total += 2 * (abs(u) + np.log(F(0.5) + F(0.5) * e))
        log_prob[i] = total
    return act, log_prob


@kernel
def soft_value(actor: Net, critics: tuple[Net, ...], obs: Array, noise: Array, alpha: float) -> Array:
    """min Q(s, a) - alpha log pi(a | s), for a drawn from the actor."""
    act, log_prob = squash(forward(actor, obs), noise)
    value = _lowest_q(critics, obs, act)[0]
    for i in range(len(obs)):
        value[i] -= alpha * log_prob[i]
    return value


@kernel
def fit_soft_actor(
    actor: Net, critics: tuple[Net, ...], opt: Opt, obs: Array, noise: Array, alpha: float, lr: float
) -> tuple[float, float, float]:
    """One step on mean(alpha log pi - min Q). Returns the loss, the gradient's norm and the entropy.

    n dL/du = 2 alpha a - dQ/da (1 - a^2), and n dL/d(log std) = n dL/du * std * noise - alpha.
    """
    n, width = noise.shape
    outputs = forward(actor, obs)
    act, log_prob = squash(outputs, noise)
    q, slope = _q_and_slope(critics, obs, act)
    delta = np.zeros((n, 2 * width), F)
    for i in range(n):
        for j in range(width):
            a, log_std = act[i, j], outputs[i, width + j]
            delta[i, j] = (2 * alpha * a - slope[i, j] * (1 - a * a)) / n
            if LOG_STD_MIN <= log_std <= LOG_STD_MAX:
                delta[i, width + j] = delta[i, j] * np.exp(log_std) * noise[i, j] - alpha / n
    backward(actor, obs, delta)
    entropy = -log_prob.mean()
    loss = -alpha * entropy - q.mean()
    return loss, step(opt, lr, F(loss)), entropy
