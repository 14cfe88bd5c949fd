"""Code of a user's that the training loop calls."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tianshou_like.collect import CollectResult
from tianshou_like.core.errors import UsageError
from tianshou_like.core.state import State
from tianshou_like.data import Batch
from tianshou_like.training.results import EvalRecord

__all__ = ["Callback", "check_callbacks", "display_name", "get_states", "hooked", "set_states"]


class Callback:
    """A callback with more hooks than a plain function has. Each is optional, and receives the `Trainer`.

    On a dataset nothing is collected: `on_collect` is never called, and `__call__` follows each update.
    """

    def on_start(self, trainer: Any) -> None:
        """Called as `Trainer.run` begins, once a resumed run has been restored."""

    def on_collect(self, trainer: Any, result: CollectResult) -> None:
        """Called after each collect, before its updates.

        Args:
            trainer: The trainer.
            result: What was collected.
        """

    def on_rollout(self, trainer: Any, batch: Batch) -> None:
        """On-policy, called just before each update.

        Args:
            trainer: The trainer.
            batch: The rollout, ordered by env and then time. The update learns from any edit to it.
        """

    def before_evaluation(self, trainer: Any) -> None:
        """Called just before each evaluation."""

    def on_evaluation(self, trainer: Any, record: EvalRecord) -> None:
        """Called after each evaluation, the last too. What it records joins that evaluation's row.

        Args:
            trainer: The trainer.
            record: The evaluation's result.
        """

    def __call__(self, trainer: Any) -> None:
        """Called after each collect and its updates, as a plain function is."""

    def on_end(self, trainer: Any) -> None:
        """Called after the last evaluation, unless a signal or an error ended the run."""

    def get_state(self) -> State | None:
        """What a checkpoint should keep of this callback, as plain data and arrays; None for nothing."""
        return None

    def set_state(self, state: State) -> None:
        """Take over a result of `get_state`, as a run is resumed."""


def check_callbacks(callbacks: Any) -> list[Callable[[Any], object]]:
    """`callbacks` as a list, if each can be called. A subclass of Callback stands for an instance of it."""
    if isinstance(callbacks, str) or not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UsageError(f"callbacks must be a list of functions that take the trainer, got {callbacks!r}")
    return [item() if isinstance(item, type) and issubclass(item, Callback) else item for item in callbacks]


def hooked(callbacks: Sequence[object]) -> list[Callback]:
    """Those of `callbacks` that have hooks."""
    return [callback for callback in callbacks if isinstance(callback, Callback)]


def display_name(part: object) -> str:
    """What messages call a callback or a logger."""
    part = part.func if isinstance(part, partial) else part
    return getattr(part, "__qualname__", type(part).__qualname__)


def get_states(callbacks: Sequence[object]) -> State:
    """The state of each callback that has one."""
    states = {key: callback.get_state() for key, callback in _keyed(callbacks)}
    return {key: state for key, state in states.items() if state is not None}


def set_states(callbacks: Sequence[object], states: State) -> None:
    """Hand a result of `get_states` back to the callbacks that it came from."""
    for key, callback in _keyed(callbacks):
        if key in states:
            callback.set_state(states[key])


def _keyed(callbacks: Sequence[object]) -> Iterator[tuple[str, Callback]]:
    """Each Callback under its class's name and its place among those of that class."""
    seen: Counter[str] = Counter()
    for callback in hooked(callbacks):
        name = display_name(callback)
        yield f"{name} {seen[name]}", callback
        seen[name] += 1
