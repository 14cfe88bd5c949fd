"""A run directory: its files, its lock, and its record of settings."""

import dataclasses
import errno
import importlib.metadata
import json
import os
import platform
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import tianshou_like
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import PathLike, remove_leftovers, write_text
from tianshou_like.learning.files import BEST, LAST

FORMAT, FORMAT_VERSION = "tianshou_like.run", 1
_RECORD = {"format_version": int, "total_steps": int, "settings": dict, "versions": dict}

# A forked worker would otherwise hold its parent's locks for as long as it lives.
_locks: "weakref.WeakSet[IO[str]]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [file.close() for file in _locks])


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

    def holds_run(self) -> bool:
        """Whether any file of a run is here."""
        return any(file.exists() for file in self._files)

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
        import fcntl  # POSIX only, and not needed without a run directory

        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("a") as file:
            _locks.add(file)
            try:
                # Not lockf, which ends when this process closes any copy of the file, as a backup would.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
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
        for key, kind in _RECORD.items():
            if not isinstance(record.get(key), kind):
                raise FileFormatError(f"{self.settings} is damaged: {key!r} is missing or of the wrong type")
        for part in ("policy", "buffer", "trainer"):
            if not isinstance(record["settings"].get(part), dict):
                raise FileFormatError(f"{self.settings} is damaged: it lacks the {part}'s settings")
        return record


def as_json(value: Any) -> Any:
    """`value` as it reads back from JSON: tuples are lists, and dataclasses such as Schedule are dicts."""
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def versions() -> dict[str, str]:
    """The versions of what a run's numbers depend on."""
    found = {"python": platform.python_version(), "tianshou_like": tianshou_like.__version__}
    for name in ("torch", "numpy", "numba", "gymnasium", "mujoco"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
