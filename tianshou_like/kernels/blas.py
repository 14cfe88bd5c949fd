"""SciPy's sgemm, callable from kernels that are cached on disk."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from tianshou_like.core.jit import kernel
from tianshou_like.core.tree import Array

# A symbol is looked up when a kernel is loaded. An address would be baked in, and so forbid caching.
_SYMBOL = "tianshou_like_sgemm"
binding.add_symbol(_SYMBOL, get_cython_function_address("scipy.linalg.cython_blas", "sgemm"))


@intrinsic
def _sgemm(typing: Any, arguments: Any) -> Any:
    """Call Fortran's sgemm with a tuple of its 13 arguments, each passed by reference."""
    byte_pointer = ir.IntType(8).as_pointer()

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = []
        for kind, value in zip(arguments, cgutils.unpack_tuple(builder, values[0])):
            if isinstance(kind, types.Array):
                pointer = context.make_array(kind)(context, builder, value).data
            else:
                narrow = types.int32 if isinstance(kind, types.Integer) else types.float32
                pointer = cgutils.alloca_once_value(builder, context.cast(builder, value, kind, narrow))
            pointers.append(builder.bitcast(pointer, byte_pointer))
        prototype = ir.FunctionType(ir.VoidType(), [byte_pointer] * 13)
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, _SYMBOL), pointers)

    return types.none(arguments), generate


@kernel
def matmul(a: Array, flip_a: int, b: Array, flip_b: int, out: Array) -> None:
    """out = a @ b for C-contiguous float32 matrices, each transposed first if its flip is 1."""
    m, n = out.shape
    k = a.shape[0] if flip_a else a.shape[1]
    # Fortran sees each matrix transposed, so it is asked for out.T = b.T @ a.T. 84 is "T" and 78 "N".
    op_a, op_b = 84 if flip_a else 78, 84 if flip_b else 78
    _sgemm((op_b, op_a, n, m, k, 1.0, b, b.shape[1], a, a.shape[1], 0.0, out, n))
