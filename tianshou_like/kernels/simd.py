"""A vector of LANES float32 values for numba, which by itself never keeps a tile of sums in registers.

LLVM lowers these operations to whatever the CPU has. Offsets count elements, and nothing checks them.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 32 if "+avx512f" in _FEATURES else 16  # two registers on x86, four on Arm
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)

# Row b lists the positions of the set bits of the byte b.
SET_BITS = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, axis=1, kind="stable").astype(np.int32)


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


vector = _Vector(f"float32x{LANES}")


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any, of: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), of.as_pointer())


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """A vector that holds `value` in each lane."""
    one = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_INT, lanes)(None))


@intrinsic
def use_widest_vectors(typing: Any) -> Any:
    """Let LLVM vectorise the calling kernel's loops with AVX-512, which by itself it avoids on Intel."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite has no name for it

    return types.none(), generate


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """The LANES values of `array` from `offset` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, values[0], values[1], _VECTOR), align=4)

    return vector(array, types.intp), generate


def _raised(builder: Any, value: Any, floor: Any) -> Any:
    """max(value, floor), where a NaN stays a NaN."""
    lowest = splat(builder, floor, LANES)
    return builder.select(builder.fcmp_ordered("<", value, lowest), lowest, value)


def first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    """A mask of the first `count` among `lanes`."""
    indices = ir.VectorType(_INT, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", indices, splat(builder, builder.trunc(count, _INT), lanes))


def masked(builder: Any, pointer: Any, mask: Any, value: Any = None) -> Any:
    """Load the lanes that `mask` selects, with 1 in the others; or store those of `value`."""
    kind = ir.VectorType(_FLOAT, mask.type.count)
    if value is None:
        name, result, arguments = "load", kind, [pointer, _INT(4), mask, kind([1.0] * kind.count)]
    else:
        name, result, arguments = "store", ir.VoidType(), [value, pointer, _INT(4), mask]
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.masked.{name}.v{kind.count}f32.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


@intrinsic
def store(typing: Any, array: Any, offset: Any, value: Any, floor: Any) -> Any:
    """Write max(value, floor) to `array` from `offset` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place = _address(context, builder, array, values[0], values[1], _VECTOR)
        builder.store(_raised(builder, values[2], values[3]), place, align=4)

    return types.none(array, types.intp, vector, types.float32), generate


@intrinsic
def store_first(typing: Any, array: Any, offset: Any, value: Any, floor: Any, count: Any) -> Any:
    """Like `store`, for the first `count` lanes alone."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place = _address(context, builder, array, values[0], values[1], _VECTOR)
        raised = _raised(builder, values[2], values[3])
        with builder.if_else(builder.icmp_signed("==", values[4], values[4].type(LANES))) as (whole, part):
            with whole:  # without AVX-512 a mask is slow
                builder.store(raised, place, align=4)
            with part:
                masked(builder, place, first_lanes(builder, values[4], LANES), raised)

    return types.none(array, types.intp, vector, types.float32, types.intp), generate


@intrinsic
def add_scaled(typing: Any, total: Any, array: Any, offset: Any, value: Any) -> Any:
    """total + array[offset] * value."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        factor = splat(
            builder, builder.load(_address(context, builder, array, values[1], values[2], _FLOAT)), LANES
        )
        prototype = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        fused = cgutils.get_or_insert_function(builder.module, prototype, f"llvm.fmuladd.v{LANES}f32")
        return builder.call(fused, [factor, values[3], values[0]])

    return vector(vector, array, types.intp, vector), generate


@intrinsic
def keep_nonzero(
    typing: Any, source: Any, offset: Any, first: Any, table: Any, kept: Any, columns: Any, end: Any
) -> Any:
    """Append the non-zeros among 8 values of `source` to `kept` at `end`, and return the new end.

    Their positions, counted from `first`, go to `columns`. All 8 slots of both are overwritten.
    `table` is SET_BITS.
    """
    floats, ints = ir.VectorType(_FLOAT, 8), ir.VectorType(_INT, 8)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        eight = builder.load(_address(context, builder, source, values[0], values[1], floats), align=4)
        flags = builder.bitcast(builder.fcmp_unordered("!=", eight, floats(None)), ir.IntType(8))
        bits = builder.zext(flags, values[6].type)
        row = builder.mul(bits, bits.type(8))
        order = builder.load(_address(context, builder, table, values[3], row, ints), align=4)
        packed = floats(ir.Undefined)
        for lane in map(_INT, range(8)):  # x86 makes one permute of this
            picked = builder.extract_element(eight, builder.extract_element(order, lane))
            packed = builder.insert_element(packed, picked, lane)
        positions = builder.add(order, splat(builder, builder.trunc(values[2], _INT), 8))
        builder.store(packed, _address(context, builder, kept, values[4], values[6], floats), align=4)
        builder.store(positions, _address(context, builder, columns, values[5], values[6], ints), align=4)
        return builder.add(values[6], builder.ctpop(bits))

    return types.intp(source, types.intp, types.intp, table, kept, columns, types.intp), generate


@intrinsic
def transpose_8x8(
    typing: Any, source: Any, offset: Any, stride: Any, target: Any, target_offset: Any, target_stride: Any
) -> Any:
    """Write the transpose of an 8 by 8 block of `source` into `target`. A stride is a row's length."""
    floats, ints = ir.VectorType(_FLOAT, 8), ir.VectorType(_INT, 8)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def row(kind: Any, array: Any, start: Any, step: Any, index: int) -> Any:
            place = builder.add(start, builder.mul(step, step.type(index)))
            return _address(context, builder, kind, array, place, floats)

        rows = [builder.load(row(source, values[0], values[1], values[2], i), align=4) for i in range(8)]
        for bit in (1, 2, 4):  # swap this bit of the row's index with the same bit of the column's
            upper = ints([j if not j & bit else 8 + j - bit for j in range(8)])
            lower = ints([j + bit if not j & bit else 8 + j for j in range(8)])
            rows = [
                builder.shuffle_vector(rows[i & ~bit], rows[i | bit], lower if i & bit else upper)
                for i in range(8)
            ]
        for i in range(8):
            builder.store(rows[i], row(target, values[3], values[4], values[5], i), align=4)

    return types.none(source, types.intp, types.intp, target, types.intp, types.intp), generate
