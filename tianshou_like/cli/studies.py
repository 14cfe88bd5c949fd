"""The verbs that work from files: `train --config`, `sweep` and `report`."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tianshou_like.cli import verbs
from tianshou_like.core.errors import UsageError
from tianshou_like.experiments.text import count


def train(config: str | None, settings: dict[str, Any], **arguments: Any) -> None:
    """Train with what the command line says, and for the rest with what the config file says."""
    saved: dict[str, Any] = {}
    if config is not None:
        from tianshou_like.experiments.config import read_config

        saved = read_config(config)
    # An argument that was left out is None, but for the seed: there None asks for a fresh one.
    given = {name: value for name, value in arguments.items() if value is not None or name == "seed"}
    merged: dict[str, Any] = {"total_steps": None, "seed": 0, "run_dir": None} | saved | given | settings
    for name in ("algorithm", "env"):
        if not isinstance(merged.get(name), str):
            where = "or --config FILE" if config is None else f'or add {name} = "..." to {config}'
            raise UsageError(f"no {name} is given; run tianshou-like train ALGORITHM ENV, {where}")
    own = {name: merged.pop(name) for name in ("algorithm", "env", "total_steps", "seed", "run_dir")}
    verbs.train(**own, settings=merged)


def sweep(
    file: str,
    out: str | None,
    workers: int | None,
    scheduler: str | None,
    delete_checkpoints: bool,
    dry_run: bool,
    progress: bool,
) -> int:
    """Run what is left of a sweep, and return 1 if a run failed."""
    from tianshou_like.experiments.config import read_sweep
    from tianshou_like.experiments.jobs import is_finished
    from tianshou_like.experiments.sweep import run_sweep, validate, warn_of_other_runs

    jobs = read_sweep(file)
    folder = Path("runs", Path(file).stem) if out is None else Path(out).expanduser()
    verbs.allow_local_imports()
    warn_of_other_runs(jobs, folder)
    earlier = [is_finished(folder / job.folder) for job in jobs]
    if dry_run:
        validate(jobs, folder)
        for job, finished in zip(jobs, earlier):
            print(
                f"{'finished' if finished else 'to do':10}{job}, {job.resolved()['total_steps']:,} env steps"
            )
        print(f"{count(len(jobs), 'run')}, of which {sum(earlier)} finished")
        return 0
    try:
        failures = run_sweep(
            jobs,
            folder,
            workers=workers,
            scheduler=scheduler,
            keep_checkpoints=not delete_checkpoints,
            progress=progress,
        )
    except (KeyboardInterrupt, SystemExit):
        print("stopped; run the same command to carry on", file=sys.stderr)
        raise
    now = len(jobs) - sum(earlier) - len(failures)
    print(f"{count(len(jobs), 'run')}: {now} finished, {sum(earlier)} skipped, {len(failures)} failed")
    for job, reason in failures:
        print(f"  {job}: {reason}")
    print(f"plot them with: tianshou-like report {shlex.quote(str(folder))}")
    return 1 if failures else 0


def report(folders: list[str], out: str, x: str, kind: str) -> None:
    """Write a report on the runs in `folders`, and print its tables."""
    from tianshou_like.experiments.report.output import PAGE, write_report

    folder = Path(out).expanduser()
    print(write_report([Path(name).expanduser() for name in folders], folder, x=x, kind=kind))
    print(f"figures and tables: {folder / PAGE}")


VERBS: dict[str, Callable[..., int | None]] = {"train": train, "sweep": sweep, "report": report}
