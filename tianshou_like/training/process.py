"""Process-wide settings that hold only while a run lasts: threads, torch's generators, signal handlers."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import threadpoolctl
import torch

from tianshou_like.core.state import State
from tianshou_like.core.tree import Array

# Below this many parameters a second thread gains little, and loses much on a busy core.
_SMALL_NETWORKS = 1_000_000
# Windows sends SIGBREAK for Ctrl-Break, which is also how one process asks another to end there.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGBREAK")


def default_threads(module: torch.nn.Module) -> int | None:
    """One thread for small networks, and None, for no change, for others."""
    n_parameter = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    return 1 if n_parameter < _SMALL_NETWORKS else None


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


class TorchDraws:
    """A run's own stream of torch's global generators, which dropout in a user's module draws from."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generators: dict[str, torch.Generator] = {}
        self._states: dict[str, Array] = {}  # by type of device

    @contextmanager
    def in_use(self, device: torch.device) -> Iterator[None]:
        """Let the global generators carry this stream on, and then put the caller's back."""
        self._generators = {"cpu": torch.default_generator}
        if device.type == "cuda":
            self._generators["cuda"] = torch.cuda.default_generators[device.index]
        before = {kind: generator.get_state() for kind, generator in self._generators.items()}
        for kind, generator in self._generators.items():
            if kind in self._states:
                generator.set_state(torch.from_numpy(self._states[kind]))
            else:
                generator.manual_seed(self._seed)
        try:
            yield
        finally:
            self._states = self.get_state()
            while self._generators:
                kind, generator = self._generators.popitem()
                generator.set_state(before[kind])

    def get_state(self) -> State:
        """Where the stream stands."""
        return self._states | {kind: source.get_state().numpy() for kind, source in self._generators.items()}

    def set_state(self, state: State) -> None:
        """Take over a result of `get_state`, while not in use."""
        self._states = dict(state)


def check_torch_rng(state: State) -> None:
    """Raise torch's own error for a damaged result of `TorchDraws.get_state`."""
    torch.Generator().set_state(torch.from_numpy(state["cpu"]))


@contextmanager
def deferred_signals(*, active: bool) -> Iterator[list[int]]:
    """Hold back SIGINT and SIGTERM in the list yielded, and act on the first once the block has ended.

    A further SIGINT interrupts at once, unless it comes within a second: `timeout` and job schedulers send
    one signal to the process and another to its group.
    """
    received: list[int] = []
    if not active or threading.current_thread() is not threading.main_thread():
        yield received
        return
    first = math.inf

    def hold(number: int, frame: Any) -> None:
        nonlocal first
        first = min(first, time.monotonic())
        if number == signal.SIGINT and time.monotonic() > first + 1:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [int(getattr(signal, name)) for name in _STOP_SIGNALS if hasattr(signal, name)]
    before = {number: signal.signal(number, hold) for number in numbers}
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
