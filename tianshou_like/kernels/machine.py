"""The one loop that runs every recording. A new network is a new table, and compiles nothing."""

import numpy as np
from numba import carray

from tianshou_like.core.jit import kernel
from tianshou_like.kernels import encoding as e
from tianshou_like.kernels.elementwise import map_rows
from tianshou_like.kernels.encoding import Pointer, address_of, floats, line_of
from tianshou_like.kernels.lines import FIRST, FOURTH, SECOND, THIRD, run_lines
from tianshou_like.kernels.matmul import NO_FLOOR, matmul
from tianshou_like.kernels.optim import step
from tianshou_like.kernels.rows import layer_norm, layer_norm_backward, sum_columns

FLIP_A, FLIP_B, RELU, PIECE = 1, 2, 4, 8  # the bits of a product's variant


@kernel
def run(start: int, end: int) -> int:
    """Run the instructions between two addresses. Returns the address of one that failed, or 0.

    `matmul.link` must have been called.
    """
    while start < end:
        instruction = e.longs(start, 0)
        opcode = instruction[e.OPCODE]
        if opcode == e.MAP:
            _map(instruction)
        elif opcode == e.MATMUL:
            _product(instruction)
        elif opcode == e.SUM_COLUMNS:
            sum_columns(instruction)
        elif opcode == e.LAYER_NORM:
            layer_norm(instruction)
        elif opcode == e.LAYER_NORM_BACKWARD:
            layer_norm_backward(instruction)
        elif not (step(instruction) if opcode == e.STEP else run_lines(instruction)):
            return start
        start += 8 * instruction[e.FIELDS]
    return 0


@kernel
def _map(instruction: Pointer) -> None:
    length = instruction[e.HEADER + e.LENGTH]
    for i in range(instruction[e.SIZES]):
        for j in range(instruction[e.SIZES + 1]):
            out, a = _rows(instruction, FIRST, i, j), _rows(instruction, SECOND, i, j)
            b, c = _rows(instruction, THIRD, i, j), _rows(instruction, FOURTH, i, j)
            map_rows(instruction[e.VARIANT], instruction[e.SIZES + 2], length, out, a, b, c)


@kernel
def _rows(instruction: Pointer, operand: int, i: int, j: int) -> tuple[int, int, int]:
    address, _, _, stride = line_of(instruction, operand, i, j, FIRST)
    return address, stride, line_of(instruction, operand, i, j, SECOND)[e.ADDRESS] - address


@kernel
def _product(instruction: Pointer) -> None:
    """The operands are the result and scratch memory; and the two matrices and the bias.

    A piece of a product has a further one: the left-hand matrix, of which it takes only some rows.
    """
    m, k, n = instruction[e.SIZES], instruction[e.SIZES + 1], instruction[e.SIZES + 2]
    variant = instruction[e.VARIANT]
    flip_a, flip_b = variant & FLIP_A != 0, variant & FLIP_B != 0
    out = carray(floats(address_of(instruction, 0), 0), (m, n))
    scratch = carray(floats(address_of(instruction, 1), 0), instruction[e.HEADER + e.OPERAND + e.LENGTH])
    a = carray(floats(address_of(instruction, 2), 0), (k, m) if flip_a else (m, k))
    b = carray(floats(address_of(instruction, 3), 0), (n, k) if flip_b else (k, n))
    bias = carray(floats(address_of(instruction, 4), 0), instruction[e.HEADER + 4 * e.OPERAND + e.LENGTH])
    whole = a
    if variant & PIECE:
        size = instruction[e.HEADER + 5 * e.OPERAND + e.LENGTH]
        whole = carray(floats(address_of(instruction, 5), 0), (size // k, k))
    matmul(a, flip_a, b, flip_b, bias, np.float32(0) if variant & RELU else NO_FLOOR, out, scratch, whole)
