"""Turns each formula into machine code: a loop over float32 vectors, and a function of single float64s.

Both are generated as modules of their own, where numba's fast-math flags cannot reorder a formula.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tianshou_like.kernels.formulas import CODES, FORMULAS, SCALAR_FORMULAS
from tianshou_like.kernels.simd import LANES, first_lanes, masked, splat
from tianshou_like.kernels.values import Value

_WIDTH = LANES // 2
_INT, _DOUBLE = ir.IntType(64), ir.DoubleType()
_VECTOR = ir.VectorType(ir.FloatType(), _WIDTH)
_ROWS = types.UniTuple(types.int64, 3)  # the address, the bytes to the next value, and to the next row


@intrinsic
def map_rows(typing: Any, code: Any, n_row: Any, length: Any, out: Any, a: Any, b: Any, c: Any) -> Any:
    """Apply a formula to rows of float32. Values lie side by side, or in an input one serves a whole row."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        operands = [field for operand in values[3:] for field in cgutils.unpack_tuple(builder, operand)]
        _call_new(context, builder, _write_map_rows, ir.VoidType(), [*values[:3], *operands])

    return types.none(types.int64, types.int64, types.int64, *[_ROWS] * 4), generate


@intrinsic
def map_one(typing: Any, code: Any, a: Any, b: Any, c: Any) -> Any:
    """Apply a formula to single float64 values."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call_new(context, builder, _write_map_one, _DOUBLE, values)

    return types.float64(types.int64, *[types.float64] * 3), generate


def _call_new(context: Any, builder: Any, write: Callable[..., None], result: Any, values: Any) -> Any:
    """Let `write` fill in a new function, and call that with `values`."""
    name = f"tianshou_like{write.__name__}"
    prototype = ir.FunctionType(result, [value.type for value in values])
    library = context.active_code_library
    module = library.create_ir_module(name)
    function = ir.Function(module, prototype, name)
    function.attributes.add("noinline")
    write(ir.IRBuilder(function.append_basic_block()), *function.args)
    library.add_ir_module(module)
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), values)


def _cases(builder: Any, code: Any, formulas: Mapping[str, Any]) -> Iterator[tuple[Any, int]]:
    """Each formula and its number of inputs, with `builder` placed in its case of a switch on `code`."""
    unknown = builder.append_basic_block()
    switch = builder.switch(code, unknown)
    for name, formula in formulas.items():
        builder.position_at_end(builder.append_basic_block(name))
        switch.add_case(CODES[name], builder.block)
        yield formula, len(inspect.signature(formula).parameters)
    builder.position_at_end(unknown)
    builder.unreachable()


def _evaluate(builder: Any, formula: Any, inputs: Sequence[Any]) -> Any:
    """The formula's result, with a comparison's as 0 or 1."""
    result = formula(*(Value(builder, value) for value in inputs)).raw
    return result if result.type == inputs[0].type else builder.uitofp(result, inputs[0].type)


def _write_map_one(builder: Any, code: Any, *inputs: Any) -> None:
    for formula, arity in _cases(builder, code, FORMULAS | SCALAR_FORMULAS):
        builder.ret(_evaluate(builder, formula, inputs[:arity]))


def _write_map_rows(builder: Any, code: Any, n_row: Any, length: Any, *fields: Any) -> None:
    out, *inputs = (fields[i : i + 3] for i in range(0, len(fields), 3))
    slots = [builder.alloca(_VECTOR) for _ in inputs]
    n_vector = builder.udiv(length, _INT(_WIDTH))
    n_rest = builder.urem(length, _INT(_WIDTH))
    is_rest = first_lanes(builder, n_rest, _WIDTH)

    for formula, arity in _cases(builder, code, FORMULAS):
        with cgutils.for_range(builder, n_row) as row:
            target = _row(builder, out, row.index, None)
            sources = [_row(builder, *pair) for pair in zip(inputs[:arity], [row.index] * arity, slots)]
            with cgutils.for_range(builder, n_vector) as vector:
                values = [builder.load(source(vector.index), align=4) for source in sources]
                builder.store(_evaluate(builder, formula, values), target(vector.index), align=4)
            with builder.if_then(builder.icmp_signed("!=", n_rest, n_rest.type(0))):
                values = [masked(builder, source(n_vector), is_rest) for source in sources]
                masked(builder, target(n_vector), is_rest, _evaluate(builder, formula, values))
        builder.ret_void()


def _row(builder: Any, operand: Sequence[Any], row: Any, slot: Any) -> Callable[[Any], Any]:
    """A function from an index to the address of that vector in a row. One value is spread over `slot`."""
    address, step, row_step = operand
    start = builder.gep(builder.inttoptr(address, cgutils.voidptr_t), [builder.mul(row, row_step)])
    if slot is not None:
        first = builder.load(builder.bitcast(start, _VECTOR.element.as_pointer()))
        builder.store(splat(builder, first, _WIDTH), slot)
        is_single = builder.icmp_signed("==", step, _INT(0))
        start = builder.select(is_single, builder.bitcast(slot, cgutils.voidptr_t), start)
    stride = builder.mul(step, _INT(_WIDTH))
    return lambda index: builder.bitcast(
        builder.gep(start, [builder.mul(index, stride)]), _VECTOR.as_pointer()
    )
