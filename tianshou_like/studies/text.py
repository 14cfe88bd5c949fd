"""Reading text files, and showing settings as text in names and messages. It imports no torch."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import FileFormatError, UsageError


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a byte-order mark, and with "\\n" for any kind of line end."""
    if not path.is_file():
        raise UsageError(f"{path} is a directory, not a file" if path.is_dir() else f"{path} does not exist")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FileFormatError(f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    text = read_text(path)
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is damaged: {error}") from None
    if not isinstance(record, dict):
        raise FileFormatError(f"{path} is damaged: it holds no JSON object")
    return record


def check_path(name: str, value: Any) -> Path:
    """`value` as a path, with "~" expanded."""
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a path, got {value!r:.80}")
    return Path(value).expanduser()


def label(name: str, settings: Mapping[str, Any]) -> str:
    """A variant's name with the settings that set it apart, such as "ppo hidden_sizes=64,64 lr=0.001"."""
    return " ".join([name, *(f"{key}={show(settings[key])}" for key in sorted(settings))])


def show(value: Any) -> str:
    """A setting's value, much as it is typed on the command line."""
    if isinstance(value, Mapping):
        if set(value) == {"start", "end", "horizon"}:
            return ":".join(show(value[key]) for key in ("start", "end", "horizon"))
        if set(value) == {"path", "kwargs"} and isinstance(value["kwargs"], Mapping):
            return f"{value['path']}({_show_items(value['kwargs'])})"
        return "{" + _show_items(value) + "}"
    if isinstance(value, list | tuple):
        return ",".join(map(show, value)) or "[]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _show_items(table: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={show(table[key])}" for key in sorted(table))


def folder_name(name: str) -> str:
    """`name` as one safe path component. A name that had to be altered gets a hash, to keep it unique."""
    plain = name.replace(" ", "+")
    safe = re.sub(r"^[.-]|[^A-Za-z0-9_.,=+-]", "_", plain)[:100]
    if safe and safe == plain and "+" not in name:
        return safe
    return f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def count(number: int, noun: str) -> str:
    """ "1 run", "2 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
