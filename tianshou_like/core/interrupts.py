"""Ctrl-C around C libraries that call back into Python, and drop or mishandle an exception raised there."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

__all__ = ["never_lost", "postponed"]


@contextmanager
def postponed(notify: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Raise only after the block what a handler of SIGINT or SIGTERM raises in it, and `notify` at once."""
    raised = []

    def postpone(handler: Callable[..., Any], number: int, frame: Any) -> None:
        try:
            handler(number, frame)
        except BaseException as interrupt:
            raised.append(interrupt)
            notify()

    try:
        with _intercepted(postpone):
            yield
    finally:
        if raised:
            raise raised[0] from None


@contextmanager
def never_lost() -> Iterator[None]:
    """Handle signals at once, and raise again after the block what their handlers raised inside it."""
    raised = []

    def watch(handler: Callable[..., Any], number: int, frame: Any) -> None:
        try:
            handler(number, frame)
        except BaseException as interrupt:
            raised.append(interrupt)
            raise

    try:
        with _intercepted(watch):
            yield
    finally:
        if raised:
            raise raised[0] from None


@contextmanager
def _intercepted(intercept: Callable[..., None]) -> Iterator[None]:
    """Call `intercept(handler, number, frame)` in place of each Python handler of SIGINT and SIGTERM."""
    handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():  # no other thread handles signals
            for number in (signal.SIGTERM, signal.SIGINT):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, partial(intercept, handler))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
