"""Instructions over the rows of a contiguous float32 matrix: column sums, and layer normalisation."""

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.kernels.encoding import SIZES, VARIANT, Pointer, address_of, floats
from tianshou_like.kernels.simd import use_widest_vectors

F = np.float32


@kernel
def sum_columns(instruction: Pointer) -> None:
    """The operands are the sums and the matrix. Four rows at a time spare most loads and stores of a sum."""
    n_row, width = instruction[SIZES], instruction[SIZES + 1]
    out, x = floats(address_of(instruction, 0), 0), floats(address_of(instruction, 1), 0)
    for j in range(width):
        out[j] = 0
    for at in range(0, (n_row - 3) * width, 4 * width):
        for j in range(width):
            out[j] += (x[at + j] + x[at + width + j]) + (x[at + 2 * width + j] + x[at + 3 * width + j])
    for at in range((n_row - n_row % 4) * width, n_row * width, width):
        for j in range(width):
            out[j] += x[at + j]


@kernel
def layer_norm(instruction: Pointer) -> None:
    """The operands are y, each row's mean and 1 / std; and x, the weight, the bias and epsilon."""
    n_row, width = instruction[SIZES], instruction[SIZES + 1]
    use_widest_vectors()
    means, scales = floats(address_of(instruction, 1), 0), floats(address_of(instruction, 2), 0)
    weight, bias = floats(address_of(instruction, 4), 0), floats(address_of(instruction, 5), 0)
    eps = floats(address_of(instruction, 6), 0)[0]
    for i in range(n_row):
        y = floats(address_of(instruction, 0), 4 * i * width)
        x = floats(address_of(instruction, 3), 4 * i * width)
        total = squares = F(0)
        for j in range(width):
            total += x[j]
        mean = total / F(width)
        for j in range(width):
            squares += (x[j] - mean) * (x[j] - mean)
        scale = F(1) / np.sqrt(squares / F(width) + eps)
        for j in range(width):
            y[j] = (x[j] - mean) * scale * weight[j] + bias[j]
        means[i] = mean
        scales[i] = scale


@kernel
def layer_norm_backward(instruction: Pointer) -> None:
    """The operands are the gradients of x, the weight and the bias; and that of y, x, mean, 1 / std, weight.

    With z the standardised x and g = dy weight: dx = (g - mean(g) - z mean(g z)) / std.
    The weight's and the bias's gradients are computed only if the variant is set.
    """
    n_row, width = instruction[SIZES], instruction[SIZES + 1]
    use_widest_vectors()
    d_weight, d_bias = floats(address_of(instruction, 1), 0), floats(address_of(instruction, 2), 0)
    means, scales = floats(address_of(instruction, 5), 0), floats(address_of(instruction, 6), 0)
    weight = floats(address_of(instruction, 7), 0)
    n_learned = width if instruction[VARIANT] else 0
    for j in range(n_learned):
        d_weight[j] = d_bias[j] = 0
    for i in range(n_row):
        dx = floats(address_of(instruction, 0), 4 * i * width)
        dy = floats(address_of(instruction, 3), 4 * i * width)
        x = floats(address_of(instruction, 4), 4 * i * width)
        mean, scale = means[i], scales[i]
        total = weighted = F(0)
        for j in range(width):
            total += dy[j] * weight[j]
            weighted += dy[j] * weight[j] * (x[j] - mean)
        shift = total / F(width)
        slope = weighted * scale * scale / F(width)
        for j in range(width):
            dx[j] = (dy[j] * weight[j] - shift - (x[j] - mean) * slope) * scale
        for j in range(n_learned):
            d_weight[j] += dy[j] * (x[j] - mean) * scale
            d_bias[j] += dy[j]
