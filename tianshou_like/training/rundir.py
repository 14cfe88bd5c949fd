"""A run directory: its files, its lock, its record of settings, and how a resume may change that record."""

import dataclasses
import errno
import importlib.metadata
import json
import os
import platform
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import filelock

from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import PathLike, remove_leftovers, replacing
from tianshou_like.core.imports import path_of
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.settings import differences
from tianshou_like.core.version import __version__
from tianshou_like.learning.files import BEST, LAST, is_registered
from tianshou_like.training.logs import read_json, unit_of_record
from tianshou_like.training.provenance import provenance
from tianshou_like.training.trust import sign

Record: TypeAlias = dict[str, Any]
"""The contents of settings.json."""

FORMAT, FORMAT_VERSION = "tianshou_like.run", 1
_RECORD = {"format_version": int, "settings": dict, "versions": dict}
_OPTIONAL_LISTS = {"callbacks": str, "loggers": str, "changes": dict}
# Where the system has no locks, a file that exists is the lock, so it must not be the one that others leave.
_LOCK = ".lock.pid" if filelock.FileLock is filelock.SoftFileLock else ".lock"
_OF_THE_RUN = (
    "env",
    "env_kwargs",
    "max_episode_steps",
    "wrappers",
    "test_env",
    "test_env_kwargs",
    "seed",
    "opponents",
    "test_opponents",
)
_SNAPSHOT = re.compile(r"snapshot_(\d+)\.h5")


class RunDir:
    """The paths of one run."""

    def __init__(self, path: PathLike) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise UsageError(f"run_dir must be the path of a directory, got {path!r}")
        self.path = Path(path).expanduser().absolute()
        self.settings, self.checkpoint = self.path / "settings.json", self.path / "checkpoint.h5"
        self.progress, self.evaluations = self.path / "progress.csv", self.path / "eval.csv"
        self.last, self.best = self.path / LAST, self.path / BEST
        self._files = (self.settings, self.checkpoint, self.progress, self.evaluations, self.last, self.best)
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file; a run needs a directory")

    def snapshot(self, clock: int) -> Path:
        """The file for the policy as it is at this point of the run's clock."""
        return self.path / f"snapshot_{clock:09d}.h5"

    def snapshots(self) -> dict[int, Path]:
        """The snapshots here, in order of the run's clock."""
        matches = (_SNAPSHOT.fullmatch(path.name) for path in self.path.glob("snapshot_*.h5"))
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches if match))

    def holds_run(self) -> bool:
        """Whether any file of a run is here."""
        return any(file.exists() for file in self._files) or bool(self.snapshots())

    def require_unused(self) -> None:
        """Refuse to start a run on top of another."""
        if self.holds_run():
            raise UsageError(
                f"{self.path} already holds a run; choose another directory, or carry it on with "
                "`tianshou-like resume`, tl.resume or Trainer(..., resume=True)"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep every other writer out. The lock ends with the process, however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                # A file system without locks gets the warning below. The fallback would take a leftover
                # file for a writer.
                lock = filelock.FileLock(self.path / _LOCK, blocking=False, fallback_to_soft=False)
                stack.enter_context(lock)
            except filelock.Timeout:
                raise UsageError(f"{self.path} is being written by another run") from None
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                    raise
                warnings.warn(
                    f"{self.path} is on a file system without locks, so nothing keeps a second writer out",
                    stacklevel=2,
                )
            for path in self._files:
                remove_leftovers(path)
            for leftover in self.path.glob(".snapshot_*.tmp"):
                leftover.unlink(missing_ok=True)
            yield

    def write_settings(self, record: Record, *, signed: bool) -> None:
        """Store `record`, `signed` as the user's own or not. If it holds a secret, only they may read it."""
        marked = {"format": FORMAT, "format_version": FORMAT_VERSION, **as_json(record)}
        if signed:  # first, so that no kill leaves the user's own run unsigned
            sign(marked)
        with replacing(self.settings) as temporary:
            if mask_secrets(marked) != marked:
                temporary.touch(0o600)
                with suppress(OSError):  # the new file takes the mode of the old one
                    self.settings.chmod(0o600)
            temporary.write_bytes(f"{json.dumps(marked, indent=2)}\n".encode())

    def read_settings(self) -> Record:
        """What `write_settings` stored."""
        if not self.settings.is_file():
            raise UsageError(f"{self.path} holds no run: it has no {self.settings.name}")
        record = read_json(self.settings)
        if record.get("format") != FORMAT:
            raise FileFormatError(
                f"{self.settings} is a foreign file, not the settings of a tianshou_like run"
            )
        version = record.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise FileFormatError(
                f"{self.settings} has the newer run format {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade tianshou_like"
            )
        for key, kind in (_RECORD | {unit_of_record(record).budget: int}).items():
            if not isinstance(record.get(key), kind):
                raise FileFormatError(f"{self.settings} is damaged: {key!r} is missing or of the wrong type")
        for part in ("policy", "buffer", "trainer"):
            if not isinstance(record["settings"].get(part), dict):
                raise FileFormatError(f"{self.settings} is damaged: it lacks the {part}'s settings")
        recipe = record.get("train")
        if recipe is not None and not (isinstance(recipe, dict) and isinstance(recipe.get("settings"), dict)):
            raise FileFormatError(f"{self.settings} is damaged: 'train' lacks its settings")
        for key, kind in _OPTIONAL_LISTS.items():
            items = record.get(key, [])
            if not (isinstance(items, list) and all(isinstance(item, kind) for item in items)):
                raise FileFormatError(f"{self.settings} is damaged: {key!r} is of the wrong type")
        return record


def as_json(value: Any) -> Any:
    """`value` as it reads back from JSON: tuples are lists, and dataclasses such as Schedule are dicts."""
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def versions() -> dict[str, str]:
    """The versions of what a run's numbers depend on."""
    found = {"python": platform.python_version(), "tianshou_like": __version__}
    for name in ("torch", "numpy", "numba", "gymnasium", "mujoco"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def describe_run(trainer: Any) -> Record:
    """The record of a run that begins with `trainer` as it is."""
    policy, described = trainer.policy, trainer.source.describe()
    settings = {
        "policy": {"class": type(policy).__name__, **policy.settings},
        "buffer": described.pop("buffer"),
        "trainer": {"collector": described.pop("collector"), **trainer.stored_settings()},
    }
    record = {"versions": versions(), "settings": settings, "train": trainer.composed_from, **described}
    if trainer.composed_from is None and not is_registered(type(policy)):
        record["algorithm"] = path_of(type(policy))
    record["callbacks"] = [
        display_name(one) for one in trainer.callbacks if getattr(one, "is_recorded", True)
    ]
    record["loggers"] = [display_name(logger) for logger in trainer.loggers]
    return as_json(record | provenance(trainer))


def flat_settings(record: Record) -> dict[str, Any]:
    """All settings in `record` in one table, as a tracker shows them, with secrets masked."""
    parts, recipe = mask_secrets((record["settings"], record.get("train")))
    if not recipe:
        buffer = {f"buffer_{name}": value for name, value in parts["buffer"].items()}
        return buffer | parts["trainer"] | parts["policy"]
    return {name: recipe.get(name) for name in ("algorithm", "env", "seed", "preset")} | recipe["settings"]


def decisive_settings(record: Record) -> dict[str, dict[str, Any]]:
    """The settings in `record` that decide what the run computes, by part and with secrets masked."""
    recipe = record.get("train") or {}
    flat = recipe | recipe.get("settings", {})
    of_the_run = {name: flat[name] for name in _OF_THE_RUN if name in flat}
    return dict(mask_secrets(record["settings"] | {"run": of_the_run}))


def check_same(
    saved: Record, given: Record, free: Mapping[str, Collection[str]], *, apart_from: Collection[str]
) -> None:
    """Refuse to resume under other settings, apart from those named and those that are `free` in a part."""
    problems = []
    for part, settings in mask_secrets(given).items():
        before = mask_secrets(saved.get(part, {}))
        found = differences(before, settings, ignore={*apart_from, *free.get(part, ())})
        for name, (old, new) in found.items():
            problems.append(f"the {part}'s {name}={old!r}, and cannot go on with {new!r}")
    if problems:
        raise UsageError(f"this run began with {'; with '.join(problems)}")


def check_same_dataset(saved: Record, given: Record) -> None:
    """Refuse to resume on other data. `saved` may also be the state in a checkpoint."""
    was, now = saved.get("dataset"), given.get("dataset")
    if was != now and was and now:
        raise UsageError(
            f"the dataset has changed: this run learned from {was['steps']:,} steps with the checksum "
            f"{was['checksum']}, and there are now {now['steps']:,} with {now['checksum']}; give the same "
            "data, or start a new run with init_from"
        )


def revised(saved: Record, given: Record, names: Collection[str], clock: int) -> Record:
    """`saved` with the values that `given` has for `names`, and a note of those that differ.

    Args:
        saved: The run's record so far.
        given: The record of the parts that carry the run on.
        names: The settings of the policy and the trainer that may change.
        clock: Where the run stands.
    """
    record = as_json(saved)
    before, after = {}, {}
    if saved.get("train") and given["train"]:
        record["train"] = given["train"]
        for name in saved["train"]["settings"] | given["train"]["settings"]:
            before[name] = saved["train"]["settings"].get(name)
            after[name] = given["train"]["settings"].get(name)
    for part, settings in given["settings"].items():
        record["settings"][part] = settings | saved["settings"][part]
        for name in settings.keys() & names if part != "buffer" else ():
            before[name] = saved["settings"][part].get(name)
            after[name] = record["settings"][part][name] = settings[name]
    if "digests" in saved:
        record["digests"] = saved["digests"] | given["digests"]
        before |= saved["digests"]
        after |= record["digests"]
    if changed := sorted(differences(before, after)):
        old, new = ({name: values[name] for name in changed} for values in (before, after))
        change = {unit_of_record(saved).column: clock, "from": old, "to": new}
        record["changes"] = [*saved.get("changes", []), change]
        if record.get("train") and not given["train"]:
            record["train"]["settings"] |= new
    return record


def warn_of_differences(saved: Record, given: Record) -> None:
    """Point out other versions of the libraries, and callbacks and loggers that the run would lose."""
    changed = {name: was for name, was in saved["versions"].items() if given["versions"].get(name) != was}
    if changed:
        warnings.warn(
            f"this run began with other versions, so it may not repeat exactly: {changed}", stacklevel=2
        )
    for kind in ("callbacks", "loggers"):
        dropped: Counter[str] = Counter(saved.get(kind, ())) - Counter(given.get(kind, ()))
        if dropped:
            warnings.warn(
                f"this run goes on without the {kind} that it had: {', '.join(dropped)}; "
                f"to keep them, pass {kind}= again",
                stacklevel=2,
            )


def display_name(part: object) -> str:
    """What messages call a callback or a logger."""
    part = part.func if isinstance(part, partial) else part
    return getattr(part, "__qualname__", type(part).__qualname__)
