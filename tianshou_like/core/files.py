"""Writing a file so that it appears whole or not at all, and naming the file in errors."""

import errno
import glob
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from tianshou_like.core.errors import FileFormatError, TooLargeError, UsageError

PathLike: TypeAlias = str | os.PathLike[str]

# What HDF5, JSON, NumPy, torch and Gymnasium raise on being handed nonsense.
_MALFORMED = (
    *(OSError, LookupError, ValueError, TypeError),
    *(RuntimeError, ArithmeticError, AttributeError, AssertionError),
)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path beside `path`; once the block succeeds, sync it and rename it over `path`."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.is_dir():
        raise UsageError(f"{path} is a directory; give the name of a file")
    if target.exists() and not target.is_file():
        raise UsageError(f"{path} is a device or a pipe, which saving would replace; give the name of a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with naming(path):
            if target.exists():  # it may be private, so nobody else may read its replacement meanwhile
                temporary.touch(0o600)
            yield temporary
            _sync(temporary, os.O_RDWR)
            copy_permissions(target, temporary)
            os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":
        _sync(target.parent, os.O_RDONLY)


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the group and the mode of `old`, if that exists and the system allows it."""
    with suppress(OSError):
        status = old.stat()
        if status.st_gid != new.stat().st_gid:  # first, or the mode would apply to another group
            os.chown(new, -1, status.st_gid)
        new.chmod(stat.S_IMODE(status.st_mode))


def write_text(path: PathLike, text: str) -> None:
    """Replace the file at `path` with `text`."""
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode())


def remove_leftovers(path: Path) -> None:
    """Delete the temporary files of writers of `path` that were killed. Call it only if none is running."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        leftover.unlink(missing_ok=True)


@contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put `path` in a system error that names no file, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise


@contextmanager
def blaming(path: PathLike, *, usage_errors: bool = False) -> Iterator[None]:
    """Report what goes wrong while using the contents of `path` as a fault of that file.

    A system error stays what it is, and so does one from a block of `running_user_code`. A UsageError does
    too, unless `usage_errors` says that all of the block's input comes from the file.
    """
    try:
        yield
    except (FileFormatError, TooLargeError) as error:
        if str(error).startswith(os.fspath(path)):
            raise
        raise FileFormatError(f"{path}: {error}") from error
    except UsageError as error:
        if not usage_errors:
            raise
        raise FileFormatError(f"{path} cannot be loaded: {error}") from error
    except _MALFORMED as error:
        if is_system_error(error) or getattr(error, "from_user_code", False):
            error.add_note(f"This happened while loading {path}.")
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FileFormatError(f"{path} is damaged: {cause}") from error


@contextmanager
def running_user_code() -> Iterator[None]:
    """Keep an enclosing `blaming` from taking an error in a user's hook for damage to the file."""
    try:
        yield
    except Exception as error:
        vars(error)["from_user_code"] = True
        raise


def is_system_error(error: Exception) -> bool:
    """Whether the system is at fault, and not a file's contents. Wrong offsets give EINVAL or EOVERFLOW."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.EOVERFLOW)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
