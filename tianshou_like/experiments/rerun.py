"""`rerun`, which trains a run again from its directory."""

import sys
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.core.hdf5 import from_outline
from tianshou_like.experiments.recipe import read_recipe
from tianshou_like.experiments.runs import resume
from tianshou_like.training import Callback, Trainer, TrainResult
from tianshou_like.training.callbacks import as_list
from tianshou_like.training.provenance import library_commit
from tianshou_like.training.rundir import Record, RunDir, as_json, versions
from tianshou_like.training.trust import check_trust, code_named, recipe_code

__all__ = ["rerun"]


def rerun(
    run: PathLike, run_dir: PathLike | None = None, *, trust: bool = False, **given: Any
) -> TrainResult:
    """Train a run of `train` again from its start. It first says on standard error what differs by now.

    Settings that were changed on resuming the run change at the same steps.

    Args:
        run: The run's directory, of which only settings.json is needed. It stays as it is.
        run_dir: Where the new run goes; None for runs/rerun- and the name of `run`.
        trust: Import and call what the run names, though you did not make it. Once is enough.
        **given: As for `resume`: objects that no path can name, a `dataset` that has moved, or a `device`.
    """
    old = RunDir(run)
    new = RunDir(Path("runs", f"rerun-{old.path.name}") if run_dir is None else run_dir)
    recipe = read_recipe(old)
    if recipe is None:
        raise UsageError(f"{run} was composed by hand, so only its own script can train it again")
    new.require_unused()
    record, budget = as_json(recipe.record), recipe.unit.budget
    with blaming(old.settings):
        stages = _undo_changes(record, recipe.unit.column, record[budget])
    code = recipe_code(record) + [name for _, changed in stages for name in code_named(changed)]
    check_trust(old.path, recipe.record, code, trust)

    new.write_settings(
        record | {"versions": versions(), "commit": library_commit(), "digests": {}}, signed=True
    )
    callbacks = as_list(given.pop("callbacks", ()))
    announcer = _Announcer(recipe.record, new)
    try:
        for until, changed in stages:
            settings: dict[str, Any] = changed | {budget: until} | given
            result = resume(new.path, callbacks=[*callbacks, announcer], **settings)
    finally:
        if not announcer.has_spoken:  # it never started
            new.settings.unlink()
    return result


def _undo_changes(record: Record, clock: str, total: int) -> list[tuple[int, dict[str, Any]]]:
    """Give `record` its first settings. Return the end of each stage, and the settings that it changes."""
    stages, settings = [], record["train"]["settings"]
    for change in reversed(record.pop("changes", [])):
        # Where its data lay, and which callbacks it was handed, are for this call to say.
        names = change["from"].keys() & settings.keys() - {"dataset", "callbacks", "loggers"}
        if change[clock] and names:
            stages.append((total, from_outline({name: change["to"][name] for name in names})))
            total = change[clock]
            for part in (settings, record["settings"]["policy"], record["settings"]["trainer"]):
                part |= {name: change["from"][name] for name in names & part.keys()}
    return [(total, {}), *reversed(stages)]


class _Announcer(Callback):
    """Says how the new run differs from `old`, once it has been built and before its first step."""

    is_recorded = False

    def __init__(self, old: Record, new: RunDir) -> None:
        self.has_spoken = False
        self._old = old
        self._new = new

    def on_start(self, trainer: Trainer) -> None:
        if self.has_spoken:
            return
        self.has_spoken = True
        was, now = (
            one["versions"] | {"commit": one.get("commit")} | one.get("digests", {})
            for one in (self._old, self._new.read_settings())
        )
        lines = [
            f"  {name}: was {was.get(name) or 'not recorded'}, is {now.get(name) or 'unknown'}"
            for name in was | now
            if was.get(name) != now.get(name)
        ]
        heading = (
            "these differ, so the results may too:" if lines else "no code or version is known to differ"
        )
        print(heading, *lines, sep="\n", file=sys.stderr)
