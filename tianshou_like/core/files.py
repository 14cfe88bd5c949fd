"""Writing a file so that it appears whole or not at all."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from tianshou_like.core.errors import UsageError

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path beside `path`; once the block succeeds, sync it and rename it over `path`."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.is_dir():
        raise UsageError(f"{path} is a directory; give the name of a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
        _sync(temporary, os.O_RDWR)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":
        _sync(target.parent, os.O_RDONLY)


def write_text(path: PathLike, text: str) -> None:
    """Replace the file at `path` with `text`."""
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode())


def remove_leftovers(path: Path) -> None:
    """Delete the temporary files of writers of `path` that were killed. No writer may be alive."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        leftover.unlink(missing_ok=True)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
