"""TOML files: one run's settings, and a sweep's grid of runs."""

import itertools
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import FileFormatError, UsageError, check_choice, check_count, unknown
from tianshou_like.core.files import PathLike
from tianshou_like.experiments.jobs import Job
from tianshou_like.experiments.settings import defaults
from tianshou_like.experiments.text import label, read_text
from tianshou_like.policy.registry import ALGORITHMS

_RUN_KEYS = ("algorithm", "env", "seed", "run_dir")
_PART_KEYS = ("algorithms", "envs", "seeds", "name", "grid")
_MOST_RUNS = 100_000  # beyond any real sweep, and short of what a mistyped range does to the memory


def read_config(path: PathLike) -> dict[str, Any]:
    """The keywords of `train` that a config file gives.

    Args:
        path: A TOML file with any of `algorithm`, `env`, `seed`, `run_dir` and the settings of `train`.
    """
    table = read_toml(path)
    try:
        config = clean_table(table, _RUN_KEYS)
        for key in ("algorithm", "env", "run_dir"):
            if key in config:
                _check_text(key, config[key])
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return config


def read_sweep(path: PathLike) -> list[Job]:
    """The runs that a sweep file asks for, in order and each once.

    Args:
        path: A TOML file, as docs/sweeps.md describes it.
    """
    table = read_toml(path)
    jobs: dict[str, Job] = {}
    variants: dict[Path, Job] = {}
    try:
        shared = clean_table(table, (*_PART_KEYS, "part"))
        parts = shared.pop("part", [{}])
        if not (parts and isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
            raise UsageError("each part begins with the line [[part]], in double brackets")
        for part in parts:
            for job in _expand(shared, clean_table(part, _PART_KEYS)):
                if variants.setdefault(job.folder.parent, job).settings != job.settings:
                    raise UsageError(
                        f"two parts run {job.variant} on {job.env} with different settings; "
                        'give one of them a name = "..."'
                    )
                # Where case does not count, as on macOS, two such runs would share a folder.
                if jobs.setdefault(str(job.folder).lower(), job) != job:
                    raise UsageError(f"two runs have names that differ only in case: {job}")
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return list(jobs.values())


def parse_seeds(value: Any) -> list[int]:
    """Seeds from a list of numbers and ranges, or from text such as "0-4,7". A range includes its end."""
    if not isinstance(value, list | str):
        # 5 could mean five seeds or the seed 5.
        raise UsageError(f'seeds must be a list such as [0, 1, 2] or a range such as "0-9", got {value!r}')
    seeds: list[int] = []
    for item in value.split(",") if isinstance(value, str) else value:
        match = (
            re.fullmatch(r"\s*(\d{1,20})(?:\s*-\s*(\d{1,20}))?\s*", item) if isinstance(item, str) else None
        )
        if match is None:
            seeds.append(check_count("a seed", item, 0))
            continue
        first, last = int(match[1]), int(match[2] or match[1])
        if not 0 <= last - first < _MOST_RUNS:
            raise UsageError(f"the range of seeds {item!r} must ascend and hold at most {_MOST_RUNS:,}")
        seeds += range(first, last + 1)
    if not seeds:
        raise UsageError("seeds is empty")
    return seeds


def _expand(shared: dict[str, Any], part: dict[str, Any]) -> Iterator[Job]:
    """A part's runs. What it says of a setting, fixed or on its grid, replaces what the file's top says."""
    grid = {key: values for key, values in _grid(shared).items() if key not in part} | _grid(part)
    settings = {key: value for key, value in (shared | part).items() if key not in (*_PART_KEYS, *grid)}
    table = shared | part
    algorithms = [check_choice("algorithm", name.lower(), ALGORITHMS) for name in _names(table, "algorithms")]
    envs, seeds = _names(table, "envs"), parse_seeds(table.get("seeds", [0]))
    name = _check_text("name", table["name"]) if "name" in table else None
    # Seeds go outermost, so that a sweep which is cut short has something of every variant.
    for n, (seed, algorithm, env, *values) in enumerate(
        itertools.product(seeds, algorithms, envs, *grid.values())
    ):
        if n == _MOST_RUNS:
            raise UsageError(f"the grid has more than {_MOST_RUNS:,} runs")
        point = dict(zip(grid, values))
        variant = label(algorithm if name is None else f"{algorithm} {name}", point)
        yield Job(algorithm, env, seed, settings | point, variant)


def _grid(table: dict[str, Any]) -> dict[str, list[Any]]:
    if not isinstance(table.get("grid", {}), dict):
        raise UsageError(
            "grid must be a table: the line [grid], and below it lines such as lr = [1e-3, 3e-4]"
        )
    for key, values in table.get("grid", {}).items():
        if key in (*_PART_KEYS, *_RUN_KEYS) or not isinstance(values, list) or not values:
            raise UsageError(
                f"[grid] takes a list of values for each setting, got {key} = {values!r}; "
                "any other line belongs above [grid]"
            )
    grid = clean_table(table.get("grid", {}), ())
    for key in grid.keys() & table.keys():
        raise UsageError(f"{key} is both fixed and on the grid; remove one of the two")
    return grid


def _names(table: dict[str, Any], key: str) -> list[str]:
    names = table.get(key)
    if not names:
        example = '["ppo", "a2c"]' if key == "algorithms" else '["CartPole-v1"]'
        raise UsageError(f"no {key} are given; add a line such as {key} = {example}")
    return [_check_text(f"each of {key}", name) for name in (names if isinstance(names, list) else [names])]


def _check_text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{name} must be text in quotes, got {value!r}")
    return value


def clean_table(table: dict[str, Any], own_keys: Iterable[str]) -> dict[str, Any]:
    """`table` with its keys checked, and with one spelling for each key and value."""
    valid = {*own_keys, *(name for cls in ALGORITHMS.values() for name in defaults(cls))}
    valid -= {"callbacks", "loggers"}
    cleaned: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in valid:
            if key == "run_dir":
                raise UsageError("a sweep names its runs' folders itself; give --out instead of run_dir")
            raise unknown("key", written, sorted(valid))
        if key in cleaned:
            raise UsageError(f"{key} is given twice")
        # What an env's constructor takes is not ours to respell.
        cleaned[key] = value if key in ("env_kwargs", "grid", "part", "name") else _value(value)
    return cleaned


def _value(value: Any) -> Any:
    """1e6 as an int, and "none" as None, which TOML lacks."""
    if isinstance(value, dict):
        return {key: _value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_value(item) for item in value]
    if isinstance(value, str):
        return None if value.strip().lower() == "none" else value.strip()
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def read_toml(path: PathLike) -> dict[str, Any]:
    """The table in a TOML file, however an editor saved it."""
    text = read_text(Path(path).expanduser())
    with suppress(ValueError, RecursionError):
        return tomllib.loads(text)
    try:
        return tomllib.loads(text.replace("\xa0", " "))  # no-break spaces, as pasted from a web page
    except (ValueError, RecursionError) as error:
        where = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(where[1]) - 1] if where else text.rstrip().rpartition("\n")[2]
        raise FileFormatError(f"{path} is not valid TOML: {error}: {line.strip()[:100]!r}") from None
