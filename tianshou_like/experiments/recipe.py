"""How `train` composed a run, as settings.json holds it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import blaming
from tianshou_like.core.state import from_outline, to_outline
from tianshou_like.experiments.settings import algorithm_name
from tianshou_like.learning.files import CUSTOM
from tianshou_like.learning.settings import is_data
from tianshou_like.policy.registry import ALGORITHMS
from tianshou_like.training import Trainer
from tianshou_like.training.rundir import RunDir


@dataclass(frozen=True)
class Recipe:
    """The arguments of `train`. One that no file can hold reads "<custom>"."""

    algorithm: str
    env: str | list[str]
    seed: int
    settings: dict[str, Any]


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
    algorithm = algorithm_name(cls) if cls in ALGORITHMS.values() else CUSTOM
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
