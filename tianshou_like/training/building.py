"""Building callbacks and loggers from their import paths."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.core.imports import Imported, import_path
from tianshou_like.training.callbacks import check_callbacks
from tianshou_like.training.loggers import Logger, check_loggers


def build_callbacks(entries: Any) -> list[Callable[[Any], object]]:
    """`entries` with a callback in the place of each import path."""
    return check_callbacks(_build(entries, _callback))


def build_loggers(entries: Any) -> list[Logger]:
    """`entries` with a logger in the place of each import path."""
    return check_loggers(_build(entries, _logger))


def _build(entries: Any, build: Callable[[Any], Any]) -> Any:
    entries = as_list(entries)
    if not isinstance(entries, list):
        return entries  # for the check to refuse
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
