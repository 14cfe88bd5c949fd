"""A user's code in a run: building it from import paths, and naming it by them."""

import functools
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.core.imports import Imported, import_path, is_path, path_of
from tianshou_like.training.callbacks import Callback
from tianshou_like.training.loggers import check_loggers


def build_callbacks(entries: Any) -> Any:
    """`entries` with a callback in the place of each import path."""
    return _build(entries, _callback)


def build_loggers(entries: Any) -> Any:
    """`entries` with a logger in the place of each import path."""
    return _build(entries, _logger)


def _build(entries: Any, build: Any) -> Any:
    entries = as_list(entries)
    if not isinstance(entries, list):
        return entries  # for the Trainer to refuse
    return [build(entry) if isinstance(entry, str | Mapping) else entry for entry in entries]


def as_list(entries: Any) -> Any:
    """A setting that takes a list, as one. A single import path stands for a list of one."""
    if entries is None:
        return []
    if isinstance(entries, str | Mapping):
        return [entries]
    return list(entries) if isinstance(entries, Sequence) else entries


def _callback(entry: str | Mapping[str, Any]) -> Any:
    """A function that takes the trainer is a callback. A class, or any other function, builds one."""
    imported = import_path(entry, "a callback")
    if not isinstance(imported.target, type) and _needs_argument(imported):
        _check_arguments(imported, "a callback, which takes the trainer alone", None)
        return functools.partial(imported.target, **imported.kwargs)
    _check_arguments(imported, "a callback")
    callback = imported()
    if not callable(callback):
        raise UsageError(
            f"{imported.path!r} should be a callback: a function that takes the trainer, or a subclass of "
            f"tl.Callback; it gave {callback!r:.60}"
        )
    return callback


def _logger(entry: str | Mapping[str, Any]) -> Any:
    imported = import_path(entry, "a logger")
    _check_arguments(imported, "a logger")
    logger = imported()
    try:
        return check_loggers([logger])[0]
    except UsageError as error:
        raise UsageError(f"{imported.path!r} should be a logger, but {error}") from None


def _needs_argument(imported: Imported) -> bool:
    for name, parameter in inspect.signature(imported.target).parameters.items():
        is_positional = parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        if is_positional and parameter.default is parameter.empty and name not in imported.kwargs:
            return True
    return False


def _check_arguments(imported: Imported, expected: str, *args: Any) -> None:
    try:
        inspect.signature(imported.target).bind(*args, **imported.kwargs)
    except TypeError as error:
        raise UsageError(
            f"{imported.path!r} should be {expected}, but it cannot be called with the kwargs "
            f"{imported.kwargs}: {error}"
        ) from None
    except ValueError:  # a built-in type has no signature, and its result is checked anyway
        return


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
