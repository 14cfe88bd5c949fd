"""The flat settings of `train`: which part takes each, and the presets that fill them in."""

import copy
import functools
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError, check_choice, check_count, unknown
from tianshou_like.core.imports import import_path, is_path
from tianshou_like.core.schedule import is_schedule_table
from tianshou_like.core.settings import declared
from tianshou_like.experiments import replay
from tianshou_like.experiments.families import family_of
from tianshou_like.experiments.fast import FAST, fast_settings
from tianshou_like.learning import Policy
from tianshou_like.learning.settings import keywords
from tianshou_like.policy import ALGORITHMS
from tianshou_like.training import Trainer
from tianshou_like.training.logs import ENV_STEPS, UPDATES, Unit
from tianshou_like.training.settings import OF_COLLECTING

ENV_DEFAULTS: dict[str, Any] = {"max_episode_steps": None, "env_kwargs": None}
POOL_DEFAULTS: dict[str, Any] = {
    "num_envs": 1,
    "workers": 0,
    "start_method": None,
    "step_timeout": None,
    "max_restarts": 0,
    "replay": None,
}
OTHER_DEFAULTS: dict[str, Any] = {
    "total_steps": 100_000,
    "asynchronous": False,
    "test_env": None,
    "buffer_size": None,
    "cache_size": None,
    "info_keys": None,
    "life_lost": False,
    "warm_start": None,
}
OPTIONAL_DEFAULTS: dict[str, Any] = dict.fromkeys(
    ("preset", "wrappers", "test_env_kwargs", "eval_num_envs", "init_from", "dataset", "total_updates")
) | dict.fromkeys(replay.SETTINGS)
TRAINER_DEFAULTS = {name: one.default for name, one in declared(Trainer).items()}
ONLINE_ONLY = (
    *("total_steps", "num_envs", "replay", "asynchronous", "warm_start"),
    *("buffer", "buffer_size", "cache_size", "info_keys", "life_lost", *OF_COLLECTING),
)
"""The settings that say how steps are collected and stored, which a run on a dataset does not have."""
TOTAL_UPDATES = 100_000  # where the preset has no such budget
PRESETS = ("atari", "classic", FAST, "mujoco", "plain")


@dataclass(frozen=True)
class Choice:
    """The settings of a new run, and where they came from.

    Args:
        settings: Every setting: those given, then the preset's, then the defaults.
        chosen: The names of those that are no defaults.
        asked: The preset that was asked for, or else the env's family.
        preset: The preset in use. Where "fast" has nothing for the algorithm it is the env's family, and
            where a family has nothing it is "plain".
        stretching: The preset's schedules that run down to 0, and so stretch to a longer budget.
        unit: What the run's clock counts.
    """

    settings: dict[str, Any]
    chosen: frozenset[str]
    asked: str
    preset: str
    stretching: list[str]
    unit: Unit


def policy_class(algorithm: Any) -> type[Policy]:
    """The class for a name in any case, such as "sac" or "SAC", for an import path, or the class itself."""
    if is_path(algorithm):
        imported = import_path(algorithm, "a subclass of tl.Policy")
        if not (isinstance(imported.target, type) and issubclass(imported.target, Policy)):
            raise UsageError(
                f"{imported.path!r} should be a subclass of tl.Policy, but it is {imported.target!r:.60}"
            )
        return imported.target
    if isinstance(algorithm, type) and issubclass(algorithm, Policy):
        return algorithm
    name = algorithm.lower() if isinstance(algorithm, str) else algorithm
    return ALGORITHMS[check_choice("algorithm", name, ALGORITHMS)]


def algorithm_name(cls: type[Policy]) -> str | None:
    """The name of the built-in algorithm that `cls` is or extends."""
    return next((name for name, known in ALGORITHMS.items() if issubclass(cls, known)), None)


def algorithm_label(cls: type[Policy]) -> str:
    """The name under which runs of `cls` are reported: "sac" for SACPolicy, "tqc" for a user's TQC."""
    registered = (name for name, known in ALGORITHMS.items() if known is cls)
    return next(registered, cls.__name__.removesuffix("Policy").lower() or "policy")


def policy_defaults(cls: type[Policy]) -> dict[str, Any]:
    """The settings that go to the policy. The seed is the run's."""
    return {name: parameter.default for name, parameter in keywords(cls).items() if name != "seed"}


def defaults(cls: type[Policy]) -> dict[str, Any]:
    """Every setting of a run with its default."""
    shared = OTHER_DEFAULTS | OPTIONAL_DEFAULTS | ENV_DEFAULTS | POOL_DEFAULTS | TRAINER_DEFAULTS
    training = vars(cls.defaults) | {
        "priority_beta": None
    }  # the trainer's to fill in, if there are priorities
    return shared | training | policy_defaults(cls)


def without_policys_own(cls: type[Policy], settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` as the other parts see them. An optional name that the policy also has is its alone."""
    shared = policy_defaults(cls).keys() & {*OPTIONAL_DEFAULTS, "snapshot_every"}
    return {**settings, **dict.fromkeys(shared)}


def unit_of(cls: type[Policy], settings: Mapping[str, Any]) -> Unit:
    """What the clock of a run with these settings counts."""
    return ENV_STEPS if without_policys_own(cls, settings).get("dataset") is None else UPDATES


def check_apply(cls: type[Policy], given: Mapping[str, Any], unit: Unit) -> None:
    """Refuse the settings of online runs in an offline one, and the reverse."""
    foreign = ONLINE_ONLY if unit is UPDATES else ("dataset", "total_updates")
    for name in foreign:
        value = given.get(name)
        if value is None or name in policy_defaults(cls):
            continue
        if unit is ENV_STEPS:
            raise UsageError(f"{name} is for a run that begins with a dataset; this one counts total_steps")
        if name == "total_steps":
            raise UsageError("a run on a dataset takes no env steps; give total_updates, not total_steps")
        raise UsageError(f"{name} does not apply to a run on a dataset, which collects nothing")


def check_names(cls: type[Policy], names: Iterable[str]) -> None:
    """Refuse a name that is no setting of a run of `cls`."""
    valid = defaults(cls)
    for name in names:
        if name not in valid:
            others = [other for other, known in ALGORITHMS.items() if name in policy_defaults(known)]
            if others:
                raise UsageError(f"{name!r} is a setting of {', '.join(others)}, not of {cls.__name__}")
            raise unknown("setting", name, valid)


def resolve(cls: type[Policy], env: object, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of a run: those `given`, then the preset's, then the defaults."""
    return choose(cls, env, given).settings


def choose(cls: type[Policy], env: object, given: Mapping[str, Any]) -> Choice:
    """The settings of a new run of `cls` on `env`."""
    check_names(cls, given)
    unit = unit_of(cls, given)
    check_apply(cls, given, unit)
    asked = without_policys_own(cls, given)
    wanted = None if asked.get("preset") is None else check_choice("preset", asked["preset"], PRESETS)
    family = wanted if wanted and wanted != FAST else family_of(env, given.get("env_kwargs"))
    in_use = family if has_preset(cls, family) else "plain"
    algorithm = algorithm_name(cls)
    preset = copy.deepcopy(_presets().get(family, {}).get(algorithm, {}))
    if family == "classic" and given.get("recurrent"):
        preset |= copy.deepcopy(_presets().get("recurrent", {}).get(algorithm, {}))
    if wanted == FAST and unit is ENV_STEPS and (faster := fast_settings(algorithm, env, family)):
        preset |= faster
        in_use = FAST
    if asked.get("init_from") is not None:
        preset["start_steps"] = 0
    unused = {*(ONLINE_ONLY if unit is UPDATES else ["total_updates"])} - policy_defaults(cls).keys()
    preset = {name: value for name, value in preset.items() if name not in unused}
    settings = defaults(cls) | preset | dict(given) | replay.settled_by_buffer(asked)
    if unit is UPDATES:
        settings = {name: value for name, value in settings.items() if name not in unused}
        if settings["total_updates"] is None:
            settings["total_updates"] = preset.get("total_updates", TOTAL_UPDATES)
    stretching = [
        name
        for name, value in preset.items()
        if name not in given and is_schedule_table(value) and value["end"] == 0
    ]
    for name in stretching:
        settings[name]["horizon"] = max(
            settings[name]["horizon"], check_count(unit.budget, settings[unit.budget])
        )
    return Choice(settings, frozenset((*preset, *given)), wanted or family, in_use, stretching, unit)


def has_preset(cls: type[Policy], family: str) -> bool:
    """Whether the family has settings for `cls`, or for the built-in algorithm that it extends."""
    return algorithm_name(cls) in _presets().get(family, {})


def evaluation_kwargs(env: Any, settings: Mapping[str, Any]) -> Any:
    """The keywords of the env that evaluates: its own, or else those of `env` if it is built from that."""
    if settings.get("test_env_kwargs") is not None:
        return settings["test_env_kwargs"]
    return settings.get("env_kwargs") if settings.get("test_env") in (None, env) else None


@functools.cache
def _presets() -> dict[str, Any]:
    """The settings of each family, by algorithm. A key left out takes its constructor's default.

    With `recurrent` set, the family "recurrent" is laid over "classic". A schedule that runs down to 0
    stretches to a budget beyond its horizon.
    """
    presets: dict[str, Any] = {}
    for file in Path(__file__).with_name("presets").glob("*.toml"):
        for family, settings in tomllib.loads(file.read_text(encoding="utf-8")).items():
            presets.setdefault(family, {})[file.stem] = settings
    return presets
