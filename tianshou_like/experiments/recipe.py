"""How `train` composed a run, as settings.json holds it."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.core.imports import path_of
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.state import from_outline, to_outline
from tianshou_like.experiments import plugins
from tianshou_like.experiments.settings import (
    OPTIONAL_DEFAULTS,
    Choice,
    algorithm_label,
    evaluation_kwargs,
    policy_class,
)
from tianshou_like.learning import Policy
from tianshou_like.learning.files import CUSTOM
from tianshou_like.policy import ALGORITHMS, load_policy
from tianshou_like.training import Trainer
from tianshou_like.training.logs import ENV_STEPS, Unit, unit_of_record
from tianshou_like.training.rundir import RunDir

_FILES = ("warm_start", "init_from", "dataset")
_RECORDED_IF_SET = (*OPTIONAL_DEFAULTS, "snapshot_every", "callbacks", "loggers")


@dataclass(frozen=True)
class Recipe:
    """The arguments of `train`. One that no file can hold reads "<custom>".

    Args:
        algorithm: A built-in algorithm's name, or an import path.
        env: An id, an import path, or a list of them; None for an offline run without one.
        seed: The run's seed.
        settings: Every setting as it stands now, after any changes on resuming.
        chosen: The settings that the user or the preset gave; None where the run does not say.
        stretching: The preset's schedules that stretch to a longer budget.
        stored: All this as the file has it.
        unit: What the run's clock counts.
    """

    algorithm: str
    env: str | list[str] | None
    seed: int
    settings: dict[str, Any]
    chosen: list[str] | None
    stretching: list[str]
    stored: dict[str, Any]
    unit: Unit

    def test_env_arguments(self) -> tuple[Any, dict[str, Any]]:
        """The env that the run evaluates on, and the keywords of `make_envs` that build it.

        The env, or the value of a keyword, is "<custom>" where no file can hold it, or there is none.
        """
        keywords = {
            "max_episode_steps": self.settings.get("max_episode_steps"),
            "env_kwargs": evaluation_kwargs(self.env, self.settings),
        }
        if self.settings.get("wrappers"):
            keywords["wrappers"] = self.settings["wrappers"]
        return self.settings.get("test_env") or self.env or CUSTOM, keywords

    def revised(self, changes: Mapping[str, Any], *, stretched: Collection[str]) -> dict[str, Any]:
        """The recipe as plain data, with `changes`. Those in `stretched` are still the preset's schedules."""
        settings = self.stored["settings"] | {name: stored(name, value) for name, value in changes.items()}
        recipe = self.stored | {"settings": _without_unset(settings)}
        if self.chosen is not None:
            recipe["chosen"] = sorted({*self.chosen, *changes} - {"callbacks", "loggers"})
            recipe["stretching"] = [
                name for name in self.stretching if name in stretched or name not in changes
            ]
        return recipe


def write_recipe(trainer: Trainer, env: Any, seed: int, choice: Choice) -> dict[str, Any]:
    """The recipe of `trainer` as plain data."""
    cls, budget = type(trainer.policy), choice.unit.budget
    # What the parts settled is stored as settled, so that a later release's defaults cannot change it.
    settled = choice.settings | vars(trainer.plan) | {"preset": None}  # its values are stored instead
    if choice.unit is ENV_STEPS:
        buffer = trainer.collector.buffer
        settled |= {
            "buffer_size": buffer.size,
            "cache_size": buffer.cache_size,
            "info_keys": buffer.info_keys,
        }
    for name, value in trainer.policy.settings.items():
        if value != CUSTOM or name not in choice.chosen:  # or else what was given may still be plain data
            settled[name] = value
    settings = {name: stored(name, settled[name]) for name in choice.settings if name != budget}
    return {
        "algorithm": algorithm_label(cls) if cls in ALGORITHMS.values() else path_of(cls) or CUSTOM,
        "env": stored("env", env),
        "seed": seed,
        "preset": choice.preset,
        "chosen": sorted(choice.chosen - {"callbacks", "loggers", budget}),
        "stretching": choice.stretching,
        "settings": _without_unset(settings),
    }


def read_recipe(folder: RunDir) -> Recipe | None:
    """The recipe of the run in `folder`, with its latest budget; None for one composed by hand."""
    record = folder.read_settings()
    if record.get("train") is None:
        return None
    with blaming(folder.settings):
        saved = record["train"]
        unit = unit_of_record(record)
        settings = from_outline(saved["settings"]) | {unit.budget: record[unit.budget]}
        algorithm, seed = saved["algorithm"], saved["seed"]
        if not (isinstance(algorithm, str) and type(seed) is int and seed >= 0):
            raise ValueError(f"its algorithm is {algorithm!r:.40} and its seed {seed!r:.40}")
        chosen = [str(name) for name in saved["chosen"]] if "chosen" in saved else None
        if chosen is None and settings.get("test_env") is not None:
            # The runs that do not list what was chosen also gave their env_kwargs to any test env.
            settings.setdefault("test_env_kwargs", settings.get("env_kwargs"))
        stretching = [name for name in saved.get("stretching", ()) if Schedule(**settings[name])]
        return Recipe(algorithm, saved["env"], seed, settings, chosen, stretching, saved, unit)


def find_recipe(folder: RunDir) -> Recipe | None:
    """As `read_recipe`, but also None where `folder` holds no run."""
    return read_recipe(folder) if folder.settings.exists() else None


def load_run_policy(run: PathLike, *, best: bool = False, **options: Any) -> Policy:
    """Build a run's policy. Code that the run names is imported, which is said on standard error.

    Args:
        run: A run directory, or a policy file. A file counts as a run's only under the name that it gave.
        best: For a directory, take the best policy instead of the last.
        **options: As for `load_policy`.
    """
    path = Path(run).expanduser().absolute()
    if not path.exists():
        raise UsageError(f"{run} does not exist; give a run directory or a policy file")
    folder = RunDir(path if path.is_dir() else path.parent)
    if best and not (path.is_dir() and folder.best.exists()):
        raise UsageError(f"--best needs a run directory with a {folder.best.name}, which {run} is not")
    # Until its first checkpoint a run has only a best policy.
    if best or (path.is_dir() and folder.best.exists() and not folder.last.exists()):
        path = folder.best
    is_the_runs = path in (folder.path, folder.last, folder.best, *folder.snapshots().values())
    recipe = read_recipe(folder) if is_the_runs and folder.settings.exists() else None
    if recipe is None:
        return load_policy(path, **options)
    needed: dict[str, Any] = {"cls": recipe.algorithm} if plugins.names_code(recipe.algorithm) else {}
    for name, in_file in folder.read_settings()["settings"]["policy"].items():
        value = recipe.settings.get(name, CUSTOM)
        if plugins.names_code(value) or in_file == CUSTOM != value:
            needed[name] = value
    needed = {name: value for name, value in needed.items() if name not in options}
    plugins.announce_imports(needed.values())
    if "cls" in needed:
        needed["cls"] = policy_class(needed["cls"])
    return load_policy(path, **needed, **options)


def stored(name: str, value: Any) -> Any:
    """The value of the setting `name` as settings.json holds it."""
    if name in ("callbacks", "loggers"):
        value = plugins.lasting(value)
    elif name == "wrappers" and isinstance(value, list | tuple):
        value = [plugins.named(wrapper) for wrapper in value]
    elif name in ("buffer", "sampler") and callable(value):
        value = plugins.named(value)
    elif name in ("env", "test_env") and isinstance(value, list | tuple):
        value = [path_of(source) or source for source in value]
    elif name in ("env", "test_env"):
        value = path_of(value) or value
    elif name in _FILES and isinstance(value, str | os.PathLike):
        value = os.path.abspath(os.path.expanduser(value))
    return _plain(value)


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Schedule):
        return dict(vars(value))
    try:
        # A tuple within a mapping, as in env_kwargs, is marked so that it comes back as one.
        return to_outline(list(value) if isinstance(value, tuple) else value)
    except UsageError:
        return CUSTOM


def _without_unset(settings: dict[str, Any]) -> dict[str, Any]:
    """Runs that use none of the optional settings compare equal, whichever release wrote them."""
    unset = [name for name in _RECORDED_IF_SET if settings.get(name) in (None, [])]
    return {name: value for name, value in settings.items() if name not in unset}
