"""Small loops over arrays, which would each take several NumPy calls."""

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.core.spaces import Array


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
def discounted_sums(terms: Array, factor: Array) -> Array:
    """out[t] = terms[t] + factor[t] * out[t + 1], from the end."""
    out = np.empty_like(terms)
    total = 0.0
    for t in range(len(terms) - 1, -1, -1):
        total = terms[t] + factor[t] * total
        out[t] = total
    return out


@kernel
def running_sums(rew: Array, ended: Array, env_id: Array, gamma: float, sums: Array) -> Array:
    """Each step's discounted sum of its episode's rewards so far. `sums` carries each env's, in place."""
    out = np.empty(len(rew))
    for t in range(len(rew)):
        out[t] = gamma * sums[env_id[t]] + rew[t]
        sums[env_id[t]] = 0.0 if ended[t] else out[t]
    return out


@kernel
def merge_moments(rows: Array, moments: Array) -> None:
    """Let `moments`, which holds a count, the columns' means and their variances, take in `rows`."""
    size = rows.shape[1]
    mean, squares = np.zeros(size), np.zeros(size)
    for i in range(len(rows)):
        for j in range(size):
            mean[j] += rows[i, j]
    mean /= len(rows)
    for i in range(len(rows)):
        for j in range(size):
            squares[j] += (rows[i, j] - mean[j]) ** 2
    moments[0] += len(rows)
    share = len(rows) / moments[0]
    for j in range(size):
        shift = mean[j] - moments[1 + j]
        moments[1 + j] += share * shift
        moments[1 + size + j] = (1 - share) * (moments[1 + size + j] + share * shift**2) + squares[
            j
        ] / moments[0]


@kernel
def normalizing_table(moments: Array, active: Array, clip: float) -> Array:
    """Each column's mean, inverse deviation and two limits. One that is not `active` stays as it is."""
    table = np.empty((4, len(active)), np.float32)
    for j in range(len(active)):
        table[0, j] = moments[1 + j] if active[j] else 0.0
        table[1, j] = 1 / np.sqrt(moments[1 + len(active) + j] + 1e-8) if active[j] else 1.0
        table[3, j] = clip if active[j] else np.inf
        table[2, j] = -table[3, j]
    return table
