"""The instructions that work line by line, on any kind of number and with any strides."""

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.kernels import encoding as e
from tianshou_like.kernels.elementwise import map_one
from tianshou_like.kernels.encoding import Line, Pointer, floats, line_of, read, write

# NumPy scalars, because numba compiles a function again for each Python literal that is passed to it.
FIRST, SECOND, THIRD, FOURTH = np.arange(4)

TRUE, EXACT = range(2)  # what REQUIRE asks of each value
EXACT_BELOW = 2**53  # integers pass through float64, which holds all up to here


@kernel
def run_lines(instruction: Pointer) -> bool:
    """Run one of these instructions. False means an index out of range, or a requirement that failed."""
    opcode, variant = instruction[e.OPCODE], instruction[e.VARIANT]
    for i in range(instruction[e.SIZES]):
        for j in range(instruction[e.SIZES + 1]):
            for k in range(instruction[e.SIZES + 2]):
                out = line_of(instruction, FIRST, i, j, k)
                a = line_of(instruction, SECOND, i, j, k)
                if opcode == e.COPY:
                    for t in range(out[e.LENGTH]):
                        write(out, t, read(a, t))
                elif opcode == e.SUM:
                    write(out, FIRST, _sum(a))
                elif opcode == e.BEST:
                    write(out, FIRST, read(a, _arg_best(a, variant)))
                elif opcode == e.ARG_BEST:
                    write(out, FIRST, float(_arg_best(a, variant)))
                elif opcode == e.CUMSUM:
                    total = 0.0
                    for t in range(out[e.LENGTH]):
                        total += read(a, t)
                        write(out, t, total)
                elif opcode == e.REQUIRE:
                    if not _all_hold(a, variant):
                        return False
                else:
                    b = line_of(instruction, THIRD, i, j, k)
                    if opcode == e.MAP_ANY:
                        c = line_of(instruction, FOURTH, i, j, k)
                        for t in range(out[e.LENGTH]):
                            write(out, t, map_one(variant, read(a, t), read(b, t), read(c, t)))
                    elif opcode == e.ARGSORT:
                        _argsort(out, a[e.ADDRESS], b, variant)
                    elif not _move_by_index(out, a, b, opcode == e.GATHER, variant != 0):
                        return False
    return True


@kernel
def _all_hold(line: Line, requirement: int) -> bool:
    for t in range(line[e.LENGTH]):
        value = read(line, t)
        if not (value != 0 if requirement == TRUE else abs(value) < EXACT_BELOW):
            return False
    return True


@kernel
def _sum(line: Line) -> float:
    address, kind, length, step = line
    total = 0.0
    if kind == e.FLOAT32 and step == 4:
        values = floats(address, 0)
        for t in range(length):
            total += values[t]
    else:
        for t in range(length):
            total += read(line, t)
    return total


@kernel
def _arg_best(line: Line, sign: int) -> int:
    """The first index of the largest value for a `sign` of 1, or the smallest for -1. A NaN beats all."""
    index, best = 0, -np.inf
    for t in range(line[e.LENGTH]):
        value = sign * read(line, t)
        if value != value:
            return t
        index = t if value > best else index
        best = value if value > best else best
    return index


@kernel
def _move_by_index(out: Line, values: Line, indices: Line, gathers: bool, adds: bool) -> bool:
    """out[t] = values[indices[t]] to gather, or else out[indices[t]] = values[t], or += with `adds`."""
    limit = values[e.LENGTH] if gathers else out[e.LENGTH]
    for t in range(indices[e.LENGTH]):
        found = read(indices, t)
        if not 0 <= found < limit:
            return False
        source, target = (int(found), t) if gathers else (t, int(found))
        write(out, target, read(values, source) + (read(out, target) if adds else 0.0))
    return True


@kernel
def _argsort(out: Line, scratch: int, line: Line, sign: int) -> None:
    """A stable merge sort: ascending for a `sign` of 1, or descending for -1. NaN counts as the largest.

    `scratch` is the address of three 8-byte numbers for each value.
    """
    n = line[e.LENGTH]
    keys, order, merged = e.doubles(scratch, 0), e.longs(scratch, 8 * n), e.longs(scratch, 16 * n)
    for t in range(n):
        value = read(line, t)
        keys[t] = sign * (np.inf if value != value else min(value, 1.7e308))
        order[t] = t
    width = 1
    while width < n:
        for start in range(0, n, 2 * width):
            middle, end = min(start + width, n), min(start + 2 * width, n)
            left, right = start, middle
            for t in range(start, end):
                is_ahead = keys[order[min(right, end - 1)]] < keys[order[min(left, middle - 1)]]
                takes_right = (left == middle) | ((right < end) & is_ahead)
                merged[t] = order[right if takes_right else left]
                right += takes_right
                left += 1 - takes_right
        order, merged = merged, order
        width *= 2
    for t in range(n):
        write(out, t, float(order[t]))
