"""A sweep file, expanded into its runs."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.core.files import PathLike
from tianshou_like.core.masking import mask_secrets
from tianshou_like.experiments.presets import AUTO, settle_auto
from tianshou_like.experiments.settings import algorithm_label, policy_class
from tianshou_like.studies.config import (
    RUN_KEYS,
    as_plain,
    check_text,
    clean_table,
    read_toml,
    split_algorithm,
)
from tianshou_like.studies.jobs import MOST_RUNS, Job
from tianshou_like.studies.text import check_path, label

_PART_KEYS = ("algorithms", "envs", "seeds", "name", "grid")
_ENV_KEY = "env_kwargs."  # on a grid, before one key of env_kwargs


def read_sweep(source: PathLike | Mapping[str, Any]) -> list[Job]:
    """The runs that a sweep asks for, in order and each once. A user's algorithms are imported.

    Args:
        source: A TOML file, as docs/sweeps.md describes it, or a dict with the same keys.
    """
    if isinstance(source, Mapping):
        return _jobs(as_plain("sweep", source))
    table = read_toml(check_path("a sweep that is no dict", source))
    try:
        return _jobs(table)
    except UsageError as error:
        raise UsageError(mask_secrets(f"{source}: {error}")) from None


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
            first = last = check_count("a seed", item, 0)
        else:
            first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise UsageError(f"the range of seeds {item!r} must ascend")
        if len(seeds) + last - first >= MOST_RUNS:
            raise UsageError(f"seeds must hold at most {MOST_RUNS:,} in all, and {item!r} takes it past that")
        seeds += range(first, last + 1)
    if not seeds:
        raise UsageError("seeds is empty")
    return seeds


@dataclass(frozen=True)
class _Part:
    """One grid of runs, with what it takes from the top of the file."""

    algorithms: list[tuple[str, dict[str, Any]]]  # each with the settings that came with its path
    envs: list[str]
    seeds: list[int]
    name: str | None
    settings: dict[str, Any]
    grid: dict[str, list[Any]]

    @property
    def n_run(self) -> int:
        n_point = math.prod(len(values) for values in self.grid.values())
        return len(self.algorithms) * len(self.envs) * len(self.seeds) * n_point

    def variants(self, labels: Mapping[str, str], seen: dict[str, list[Any]]) -> Iterator[Job]:
        """Its runs with the seed 0, given what each algorithm is called. `seen` is for `label`."""
        env_keys = [key for key in self.grid if key.startswith(_ENV_KEY)]
        for (algorithm, own), env, *values in itertools.product(
            self.algorithms, self.envs, *self.grid.values()
        ):
            point = dict(zip(self.grid, values))
            env_point = {key.removeprefix(_ENV_KEY): point.pop(key) for key in env_keys}
            settings = self.settings | own | point
            if env_point:
                settings["env_kwargs"] = _env_kwargs(settings) | env_point
            name = labels[algorithm] if self.name is None else f"{labels[algorithm]} {self.name}"
            env_label = label(env, env_point, seen) if env_point else None
            chosen, settings = settle_auto(algorithm, env, settings)
            yield Job(chosen, env, 0, settings, label(name, own | point, seen), env_label)


def _jobs(table: dict[str, Any]) -> list[Job]:
    parts = _parts(table)
    labels = _labels({algorithm for part in parts for algorithm, _ in part.algorithms})
    seen: dict[str, list[Any]] = {}
    variants: dict[str, Job] = {}
    jobs: dict[tuple[Path, int], Job] = {}
    for part in parts:
        folders = {}
        for job in part.variants(labels, seen):
            folder = job.folder.parent
            # Where case does not count, as on macOS, two names that differ only in case share a folder.
            other = variants.setdefault(str(folder).lower(), job)
            if other.folder.parent != folder:
                raise UsageError(f"two runs have names that differ only in case: {job.title}")
            if other.settings != job.settings:
                raise UsageError(
                    f'two parts run {job.title} with different settings; give one of them a name = "..."'
                )
            folders[folder] = job
        # Seeds go outermost, so that a sweep which is cut short has some runs of every variant.
        for seed, (folder, job) in itertools.product(part.seeds, folders.items()):
            jobs.setdefault((folder, seed), replace(job, seed=seed))
    return list(jobs.values())


def _parts(table: dict[str, Any]) -> list[_Part]:
    written = table.pop("part", [{}])
    if not (written and isinstance(written, list) and all(isinstance(part, dict) for part in written)):
        raise UsageError("each part begins with the line [[part]], in double brackets")
    # The algorithms come first, as a user's class decides which settings exist.
    algorithms = [
        [split_algorithm(value) for value in _listed((table | part).get("algorithms"))] for part in written
    ]
    names = {name for listed in algorithms for name, _ in listed}
    top = clean_table(table, _PART_KEYS, names)
    parts: list[_Part] = []
    n_run = 0
    for own, listed in zip(written, algorithms):
        parts.append(_part(top, clean_table(own, _PART_KEYS, names), listed, names))
        n_run += parts[-1].n_run
        if n_run > MOST_RUNS:
            raise UsageError(f"the sweep has more than {MOST_RUNS:,} runs")
    return parts


def _part(
    top: dict[str, Any], own: dict[str, Any], algorithms: list[tuple[str, dict[str, Any]]], known: set[str]
) -> _Part:
    """What a part says of a setting, fixed or on its grid, replaces what the top of the file says."""
    table = top | own
    grid = {key: values for key, values in _grid(top, known).items() if key not in _fixed(own)}
    grid |= _grid(own, known)
    if not algorithms:
        raise UsageError('no algorithms are given; add a line such as algorithms = ["ppo", "a2c"]')
    envs = [check_text("each of envs", env).strip() for env in _listed(table.get("envs"))]
    if not envs:
        raise UsageError('no envs are given; add a line such as envs = ["CartPole-v1"]')
    for _, settings in algorithms:
        for key in settings.keys() & grid.keys():
            raise UsageError(
                f"{key} is both among an algorithm's kwargs and on the grid; remove one of the two"
            )
    name = check_text("name", table["name"]) if "name" in table else None
    settings = {key: value for key, value in table.items() if key not in (*_PART_KEYS, *grid)}
    return _Part(algorithms, envs, parse_seeds(table.get("seeds", [0])), name, settings, grid)


def _grid(table: dict[str, Any], algorithms: set[str]) -> dict[str, list[Any]]:
    """The values of each setting on the grid, and of each key of env_kwargs as "env_kwargs.KEY"."""
    if not isinstance(table.get("grid", {}), dict):
        raise UsageError(
            "grid must be a table: the line [grid], and below it lines such as lr = [1e-3, 3e-4]"
        )
    lines = {}
    for written, values in table.get("grid", {}).items():
        setting, _, env_key = str(written).partition(".")
        if setting.replace("-", "_") != "env_kwargs":
            lines[written] = values
        elif env_key:
            lines[_ENV_KEY + env_key] = values
        elif isinstance(values, dict) and values:
            lines |= {f"{_ENV_KEY}{key}": listed for key, listed in values.items()}
        else:
            lines[written] = values
    for key, values in lines.items():
        if key in (*_PART_KEYS, *RUN_KEYS) or not isinstance(values, list | tuple) or not values:
            raise UsageError(
                f"[grid] takes a list of values for each setting, got {key} = {values!r}; "
                "any other line belongs above [grid]"
            )
    env_lines = {key: lines.pop(key) for key in list(lines) if str(key).startswith(_ENV_KEY)}
    grid = env_lines | clean_table(lines, (), algorithms)
    for key in grid.keys() & _fixed(table):
        raise UsageError(f"{key} is both fixed and on the grid; remove one of the two")
    return grid


def _fixed(table: dict[str, Any]) -> set[str]:
    """What `table` gives one value to, named as on a grid."""
    return {*table, *(f"{_ENV_KEY}{key}" for key in _env_kwargs(table))}


def _env_kwargs(table: dict[str, Any]) -> dict[str, Any]:
    env_kwargs = table.get("env_kwargs") or {}
    if not isinstance(env_kwargs, dict):
        raise UsageError(f"env_kwargs must be a table such as {{ g = 9.81 }}, got {env_kwargs!r:.80}")
    return env_kwargs


def _labels(algorithms: set[str]) -> dict[str, str]:
    """What each algorithm is called: its class's name, or its import path where two have the same."""
    labels = {algorithm: algorithm_label(policy_class(algorithm)) for algorithm in algorithms - {AUTO}}
    labels |= {AUTO: AUTO} if AUTO in algorithms else {}
    uses = Counter(labels.values())
    return {algorithm: name if uses[name] == 1 else algorithm for algorithm, name in labels.items()}


def _listed(value: Any) -> list[Any]:
    if not value:
        return []
    return value if isinstance(value, list) else [value]
