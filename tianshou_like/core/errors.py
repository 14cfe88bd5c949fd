"""The library's exceptions, and the checks of input that all parts share."""

import difflib
import importlib
import math
import numbers
import os
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class UsageError(ValueError):
    """Bad input: a setting, space, name or array. The command line prints it as one line."""


class FileFormatError(UsageError):
    """A file is foreign, damaged, cut off, too large, or written by a newer release."""


class TooLargeError(UsageError):
    """A size needs more memory than the machine has. `files.blaming` turns it into a FileFormatError."""


class DivergenceError(ValueError):
    """An observation, reward, action, loss or gradient is NaN or infinite."""


class EnvError(RuntimeError):
    """An env raised, or its worker process died or stopped answering."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that does not exist, with the nearest one that does if any is near."""
    choices = list(dict.fromkeys(valid))
    nearest = _nearest(str(name), choices)
    if nearest is not None:
        return UsageError(f"unknown {kind} {name!r}; did you mean {nearest!r}?")
    hint = f"; choose from {', '.join(choices)}" if 0 < len(choices) <= 12 else ""
    return UsageError(f"unknown {kind} {name!r}{hint}")


def _nearest(name: str, choices: list[str]) -> str | None:
    """The choice that `name` misspells or shortens. Case and punctuation do not count."""
    words = _words(name[:200])
    letters = "".join(words)
    by_letters = {"".join(_words(choice)): choice for choice in choices}
    if close := difflib.get_close_matches(letters, by_letters, n=1, cutoff=0.75):
        return by_letters[close[0]]
    # In a short name, one typo is already too much for difflib's cutoff.
    swapped = [choice for other, choice in by_letters.items() if sorted(other) == sorted(letters)]
    mistyped = [
        choice
        for other, choice in by_letters.items()
        if len(other) == len(letters) > 2 and sum(map(str.__ne__, other, letters)) == 1
    ]
    shortened = [choice for choice in choices if words and set(words) <= set(_words(choice))]
    return next((found[0] for found in (swapped, mistyped, shortened) if len(found) == 1), None)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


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
    if type(value) is float and low < value <= high < math.inf:  # `sample` checks two numbers a call
        return value
    if not (_is_number(value) and low <= value <= high) or (above and value == low):
        bounds = [f"{'above' if above else 'at least'} {low:g}"] if low > -math.inf else []
        bounds += [f"at most {high:g}"] if high < math.inf else []
        wanted = f"a finite number {' and '.join(bounds)}".rstrip()
        raise UsageError(f"{name} must be {wanted}, got {value!r}")
    return float(value)


def check_memory(what: str, nbytes: float) -> None:
    """Refuse, before allocating them, more bytes than this machine has. `what` names them in the error."""
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if nbytes > total:
            needed = min(nbytes, 1e300) / 1e9  # a larger int has no float
            raise TooLargeError(
                f"{what} needs {needed:,.1f} GB, more than this machine's {total / 1e9:,.1f} GB of memory"
            )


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
