"""Calling a kernel through a symbol, where numba would copy it into each caller and compile it again."""

from typing import Any

from llvmlite import binding
from numba.core import cgutils


def define(symbol: str, dispatcher: Any, signature: Any) -> None:
    """Compile a kernel, and give it a name. No kernel that calls that name may run before this has."""
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature.args]
    binding.add_symbol(symbol, compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def call(symbol: str, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Generate the code of an intrinsic that calls `symbol`."""
    prototype = context.call_conv.get_function_type(signature.return_type, signature.args)
    function = cgutils.get_or_insert_function(builder.module, prototype, symbol)
    _, result = context.call_conv.call_function(
        builder, function, signature.return_type, signature.args, values
    )
    return result
