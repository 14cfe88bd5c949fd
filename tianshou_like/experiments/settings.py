"""The flat settings of `train`: which part takes each, and the presets that fill them in."""

import copy
import functools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

import gymnasium

from tianshou_like.core.errors import UsageError, check_choice, unknown
from tianshou_like.core.imports import import_path, is_path
from tianshou_like.envs.atari import is_atari, wants_frames
from tianshou_like.learning.settings import keywords
from tianshou_like.policy import Policy
from tianshou_like.policy.registry import ALGORITHMS
from tianshou_like.training import Trainer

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
    "prioritized": False,
    "priority_alpha": 0.6,
    "warm_start": None,
}
TRAINER_DEFAULTS = {
    name: parameter.default
    for name, parameter in keywords(Trainer).items()
    if name not in ("test_envs", "run_dir", "resume")
}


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
    shared = OTHER_DEFAULTS | ENV_DEFAULTS | POOL_DEFAULTS | TRAINER_DEFAULTS
    return shared | vars(cls.defaults) | policy_defaults(cls)


def resolve(cls: type[Policy], env: object, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of a run: those `given`, then the preset's, then the defaults."""
    settings = defaults(cls)
    for name in given:
        if name not in settings:
            others = [other for other, known in ALGORITHMS.items() if name in policy_defaults(known)]
            if others:
                raise UsageError(f"{name!r} is a setting of {', '.join(others)}, not of {cls.__name__}")
            raise unknown("setting", name, settings)
    family, algorithm = _family(env, given.get("env_kwargs")), algorithm_name(cls)
    preset = _presets()[family].get(algorithm, {})
    if family == "classic" and given.get("recurrent"):
        preset = preset | _presets()["recurrent"].get(algorithm, {})
    return settings | copy.deepcopy(preset) | dict(given)


@functools.cache
def _presets() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text())


def _family(env: object, env_kwargs: object = None) -> str:
    if isinstance(env, str) and env.startswith("envpool:"):
        name: Any = env.removeprefix("envpool:")
    else:
        name = env.rpartition(":")[2] if isinstance(env, str) else getattr(env, "id", None)  # of an EnvSpec
        if _is_game(env, name) and wants_frames(env_kwargs if isinstance(env_kwargs, Mapping) else {}):
            return "atari"
    specs = [spec for spec in gymnasium.registry.values() if name in (spec.id, spec.name)]
    return "mujoco" if any(".mujoco." in str(spec.entry_point) for spec in specs) else "classic"


def _is_game(env: object, name: object) -> bool:
    """Whether `env` is an Atari id. ale-py registers those only once it is imported."""
    spec = gymnasium.registry.get(name) if isinstance(name, str) else None
    if spec is not None:
        return is_atari(spec)
    return isinstance(env, str) and (env.startswith(("ALE/", "ale_py:")) or "NoFrameskip-v" in env)
