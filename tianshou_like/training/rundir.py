"""A run directory: its files, its lock, and its record of settings."""

import dataclasses
import errno
import importlib.metadata
import json
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import PathLike, remove_leftovers, write_text
from tianshou_like.core.version import __version__
from tianshou_like.learning.files import BEST, LAST
from tianshou_like.training.units import unit_of_record

FORMAT, FORMAT_VERSION = "tianshou_like.run", 1
_RECORD = {"format_version": int, "settings": dict, "versions": dict}
_OPTIONAL_LISTS = {"callbacks": str, "loggers": str, "changes": dict}
# Where the system has no locks, a file that exists is the lock, so it must not be the one that others leave.
_LOCK = ".lock.pid" if filelock.FileLock is filelock.SoftFileLock else ".lock"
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

    def write_settings(self, record: dict[str, Any]) -> None:
        """Store `record` under the format's name and version."""
        marked = {"format": FORMAT, "format_version": FORMAT_VERSION, **as_json(record)}
        write_text(self.settings, json.dumps(marked, indent=2) + "\n")

    def read_settings(self) -> dict[str, Any]:
        """What `write_settings` stored."""
        if not self.settings.is_file():
            raise UsageError(f"{self.path} holds no run: it has no {self.settings.name}")
        try:
            record = json.loads(self.settings.read_bytes())
        except (ValueError, RecursionError) as error:
            raise FileFormatError(f"{self.settings} is damaged: {error}") from None
        if not isinstance(record, dict) or record.get("format") != FORMAT:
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
