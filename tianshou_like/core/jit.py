"""Compiling with numba, cached on disk under a key that covers every kernel's source."""

import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache

# Not fastmath=True: its no-NaN and no-infinity promises make isfinite miss a NaN.
_FLAGS = {"contract", "reassoc", "nsz", "arcp"}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on its first call. Division by zero gives infinity, as in NumPy."""
    # Unless inlined, a callee exists in several copies that sum in different orders. The first one loaded
    # serves every caller, so a process that compiles would get other bits than one that reads the cache.
    compiled = numba.njit(
        function, fastmath=_FLAGS, error_model="numpy", no_cfunc_wrapper=True, forceinline=True
    )
    # numba keys its cache on the function's own file, and so misses an edit to a callee in another.
    # A folder for each digest of all the sources closes that gap.
    chosen = numba.config.CACHE_DIR
    root = Path(chosen or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    numba.config.CACHE_DIR = str(root / "tianshou_like" / _digest(Path(inspect.getfile(function)).parent))
    try:
        with suppress(RuntimeError):  # no folder is writable
            compiled._cache = _OptionalCache(function)
    finally:
        numba.config.CACHE_DIR = chosen
    return compiled


class _OptionalCache(FunctionCache):
    """A damaged cache, a full disk, or a process that forbids unpickling costs only a compilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):
            return super().load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)


@functools.cache
def _digest(folder: Path) -> str:
    sources = [path.read_bytes() for path in [Path(__file__), *sorted(folder.glob("*.py"))]]
    compiled = [text for text in sources if b"@kernel" in text or b"@intrinsic" in text]
    return hashlib.sha256(b"".join(compiled)).hexdigest()[:16]


class _CompileNotice(event.Listener):
    """Explains the pause before the first step, once. The event fires only when the cache misses."""

    said = False

    def on_start(self, compiling: Any) -> None:
        if not self.said and compiling.data["dispatcher"].py_func.__module__.startswith("tianshou_like."):
            self.said = True
            print("tianshou_like: compiling kernels; later runs load them from the cache", file=sys.stderr)

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
