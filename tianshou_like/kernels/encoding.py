"""How an instruction lies in a table of int64, and how kernels reach the memory that it names.

An instruction is HEADER fields (its opcode, its number of fields, a variant, three sizes) and then OPERAND
fields for each operand, outputs first. An operand is an array of four axes, of which the last is its *line*:
the address, the kind of number, the line's length, and the bytes of a step along each axis.
"""

from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tianshou_like.core.jit import kernel

HEADER, OPERAND = 6, 7
OPCODE, FIELDS, VARIANT, SIZES = range(4)
ADDRESS, KIND, LENGTH, STEPS = range(4)

DTYPES = tuple(map(np.dtype, ("float32", "float64", "int64", "int32", "uint8")))
FLOAT32, FLOAT64, INT64, INT32, UINT8 = range(len(DTYPES))

# Over float32 arrays.
MAP, MATMUL, SUM_COLUMNS, LAYER_NORM, LAYER_NORM_BACKWARD, STEP = range(6)
# Line by line, for any kind of number and any strides.
COPY, MAP_ANY, SUM, CUMSUM, BEST, ARG_BEST, ARGSORT, GATHER, SCATTER, REQUIRE = range(6, 16)

Pointer: TypeAlias = Any
Line: TypeAlias = tuple[int, int, int, int]
"""The address, the kind of number, the length, and the bytes of a step."""


def _pointer_to(element: Any) -> Any:
    """An intrinsic from an address and a further number of bytes to a pointer.

    The two must not be added as integers. LLVM may then take the offset for the pointer, and once it finds
    that to be 0 in a caller, drop the access as one through a null pointer.
    """

    def cast(typing: Any, address: Any, offset: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            start = builder.inttoptr(values[0], cgutils.voidptr_t)
            place = builder.gep(start, [values[1]])
            return builder.bitcast(place, context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64, types.int64), generate

    return intrinsic(cast)


floats, doubles = _pointer_to(types.float32), _pointer_to(types.float64)
longs, ints, octets = _pointer_to(types.int64), _pointer_to(types.int32), _pointer_to(types.uint8)


@intrinsic
def address_of(typing: Any, instruction: Any, operand: Any) -> Any:
    """Where an operand starts. As an intrinsic, it is not compiled anew for each literal `operand`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integer = values[1].type
        field = builder.add(builder.mul(values[1], integer(OPERAND)), integer(HEADER + ADDRESS))
        return builder.load(builder.gep(values[0], [field]))

    return types.int64(instruction, types.int64), generate


@kernel
def line_of(instruction: Pointer, operand: int, i: int, j: int, k: int) -> Line:
    """One line of an operand. An instruction's last operand stands in for any that it lacks."""
    at = min(HEADER + operand * OPERAND, instruction[FIELDS] - OPERAND)
    steps = at + STEPS
    offset = i * instruction[steps] + j * instruction[steps + 1] + k * instruction[steps + 2]
    return instruction[at] + offset, instruction[at + KIND], instruction[at + LENGTH], instruction[steps + 3]


@kernel
def read(line: Line, index: int) -> float:
    """A value of a line, as a float64."""
    start, kind, _, step = line
    offset = index * step
    if kind == FLOAT32:
        return np.float64(floats(start, offset)[0])
    if kind == INT64:
        return np.float64(longs(start, offset)[0])
    if kind == FLOAT64:
        return doubles(start, offset)[0]
    return np.float64(ints(start, offset)[0] if kind == INT32 else octets(start, offset)[0])


@kernel
def write(line: Line, index: int, value: float) -> None:
    """Set a value of a line. An integer is rounded towards zero, and wraps around."""
    start, kind, _, step = line
    offset = index * step
    if kind == FLOAT32:
        floats(start, offset)[0] = value
    elif kind == INT64:
        longs(start, offset)[0] = np.int64(value)
    elif kind == FLOAT64:
        doubles(start, offset)[0] = value
    elif kind == INT32:
        ints(start, offset)[0] = np.int64(value)
    else:
        octets(start, offset)[0] = np.int64(value)
