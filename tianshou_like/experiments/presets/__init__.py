"""Presets: the settings that a run gets unless it is given others, and the algorithm that "auto" chooses.

Each TOML file here holds one algorithm's settings for each family of envs: "mujoco", "atari", "classic" and,
for simulators of many envs, "batched". ../fast.toml holds what the preset "fast" changes in them.
"""

import copy
import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.spaces import Box

from tianshou_like.core.errors import EnvError, UsageError, check_count, require
from tianshou_like.core.schedule import is_schedule_table
from tianshou_like.core.spaces import leaves
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.data.layout import check_info_keys
from tianshou_like.envs import EnvPool
from tianshou_like.envs.atari import is_atari, wants_frames
from tianshou_like.envs.envpool import is_envpool
from tianshou_like.envs.make import borrow_envs, is_simulator
from tianshou_like.envs.simulators import count_envs
from tianshou_like.experiments.buffers import Spaces
from tianshou_like.experiments.settings import (
    BUFFER_NAMES,
    RUN_SETTINGS,
    applicable,
    check_given,
    defaults,
    unit_of,
)
from tianshou_like.learning import files
from tianshou_like.learning.transfer import starting_settings
from tianshou_like.policy import ALGORITHMS, Policy
from tianshou_like.training.logs import ENV_STEPS, UPDATES, Unit

AUTO, BATCHED, FAST = "auto", "batched", "fast"
_MANY_ENVS = 256  # from this many, a simulator gets the preset "batched"
_TOTAL_UPDATES = 100_000  # where the preset has no such budget
_WINDOWS = 8  # the fewest in a default batch of a recurrent policy that learns from replay
# An attribute that the envs of each family have, under any wrappers, and that a worker can send.
_MARKS = {"mujoco": "init_qpos", "atari": "continuous_action_threshold"}


@dataclass(frozen=True)
class ResolvedSettings:
    """The settings of a new run, and where they came from.

    Args:
        settings: Every setting: those given, those that fit `init_from`, the preset's, and the defaults.
        chosen: The names of those that the user or the preset gave.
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


def resolve(cls: type[Policy], env: object, given: Mapping[str, Any]) -> ResolvedSettings:
    """The settings of a new run of `cls` on `env`."""
    unit = unit_of(given)
    check_given(cls, given, unit)
    wanted = RUN_SETTINGS["preset"].check(given.get("preset"))
    family = family_of(env, given.get("env_kwargs")) if wanted in (None, FAST) else wanted
    if wanted in (None, FAST) and unit is ENV_STEPS and _is_large_batch(env) and has_preset(cls, BATCHED):
        family = BATCHED
    in_use = family if has_preset(cls, family) else "plain"
    algorithm = _built_in_name(cls)
    preset = dict(_presets().get(family, {}).get(algorithm, {}))
    if family == BATCHED and preset:
        num_envs = count_envs(env) or check_count("num_envs", given.get("num_envs", preset["num_envs"]))
        preset = {name: _for_envs(value, num_envs) for name, value in preset.items()}
    if family == "classic" and given.get("recurrent"):
        preset |= _presets().get("recurrent", {}).get(algorithm, {})
    if wanted == FAST and unit is ENV_STEPS:
        for name in (family, mujoco_name(env)):
            if faster := _fast_presets().get(name, {}).get(algorithm):
                preset |= faster
                in_use = FAST
    starting: dict[str, Any] = {}
    if RUN_SETTINGS["init_from"].check(given.get("init_from")) is not None:
        starting = starting_settings(cls, files.read(files.locate(given["init_from"])))
        preset["start_steps"] = 0
    preset = copy.deepcopy(applicable(preset, unit))
    if unit is ENV_STEPS:
        preset.pop("total_updates", None)
    settings = defaults(cls) | preset | starting | dict(given) | _settings_of_own_buffer(given)
    settings = applicable(settings, unit)
    has_windows = settings.get("recurrent") and algorithm and "burn_in" in defaults(ALGORITHMS[algorithm])
    if has_windows and "batch_size" not in given:
        # The steps of one window are much alike, so a batch needs several windows.
        rows = _WINDOWS * check_count("seq_len", settings["seq_len"])
        settings["batch_size"] = max(settings["batch_size"], rows)
    if unit is UPDATES and settings["total_updates"] is None:
        settings["total_updates"] = preset.get("total_updates", _TOTAL_UPDATES)
    budget = check_count(unit.budget, settings[unit.budget])
    stretching = [
        name
        for name, value in preset.items()
        if name not in given and is_schedule_table(value) and value["end"] == 0
    ]
    for name in stretching:
        settings[name]["horizon"] = max(settings[name]["horizon"], budget)
    return ResolvedSettings(
        settings, frozenset((*preset, *given)), wanted or family, in_use, stretching, unit
    )


def _is_large_batch(env: object) -> bool:
    return is_simulator(env) and (count_envs(env) or 0) >= _MANY_ENVS


def _for_envs(value: Any, num_envs: int) -> Any:
    """A value of the preset "batched", which may be given for each env, or be shared by all."""
    match value:
        case {"per_env": each}:
            return each * num_envs
        case {"over_envs": total}:
            return total / num_envs
    return value


def has_preset(cls: type[Policy], family: str) -> bool:
    """Whether the family has settings for `cls`, or for the built-in algorithm that it extends."""
    return _built_in_name(cls) in _presets().get(family, {})


def is_auto(algorithm: object) -> bool:
    """Whether `algorithm` leaves the choice to us."""
    return isinstance(algorithm, str) and algorithm.strip().lower() == AUTO


def settle_auto(algorithm: Any, env: Any, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The algorithm and the settings of a run. For "auto", the preset is "fast" unless another is given."""
    if not is_auto(algorithm):
        return algorithm, dict(settings)
    if env is None or settings.get("dataset") is not None:
        raise UsageError(
            '"auto" chooses an algorithm to train on an env; for a dataset name one, such as iql'
        )
    preset = FAST if settings.get("preset") is None else settings["preset"]
    return _fastest_algorithm(env, settings), {**settings, "preset": preset}


def _fastest_algorithm(env: Any, settings: Mapping[str, Any]) -> str:
    family = family_of(env, settings.get("env_kwargs"))
    if family == "mujoco":
        by_algorithm = _fast_presets().get(mujoco_name(env) or family, _fast_presets()[family])
        return str(next(iter(by_algorithm)))
    if family == "atari" or settings.get("recurrent") or _is_large_batch(env):
        return "ppo"
    # On small control tasks SAC learns with its usual settings, where PPO needs tuning.
    parts = [leaf.space for leaf in leaves(spaces_of_env(env, settings).action_space)]
    return "sac" if all(isinstance(part, Box) and part.is_bounded() for part in parts) else "ppo"


def spaces_of_env(env: Any, settings: Mapping[str, Any]) -> Spaces:
    """The spaces that a run on `env` with these settings would have."""
    if is_envpool(env):  # which would be closed below
        return Spaces(env.observation_space, env.action_space)
    names = ("env_kwargs", "wrappers", "opponents", "workers", "start_method")
    options = {name: settings[name] for name in names if settings.get(name)}
    with borrow_envs(env[:1] if isinstance(env, list | tuple) else env, **options) as envs:
        return Spaces(envs.observation_space, envs.action_space)


def family_of(env: object, env_kwargs: object = None) -> str:
    """The family of an id or a spec, before anything is built. That of a factory is "classic"."""
    names_envpool = isinstance(env, str) and env.startswith("envpool:")
    keywords = env_kwargs if isinstance(env_kwargs, Mapping) else {}
    if not names_envpool and _is_game(env, _id_of(env)) and wants_frames(keywords):
        return "atari"
    return "mujoco" if mujoco_name(env) else "classic"


def mujoco_name(env: object) -> str | None:
    """Such as "Hopper" for any version of one of Gymnasium's MuJoCo envs, and None for any other env."""
    name = _id_of(env)
    specs = (spec for spec in gymnasium.registry.values() if name in (spec.id, spec.name))
    return next((spec.name for spec in specs if ".mujoco." in str(spec.entry_point)), None)


def family_of_built(envs: EnvPool, env: object) -> str:
    """The family of the envs that were built from `env`, whatever wraps them."""
    if isinstance(env, str) and env.startswith("envpool:"):
        config = require("envpool", "envpool").make_spec(env.removeprefix("envpool:")).config
        return "atari" if hasattr(config, "episodic_life") else "classic"
    for family, attribute in _MARKS.items():
        try:
            envs.get_attr(attribute)
        except (AttributeError, EnvError, UsageError):
            continue
        return family
    return "classic"


def _id_of(env: object) -> Any:
    """The id in "envpool:id", "module:id" or an EnvSpec."""
    return env.rpartition(":")[2] if isinstance(env, str) else getattr(env, "id", None)


def _is_game(env: object, name: object) -> bool:
    """Whether `env` is an Atari id. ale-py registers those only once it is imported."""
    spec = gymnasium.registry.get(name) if isinstance(name, str) else None
    if spec is not None:
        return is_atari(spec)
    return isinstance(env, str) and (env.startswith(("ALE/", "ale_py:")) or "NoFrameskip-v" in env)


def _built_in_name(cls: type[Policy]) -> str | None:
    """The name of the built-in algorithm that `cls` is or extends."""
    return next((name for name, known in ALGORITHMS.items() if issubclass(cls, known)), None)


def _settings_of_own_buffer(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a ready-made `buffer` among `given` decides. `given` may not say otherwise."""
    buffer = given.get("buffer")
    if not isinstance(buffer, CachedReplayBuffer):
        return {}
    settled = {name: getattr(buffer, option) for name, option in BUFFER_NAMES.items()}
    for name in settled.keys() & given.keys():
        asked = check_info_keys(given[name]) if name == "info_keys" else given[name]
        if given[name] is not None and asked != settled[name]:
            raise UsageError(
                f"{name}={given[name]!r} does not apply to a ready-made buffer, which has {settled[name]!r}; "
                "build it with that, or give its class"
            )
    return settled


@functools.cache
def _presets() -> dict[str, Any]:
    """The settings of each family, by algorithm. For a recurrent policy, "recurrent" overrides "classic"."""
    presets: dict[str, Any] = {}
    for file in Path(__file__).parent.glob("*.toml"):
        for family, settings in tomllib.loads(file.read_text(encoding="utf-8")).items():
            presets.setdefault(family, {})[file.stem] = settings
    return presets


@functools.cache
def _fast_presets() -> dict[Any, Any]:
    return tomllib.loads((Path(__file__).parents[1] / "fast.toml").read_text(encoding="utf-8"))
