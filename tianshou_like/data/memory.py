"""Raw memory access for kernels, so that one compiled routine serves columns of every dtype and shape."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

__all__ = ["copy", "load", "store"]


@intrinsic
def copy(typing: Any, target: Any, source: Any, nbytes: Any) -> Any:
    """`copy(target, source, nbytes)` copies between two addresses whose ranges do not overlap."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def load(typing: Any, address: Any, dtype: Any) -> Any:
    """`load(address, np.float32)` reads one number. The address need not be aligned."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = ir.PointerType(context.get_value_type(signature.return_type))
        return builder.load(builder.inttoptr(args[0], pointer), align=1)

    return dtype.instance_type(types.int64, dtype), emit


@intrinsic
def store(typing: Any, address: Any, value: Any) -> Any:
    """`store(address, value)` writes one number in the type that it has."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], ir.PointerType(args[1].type)), align=1)

    return types.void(types.int64, value), emit
