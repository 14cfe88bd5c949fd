"""How `train` composed a run, as settings.json holds it."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.core.imports import is_path, path_of
from tianshou_like.core.state import from_outline, to_outline
from tianshou_like.experiments.settings import algorithm_name, policy_class
from tianshou_like.learning.files import CUSTOM
from tianshou_like.learning.settings import is_data
from tianshou_like.policy import Policy
from tianshou_like.policy.registry import ALGORITHMS, load_policy
from tianshou_like.training import Trainer
from tianshou_like.training.rundir import RunDir


@dataclass(frozen=True)
class Recipe:
    """The arguments of `train`. One that no file can hold reads "<custom>"."""

    algorithm: str
    env: str | list[str]
    seed: int
    settings: dict[str, Any]

    def test_env_arguments(self) -> tuple[Any, dict[str, Any]]:
        """The env that the run evaluates on, and the keywords of `make_envs` that build it.

        The env, or the value of a keyword, is "<custom>" where no file can hold it.
        """
        keywords = {name: self.settings.get(name) for name in ("max_episode_steps", "env_kwargs")}
        return self.settings.get("test_env") or self.env, keywords


def load_run_policy(run: PathLike, *, best: bool = False, **options: Any) -> Policy:
    """Build a run's policy. Code that the run names is imported, which is said on standard error.

    Args:
        run: A run directory, or a policy file. For a file, the run is the directory that it lies in, if any.
        best: For a directory, take the best policy instead of the last.
        **options: As for `load_policy`.
    """
    path = Path(run).expanduser()
    if not path.exists():
        raise UsageError(f"{run} does not exist; give a run directory or a policy file")
    folder = RunDir(path if path.is_dir() else path.parent)
    if best and not (path.is_dir() and folder.best.exists()):
        raise UsageError(f"--best needs a run directory with a {folder.best.name}, which {run} is not")
    # Until its first checkpoint a run has only a best policy.
    if best or (path.is_dir() and folder.best.exists() and not folder.last.exists()):
        path = folder.best
    recipe = read_recipe(folder) if folder.settings.exists() else None
    if recipe is None:
        return load_policy(path, **options)
    named = {"cls": recipe.algorithm} | {
        name: recipe.settings.get(name) for name in folder.read_settings()["settings"]["policy"]
    }
    named = {name: value for name, value in named.items() if name not in options and names_code(value)}
    announce_imports(named.values())
    if "cls" in named:
        named["cls"] = policy_class(named["cls"])
    return load_policy(path, **named, **options)


def names_code(value: Any) -> bool:
    """Whether a recorded value is an import path. A device such as "cuda:0" is none."""
    path = value.get("path") if isinstance(value, Mapping) else value
    return is_path(path) and not path.rpartition(":")[2].isdecimal() and not path.startswith("envpool:")


def announce_imports(values: Iterable[Any]) -> None:
    """Say which code is about to be imported because a run directory names it, in `values` or their lists."""
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    paths = [item["path"] if isinstance(item, Mapping) else item for item in items if names_code(item)]
    if paths:
        print(f"importing what the run names: {', '.join(dict.fromkeys(paths))}", file=sys.stderr)


def write_recipe(trainer: Trainer, env: Any, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    """The recipe of `trainer` as plain data."""
    cls, buffer = type(trainer.policy), trainer.collector.buffer
    # What the parts settled is stored as settled, so that a later release's defaults cannot change it.
    settled = settings | trainer.policy.settings | vars(trainer.plan)
    settled |= {"buffer_size": buffer.size, "cache_size": buffer.cache_size, "info_keys": buffer.info_keys}
    if isinstance(settled["warm_start"], str | os.PathLike):
        settled["warm_start"] = os.path.abspath(os.path.expanduser(settled["warm_start"]))
    passing = ("callbacks", "loggers", "total_steps")
    stored = {name: _stored(settled[name]) for name in settings if name not in passing}
    algorithm = algorithm_name(cls) if cls in ALGORITHMS.values() else path_of(cls) or CUSTOM
    return {"algorithm": algorithm, "env": _stored(env), "seed": seed, "settings": stored}


def read_recipe(folder: RunDir) -> Recipe | None:
    """The recipe of the run in `folder`, with its latest `total_steps`; None for one composed by hand."""
    record = folder.read_settings()
    if record.get("train") is None:
        return None
    with blaming(folder.settings):
        stored = record["train"]
        settings = from_outline(stored["settings"]) | {"total_steps": record["total_steps"]}
        recipe = Recipe(stored["algorithm"], stored["env"], stored["seed"], settings)
        if not (isinstance(recipe.algorithm, str) and type(recipe.seed) is int and recipe.seed >= 0):
            raise ValueError(f"its algorithm is {recipe.algorithm!r:.40} and its seed {recipe.seed!r:.40}")
    return recipe


def _stored(value: Any) -> Any:
    if isinstance(value, Mapping):
        try:
            return to_outline(value)  # so that a tuple in env_kwargs comes back as one
        except UsageError:
            return CUSTOM
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if is_data(value) else CUSTOM
