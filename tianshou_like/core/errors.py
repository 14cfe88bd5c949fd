"""The library's exceptions, and checks that word their errors alike."""

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class UsageError(ValueError):
    """Bad input: a setting, space, name or array. The command line prints it as one line."""


class FileFormatError(UsageError):
    """A file is foreign, damaged, cut off, too large, or written by a newer release."""


class DivergenceError(ValueError):
    """An observation, reward, action, loss or gradient is NaN or infinite."""


class EnvError(RuntimeError):
    """An env raised, or its worker process died or stopped answering."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that does not exist, with the nearest one that does."""
    by_lower = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.5)
    if nearest:
        return UsageError(f"unknown {kind} {name!r}; did you mean {by_lower[nearest[0]]!r}?")
    hint = f"; choose from {', '.join(by_lower.values())}" if len(by_lower) <= 12 else ""
    return UsageError(f"unknown {kind} {name!r}{hint}")


def check_choice(name: str, value: Any, valid: Iterable[str]) -> str:
    """Return `value` if it is one of `valid`."""
    choices = list(valid)
    if not isinstance(value, str) or value not in choices:
        raise unknown(name, value, choices)
    return value


def check_flag(name: str, value: Any) -> bool:
    """Return `value` if it is True or False. The text "false" would otherwise switch a setting on."""
    if isinstance(value, str) or value not in (True, False):
        raise UsageError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int if it is a whole number of at least `minimum`; 1e6 counts as one."""
    if type(value) is int and value >= minimum:
        return value
    if not (_is_number(value) and value == int(value) and value >= minimum):
        raise UsageError(f"{name} must be a whole number of at least {minimum}, got {value!r}")
    return int(value)


def check_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> float:
    """Return `value` as a float if it is finite and in [low, high], or in (low, high] with `above`."""
    if not (_is_number(value) and low <= value <= high) or (above and value == low):
        bounds = [f"{'above' if above else 'at least'} {low:g}"] if low > -math.inf else []
        bounds += [f"at most {high:g}"] if high < math.inf else []
        wanted = f"a finite number {' and '.join(bounds)}".rstrip()
        raise UsageError(f"{name} must be {wanted}, got {value!r}")
    return float(value)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error


def missing_extra(what: str, extra: str) -> UsageError:
    """The error for an optional dependency that is not installed."""
    return UsageError(f"{what} is not installed; in a clone of tianshou_like run: pip install '.[{extra}]'")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
