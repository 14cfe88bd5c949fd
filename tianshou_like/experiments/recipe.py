"""How `train` composed a run, as settings.json holds it, and building the run's policy and env from that."""

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec, WrapperSpec

from tianshou_like.core.catalog import CLASS_NAMES
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import blaming
from tianshou_like.core.hdf5 import from_outline, to_outline
from tianshou_like.core.imports import import_path, is_path, path_of
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.settings import CUSTOM
from tianshou_like.envs.atari import is_game
from tianshou_like.envs.make import resolve
from tianshou_like.envs.opponents import is_run, map_players
from tianshou_like.envs.pool import NO_LIMIT
from tianshou_like.experiments.opponents import evaluation_opponents
from tianshou_like.experiments.presets import ResolvedSettings
from tianshou_like.experiments.settings import BUFFER_NAMES, algorithm_label, evaluation_kwargs, policy_class
from tianshou_like.learning import files
from tianshou_like.policy import ALGORITHMS, Policy, load_policy
from tianshou_like.training import Trainer
from tianshou_like.training.callbacks import Callback, as_list
from tianshou_like.training.logs import ENV_STEPS, Unit, unit_of_record
from tianshou_like.training.rundir import RunDir
from tianshou_like.training.trust import check_trust, code_named

_FILES = ("warm_start", "init_from", "dataset")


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
        folder: The run's directory.
        record: All of settings.json.
    """

    algorithm: str
    env: str | list[str] | None
    seed: int
    settings: dict[str, Any]
    chosen: list[str] | None
    stretching: list[str]
    stored: dict[str, Any]
    unit: Unit
    folder: RunDir
    record: dict[str, Any]

    def check_trust(self, used: Mapping[str, Any], trust: bool) -> None:
        """Refuse `used`, values of this recipe by name, if they name code that is not trusted."""
        check_trust(self.folder.path, self.record, code_named(used), trust)

    def test_env_arguments(self) -> tuple[Any, dict[str, Any]]:
        """The env that the run evaluates on, and the keywords of `make_envs` that build it.

        The env, or the value of a keyword, is "<custom>" where no file can hold it, or there is none.
        """
        keywords = {name: self.settings.get(name) for name in ("max_episode_steps", "wrappers")}
        keywords["env_kwargs"] = evaluation_kwargs(self.env, self.settings)
        keywords["opponents"] = evaluation_opponents(self.settings)
        return self.settings.get("test_env") or self.env or CUSTOM, keywords

    def revised(self, changes: Mapping[str, Any], *, stretched: Collection[str]) -> dict[str, Any]:
        """The recipe as plain data, with `changes`. Those in `stretched` are still the preset's schedules."""
        old = self.stored["settings"]
        new = {name: stored(name, value) for name, value in changes.items()}
        # An older run leaves out what is not set, and that is no change.
        new = {name: value for name, value in new.items() if name in old or value not in (None, [])}
        recipe = self.stored | {"settings": old | new}
        if self.chosen is not None:
            recipe["chosen"] = sorted({*self.chosen, *changes} - {"callbacks", "loggers"})
            recipe["stretching"] = [
                name for name in self.stretching if name in stretched or name not in changes
            ]
        return recipe


def write_recipe(trainer: Trainer, env: Any, seed: int, resolved: ResolvedSettings) -> dict[str, Any]:
    """The recipe of `trainer` as plain data."""
    cls, budget = type(trainer.policy), resolved.unit.budget
    # The parts' final values are stored, so that a later release's defaults cannot change them.
    settled = resolved.settings | trainer.stored_settings()
    if resolved.unit is ENV_STEPS:
        for name in ("buffer_size", "cache_size", "info_keys"):
            settled[name] = getattr(trainer.collector.buffer, BUFFER_NAMES[name])
    if trainer.test_envs is not None and not settled["opponents"] and trainer.test_envs.opponents:
        settled["test_opponents"] = trainer.test_envs.opponents  # which the game may have decided
    for name, value in trainer.policy.settings.items():
        if value != CUSTOM or name not in resolved.chosen:  # or else what was given may still be plain data
            settled[name] = value
    settings = {
        name: stored(name, settled[name]) for name in resolved.settings if name not in (budget, "preset")
    }
    return {
        "algorithm": algorithm_label(cls) if cls in ALGORITHMS.values() else path_of(cls) or CUSTOM,
        "env": stored("env", env),
        "seed": seed,
        "preset": resolved.preset,
        "chosen": sorted(resolved.chosen - {"callbacks", "loggers", budget}),
        "stretching": resolved.stretching,
        "settings": settings,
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
            # The first release, which does not list what was chosen, gave their env_kwargs to any test env.
            settings.setdefault("test_env_kwargs", settings.get("env_kwargs"))
        stretching = [name for name in saved.get("stretching", ()) if Schedule(**settings[name])]
        return Recipe(
            algorithm, saved["env"], seed, settings, chosen, stretching, saved, unit, folder, record
        )


def find_recipe(folder: RunDir) -> Recipe | None:
    """As `read_recipe`, but also None where `folder` holds no run."""
    return read_recipe(folder) if folder.settings.exists() else None


def load_run_policy(
    path: Path, *, best: bool = False, algorithm: str | None = None, trust: bool = False
) -> Policy:
    """Build the last or the best policy of a run directory, or that of a policy file.

    Args:
        path: A run directory, or a policy file. A file belongs to a run if the run wrote that name.
        best: For a directory, take the best policy instead of the last.
        algorithm: The policy's class, in place of the one that the run names.
        trust: Import what the run names, though another user made it.
    """
    path = path.absolute()
    folder = RunDir(path if path.is_dir() else path.parent)
    if best and not (path.is_dir() and folder.best.exists()):
        raise UsageError(f"--best needs a run directory with a {folder.best.name}, which {path} is not")
    # Until its first checkpoint a run has only a best policy.
    if best or (path.is_dir() and folder.best.exists() and not folder.last.exists()):
        path = folder.best
    is_the_runs = path in (
        folder.path,
        folder.last,
        *folder.path.glob("best_policy*.h5"),
        *folder.snapshots().values(),
    )
    needed: dict[str, Any] = {}
    if is_the_runs and folder.settings.exists():
        record, recipe = folder.read_settings(), read_recipe(folder)
        for name, in_file in record["settings"]["policy"].items():
            value = in_file if recipe is None else recipe.settings.get(name, CUSTOM)
            if code_named({name: value}) or in_file == CUSTOM != value:
                needed[name] = value
        named = record.get("algorithm") if recipe is None else recipe.algorithm
        if algorithm is None and is_path(named):
            needed["cls"] = named
        check_trust(folder.path, record, code_named(needed), trust)
    if cls := algorithm or needed.get("cls"):
        needed["cls"] = policy_class(cls)
    try:
        return load_policy(path, **needed)
    except FileFormatError:
        raise
    except UsageError:
        saved = files.read(files.locate(path))["class"]
        if cls or saved in CLASS_NAMES:
            raise
        raise UsageError(
            f"the policy in {path} is a {saved}, and no import path of that is recorded; "
            "give --algorithm module:Class"
        ) from None


def stored(name: str, value: Any) -> Any:
    """The value of the setting `name` as settings.json holds it."""
    if name in ("callbacks", "loggers"):
        value = _recordable(value)
    elif name == "wrappers" and isinstance(value, list | tuple):
        value = [_named(wrapper) for wrapper in value]
    elif name in ("buffer", "sampler") and callable(value):
        value = _named(value)
    elif name in ("env", "test_env") and isinstance(value, list | tuple):
        value = [path_of(source) or source for source in value]
    elif name in ("env", "test_env"):
        value = path_of(value) or value
    elif name in _FILES and isinstance(value, str | os.PathLike):
        value = _absolute(value)
    elif name in ("opponents", "test_opponents") and value is not None:
        value = map_players(lambda player: _absolute(player) if is_run(player) else _named(player), value)
    return _plain(value)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Schedule):
        return dict(vars(value))
    try:
        # A tuple within a mapping, as in env_kwargs, is marked so that it comes back as one.
        return to_outline(list(value) if isinstance(value, tuple) else value)
    except UsageError:
        return CUSTOM


def _named(value: Any) -> Any:
    """`value` as an import path if it is an importable class or function, or a partial of one by keywords."""
    if isinstance(value, functools.partial) and not value.args and (path := path_of(value.func)):
        return {"path": path, "kwargs": dict(value.keywords)}
    return path_of(value) or value


def _recordable(entries: Any) -> list[Any]:
    """Those callbacks or loggers that a run records: import paths, and importable subclasses of Callback.

    An object has state that no path holds, and a function is often meant for one call of `train` only.
    """
    classes = [_named(e) if isinstance(e, type) and issubclass(e, Callback) else e for e in as_list(entries)]
    return [entry for entry in classes if is_path(entry)]


def join_plugins(recorded: Any, given: Any) -> Any:
    """The `given` callbacks or loggers, after those `recorded` that they do not replace. None drops all."""
    if given is None or not isinstance(given := as_list(given), list):
        return given
    replaced = {_path(entry) or path_of(entry) or path_of(type(entry)) for entry in given}
    return [entry for entry in as_list(recorded) if _path(entry) not in replaced] + given


def _path(entry: Any) -> str | None:
    path = entry.get("path") if isinstance(entry, Mapping) else entry
    return path if isinstance(path, str) and is_path(path) else None


def env_spec_of(recipe: Recipe) -> EnvSpec | None:
    """The env that a run trained on, with its arguments, time limit and wrappers, which are imported.

    It is None unless `train` was given one Gymnasium id, and for Atari games, which get our preprocessing.
    """
    if not isinstance(recipe.env, str) or recipe.env.startswith((CUSTOM, "envpool:")):
        return None
    spec = resolve(recipe.env)
    if not isinstance(spec, EnvSpec) or is_game(spec):
        return None
    env_kwargs, wrappers, limit = map(recipe.settings.get, ("env_kwargs", "wrappers", "max_episode_steps"))
    if CUSTOM in (env_kwargs, wrappers):
        raise UsageError("the run was given env_kwargs or wrappers that no file can hold")
    imported = [import_path(entry, "a wrapper") for entry in as_list(wrappers)]
    specs = [WrapperSpec(one.path.rpartition(":")[2], one.path, one.kwargs) for one in imported]
    return dataclasses.replace(
        spec,
        kwargs=spec.kwargs | (env_kwargs or {}),
        max_episode_steps=None if limit == NO_LIMIT else limit or spec.max_episode_steps,
        additional_wrappers=(*spec.additional_wrappers, *specs),
    )
