"""Process-wide settings that hold only while a run lasts: thread counts and signal handlers."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import threadpoolctl
import torch


@contextmanager
def thread_limit(threads: int | None) -> Iterator[None]:
    """Let torch and BLAS use `threads` threads; None leaves them alone."""
    if threads is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with threadpoolctl.threadpool_limits(threads, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def deferred_signals(*, active: bool) -> Iterator[list[int]]:
    """Hold back SIGINT and SIGTERM in the list yielded, and act on them once the block has ended.

    A second SIGINT interrupts at once. A second SIGTERM does not, as schedulers often send one to the
    process and one to its group.
    """
    received: list[int] = []
    if not active or threading.current_thread() is not threading.main_thread():
        yield received
        return

    def hold(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    before = {int(number): signal.signal(number, hold) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        number = received[0]
        if callable(handler := before[number]):
            handler(number, None)
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        sys.exit(128 + number)
