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
