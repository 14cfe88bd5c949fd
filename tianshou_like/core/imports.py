"""Import paths: "module:Name", or {"path": "module:Name", "kwargs": {...}} with arguments."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tianshou_like.core.errors import UsageError, unknown

_PATH = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


@dataclass(frozen=True)
class Imported:
    """What a path names, and the arguments that came with it. Calling it passes them on."""

    path: str
    target: Callable[..., Any]
    kwargs: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs, **self.kwargs)


def is_path(value: Any) -> bool:
    """Whether `value` is meant as an import path, with or without arguments."""
    if isinstance(value, Mapping):
        return "path" in value
    return isinstance(value, str) and ":" in value


def import_path(value: str | Mapping[str, Any], expected: str) -> Imported:
    """Import the class or function that `value` names, and check the names of its arguments.

    Args:
        value: The path, with or without arguments.
        expected: What it should name, for errors: "a wrapper".
    """
    path, kwargs = _split(value, expected)
    try:
        target = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"cannot import {path!r}, which should be {expected}: {error}") from error
    if not callable(target):
        raise UsageError(f"{path!r} should be {expected}, but it is {target!r:.60}")
    if kwargs:
        parameters = inspect.signature(target).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name in kwargs:
            if name not in parameters and not takes_any:
                raise unknown(f"{path} argument", name, parameters)
    return Imported(path, target, kwargs)


def path_of(target: Any) -> str | None:
    """The path by which another process can import a class or function; None if there is none."""
    module, name = getattr(target, "__module__", None), getattr(target, "__qualname__", None)
    if module in (None, "__main__", "__mp_main__") or not isinstance(name, str):
        return None
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module}:{name}" if found is target else None


def _split(value: str | Mapping[str, Any], expected: str) -> tuple[str, dict[str, Any]]:
    entry: Mapping[str, Any] = value if isinstance(value, Mapping) else {"path": value}
    path, kwargs = entry.get("path"), entry.get("kwargs", {})
    is_well_formed = isinstance(path, str) and _PATH.fullmatch(path) and isinstance(kwargs, Mapping)
    if not is_well_formed or not entry.keys() <= {"path", "kwargs"}:
        raise UsageError(
            f'{expected} is named as "module:Name" or {{"path": "module:Name", "kwargs": {{...}}}}, '
            f"got {value!r:.120}"
        )
    return str(path), dict(kwargs)
