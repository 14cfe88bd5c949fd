"""From what a user names as an env to factories that build it."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator, parse_env_id

from tianshou_like.core.errors import UsageError, missing_extra, require, unknown
from tianshou_like.envs.group import Factory

__all__ = ["resolve", "to_factory"]


def resolve(name: str) -> EnvSpec | Callable[..., Any]:
    """The registered env or the factory that "Id-v0", "module:Id-v0" or "module:factory" stands for."""
    module_name, _, rest = name.rpartition(":")
    factories = []
    if module_name:
        try:
            module = importlib.import_module(module_name)
        except (ImportError, TypeError) as error:
            raise UsageError(f"cannot import {module_name!r} for the env {name!r}: {error}") from error
        found: Any = module
        for part in rest.split("."):
            found = getattr(found, part, None)
        if callable(found):
            return found
        factories = [key for key, value in vars(module).items() if callable(value)]
    elif rest.startswith("ALE/"):
        require("ale_py", "atari")  # importing it registers its ids
    spec = _registered(rest)
    if spec is None:
        raise unknown("env", rest, [*gym.registry, *factories])
    if isinstance(spec.entry_point, str):
        try:
            load_env_creator(spec.entry_point)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            if spec.entry_point.startswith("gymnasium.envs.mujoco"):
                raise missing_extra(f"MuJoCo, which {spec.id} needs,", "mujoco") from error
            raise UsageError(f"{spec.id} needs a package that is missing: {error}") from error
    return spec


def to_factory(
    source: EnvSpec | Callable[..., Any], max_episode_steps: int | None, env_kwargs: Mapping[str, Any]
) -> Factory:
    """A function without arguments that builds the env. It holds a spec, which a new process may not know."""
    return functools.partial(_build, source, max_episode_steps, dict(env_kwargs))


def _registered(name: str) -> EnvSpec | None:
    try:
        namespace, base, version = parse_env_id(name)
    except gym.error.Error:
        return None
    if version is None and (latest := find_highest_version(namespace, base)) is not None:
        name = f"{name}-v{latest}"
    return gym.registry.get(name)


def _build(source: Any, max_episode_steps: int | None, env_kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
    if isinstance(source, EnvSpec):
        try:
            return gym.make(source, max_episode_steps, disable_env_checker=True, **env_kwargs)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            raise UsageError(f"{source.id} cannot be built: {error}") from error
        except TypeError as error:
            if env_kwargs and "unexpected keyword" in str(error):
                raise UsageError(f"{source.id} refuses env_kwargs: {error.__cause__ or error}") from error
            raise
    env = source(**env_kwargs)
    if max_episode_steps is None or not isinstance(env, gym.Env):
        return env
    return gym.wrappers.TimeLimit(env, max_episode_steps)
