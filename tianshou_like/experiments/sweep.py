"""Running a sweep's jobs on local processes, or on a cluster."""

import functools
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from tqdm import tqdm

from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.experiments.cluster import Cluster, check_address
from tianshou_like.experiments.jobs import RECORD, Job, check_jobs, is_finished, run_job
from tianshou_like.experiments.processes import LOG, Child, tell_parent, wait
from tianshou_like.experiments.text import count
from tianshou_like.training.process import deferred_signals

_Ends = Generator[tuple[Job, str | None], None, None]  # each job as it ends, with why it failed or None


def validate(jobs: Sequence[Job], folder: Path) -> None:
    """Refuse a sweep in which any job cannot start, or differs from the runs of its variant in `folder`."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; a sweep needs a directory")
    # Building envs and policies can start threads or CUDA, after which this process could not fork safely.
    child = Child(functools.partial(check_jobs, jobs, folder), Path(os.devnull))
    with deferred_signals(active=True) as signals:
        try:
            while not (child.ended or signals):
                wait([child])
        finally:
            child.kill()
    if child.error is not None:
        raise UsageError(f"nothing was run: {child.error}")


def warn_of_other_runs(jobs: Sequence[Job], folder: Path) -> None:
    """Say so if `folder` holds runs that are not among `jobs`, as a report on it would show them."""
    found = {path.parent for path in folder.glob(f"*/*/*/{RECORD}")}
    others = found - {folder / job.folder for job in jobs}
    if others:
        warnings.warn(
            f"{folder} also holds {count(len(others), 'run')} that this sweep does not ask for, such as "
            f"{min(others)}; a report on the folder includes them",
            stacklevel=2,
        )


def run_sweep(
    jobs: Sequence[Job],
    folder: Path,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    keep_checkpoints: bool = True,
    progress: bool = True,
    on_finished: Callable[[Job, Path], object] | None = None,
) -> list[tuple[Job, str]]:
    """Validate `jobs`, run in order those that have not finished, and return the failed ones with reasons.

    SIGINT and SIGTERM take effect once the running jobs have written their checkpoints. On a cluster
    they drop the running jobs.

    Args:
        jobs: The runs.
        folder: The directory that holds their directories.
        workers: How many run at a time, each in a process of its own; None for one a core.
        scheduler: The address of a Dask scheduler, whose workers then run the jobs in place of this machine.
        keep_checkpoints: Whether a finished run keeps its checkpoint.
        progress: Show one progress bar for all runs.
        on_finished: Called here with each finished job and its directory, also if it finished earlier.
    """
    if scheduler is not None and workers is not None:
        raise UsageError(
            "workers counts processes on this machine; with a scheduler, start Dask workers instead"
        )
    address = None if scheduler is None else check_address(scheduler)
    workers = count_cores() if workers is None else check_count("workers", workers)
    validate(jobs, folder)

    def finish(job: Job) -> None:
        run_job(job, folder / job.folder, keep_checkpoint=keep_checkpoints)  # at most deletes the checkpoint
        if on_finished:
            on_finished(job, folder / job.folder)

    waiting: deque[Job] = deque()
    for job in jobs:
        (finish if is_finished(folder / job.folder) else waiting.append)(job)
    failures: list[tuple[Job, str]] = []
    if not waiting:
        return failures
    with deferred_signals(active=True) as signals, ExitStack() as stack:
        # Before the bar, which would stand in the way of what connecting has to say.
        cluster = None if address is None else Cluster(address, folder, keep_checkpoints=keep_checkpoints)
        if cluster:
            stack.callback(cluster.close)
            cluster.submit(waiting)
        display = stack.enter_context(_Display(waiting, shown=progress))
        if cluster:
            ends = _run_there(cluster, signals, display)
        else:
            ends = _run_here(waiting, folder, workers, keep_checkpoints, signals, display)
        for job, error in stack.enter_context(closing(ends)):
            run_dir = folder / job.folder
            display.ended(job, failed=error is not None)
            if error is None:
                finish(job)
            else:
                failures.append(
                    (job, f"{error} (see {run_dir / LOG})" if (run_dir / LOG).exists() else error)
                )
                display.write(f"failed: {job}: {failures[-1][1]}", file=sys.stderr)
    return failures


def _run_here(
    waiting: deque[Job],
    folder: Path,
    workers: int,
    keep_checkpoints: bool,
    signals: list[int],
    display: "_Display",
) -> _Ends:
    running: dict[Child, Job] = {}
    try:
        while running or (waiting and not signals):
            while waiting and len(running) < workers and not signals:
                job = waiting.popleft()
                run_dir = folder / job.folder
                call = functools.partial(
                    run_job, job, run_dir, keep_checkpoint=keep_checkpoints, tell=tell_parent
                )
                running[Child(call, run_dir / LOG)] = job
            wait(running)
            for child, job in list(running.items()):
                if child.ended:
                    del running[child]
                    if child.error is None or not signals:
                        yield job, child.error
                elif signals:
                    child.interrupt()
            display.show([child.steps for child in running], stopping=bool(signals))
    finally:
        for child in running:
            child.kill()


def _run_there(cluster: Cluster, signals: list[int], display: "_Display") -> _Ends:
    while cluster.busy and not signals:
        yield from cluster.ended()
        display.show(cluster.steps, stopping=False)


class _Display(tqdm):
    """One bar over the env steps of all the runs that were left to do."""

    # Children are forked from this process, so it has no background thread and shares no lock with them.
    monitor_interval, _lock = 0, threading.RLock()

    def __init__(self, jobs: Sequence[Job], *, shown: bool) -> None:
        self._steps = {job.folder: job.resolved()["total_steps"] for job in jobs}
        self._behind = self._finished = self._failed = 0
        super().__init__(
            total=sum(self._steps.values()),
            unit="step",
            unit_scale=True,
            disable=not shown,
            mininterval=0.25 if os.isatty(2) else 30.0,
            miniters=0,
        )

    def ended(self, job: Job, *, failed: bool) -> None:
        self._behind += self._steps[job.folder]
        self._finished += not failed
        self._failed += failed

    def show(self, running: list[int], *, stopping: bool) -> None:
        state = f"{self._finished}/{len(self._steps)} runs finished, {self._failed} failed"
        self.set_postfix_str("writing checkpoints" if stopping else state, refresh=False)
        self.update(max(self._behind + sum(running) - self.n, 0))


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
