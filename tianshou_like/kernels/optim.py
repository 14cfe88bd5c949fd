"""Gradient clipping, Adam and both RMSprops over one flat vector."""

import math
from typing import NamedTuple

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.core.tree import Array

F = np.float32
ADAM, RMSPROP, RMSPROP_TF = range(3)
# A moment that only decays would reach the denormals, where arithmetic is many times slower.
_TINY = F(1e-30)


class Opt(NamedTuple):
    """An optimiser and the parameters that it moves."""

    vectors: Array  # (4, size): weights, gradients, first moments, second moments
    steps: Array  # (1,)
    kind: int
    eps: float
    max_norm: float  # infinite for no clipping


@kernel
def step(opt: Opt, lr: float, loss: float) -> float:
    """Take one step and return the gradient's norm. If that or `loss` is not finite, nothing moves."""
    w, g, m, v = opt.vectors[0], opt.vectors[1], opt.vectors[2], opt.vectors[3]
    squares = F(0)
    for i in range(len(g)):
        squares += g[i] * g[i]
    norm = math.sqrt(squares)
    if not (math.isfinite(norm) and math.isfinite(loss)):
        return math.nan
    scale, eps = F(min(1.0, opt.max_norm / (norm + 1e-6))), F(opt.eps)
    opt.steps[0] += 1
    if opt.kind == ADAM:
        root = math.sqrt(1 - 0.999 ** float(opt.steps[0]))
        rate, eps = F(lr * root / (1 - 0.9 ** float(opt.steps[0]))), F(opt.eps * root)
        for i in range(len(w)):
            grad = g[i] * scale
            first = F(0.9) * m[i] + F(0.1) * grad
            second = F(0.999) * v[i] + F(0.001) * (grad * grad)
            first = first if abs(first) > _TINY else F(0)
            second = second if second > _TINY else F(0)
            m[i], v[i] = first, second
            w[i] -= rate * first / (np.sqrt(second) + eps)
    else:
        inside, outside = (eps, F(0)) if opt.kind == RMSPROP_TF else (F(0), eps)
        for i in range(len(w)):
            grad = g[i] * scale
            second = F(0.99) * v[i] + F(0.01) * (grad * grad)
            second = second if second > _TINY else F(0)
            v[i] = second
            w[i] -= F(lr) * grad / (np.sqrt(second + inside) + outside)
    return norm
