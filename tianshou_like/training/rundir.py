"""A run directory: its files, its lock, and its record of settings."""

import dataclasses
import errno
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tianshou_like
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import PathLike, remove_leftovers, write_text
from tianshou_like.policy.files import BEST, LAST

FORMAT, FORMAT_VERSION = "tianshou_like.run", 1
_held: set[str] = set()  # a POSIX lock does not keep out the process that holds it


class RunDir:
    """The paths of one run."""

    def __init__(self, path: PathLike) -> None:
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
        key, busy = os.path.realpath(self.path), UsageError(f"{self.path} is being written by another run")
        if key in _held:
            raise busy
        with (self.path / ".lock").open("a") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, no forked worker inherits it
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise busy from None
                raise
            _held.add(key)
            try:
                for path in self._files:
                    remove_leftovers(path)
                yield
            finally:
                _held.discard(key)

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
        for key, kind in {
            "format_version": int,
            "total_steps": int,
            "settings": dict,
            "versions": dict,
        }.items():
            if not isinstance(record.get(key), kind):
                raise FileFormatError(f"{self.settings} is damaged: {key!r} is missing or of the wrong type")
        return record


def as_json(value: Any) -> Any:
    """`value` as it reads back from JSON: tuples are lists, and dataclasses such as Schedule are dicts."""
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def versions() -> dict[str, str]:
    """The versions of what a run's numbers depend on."""
    found = {"python": platform.python_version(), "tianshou_like": tianshou_like.__version__}
    for name in ("torch", "numpy", "numba", "scipy", "gymnasium", "mujoco"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
