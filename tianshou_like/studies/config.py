"""Config files: settings as plain data with one spelling, whether TOML or Python gave them."""

import dataclasses
import functools
import inspect
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import tomli_w

from tianshou_like.core.errors import FileFormatError, UsageError, unknown
from tianshou_like.core.files import PathLike
from tianshou_like.core.imports import is_path, path_of
from tianshou_like.core.schedule import Schedule
from tianshou_like.experiments.presets import AUTO, is_auto
from tianshou_like.experiments.settings import algorithm_label, declarations, defaults, policy_class
from tianshou_like.policy import ALGORITHMS, Policy
from tianshou_like.studies.jobs import MOST_RUNS
from tianshou_like.training.logs import read_text

COUNTS = {"horizon"} | {name for name, one in declarations(*ALGORITHMS.values()).items() if int in one.kinds}
"""The settings that hold a whole number, and a schedule's horizon."""


RUN_KEYS = ("algorithm", "env", "seed", "run_dir")
# These go to a user's own code, so their values stay as they are written.
_ARGUMENTS = ("env_kwargs", "test_env_kwargs", "kwargs")
_STRING_OR_NO_BREAK_SPACE = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|\xa0""")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")


def read_config(path: PathLike, algorithm: Any = None) -> dict[str, Any]:
    """The keywords of `train` that a config file gives. A user's algorithm that it names is imported.

    Args:
        path: A TOML file with any of `algorithm`, `env`, `seed`, `run_dir` and the settings of `train`.
        algorithm: The algorithm that replaces the file's, if any. The result then names none.
    """
    table = read_toml(path)
    others = [] if algorithm is None else [split_algorithm(algorithm)[0]]
    try:
        written = table.pop("algorithm", None)
        config = {}
        if algorithm is None and written is not None:
            name, settings = split_algorithm(written)
            config = {"algorithm": name, **settings}
            others = [name]
        rest = clean_table(table, RUN_KEYS, others)
        for key in config.keys() & rest.keys():
            raise UsageError(f"{key} is given twice")
        config |= rest
        for key in config.keys() & RUN_KEYS:
            config[key] = respell(key, config[key])
            if key != "seed":
                check_text(key, config[key])
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return config


def check_text(name: str, value: Any) -> str:
    """Return `value` if it is text and not blank."""
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{name} must be text in quotes, got {value!r}")
    return value


def split_algorithm(value: Any) -> tuple[str, dict[str, Any]]:
    """An algorithm's built-in name or import path, and the settings that came with the path as `kwargs`."""
    if is_auto(value):
        return AUTO, {}
    cls = policy_class(value.strip() if isinstance(value, str) else value)
    if cls in ALGORITHMS.values():
        name = algorithm_label(cls)
    elif is_path(value):
        name = value["path"] if isinstance(value, Mapping) else value.strip()
    else:
        name = as_plain("algorithm", cls)
    settings = value.get("kwargs", {}) if isinstance(value, Mapping) else {}
    return name, clean_table(as_plain("kwargs", settings), (), [name])


def clean_table(
    table: Mapping[str, Any], own_keys: Iterable[str], algorithms: Iterable[str]
) -> dict[str, Any]:
    """`table` with its keys checked, and with one spelling for each key and value.

    Args:
        table: Plain data.
        own_keys: Its keys that are no settings. Their values stay as they are.
        algorithms: Those whose settings it may hold, beside the built-in ones'.
    """
    own_keys = set(own_keys)
    valid = own_keys | _setting_names(frozenset(policy_class(name) for name in algorithms if name != AUTO))
    cleaned: dict[str, Any] = {}
    for written, value in table.items():
        key = str(written).replace("-", "_")
        if key not in valid:
            if key == "run_dir":
                raise UsageError("a sweep names its runs' folders itself; give --out instead of run_dir")
            raise unknown("key", written, sorted(valid))
        if key in cleaned:
            raise UsageError(f"{key} is given twice")
        cleaned[key] = value if key in own_keys else respell(key, value)
    return cleaned


@functools.lru_cache(maxsize=16)
def _setting_names(classes: frozenset[type[Policy]]) -> frozenset[str]:
    return frozenset(name for cls in {*ALGORITHMS.values(), *classes} for name in defaults(cls))


def respell(key: str, value: Any) -> Any:
    """1e6 as an int, and "none" as None, which TOML lacks."""
    if key in _ARGUMENTS:
        return value
    if isinstance(value, dict):
        return {name: respell(name, item) for name, item in value.items()}
    if isinstance(value, list):
        return [respell(key, item) for item in value]
    if isinstance(value, str):
        return None if value.strip().lower() == "none" else value.strip()
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def as_plain(key: str, value: Any, *, code: bool = True) -> Any:
    """A Python value as a config file would give it, with a class or a function as its import path.

    Args:
        key: The setting that it is for.
        value: The value.
        code: Whether an import path would be understood here.
    """
    code = code and key not in _ARGUMENTS
    if isinstance(value, Schedule):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {name: as_plain(str(name), item, code=code) for name, item in value.items()}
    if isinstance(value, range) and value[MOST_RUNS:]:
        raise UsageError(f"{key} must hold at most {MOST_RUNS:,} values, got {value}")
    if isinstance(value, list | tuple | range):
        items = [as_plain(key, item, code=code) for item in value]
        return tuple(items) if isinstance(value, tuple) and not code else items
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if isinstance(value, bool | int | float | str | None):
        return value
    if code and (inspect.isclass(value) or inspect.isfunction(value)) and (path := path_of(value)):
        return path
    advice = "; give a class or a function that lies in a module of its own, or its import path"
    raise UsageError(f"{key}={value!r:.80} cannot be written in a config file{advice if code else ''}")


def as_toml(table: Mapping[str, Any]) -> str:
    """Plain data as a config file."""
    return tomli_w.dumps(_spell_nones("settings", dict(table)))


def _spell_nones(key: str, value: Any, *, is_argument: bool = False) -> Any:
    """`value` with "none" for None. In arguments for a user's code that would be read back as text."""
    is_argument = is_argument or key in _ARGUMENTS
    if isinstance(value, dict):
        return {name: _spell_nones(name, item, is_argument=is_argument) for name, item in value.items()}
    if isinstance(value, list):
        return [_spell_nones(key, item, is_argument=is_argument) for item in value]
    if value is None and is_argument:
        raise UsageError(f"{key}=None cannot be written in a config file, as TOML has no null")
    return "none" if value is None else value


def read_toml(path: PathLike) -> dict[str, Any]:
    """The table in a TOML file. No-break spaces, as pasted from a web page, count as spaces."""
    text = read_text(Path(path).expanduser())
    text = _STRING_OR_NO_BREAK_SPACE.sub(lambda match: match[1] or " ", text)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        where = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(where[1]) - 1] if where else text.rstrip().rpartition("\n")[2]
        raise FileFormatError(f"{path} is not valid TOML: {error}: {line.strip()[:100]!r}") from None
    with suppress(ArithmeticError):  # an exponent beyond a Decimal's, which is no count either
        _refuse_thousands_marks(path, "", tomllib.loads(text, parse_float=Decimal))
    return table


def _refuse_thousands_marks(path: PathLike, key: str, value: Any) -> None:
    """TOML reads 50.000 as fifty, where much of the world means fifty thousand."""
    if isinstance(value, dict):
        for name, item in value.items():
            if name.replace("-", "_") not in _ARGUMENTS:
                _refuse_thousands_marks(path, key if name in ("low", "high") else name, item)
    elif isinstance(value, list):
        for item in value:
            _refuse_thousands_marks(path, key, item)
    elif isinstance(value, Decimal) and key.replace("-", "_") in COUNTS and _THOUSANDS.fullmatch(str(value)):
        raise FileFormatError(f"{path}: {key} = {value} is ambiguous; write {value:.0f}_000 or {value:.0f}")
