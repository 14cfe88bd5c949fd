"""Runs one table of instructions on several threads.

The instructions are dealt into *tracks*. Each thread follows a track of its own, and takes an instruction
from another whenever its own is blocked. So a thread that comes late, or not at all, holds nobody up.

A row of `tasks` is one instruction: its first and last address, and then for each track the row that this
track must have reached. A row of `state` is one track, on a cache line of its own.
"""

import ctypes
import functools
import sys
from typing import Any

from llvmlite import binding
from numba import types
from numba.extending import intrinsic

from tianshou_like.core.jit import call_symbol, define_symbol, kernel, kernel_without_gil
from tianshou_like.core.spaces import Array
from tianshou_like.kernels import machine
from tianshou_like.kernels.encoding import longs

START, END, NEEDS = range(3)  # the columns of `tasks`
# The columns of `state`. CURSOR is twice the track's next row, plus one while a thread runs that row.
CURSOR, LAST, FAILED = range(3)
STATE_WIDTH = 16
_PATIENCE = 16  # turns that a thread waits for its own track, whose arrays are in its cache
_RUN, _YIELD = "tianshou_like_run", "tianshou_like_yield"
_RUN_SIGNATURE = types.int64(types.int64, types.int64)
_yield_core = types.ExternalFunction(_YIELD, types.int32())


@functools.cache
def link() -> None:
    """Make `lead` and `assist` callable, once `matmul.link` has been called."""
    define_symbol(_RUN, machine.run, _RUN_SIGNATURE)
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    binding.add_symbol(_YIELD, ctypes.cast(function, ctypes.c_void_p).value)


@intrinsic
def _run(typing: Any, start: Any, end: Any) -> Any:
    """The very code that one thread runs. A second copy might sum in another order."""
    return _RUN_SIGNATURE, functools.partial(call_symbol, _RUN)


@intrinsic
def _load(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(values[0], "seq_cst", 8)

    return types.int64(pointer), generate


@intrinsic
def _store(typing: Any, pointer: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], values[0], "seq_cst", 8)

    return types.none(pointer, types.int64), generate


@intrinsic
def _exchange(typing: Any, pointer: Any, old: Any, new: Any) -> Any:
    """Store `new` if `old` is still there, and say whether it was."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "seq_cst"), 1)

    return types.boolean(pointer, types.int64, types.int64), generate


@kernel_without_gil
def lead(tasks: Array, state: Array) -> int:
    """Follow the first track, and see all to their ends. Returns the address of what failed, or 0."""
    for track in range(len(state)):
        _follow(tasks, state, track)
    for track in range(len(state)):
        while _load(_cursor(state, track)) % 2:  # after a failure, other threads finish their instruction
            _yield_core()
    return _load(_failure(state))


@kernel_without_gil
def assist(tasks: Array, state: Array, track: int) -> None:
    """Follow one of the other tracks."""
    _follow(tasks, state, track)


@kernel
def _follow(tasks: Array, state: Array, own: int) -> None:
    waited = 0
    while _load(_cursor(state, own)) != 2 * state[own, LAST] and not _load(_failure(state)):
        if _advance(tasks, state, own):
            waited = 0
            continue
        waited += 1
        if waited < _PATIENCE or not _advance_any(tasks, state):
            _yield_core()  # the thread that is waited for may need this very core


@kernel
def _advance_any(tasks: Array, state: Array) -> bool:
    track = 0
    while track < len(state) and not _advance(tasks, state, track):
        track += 1
    return track < len(state)


@kernel
def _advance(tasks: Array, state: Array, track: int) -> bool:
    """Run a track's next instruction if it is free to run, and say whether it was."""
    cursor = _load(_cursor(state, track))
    row = cursor // 2
    if cursor % 2 or row == state[track, LAST]:
        return False
    for other in range(len(state)):
        needed = tasks[row, NEEDS + other]
        if needed and _load(_cursor(state, other)) // 2 < needed:
            return False
    if not _exchange(_cursor(state, track), cursor, cursor + 1):
        return False
    failed = _load(_failure(state)) or _run(tasks[row, START], tasks[row, END])
    if failed:
        _store(_failure(state), failed)
    _store(_cursor(state, track), cursor if failed else cursor + 2)
    return True


@kernel
def _cursor(state: Array, track: int) -> Any:
    return longs(state.ctypes.data, 8 * (track * STATE_WIDTH + CURSOR))


@kernel
def _failure(state: Array) -> Any:
    return longs(state.ctypes.data, 8 * FAILED)
