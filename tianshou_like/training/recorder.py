"""Everything that a trainer writes to its run directory, and reads back to resume."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import h5py

from tianshou_like.core import hdf5
from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.core.state import State, read_state, write_state
from tianshou_like.learning import files
from tianshou_like.policy import Policy
from tianshou_like.training import history
from tianshou_like.training.history import Record
from tianshou_like.training.loggers import EventFile, tagged
from tianshou_like.training.logs import CsvLog, eval_columns, progress_columns
from tianshou_like.training.rundir import RunDir, as_json
from tianshou_like.training.sources import Source, update_ratio
from tianshou_like.training.state import TrainerState

CHECKPOINT_VERSION = 1


class Restored(NamedTuple):
    """The trainer's share of a checkpoint.

    Args:
        state: Where it stood.
        assigned: The trainer's settings that had been assigned since the run began.
    """

    state: TrainerState
    assigned: dict[str, Any]


class Recorder:
    """Keeps one trainer's run directory. Its methods are called while the directory is locked.

    Args:
        path: The directory.
        resume: Carry on from what it holds, if anything, instead of refusing it.
        tensorboard: Also write the logs as TensorBoard events.
    """

    def __init__(self, path: PathLike, *, resume: bool, tensorboard: bool) -> None:
        self.dir = RunDir(path)
        self._events = EventFile(self.dir.path) if tensorboard else None
        self._resume = resume
        self._record: Record = {}
        self._best: State | None = None
        self._stamp: object = None  # tells the checkpoint that this trainer knows from any other
        if not resume:
            self.dir.require_unused()

    def open(
        self, record: Record, policy: Policy, source: Source, may_change: Collection[str]
    ) -> Restored | None:
        """Take up the directory for a call of `run`, and restore the parts if that resumes a run.

        Nothing is written yet.

        Args:
            record: That of a run that began with the trainer's parts as they are.
            policy: The trainer's.
            source: The trainer's.
            may_change: The settings in which `record` may differ from that of the run that is resumed.
        """
        restored = None
        if self._record:
            if self._stamp != self._checkpoint_stamp():
                raise UsageError(f"another run has written to {self.dir.path} since; resume from it instead")
        elif self._resume and self.dir.holds_run():
            restored = self._take_over(record, policy, source, may_change)
        else:
            self.dir.require_unused()
            self._record = record
        self._record |= {kind: record[kind] for kind in ("callbacks", "loggers", "dataset") if kind in record}
        self._stamp = self._checkpoint_stamp()
        return restored

    def start(self, state: TrainerState, total: int) -> None:
        """Bring the files in step with `state`. What was written after it, before a kill, is undone."""
        self._logs = {
            "train": CsvLog(self.dir.progress, progress_columns(state.unit), keep_until=state.logged_step),
            "eval": CsvLog(self.dir.evaluations, eval_columns(state.unit), keep_until=state.evaluated_step),
        }
        self._record[state.unit.budget] = total
        self.dir.write_settings(self._record)
        for log in self._logs.values():
            log.start()
        if self._events:
            self._events.rewrite(self._logs["train"], self._logs["eval"])
        if self._best:
            files.write(self._best, self.dir.best)
        else:
            self.dir.best.unlink(missing_ok=True)
        for clock, path in self.dir.snapshots().items():
            if clock > state.clock:
                path.unlink()

    def note_masks(self) -> None:
        """Record that the envs give action masks. Only a reset shows it, and an export needs to know."""
        if "masked" not in self._record:
            self._record["masked"] = True
            self.dir.write_settings(self._record)

    def log(self, kind: str, clock: int, row: Mapping[str, float], *, amend: bool = False) -> None:
        """Add a row to the log of "train" or of "eval", or with `amend` add values to its last row."""
        if amend:
            self._logs[kind].amend(row)
        else:
            self._logs[kind].append(row)
        if self._events:
            self._events.log(clock, tagged(kind, row))

    def save_best(self, policy: Policy) -> None:
        """Keep `policy` as the best so far."""
        self._best = files.describe(policy)
        files.write(self._best, self.dir.best)

    def save_snapshot(self, policy: Policy, clock: int) -> None:
        """Keep `policy` as it is at this point of the run's clock."""
        files.write(files.describe(policy), self.dir.snapshot(clock))

    def checkpoint(
        self, policy: Policy, source: Source, settings: dict[str, Any], state: TrainerState
    ) -> None:
        """Save all that the run consists of in one file, and then the policy in its own."""
        described = files.describe(policy)
        saved = {
            "began_with": history.decisive_settings(self._record),
            "n_change": len(self._record.get("changes", ())),
            "plan": settings,
            "trainer": state.to_saved(),
            "policy": described,
            "best": self._best,
            **source.get_state(),
        }
        for log in self._logs.values():
            log.sync()  # so that no power cut leaves a checkpoint that is ahead of the logs
        with hdf5.create_file(self.dir.checkpoint, "checkpoint", CHECKPOINT_VERSION) as file:
            write_state(file, saved)
            source.write_steps(file)
        self._stamp = self._checkpoint_stamp()
        files.write(described, self.dir.last)

    def _take_over(
        self, record: Record, policy: Policy, source: Source, may_change: Collection[str]
    ) -> Restored | None:
        saved = self.dir.read_settings()
        history.check_same(saved["settings"], record["settings"], apart_from=may_change)
        restored = None
        if self.dir.checkpoint.exists():
            with hdf5.open_file(self.dir.checkpoint, "checkpoint", CHECKPOINT_VERSION) as file:
                state = read_state(file)
                history.check_same_dataset(state, record)
                restored = self._restore(file, state, saved, policy, source, may_change)
        elif self.dir.last.exists():
            raise UsageError(f"{self.dir.checkpoint} is missing, and starting again would overwrite the run")
        else:
            with blaming(self.dir.settings):
                history.check_same_dataset(saved, record)
        history.warn_of_differences(saved, record)
        with blaming(self.dir.settings):
            clock = restored.state.clock if restored else 0
            self._record = history.revised(saved, record, may_change, clock)
        return restored

    def _restore(
        self,
        file: h5py.File,
        saved: State,
        record: Record,
        policy: Policy,
        source: Source,
        may_change: Collection[str],
    ) -> Restored:
        began_with = saved["began_with"]
        newer = history.changed_names(record, since=saved.get("n_change", 0))
        # Any other difference means that settings.json was edited, or that the checkpoint is another run's.
        history.check_same(began_with, history.decisive_settings(record), apart_from=newer)

        def assigned(part: str, values: dict[str, Any]) -> dict[str, Any]:
            """Those of `values` that a callback had set, and that no resume has set since."""
            names = (values.keys() & began_with[part].keys()) - {*newer, *may_change, *history.FREE[part]}
            return {name: values[name] for name in names if as_json(values[name]) != began_with[part][name]}

        wanted = policy.settings | assigned("policy", saved["policy"]["settings"])
        files.restore(policy, saved["policy"])
        for name, value in policy.settings.items():
            is_ours = name not in history.FREE["policy"] and wanted[name] != files.CUSTOM
            if is_ours and as_json(value) != as_json(wanted[name]):
                setattr(policy, name, wanted[name])
        source.restore(file, saved)
        self._best = saved["best"]

        plan = saved.get("plan", began_with["trainer"])
        remainder_unit = update_ratio(plan["update_per_step"])[1]
        state = TrainerState.from_saved(saved["trainer"], source.unit, remainder_unit)
        if "torch_rng" in saved["trainer"]:  # in older checkpoints; the policy's state holds it now
            policy.generators.set_state(saved["trainer"]["torch_rng"])
        return Restored(state, assigned("trainer", plan))

    def _checkpoint_stamp(self) -> object:
        status = self.dir.checkpoint.stat() if self.dir.checkpoint.exists() else None
        return status and (status.st_ino, status.st_mtime_ns)
