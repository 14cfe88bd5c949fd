"""From network outputs to actions. Both backends act through these."""

import math

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.core.tree import Array
from tianshou_like.kernels.mlp import Net, infer

F = np.float32
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0
NO_MASK = np.zeros((0, 0), bool)


@kernel
def standardize(x: Array, table: Array) -> Array:
    """clip((x - mean) * scale, -limit, limit), where `table` holds those three for each column."""
    out = np.empty_like(x)
    for i in range(len(x)):
        for j in range(x.shape[1]):
            value, limit = (x[i, j] - table[0, j]) * table[1, j], table[2, j]
            out[i, j] = limit if value > limit else -limit if value < -limit else value
    return out


@kernel
def rescale(unit: Array, table: Array, out: Array) -> None:
    """out = clip(centre + radius * unit, low, high), where `table` holds those four for each column."""
    for i in range(len(unit)):
        for j in range(unit.shape[1]):
            value, low, high = table[0, j] + table[1, j] * unit[i, j], table[2, j], table[3, j]
            out[i, j] = high if value > high else low if value < low else value


@kernel
def count_from_zero(values: Array, starts: Array, counts: Array) -> int:
    """Subtract each column's start in place. Returns the flat index of a value out of range, or -1."""
    for i in range(len(values)):
        for j in range(len(starts)):
            if not 0 <= values[i, j] - starts[j] < counts[j]:
                return i * len(starts) + j
            values[i, j] -= starts[j]
    return -1


@kernel
def sample_gaussian(mean: Array, log_std: Array, noise: Array) -> Array:
    """Turn standard normal `noise` into samples in place, and return their log-probabilities."""
    log_prob = np.zeros(len(mean), F)
    for j in range(mean.shape[1]):
        std = np.exp(log_std[j])
        for i in range(len(mean)):
            log_prob[i] -= F(0.5) * noise[i, j] ** 2 + log_std[j] + F(HALF_LOG_2PI)
            noise[i, j] = mean[i, j] + std * noise[i, j]
    return log_prob


@kernel
def explore_gaussian(
    net: Net, x: Array, obs_table: Array, log_std: Array, noise: Array, act_table: Array, act: Array
) -> Array:
    """From features to sampled actions in one call. A simulator leaves each call's code out of the cache."""
    log_prob = sample_gaussian(infer(net, standardize(x, obs_table) if len(obs_table) else x), log_std, noise)
    rescale(noise, act_table, act)
    return log_prob


@kernel
def log_softmax(logits: Array, mask: Array, row: int) -> None:
    """Normalise one row's logits in place. Actions that `mask[row]` forbids get -1e30."""
    top = F(-1e30)
    for j in range(len(logits)):
        if len(mask) and not mask[row, j]:
            logits[j] = F(-1e30)
        top = max(top, logits[j])
    total = F(0)
    for j in range(len(logits)):
        logits[j] -= top
        total += np.exp(logits[j])
    log_total = np.log(total)
    for j in range(len(logits)):
        logits[j] -= log_total


@kernel
def sample_categorical(logits: Array, bounds: Array, mask: Array, noise: Array) -> Array:
    """Turn uniform `noise` into one choice from each span of `bounds`, and return log-probabilities."""
    log_prob = np.zeros(len(logits), F)
    for i in range(len(logits)):
        for k in range(len(bounds) - 1):
            span = logits[i, bounds[k] : bounds[k + 1]]
            log_softmax(span, mask, i)
            choice, rest = 0, float(noise[i, k])
            for j in range(len(span)):
                p = np.exp(span[j])
                if p > 0:  # rounding may leave some of `rest` over; it goes to the last possible action
                    choice, rest = j, rest - p
                    if rest < 0:
                        break
            noise[i, k] = choice
            log_prob[i] += span[choice]
    return log_prob


@kernel
def best_legal(values: Array, mask: Array, row: int) -> int:
    """The first index of the largest of `values` that `mask[row]` allows; 0 if it allows none."""
    best = -1
    for j in range(len(values)):
        if (len(mask) == 0 or mask[row, j]) and (best < 0 or values[j] > values[best]):
            best = j
    return max(best, 0)


@kernel
def epsilon_greedy(scores: Array, mask: Array, epsilon: float, noise: Array, start: int, out: Array) -> None:
    """`start` plus each row's best legal index, or any legal one where uniform `noise` is below epsilon."""
    for i in range(len(scores)):
        if epsilon > 0 and noise[i] < epsilon:
            legal = scores.shape[1] if len(mask) == 0 else mask[i].sum()
            rank = min(int(noise[i] / epsilon * legal), legal - 1)  # below epsilon it is still uniform
            choice = 0
            for choice in range(scores.shape[1]):
                rank -= len(mask) == 0 or mask[i, choice]
                if rank < 0:
                    break
        else:
            choice = best_legal(scores[i], mask, i)
        out[i] = start + choice
