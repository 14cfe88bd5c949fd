"""The optimiser's instruction: gradient clipping, and Adam, AdamW or either RMSprop."""

import math

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.kernels import encoding as e
from tianshou_like.kernels.encoding import Pointer, address_of, floats

F = np.float32
KINDS = {name: code for code, name in enumerate(("adam", "adamw", "rmsprop", "rmsprop_tf"))}
ADAM, ADAMW, RMSPROP, RMSPROP_TF = KINDS.values()
# A moment that only decays would reach the denormals, where arithmetic is many times slower.
_TINY = F(1e-30)


@kernel
def step(instruction: Pointer) -> bool:
    """Take one step. If the loss or the gradient's norm is not finite, nothing moves and this is False.

    The first size is the number n of parameters. The outputs are the norm, the step count, and n each of
    weights, first moments and second moments. The inputs are the loss, the rate, a flag that skips the step,
    the options (epsilon, largest norm, two betas, weight decay) and n gradients.
    """
    n, kind = instruction[e.SIZES], instruction[e.VARIANT]
    inputs = 2 + 3 * n
    loss = floats(address_of(instruction, inputs), 0)[0]
    lr = floats(address_of(instruction, inputs + 1), 0)[0]
    options = e.doubles(address_of(instruction, inputs + 3), 0)
    eps, max_norm, beta1, beta2, decay = options[0], options[1], options[2], options[3], options[4]
    norm = floats(address_of(instruction, 0), 0)
    norm[0] = 0
    if floats(address_of(instruction, inputs + 2), 0)[0] != 0:
        return True

    squares = F(0)
    for p in range(n):
        grad = floats(address_of(instruction, inputs + 4 + p), 0)
        for i in range(_size(instruction, p)):
            squares += grad[i] * grad[i]
    norm[0] = math.sqrt(squares)
    if not (math.isfinite(norm[0]) and math.isfinite(loss)):
        return False

    steps = e.longs(address_of(instruction, 1), 0)
    steps[0] += n > 0
    clip = F(min(1.0, max_norm / (norm[0] + 1e-6)))
    penalty, shrink = (F(0), F(1 - lr * decay)) if kind == ADAMW else (F(decay), F(1))
    root = math.sqrt(1 - beta2 ** float(steps[0]))
    rate, adam_eps = F(lr * root / (1 - beta1 ** float(steps[0]))), F(eps * root)
    inside, outside = (F(eps), F(0)) if kind == RMSPROP_TF else (F(0), F(eps))
    for p in range(n):
        w = floats(address_of(instruction, 2 + p), 0)
        m = floats(address_of(instruction, 2 + n + p), 0)
        v = floats(address_of(instruction, 2 + 2 * n + p), 0)
        grad = floats(address_of(instruction, inputs + 4 + p), 0)
        if kind <= ADAMW:
            for i in range(_size(instruction, p)):
                g = grad[i] * clip + penalty * w[i]
                first = _flushed(F(beta1) * m[i] + F(1 - beta1) * g)
                second = _flushed(F(beta2) * v[i] + F(1 - beta2) * (g * g))
                w[i] = w[i] * shrink - rate * first / (np.sqrt(second) + adam_eps)
                m[i] = first
                v[i] = second
        else:
            for i in range(_size(instruction, p)):
                g = grad[i] * clip + penalty * w[i]
                second = _flushed(F(0.99) * v[i] + F(0.01) * (g * g))
                w[i] -= lr * g / (np.sqrt(second + inside) + outside)
                v[i] = second
    return True


@kernel
def _size(instruction: Pointer, parameter: int) -> int:
    return instruction[e.HEADER + (2 + parameter) * e.OPERAND + e.LENGTH]


@kernel
def _flushed(moment: np.float32) -> np.float32:
    return moment if abs(moment) > _TINY else F(0)
