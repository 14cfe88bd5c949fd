"""Naming a user's code by import paths, so that a run can record it."""

import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from tianshou_like.core.imports import is_path, path_of
from tianshou_like.training.callbacks import Callback, as_list


def named(value: Any) -> Any:
    """`value` as an import path if it is an importable class or function, or a partial of one by keywords."""
    if isinstance(value, functools.partial) and not value.args and (path := path_of(value.func)):
        return {"path": path, "kwargs": dict(value.keywords)}
    return path_of(value) or value


def lasting(entries: Any) -> list[Any]:
    """Those callbacks or loggers that a run records: import paths, and importable subclasses of Callback.

    An object has state that no path holds, and a function is often meant for one call of `train` only.
    """
    classes = [named(e) if isinstance(e, type) and issubclass(e, Callback) else e for e in as_list(entries)]
    return [entry for entry in classes if is_path(entry)]


def joined(recorded: Any, given: Any) -> Any:
    """The `given` callbacks or loggers, after those `recorded` that they do not replace. None drops all."""
    if given is None or not isinstance(given := as_list(given), list):
        return given
    replaced = {_path(entry) or path_of(entry) or path_of(type(entry)) for entry in given}
    return [entry for entry in as_list(recorded) if _path(entry) not in replaced] + given


def names_code(value: Any) -> bool:
    """Whether a recorded value is an import path, or an env id that imports a module."""
    module, _, name = (_path(value) or "").partition(":")
    return module not in ("", "envpool") and name[:1].isidentifier()


def announce_imports(values: Iterable[Any]) -> None:
    """Say which code is about to be imported because a run directory names it, in `values` or their lists."""
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    paths = [str(_path(item)) for item in items if names_code(item)]
    if paths:
        print(f"importing what the run names: {', '.join(dict.fromkeys(paths))}", file=sys.stderr)


def _path(entry: Any) -> str | None:
    path = entry.get("path") if isinstance(entry, Mapping) else entry
    return path if isinstance(path, str) and is_path(path) else None
