"""The one loop that carries out jobs: a sweep's or a search's, on local processes or on a cluster."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Protocol

from tianshou_like.core.errors import check_count
from tianshou_like.core.interrupts import deferred_signals
from tianshou_like.experiments.jobs import Job, run_job
from tianshou_like.experiments.processes import LOG, Child, Failure, tell_parent, wait

__all__ = ["LocalWorkers", "Workers", "check_workers", "run_jobs"]


class Workers(Protocol):
    """Where jobs run. A job is known by its run directory."""

    @property
    def has_room(self) -> bool:
        """Whether another job may start."""

    @property
    def steps(self) -> dict[Path, int]:
        """The env steps so far of each job that has yet to end."""

    def start(self, job: Job, run_dir: Path) -> None:
        """Take a job on from wherever it stands."""

    def ended(self) -> Iterator[tuple[Path, Failure | None]]:
        """Wait briefly, and yield each job that has ended, with why it failed or None."""

    def interrupt(self) -> None:
        """Ask every job to end."""

    def close(self) -> None:
        """End every job now."""


def run_jobs(
    jobs: Iterable[tuple[Job, Path]],
    workers: Workers,
    *,
    on_ended: Callable[[Path, Failure | None], object],
    on_progress: Callable[[bool], object],
) -> None:
    """Run jobs in their order, and close `workers`. SIGINT and SIGTERM take effect once those have stopped.

    Args:
        jobs: Each with its run directory. The next is taken only when there is room for it.
        workers: Where they run.
        on_ended: Called with a job's directory and why it failed, or None. Not for a job that was stopped.
        on_progress: Called a few times a second, with whether the jobs are being stopped.
    """
    waiting = iter(jobs)
    with deferred_signals(active=True) as signals, closing(workers):
        while True:
            while workers.has_room and not signals and (entry := next(waiting, None)):
                workers.start(*entry)
            if signals:
                workers.interrupt()
            if not workers.steps:
                return
            for run_dir, failure in workers.ended():
                if failure is None or not signals:
                    on_ended(run_dir, failure)
            on_progress(bool(signals))


class LocalWorkers:
    """Runs each job in a process of its own. A job that is interrupted writes a checkpoint.

    Args:
        size: How many run at a time.
        keep_checkpoints: Whether a finished run keeps its checkpoint.
    """

    def __init__(self, size: int, *, keep_checkpoints: bool) -> None:
        self._size = size
        self._keep_checkpoints = keep_checkpoints
        self._children: dict[Path, Child] = {}

    @property
    def has_room(self) -> bool:
        return len(self._children) < self._size

    @property
    def steps(self) -> dict[Path, int]:
        return {run_dir: child.steps for run_dir, child in self._children.items()}

    def start(self, job: Job, run_dir: Path) -> None:
        call = functools.partial(
            run_job, job, run_dir, keep_checkpoint=self._keep_checkpoints, tell=tell_parent
        )
        self._children[run_dir] = Child(call, run_dir / LOG)

    def ended(self) -> Iterator[tuple[Path, Failure | None]]:
        wait(self._children.values())
        for run_dir, child in list(self._children.items()):
            if child.ended:
                del self._children[run_dir]
                yield run_dir, child.failure

    def interrupt(self) -> None:
        for child in self._children.values():
            child.interrupt()

    def kill(self, run_dir: Path) -> None:
        """End one job now, unless it has ended. `ended` will not yield it."""
        if run_dir in self._children:
            self._children.pop(run_dir).kill()

    def close(self) -> None:
        for run_dir in list(self._children):
            self.kill(run_dir)


def check_workers(workers: int | None) -> int:
    """How many jobs run at a time: `workers`, or one for each core that this process may use."""
    if workers is not None:
        return check_count("workers", workers)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
