"""One pass of PPO or A2C over a rollout, and the advantages that it needs."""

import math
from typing import NamedTuple

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.core.tree import Array
from tianshou_like.kernels.acting import HALF_LOG_2PI, log_softmax
from tianshou_like.kernels.mlp import Net, backward, forward
from tianshou_like.kernels.optim import Opt, step

F = np.float32
METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "grad_norm")


class Objective(NamedTuple):
    """The numbers in the loss. An infinite limit is switched off."""

    value_weight: float
    entropy_weight: float
    normalize_advantages: bool
    clip_range: float = math.inf
    value_clip: float = math.inf
    max_kl: float = math.inf
    use_ratio: bool = False  # PPO's ratio * advantage, or else A2C's log pi * advantage


@kernel
def discounted_sums(terms: Array, factor: Array) -> Array:
    """out[t] = terms[t] + factor[t] * out[t + 1], from the end."""
    out, total = np.empty_like(terms), 0.0
    for t in range(len(terms) - 1, -1, -1):
        total = terms[t] + factor[t] * total
        out[t] = total
    return out


@kernel
def _surrogate(log_prob: float, old: float, advantage: float, goal: Objective, sums: Array) -> float:
    """Add one row's policy loss, KL and clipping to `sums`, and return dL/d(log pi)."""
    ratio = np.exp(F(log_prob - old))
    sums[3] += ratio - 1 - (log_prob - old)
    if not goal.use_ratio:
        sums[0] -= log_prob * advantage
        return -advantage
    outside = abs(ratio - 1) > goal.clip_range
    sums[4] += outside
    if outside and (ratio - 1) * advantage > 0:  # the clipped term is the smaller one, and has no slope
        sums[0] -= (1 + math.copysign(goal.clip_range, ratio - 1)) * advantage
        return 0.0
    sums[0] -= ratio * advantage
    return -ratio * advantage


@kernel
def _gaussian_head(
    mean: Array,
    spread: tuple[Array, Array],
    rows: Array,
    data: tuple[Array, ...],
    goal: Objective,
    sums: Array,
) -> None:
    """Overwrite `mean` with dL/d(mean), and put dL/d(log std) in `spread[1]`.

    With z = (x - mean) / std: d(log pi)/d(mean) = z / std and d(log pi)/d(log std) = z^2 - 1.
    """
    sample, old_log_prob, advantage = data
    (n, width), (log_std, d_log_std) = mean.shape, spread
    inverse, constant = np.empty(width, F), 0.0
    for j in range(width):
        inverse[j] = np.exp(-log_std[j])
        constant += log_std[j] + HALF_LOG_2PI
        d_log_std[j] = -goal.entropy_weight
    sums[2] += n * (constant + 0.5 * width)
    for i in range(n):
        squares = F(0)
        for j in range(width):
            z = (sample[rows[i], j] - mean[i, j]) * inverse[j]
            mean[i, j] = z
            squares += z * z
        slope = F(_surrogate(-0.5 * squares - constant, old_log_prob[rows[i]], advantage[i], goal, sums) / n)
        for j in range(width):
            z = mean[i, j]
            d_log_std[j] += slope * (z * z - F(1))
            mean[i, j] = slope * z * inverse[j]


@kernel
def _categorical_head(
    logits: Array,
    bounds: Array,
    mask: Array,
    rows: Array,
    data: tuple[Array, ...],
    goal: Objective,
    sums: Array,
) -> None:
    """Overwrite `logits` with dL/d(logits).

    d(log pi)/d(logit j) = [j chosen] - p_j, and dH/d(logit j) = -p_j (log p_j + H).
    """
    sample, old_log_prob, advantage = data
    n, p = len(logits), np.empty(logits.shape[1], F)
    for i in range(n):
        log_prob = 0.0
        for k in range(len(bounds) - 1):
            log_softmax(logits[i, bounds[k] : bounds[k + 1]], mask, rows[i])
            log_prob += logits[i, bounds[k] + int(sample[rows[i], k])]
        slope = _surrogate(log_prob, old_log_prob[rows[i]], advantage[i], goal, sums)
        for k in range(len(bounds) - 1):
            entropy = 0.0
            for j in range(bounds[k], bounds[k + 1]):
                p[j] = np.exp(logits[i, j])
                entropy -= p[j] * logits[i, j]
            sums[2] += entropy
            for j in range(bounds[k], bounds[k + 1]):
                bonus = goal.entropy_weight * p[j] * (logits[i, j] + entropy) if p[j] > 0 else 0.0
                logits[i, j] = (bonus - slope * p[j]) / n
            logits[i, bounds[k] + int(sample[rows[i], k])] += slope / n


@kernel
def _value_head(value: Array, rows: Array, old: Array, target: Array, goal: Objective, sums: Array) -> None:
    """Overwrite `value` with the slope of mean(max((V - y)^2, (clip(V) - y)^2)), zero where clip(V) wins."""
    for i in range(len(value)):
        error = value[i, 0] - target[rows[i]]
        loss, change = error * error, value[i, 0] - old[rows[i]]
        if abs(change) > goal.value_clip:
            clipped = (old[rows[i]] + math.copysign(goal.value_clip, change) - target[rows[i]]) ** 2
            if clipped > loss:
                loss, error = clipped, F(0)
        sums[1] += loss
        value[i, 0] = 2 * goal.value_weight * error / len(value)


@kernel
def on_policy_pass(
    actor: Net,
    critic: Net,
    opt: Opt,
    log_std: tuple[Array, Array],
    bounds: Array,
    rollout: tuple[Array, ...],
    order: Array,
    n_minibatch: int,
    goal: Objective,
    lr: float,
    metrics: Array,
) -> tuple[int, float, float]:
    """Step once on each of `n_minibatch` equal parts of `order`, adding each one's METRICS to `metrics`.

    `log_std` holds the values and then their gradients; both are empty for categorical actions.
    Returns the steps taken, fewer if the KL passes its limit, and the last loss and gradient norm.
    """
    obs, sample, old_log_prob, mask, advantages, old_value, target = rollout
    loss = norm = 0.0
    for part in range(n_minibatch):
        rows = order[part * len(order) // n_minibatch : (part + 1) * len(order) // n_minibatch]
        n = len(rows)
        x, advantage = np.empty((n, obs.shape[1]), F), np.empty(n, F)
        for i in range(n):
            advantage[i] = advantages[rows[i]]
            for j in range(obs.shape[1]):
                x[i, j] = obs[rows[i], j]
        if goal.normalize_advantages and n > 1:
            mean, squares = 0.0, 0.0
            for i in range(n):
                mean += advantage[i]
            mean /= n
            for i in range(n):
                squares += (advantage[i] - mean) ** 2
            for i in range(n):
                advantage[i] = (advantage[i] - mean) / (math.sqrt(squares / (n - 1)) + 1e-8)

        outputs, value, sums = forward(actor, x), forward(critic, x), np.zeros(5)
        if len(log_std[0]):
            _gaussian_head(outputs, log_std, rows, (sample, old_log_prob, advantage), goal, sums)
        else:
            _categorical_head(outputs, bounds, mask, rows, (sample, old_log_prob, advantage), goal, sums)
        _value_head(value, rows, old_value, target, goal, sums)
        loss = (sums[0] + goal.value_weight * sums[1] - goal.entropy_weight * sums[2]) / n
        if sums[3] / n > goal.max_kl:
            return part, loss, norm
        backward(actor, x, outputs)
        backward(critic, x, value)
        norm = step(opt, lr, F(loss))
        if math.isnan(norm):
            return part, loss, norm
        for j in range(5):
            metrics[j] += sums[j] / n
        metrics[5] += norm
    return n_minibatch, loss, norm
