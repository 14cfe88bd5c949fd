"""Settings as text, in the names of variants and folders and in messages."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.core.masking import mask_secrets


def check_path(name: str, value: Any) -> Path:
    """`value` as a path, with "~" expanded."""
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a path, got {value!r:.80}")
    return Path(value).expanduser()


def label(name: str, settings: Mapping[str, Any], seen: dict[str, list[Any]] | None = None) -> str:
    """A variant's name with the settings that set it apart, such as "ppo hidden_sizes=64,64 lr=0.001".

    Secrets are masked. Names that differ only in those are numbered, among the calls that share `seen`.
    """
    masked = mask_secrets(settings)
    text = " ".join([name, *(f"{key}={show(masked[key])}" for key in sorted(masked))]).lstrip()
    if seen is None or masked == settings:
        return text
    if settings not in seen.setdefault(text, []):
        seen[text].append(settings)
    return f"{text} #{seen[text].index(settings) + 1}"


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
