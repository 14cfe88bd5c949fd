"""Everything that a trainer writes to its run directory, and reads back to resume."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import h5py

from tianshou_like.core import hdf5
from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike
from tianshou_like.core.state import State, read_state, write_state
from tianshou_like.learning import files
from tianshou_like.training.loggers import EventFile, tagged
from tianshou_like.training.logs import EVAL_COLUMNS, PROGRESS_COLUMNS, CsvLog
from tianshou_like.training.rundir import RunDir, as_json, versions

if TYPE_CHECKING:
    from tianshou_like.training.trainer import Trainer

CHECKPOINT_VERSION = 1
# These may differ when a run is resumed: they say how it runs, or the checkpoint overrides them.
_FREE = {"policy.seed", "policy.device", "policy.backend", "trainer.checkpoint_every", "trainer.threads"}
_OF_THE_RUN = ("env", "env_kwargs", "max_episode_steps", "test_env", "seed")


class Recorder:
    """Keeps one trainer's run directory."""

    def __init__(self, trainer: "Trainer", path: PathLike, *, resume: bool, tensorboard: bool) -> None:
        self.dir, self._trainer = RunDir(path), trainer
        self._events = EventFile(self.dir.path) if tensorboard else None
        self.recipe: dict[str, Any] | None = None  # how `train` composed the run, if it did
        self._resume = resume
        self._record: dict[str, Any] = {}  # what settings.json holds, from the first `writing` on
        self._best: State | None = None
        self._stamp: object = None  # tells the checkpoint that this trainer knows from any other
        if not resume:
            self.dir.require_unused()

    @contextmanager
    def writing(self, total_steps: int) -> Iterator[None]:
        """Hold the directory for one call of `run`, and first bring the trainer and the files in step."""
        with self.dir.locked():
            if not self._record:
                self._record, self._stamp = self._begin(), self._checkpoint_stamp()
            elif self._stamp != self._checkpoint_stamp():
                raise UsageError(f"another run has written to {self.dir.path} since; resume from it instead")
            self._trainer._check_total(total_steps)
            self._record["total_steps"] = total_steps
            self.dir.write_settings(self._record)
            now = self._trainer.env_steps
            self.progress = CsvLog(self.dir.progress, PROGRESS_COLUMNS, keep_until=now)
            self.evaluations = CsvLog(self.dir.evaluations, EVAL_COLUMNS, keep_until=now)
            self.progress.start()
            self.evaluations.start()
            if self._events:
                self._events.rewrite(self.progress, self.evaluations)
            # The best policy may date from after the checkpoint, from steps that are now undone.
            if self._best:
                files.write(self._best, self.dir.best)
            else:
                self.dir.best.unlink(missing_ok=True)
            yield

    def append(self, kind: str, row: Mapping[str, float]) -> None:
        """Add a row to the log of "train" or of "eval"."""
        if self._trainer.collector.envs.masked and "masked" not in self._record:
            self._record["masked"] = True  # only a reset shows it, and an export needs to know
            self.dir.write_settings(self._record)
        (self.progress if kind == "train" else self.evaluations).append(row)
        if self._events:
            self._events.log(int(row["env_step"]), tagged(kind, row))

    def save_best(self) -> None:
        """Keep the policy as the best so far."""
        self._best = files.describe(self._trainer.policy)
        files.write(self._best, self.dir.best)

    def checkpoint(self) -> None:
        """Save all that the run consists of in one file, and then the policy in its own."""
        trainer = self._trainer
        policy = files.describe(trainer.policy)
        state = {
            "began_with": self._fixed(self._record),
            "trainer": trainer._get_state(),
            "policy": policy,
            "best": self._best,
            "collector": trainer.collector.get_state(),
        }
        self.progress.sync()  # so that no power cut leaves a checkpoint that is ahead of the logs
        self.evaluations.sync()
        with hdf5.create_file(self.dir.checkpoint, "checkpoint", CHECKPOINT_VERSION) as file:
            write_state(file, state)
            trainer.collector.buffer.write_to(file.create_group("buffer"))
        self._stamp = self._checkpoint_stamp()
        files.write(policy, self.dir.last)

    def _begin(self) -> dict[str, Any]:
        """The run's record of settings. For a run that exists, the trainer is restored too."""
        record = as_json({"versions": versions(), "settings": self._settings(), "train": self.recipe})
        if not (self._resume and self.dir.holds_run()):
            self.dir.require_unused()
            return record
        saved = self.dir.read_settings()
        _check_same(saved["settings"], record["settings"])
        changed = {
            name: was for name, was in saved["versions"].items() if record["versions"].get(name) != was
        }
        if changed:
            warnings.warn(
                f"this run began with other versions, so it may not repeat exactly: {changed}", stacklevel=2
            )
        if self.dir.checkpoint.exists():
            with hdf5.open_file(self.dir.checkpoint, "checkpoint", CHECKPOINT_VERSION) as file:
                self._restore(file, saved)
        elif self.dir.last.exists():
            raise UsageError(f"{self.dir.checkpoint} is missing, and starting again would overwrite the run")
        return saved

    def _restore(self, file: h5py.File, record: dict[str, Any]) -> None:
        trainer, policy, state = self._trainer, self._trainer.policy, read_state(file)
        _check_same(state["began_with"], self._fixed(record))  # edited since, or another run's checkpoint
        files.restore(policy, state["policy"])
        for name in policy.settings.keys() & state["policy"]["settings"].keys() & vars(policy).keys():
            value = state["policy"]["settings"][name]
            changed = as_json(value) != record["settings"]["policy"].get(name)  # by a callback
            if changed and value != files.CUSTOM and f"policy.{name}" not in _FREE:
                setattr(policy, name, value)
        trainer.collector.buffer.restore_from(hdf5.member(file, "buffer"))
        trainer.collector.set_state(state["collector"])
        trainer._set_state(state["trainer"])
        self._best = state["best"]

    @staticmethod
    def _fixed(record: dict[str, Any]) -> dict[str, Any]:
        """The settings in `record` that decide what the run computes."""
        recipe = record.get("train") or {}
        flat = recipe | recipe.get("settings", {})
        return record["settings"] | {"run": {name: flat[name] for name in _OF_THE_RUN if name in flat}}

    def _settings(self) -> dict[str, dict[str, Any]]:
        trainer, buffer = self._trainer, self._trainer.collector.buffer
        names = ("size", "num_envs", "cache_size", "prioritized", "alpha")
        return {
            "policy": {"class": type(trainer.policy).__name__, **trainer.policy.settings},
            "buffer": {name: getattr(buffer, name) for name in names},
            "trainer": {"collector": type(trainer.collector).__name__, **vars(trainer.plan)},
        }

    def _checkpoint_stamp(self) -> object:
        status = self.dir.checkpoint.stat() if self.dir.checkpoint.exists() else None
        return status and (status.st_ino, status.st_mtime_ns)


def _check_same(saved: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuse to resume under other settings. One that the run does not know of is newer than the run."""
    for part, settings in given.items():
        for name, value in settings.items():
            was = saved.get(part, {}).get(name, value)
            if was != value and f"{part}.{name}" not in _FREE:
                raise UsageError(
                    f"this run began with the {part}'s {name}={was!r}, and cannot go on with {value!r}"
                )
