"""How code below the compiler finds out that it is being recorded, and what it can ask of the recording."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol


class Unsupported(Exception):
    """The code being recorded does something that a replay could not repeat. The text says what."""


class Recording(Protocol):
    """A recording in progress."""

    def number(self, compute: Callable[[], float]) -> Any:
        """A 0-d tensor that holds what `compute` returns, afresh at each replay."""

    def step(self, optimizer: Any, grads: dict[str, Any], loss: Any, lr: Any, unless: Any) -> Any:
        """Record an optimiser's step, and return the gradient's norm as a 0-d tensor."""


RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)
