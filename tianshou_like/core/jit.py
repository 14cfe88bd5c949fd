"""Compiling with numba: safe to interrupt, and cached on disk for each source, CPU and version."""

import functools
import hashlib
import inspect
import os
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite import binding
from numba.core import cgutils, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import CPUDispatcher

from tianshou_like.core import interrupts
from tianshou_like.core.files import replacing

_OPTIONS = {
    "nopython": True,
    # Not fastmath=True: its no-NaN and no-infinity promises make isfinite miss a NaN.
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": True,  # or else a callee would follow its first caller
    # Unless inlined, a callee exists in several copies that sum in different orders. The first one loaded
    # serves every caller, so a process that compiles would get other bits than one that reads the cache.
    "forceinline": True,
}
_VERSIONS = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on its first call. Division by zero gives infinity, as in NumPy.

    A call from Python is cheapest if `function` is annotated to return None, an int, a float or a bool.
    It must not return a named tuple to Python, as numba crashes if Ctrl-C arrives while it builds one.
    """
    returns_number = inspect.get_annotations(function).get("return", Any) in (None, int, float, bool)
    dispatcher = _Kernel if returns_number else _ArrayKernel
    return dispatcher(function, targetoptions=dict(_OPTIONS))


def kernel_without_gil(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that lets other threads run Python meanwhile. It must return None or a number."""
    return _Kernel(function, targetoptions=_OPTIONS | {"nogil": True})


def define_symbol(symbol: str, dispatcher: Any, signature: Any) -> None:
    """Compile a kernel and name it, so that numba need not copy it into each caller and compile it again.

    No kernel that calls that name may run before this has.
    """
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature.args]
    binding.add_symbol(symbol, compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def call_symbol(symbol: str, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Generate the code of an intrinsic that calls `symbol`."""
    prototype = context.call_conv.get_function_type(signature.return_type, signature.args)
    function = cgutils.get_or_insert_function(builder.module, prototype, symbol)
    _, result = context.call_conv.call_function(
        builder, function, signature.return_type, signature.args, values
    )
    return result


class _Kernel(CPUDispatcher):
    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(function, *args, **kwargs)
        self._cache = _Cache(function)

    def compile(self, signature: Any) -> Any:
        with interrupts.never_lost():  # LLVM calls back into Python, and drops what is raised there
            return super().compile(signature)


class _ArrayKernel(_Kernel):
    """To return an array numba runs Python code, where a pending Ctrl-C turns into a SystemError."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return CPUDispatcher.__call__(self, *args, **kwargs)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__ is not None:
                cause = cause.__cause__
            raise cause from None


class _Cache(NullCache):
    """One file for each compiled signature, named after all that its machine code depends on.

    numba's own cache numbers its files through a shared index, so processes that compile at once can
    leave one's code under another's key. Here a damaged file, a full disk, or a process that forbids
    unpickling costs only a compilation.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Now and not at the first call, by when the source may have been edited.
        self._sources = _digest(Path(inspect.getfile(function)))

    def load_overload(self, signature: Any, context: Any) -> Any:
        with interrupts.postponed():  # numba does not recover from a half-filled context
            context.refresh()
            for path in self._paths(signature, context.codegen()):
                with suppress(Exception):
                    content = path.read_bytes()
                    checksum, pickled = content[:32], content[32:]
                    if checksum == hashlib.sha256(pickled).digest():
                        saved_signature, parts = pickle.loads(pickled)
                        if saved_signature == signature:
                            return CompileResult._rebuild(context, *parts)
        _announce_compiling()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses that hold only in this process
            return
        for path in self._paths(signature, result.codegen):
            with suppress(Exception), replacing(path) as temporary:
                pickled = serialize.dumps((signature, result._reduce()))
                temporary.write_bytes(hashlib.sha256(pickled).digest() + pickled)
            if os.path.exists(path):
                return

    def _paths(self, signature: Any, codegen: Any) -> list[Path]:
        """The file's place in the cache folder, and beside the source in case that cannot be written."""
        function = self._function
        closure = serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()])
        identity = (function.__module__, function.__qualname__, function.__code__.co_firstlineno, closure)
        cpu = codegen.magic_tuple()  # the architecture, the CPU's name and its features
        key = hashlib.sha256(repr((identity, str(signature), cpu, _VERSIONS)).encode()).hexdigest()[:24]
        name = Path("tianshou_like", self._sources, f"{function.__name__}-{key}.nbc")
        root = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return [root / name, Path(inspect.getfile(function)).with_name("__pycache__") / name]


@functools.cache
def _digest(source: Path) -> str:
    """Names the code that a kernel in `source` may inline: its folder's kernels, and what they import."""
    texts = {path.stem: path.read_bytes() for path in sorted(source.parent.glob("*.py"))}
    compiled = {name for name, text in texts.items() if b"@kernel" in text or b"@intrinsic" in text}
    compiled.add(source.stem)
    imports = [line for name in compiled for line in re.findall(rb"(?m)^from .*", texts.get(name, b""))]
    imported = re.findall(r"\w+", b" ".join(imports).decode())
    used = [text for name, text in texts.items() if name in compiled or name in imported]
    return hashlib.sha256(b"".join([Path(__file__).read_bytes(), *used])).hexdigest()[:16]


@functools.cache
def _announce_compiling() -> None:
    """Explain the pause before the first step, once."""
    print("tianshou_like: compiling kernels; later runs load them from the cache", file=sys.stderr)
