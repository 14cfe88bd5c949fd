"""The verbs for many runs: `sweep`, `tune` and `report`."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tianshou_like as tl
from tianshou_like.studies.text import count


def sweep(file: str, *, dry_run: bool = False, **options: Any) -> int:
    """Run what is left of a sweep, and return 1 if a run failed."""
    if dry_run:
        _list_runs(file, options.get("out"), remote="scheduler" in options, same_code="same_code" in options)
        return 0
    with _advice_if_stopped():
        result = tl.sweep(file, **options)
    print(result)
    print(f"plot them with: tianshou-like report {shlex.quote(str(result.folder))}")
    return 1 if result.failures else 0


def _list_runs(file: str, out: str | None, **options: bool) -> None:
    from tianshou_like.studies.jobs import is_finished
    from tianshou_like.studies.sweep import plan_sweep, validate

    jobs, folder = plan_sweep(file, out)
    validate(jobs, folder, **options)
    finished = [is_finished(folder / job.folder) for job in jobs]
    for job, is_done in zip(jobs, finished):
        print(f"{'finished' if is_done else 'to do':10}{job}, {job.budget():,} {job.unit.noun}s")
    print(f"{count(len(jobs), 'run')}, of which {sum(finished)} finished")


def tune(settings: dict[str, Any], **options: Any) -> None:
    """Run what is left of a search, and print how its best settings did on fresh seeds."""
    with _advice_if_stopped():
        result = tl.tune(**(options | settings))
    print(result)
    print(f"train with them: tianshou-like train --config {shlex.quote(str(result.config))}")


def report(folders: list[str], **options: Any) -> None:
    """Write a report on the runs in `folders`, and print its tables."""
    result = tl.report(folders, **options)
    print(result)
    print(f"figures and tables: {result.page}")


@contextmanager
def _advice_if_stopped() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        print("stopped; run the same command to carry on", file=sys.stderr)
        raise
