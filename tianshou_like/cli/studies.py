"""The verbs that work from files: `train --config`, `sweep` and `report`."""

import shlex
import sys
from collections.abc import Callable
from typing import Any

from tianshou_like.cli import verbs
from tianshou_like.core.errors import UsageError
from tianshou_like.experiments.text import count


def train(config: str | None, settings: dict[str, Any], **arguments: Any) -> None:
    """Train with what the command line says, and for the rest with what the config file says."""
    saved: dict[str, Any] = {}
    if config is not None:
        from tianshou_like.experiments.config import read_config

        saved = read_config(config, arguments.get("algorithm"))
    # An argument that was left out is None, but for the seed: there None asks for a fresh one.
    given = {name: value for name, value in arguments.items() if value is not None or name == "seed"}
    merged: dict[str, Any] = {"total_steps": None, "seed": 0, "run_dir": None} | saved | given | settings
    is_offline = merged.get("dataset") is not None
    for name in ("algorithm", "env"):
        if name == "env" and is_offline and merged.setdefault(name, None) is None:
            continue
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
    from tianshou_like.experiments.sweep import sweep

    if dry_run:
        _list_runs(file, out, remote=scheduler is not None)
        return 0
    try:
        result = sweep(
            file,
            out=out,
            workers=workers,
            scheduler=scheduler,
            delete_checkpoints=delete_checkpoints,
            progress=progress,
        )
    except (KeyboardInterrupt, SystemExit):
        print("stopped; run the same command to carry on", file=sys.stderr)
        raise
    print(result)
    print(f"plot them with: tianshou-like report {shlex.quote(str(result.folder))}")
    return 1 if result.failures else 0


def _list_runs(file: str, out: str | None, *, remote: bool) -> None:
    from tianshou_like.experiments.jobs import is_finished
    from tianshou_like.experiments.sweep import budgets, plan_sweep, validate

    jobs, folder = plan_sweep(file, out)
    validate(jobs, folder, remote=remote)
    finished = [is_finished(folder / job.folder) for job in jobs]
    for job, is_done, steps in zip(jobs, finished, budgets(jobs)):
        print(f"{'finished' if is_done else 'to do':10}{job}, {steps:,} {job.unit.noun}s")
    print(f"{count(len(jobs), 'run')}, of which {sum(finished)} finished")


def report(folders: list[str], out: str, x: str, kind: str) -> None:
    """Write a report on the runs in `folders`, and print its tables."""
    from tianshou_like.experiments.report import output

    result = output.report(folders, out=out, x=x, format=kind)
    print(result)
    print(f"figures and tables: {result.page}")


VERBS: dict[str, Callable[..., int | None]] = {"train": train, "sweep": sweep, "report": report}
