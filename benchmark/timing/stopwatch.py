"""A callback that adds the time of training so far to each evaluation's row."""

import time
from typing import Any

import tianshou_like as tl


class Stopwatch(tl.Callback):
    """Counts the process's CPU time outside evaluations. On one thread and a free core, that is wall time."""

    def __init__(self) -> None:
        self._counted = 0.0
        self._since = time.process_time()

    def on_start(self, trainer: Any) -> None:
        self._since = time.process_time()

    def before_evaluation(self, trainer: Any) -> None:
        self._counted = self._seconds()

    def on_evaluation(self, trainer: Any, record: Any) -> None:
        trainer.record("train_seconds", self._counted)
        self._since = time.process_time()

    def get_state(self) -> dict[str, Any]:
        return {"seconds": self._seconds()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._counted = state["seconds"]

    def _seconds(self) -> float:
        return self._counted + time.process_time() - self._since
