"""`sweep`: a grid of runs, on local processes or on a cluster."""

import functools
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tianshou_like.core.digests import code_digest
from tianshou_like.core.errors import UsageError, check_flag
from tianshou_like.core.files import PathLike
from tianshou_like.core.interrupts import deferred_signals
from tianshou_like.studies.cluster import Cluster, check_address
from tianshou_like.studies.grid import read_sweep
from tianshou_like.studies.identity import Identity, digests_of
from tianshou_like.studies.jobs import RECORD, Job, check_runs, check_trusted, is_finished, run_job
from tianshou_like.studies.launcher import LOG, Child, Failure, LocalWorkers, check_workers
from tianshou_like.studies.text import check_path, count

__all__ = ["SweepResult", "sweep"]


@dataclass(frozen=True)
class SweepResult:
    """What became of a sweep's runs.

    Args:
        folder: The sweep's directory, for `report`.
        runs: The directories of the runs that have finished, in the sweep's order.
        skipped: Those of them that had finished before this call.
        failures: For the directory of each run that failed, its name and the reason.
    """

    folder: Path
    runs: tuple[Path, ...]
    skipped: tuple[Path, ...]
    failures: Mapping[Path, str]

    def __str__(self) -> str:
        total = count(len(self.runs) + len(self.failures), "run")
        finished = len(self.runs) - len(self.skipped)
        summary = f"{total}: {finished} finished, {len(self.skipped)} skipped, {len(self.failures)} failed"
        return "\n  ".join([summary, *self.failures.values()])


def sweep(
    config: PathLike | Mapping[str, Any],
    *,
    out: PathLike | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    delete_checkpoints: bool = False,
    same_code: bool = False,
    trust: bool = False,
    progress: bool = True,
) -> SweepResult:
    """Run a grid of algorithms, envs, seeds and settings. Call it again to carry on.

    If any run could not start, none does. One that fails later is listed in the result, and the rest go on.

    Args:
        config: A sweep file, or a dict with the same keys. In a dict, a class or a function that can be
            imported stands for its import path.
        out: The folder for the runs; None for runs/ and the file's name, or runs/sweep for a dict.
        workers: How many runs go at a time, each in a process of its own; None for one a core.
        scheduler: The address of a Dask scheduler, whose workers then run the jobs in place of this machine.
        delete_checkpoints: Delete a run's checkpoint once it has finished.
        same_code: Go on though your own code has changed since the earlier runs, as that changes no result.
        trust: Resume unfinished runs that name code, though you did not make them. Once is enough.
        progress: Show one progress bar for all runs.
    """
    keep = not check_flag("delete_checkpoints", delete_checkpoints)
    progress = check_flag("progress", progress)
    jobs, folder = plan_sweep(config, out)
    check_trusted(folder, trust)
    run_dirs = [folder / job.folder for job in jobs]
    skipped = tuple(filter(is_finished, run_dirs))
    options: dict[str, Any] = {
        "keep_checkpoints": keep,
        "same_code": check_flag("same_code", same_code),
        "progress": progress,
    }
    failed = run_sweep(jobs, folder, workers=workers, scheduler=scheduler, **options)
    failures = {folder / job.folder: f"{job}: {reason}" for job, reason in failed}
    return SweepResult(folder, tuple(path for path in run_dirs if path not in failures), skipped, failures)


def plan_sweep(config: PathLike | Mapping[str, Any], out: PathLike | None) -> tuple[list[Job], Path]:
    """The jobs and the folder for these arguments of `sweep`."""
    jobs = read_sweep(config)
    name = "sweep" if isinstance(config, Mapping) else Path(config).stem
    folder = Path("runs", name) if out is None else check_path("out", out)
    found = {path.parent for path in folder.glob(f"*/*/*/{RECORD}")}
    if others := found - {folder / job.folder for job in jobs}:
        warnings.warn(
            f"{folder} also holds {count(len(others), 'run')} that this sweep does not ask for, such as "
            f"{min(others)}; a report on the folder includes them",
            stacklevel=3,
        )
    return jobs, folder


def identify_variants(jobs: Sequence[Job], *, remote: bool = False) -> dict[Path, Identity]:
    """The identity of each variant among `jobs`, by its folder. Raise if any could not start."""
    variants = {job.folder.parent: job for job in jobs}  # their seeds differ in nothing else
    for job in variants.values():
        code_digest([job.algorithm, job.env, job.settings])  # notes the source of what this process imported
    # In another process, as envs and policies may start threads or a GPU, or never release what they hold.
    identify = functools.partial(_identify, variants, remote)
    with Child(identify, Path(os.devnull)) as child, deferred_signals(active=True) as signals:
        child.wait_while(lambda: not signals)
    if child.failure is not None:
        raise UsageError(f"nothing was run: {child.failure.reason}")
    return dict(child.result)


def _identify(variants: Mapping[Path, Job], remote: bool, tell: object) -> dict[Path, Identity]:
    identities = {}
    for path, job in variants.items():
        try:
            identities[path] = job.identify(remote=remote)
        except UsageError as error:
            raise UsageError(f"{job.title}: {error}") from None
    return identities


def validate(
    jobs: Sequence[Job], folder: Path, *, remote: bool = False, same_code: bool = False
) -> list[Job]:
    """`jobs` with their digests. Raise if any cannot start, or differs from its seeds in `folder`."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; a sweep needs a directory")
    identities = identify_variants(jobs, remote=remote)
    for path, job in {job.folder.parent: job for job in jobs}.items():
        check_runs(job, identities[path], folder, same_code=same_code)
    return [replace(job, digests=digests_of(identities[job.folder.parent])) for job in jobs]


def run_sweep(
    jobs: Sequence[Job],
    folder: Path,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    keep_checkpoints: bool = True,
    same_code: bool = False,
    progress: bool = True,
    on_finished: Callable[[Job, Path], object] | None = None,
) -> list[tuple[Job, str]]:
    """Validate `jobs`, run in order those that have not finished, and return the failed ones with reasons.

    The keywords are those of `sweep`. `on_finished` is called with each finished job and its directory, also
    if it finished earlier.
    """
    if scheduler is not None and workers is not None:
        raise UsageError(
            "workers counts processes on this machine; with a scheduler, start Dask workers instead"
        )
    address = None if scheduler is None else check_address(scheduler)
    size = check_workers(workers)
    if jobs:
        jobs = validate(jobs, folder, remote=address is not None, same_code=same_code)

    def finish(job: Job) -> None:
        run_job(job, folder / job.folder, keep_checkpoint=keep_checkpoints)  # at most deletes the checkpoint
        if on_finished:
            on_finished(job, folder / job.folder)

    waiting: dict[Path, Job] = {}
    for job in jobs:
        if is_finished(folder / job.folder):
            finish(job)
        else:
            waiting[folder / job.folder] = job
    failures: list[tuple[Job, str]] = []
    if not waiting:
        return failures

    def on_ended(run_dir: Path, failure: Failure | None) -> None:
        display.ended(run_dir, failed=failure is not None)
        if failure is None:
            finish(waiting[run_dir])
            return
        reason = failure.reason + (f" (see {run_dir / LOG})" if (run_dir / LOG).exists() else "")
        failures.append((waiting[run_dir], reason))
        display.write(f"failed: {waiting[run_dir]}: {reason}", file=sys.stderr)

    steps = {run_dir: job.budget() for run_dir, job in waiting.items()}
    # Connect before the bar appears, as connecting may print a warning.
    pool = LocalWorkers(size, keep_checkpoints) if address is None else Cluster(address, keep_checkpoints)
    unit = " or ".join(sorted({job.unit.short for job in waiting.values()}))
    with _Display(steps, unit=unit, shown=progress) as display:
        run_jobs(
            ((job, run_dir) for run_dir, job in waiting.items()),
            pool,
            on_ended=on_ended,
            on_progress=lambda stopping: display.show(sum(pool.steps.values()), stopping=stopping),
        )
    return failures


def run_jobs(
    jobs: Iterable[tuple[Job, Path]],
    workers: LocalWorkers | Cluster,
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
                job, run_dir = entry
                workers.start(pickle.dumps(job), run_dir)
            if signals:
                workers.interrupt()
            if not workers.steps:
                return
            for run_dir, failure in workers.ended():
                if failure is None or not signals:
                    on_ended(run_dir, failure)
            on_progress(bool(signals))


class _Display(tqdm):
    """One bar over the budgets of all the runs that were left to do."""

    # Children are forked from this process, so it has no background thread and shares no lock with them.
    monitor_interval = 0
    _lock = threading.RLock()

    def __init__(self, steps: Mapping[Path, int], *, unit: str, shown: bool) -> None:
        self._steps = steps
        self._ended_steps = self._finished = self._failed = 0
        super().__init__(
            total=sum(steps.values()),
            unit=unit,
            unit_scale=True,
            disable=not shown,
            mininterval=0.25 if os.isatty(2) else 30.0,
            miniters=0,
        )

    def ended(self, run_dir: Path, *, failed: bool) -> None:
        self._ended_steps += self._steps[run_dir]
        self._finished += not failed
        self._failed += failed

    def show(self, running_steps: int, *, stopping: bool) -> None:
        state = f"{self._finished}/{len(self._steps)} runs finished, {self._failed} failed"
        self.set_postfix_str("writing checkpoints" if stopping else state, refresh=False)
        self.update(max(self._ended_steps + running_steps - self.n, 0))
