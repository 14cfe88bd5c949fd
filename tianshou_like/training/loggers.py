"""Where the rows of the logs go besides the CSV files: a user's loggers, and TensorBoard."""

import copy
import inspect
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tianshou_like.core.errors import UsageError, require
from tianshou_like.core.files import blaming, naming
from tianshou_like.training.logs import CsvLog

__all__ = ["EVENT_FILES", "EventFile", "Logger", "check_loggers", "logging_to", "tagged"]

EVENT_FILES = "events.out.tfevents.*.tianshou_like"


class Logger(Protocol):
    """Receives a run's rows as they are made. A subclass need only define `log`.

    In an offline run each `env_step` below is a count of updates. Its settings then hold "clock": "update",
    and each row has that count as "train/update" or "eval/update" too.
    """

    def set_run(self, settings: Mapping[str, Any], run_dir: Path | None) -> None:
        """Called before each `start`.

        Args:
            settings: Every setting of the run in one table, as JSON holds it.
            run_dir: The run's directory, which exists; or None.
        """
        return None

    def start(self, env_step: int) -> None:
        """Called as `Trainer.run` begins.

        Args:
            env_step: Where the run stands. Rows that an earlier attempt logged beyond it will come again.
        """
        return None

    def log(self, env_step: int, values: Mapping[str, float]) -> None:
        """Take one row.

        Args:
            env_step: The env steps of training so far. A training row and an evaluation may share it.
            values: A row of progress.csv with "train/" before each name, or one of eval.csv with "eval/".
        """

    def close(self) -> None:
        """Called as `Trainer.run` ends, however it ends."""
        return None


def check_loggers(loggers: Any) -> list[Logger]:
    """`loggers` as a list, if each is a Logger."""
    if isinstance(loggers, str) or not isinstance(loggers, Sequence):
        raise UsageError(f"loggers must be a list of Logger objects, got {loggers!r:.80}")
    for logger in loggers:
        methods = [getattr(logger, name, None) for name in ("start", "log", "close")]
        if isinstance(logger, type) or not all(map(callable, methods)):
            raise UsageError(
                f"a logger is an object with start, log and close, such as one of a subclass of tl.Logger; "
                f"got {logger!r:.80}"
            )
    return list(loggers)


@contextmanager
def logging_to(
    loggers: Sequence[Logger], settings: Mapping[str, Any], run_dir: Path | None, env_step: int
) -> Iterator[None]:
    """Start each logger, and afterwards close those that started."""
    with ExitStack() as stack:
        for logger in loggers:
            if _has_set_run(logger):
                logger.set_run(copy.deepcopy(settings), run_dir)
            logger.start(env_step)
            stack.callback(logger.close)
        yield


def _has_set_run(logger: object) -> bool:
    """The hook is optional, and a logger may use its name for something else."""
    try:
        inspect.signature(logger.set_run).bind({}, None)  # type: ignore[attr-defined]
    except (AttributeError, TypeError):
        return False
    return True


def tagged(kind: str, row: Mapping[str, Any]) -> dict[str, float]:
    """A row of a CSV log as a logger receives it."""
    numbers = {name: value for name, value in row.items() if not isinstance(value, str | None)}
    return {f"{kind}/{name}": float(value) for name, value in numbers.items() if name != "env_step"}


class EventFile:
    """The CSV logs as TensorBoard reads them.

    Each `run` writes the file anew from those logs, so after any crash it holds exactly their rows.

    Args:
        folder: The run directory.
    """

    def __init__(self, folder: Path) -> None:
        require("tensorboard", "tensorboard")
        self._folder = folder

    def rewrite(self, progress: CsvLog, evaluations: CsvLog) -> None:
        """Empty the folder's event files, and begin one that holds the rows of these logs."""
        for path in self._folder.glob(EVENT_FILES):
            path.write_bytes(b"")  # a running TensorBoard would wait for ever on a file that has gone
        # Under a later name, which a running TensorBoard reads from its start.
        self._path = self._folder / EVENT_FILES.replace("*", str(time.time_ns()))
        with blaming(self._folder):
            rows = progress.rows()
            clock = progress.key
            timed = [row for row in rows if isinstance(row["wall_time"], int | float)]
            steps, times = ([0.0, *(row[key] for row in timed)] for key in (clock, "wall_time"))
            origin = time.time() - times[-1]
            # A second START makes TensorBoard drop what it read before.
            events = [
                {"wall_time": origin, "file_version": "brain.Event:2"},
                {"wall_time": origin, "session_log": {"status": "START"}},
            ]
            for kind, table in (("train", rows), ("eval", evaluations.rows())):
                moments = origin + np.interp([row[clock] for row in table], steps, times)
                events += [_event(row[clock], tagged(kind, row), t) for row, t in zip(table, moments)]
        self._append(events)

    def log(self, env_step: int, values: Mapping[str, float]) -> None:
        """Add a row, as `Logger.log` does."""
        self._append([_event(env_step, values, time.time())])

    def _append(self, events: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with naming(self._path), self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(Event(**event).SerializeToString())


def _event(env_step: int, values: Mapping[str, float], wall_time: float) -> dict[str, Any]:
    scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
    return {"step": env_step, "wall_time": wall_time, "summary": {"value": scalars}}
