"""The two ways to let a block of code finish before Ctrl-C or SIGTERM takes effect."""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

__all__ = ["deferred_signals", "never_lost", "postponed"]

# Windows sends SIGBREAK for Ctrl-Break, which is also how one process asks another to end there.
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGBREAK", "SIGINT") if hasattr(signal, name)]


@contextmanager
def postponed(notify: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Let signal handlers run at once, but raise their exception only after the block.

    It is for C libraries that call back into Python, and drop or mishandle an exception raised there.

    Args:
        notify: Called as soon as a handler has raised, so that the block can end early.
    """
    raised = []

    def postpone(handler: Callable[..., Any], number: int, frame: Any) -> None:
        try:
            handler(number, frame)
        except BaseException as interrupt:
            raised.append(interrupt)
            notify()

    handlers = {number: partial(postpone, old) for number, old in _handlers().items() if callable(old)}
    try:
        with _installed(handlers):
            yield
    finally:
        if raised:
            raise raised[0] from None


def never_lost() -> AbstractContextManager[None]:
    """`postponed` for a block that is safe to interrupt: the exception is also raised at once."""

    def raise_at_once() -> None:
        raise sys.exception() or KeyboardInterrupt

    return postponed(raise_at_once)


@contextmanager
def deferred_signals(*, active: bool = True) -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in the list that is yielded, and exit for the first one after the block.

    It is for a loop that watches the list, and saves its work before it stops. A second SIGINT interrupts at
    once, unless it comes within a second: `timeout` and job schedulers send one signal to the process and
    another to its group.
    """
    received: list[int] = []
    first_time = math.inf

    def defer(number: int, frame: Any) -> None:
        nonlocal first_time
        first_time = min(first_time, time.monotonic())
        if number == signal.SIGINT and time.monotonic() > first_time + 1:
            raise KeyboardInterrupt
        received.append(number)

    before = _handlers() if active else {}
    with _installed(dict.fromkeys(before, defer)):
        yield received
    if received:
        number = received[0]
        if callable(handler := before[number]):
            handler(number, None)
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        sys.exit(128 + number)


def _handlers() -> dict[int, Any]:
    """The present handler of each signal that stops a program. Only the main thread handles any."""
    is_main = threading.current_thread() is threading.main_thread()
    return {number: signal.getsignal(number) for number in _STOP_SIGNALS} if is_main else {}


@contextmanager
def _installed(handlers: dict[int, Any]) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in handlers}
    try:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
