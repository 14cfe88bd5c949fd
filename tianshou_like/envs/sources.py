"""From what a user names as an env to factories that build it."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator, parse_env_id

from tianshou_like.core.errors import UsageError, missing_extra, require, unknown
from tianshou_like.core.imports import Imported, import_path, is_path
from tianshou_like.envs.atari import build_game, check_preprocessed_once, is_game
from tianshou_like.envs.faults import failed_instruction, layers
from tianshou_like.envs.group import Factory, check_built
from tianshou_like.envs.parallel import is_pettingzoo
from tianshou_like.envs.pool import NO_LIMIT
from tianshou_like.envs.team_env import TeamEnv, TeamSpace

__all__ = [
    "Wrapper",
    "as_gymnasium",
    "creator_of",
    "resolve",
    "resolve_wrappers",
    "to_factory",
    "wrap",
]

Wrapper = Callable[[Any], Any]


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
    elif rest.startswith("ALE/") or ("NoFrameskip-v" in rest and rest not in gym.registry):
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


def resolve_wrappers(wrappers: Any) -> list[Wrapper]:
    """The callables that `wrappers` stands for: None, a callable or an import path, or a list of those."""
    if wrappers is None:
        return []
    resolved: list[Wrapper] = []
    for entry in wrappers if isinstance(wrappers, list | tuple) else [wrappers]:
        if is_path(entry):
            entry = import_path(entry, "a wrapper")
        if not callable(entry):
            raise UsageError(
                "a wrapper is a class or function that takes an env, or an import path such as "
                f'"gymnasium.wrappers:FlattenObservation"; got {entry!r:.80}'
            )
        target, kwargs = (entry.target, entry.kwargs) if isinstance(entry, Imported) else (entry, {})
        is_vector_wrapper = isinstance(target, type) and issubclass(target, gym.vector.VectorEnv)
        if is_vector_wrapper:
            raise UsageError(f"{_name(entry)} wraps a vector env, but wrappers are applied to each env")
        try:
            inspect.signature(target).bind("env", **kwargs)
        except TypeError as error:
            raise UsageError(f"the wrapper {_name(entry)} cannot be called with an env: {error}") from None
        except ValueError:  # compiled code may have no signature to check
            pass
        resolved.append(entry)
    return resolved


def wrap(env: Any, wrappers: Sequence[Wrapper]) -> gym.Env[Any, Any]:
    """`env` inside each of `wrappers`, the first innermost."""
    for wrapper in wrappers:
        env = wrapper(env)
        if not isinstance(env, gym.Env):
            raise UsageError(f"the wrapper {_name(wrapper)} must return a gymnasium.Env, got {env!r:.60}")
    return env


def as_gymnasium(env: Any, max_episode_steps: int | None) -> gym.Env[Any, Any]:
    """`env` itself, or for a PettingZoo env the `TeamEnv` with this limit that stands for it."""
    if not is_pettingzoo(env):
        return check_built(env)
    if max_episode_steps == NO_LIMIT:
        raise UsageError("max_episode_steps=-1 cannot remove a PettingZoo env's own limit; use env_kwargs")
    return TeamEnv(env, max_episode_steps)


def to_factory(
    source: EnvSpec | Callable[..., Any],
    max_episode_steps: int | None,
    env_kwargs: Mapping[str, Any],
    wrappers: Sequence[Wrapper] = (),
) -> Factory:
    """A function without arguments that builds the env. It holds a spec, which a new process may not know."""
    return functools.partial(_build, source, max_episode_steps, dict(env_kwargs), wrappers)


def creator_of(source: EnvSpec | Callable[..., Any]) -> Callable[..., Any]:
    """The class or function that receives the `env_kwargs` of `source`."""
    creator: Any = source.entry_point if isinstance(source, EnvSpec) else source
    return load_env_creator(creator) if isinstance(creator, str) else creator


def _name(wrapper: Wrapper) -> str:
    return wrapper.path if isinstance(wrapper, Imported) else getattr(wrapper, "__name__", f"{wrapper!r:.60}")


def _registered(name: str) -> EnvSpec | None:
    try:
        namespace, base, version = parse_env_id(name)
    except gym.error.Error:
        return None
    if version is None and (latest := find_highest_version(namespace, base)) is not None:
        name = f"{name}-v{latest}"
    return gym.registry.get(name)


def _build(
    source: Any, max_episode_steps: int | None, env_kwargs: dict[str, Any], wrappers: Sequence[Wrapper]
) -> gym.Env[Any, Any]:
    try:
        if isinstance(source, EnvSpec):
            env = _from_spec(source, max_episode_steps, env_kwargs)
        else:
            env = source(**env_kwargs)
    except TypeError as error:
        # Keywords may be passed on to a base class, so what failed is a call with **keywords, at any depth.
        if env_kwargs and failed_instruction(error.__cause__ or error) == "CALL_FUNCTION_EX":
            name = source.id if isinstance(source, EnvSpec) else _name(source)
            raise UsageError(f"{name} refuses env_kwargs: {error.__cause__ or error}") from error
        raise
    if is_pettingzoo(env):
        return _from_pettingzoo(env, max_episode_steps, wrappers)
    if not isinstance(source, EnvSpec):
        env = _with_limit(env, max_episode_steps)
    env = wrap(env, wrappers)
    check_preprocessed_once(env)
    return env


def _from_pettingzoo(
    env: Any, max_episode_steps: int | None, wrappers: Sequence[Wrapper]
) -> gym.Env[Any, Any]:
    """A wrapper may make the env parallel, or its spaces equal, so it is judged only once it is wrapped."""
    for wrapper in wrappers:
        target = wrapper.target if isinstance(wrapper, Imported) else wrapper
        if is_pettingzoo(env) and isinstance(target, type) and issubclass(target, gym.Wrapper):
            raise UsageError(
                f"{_name(wrapper)} wraps a Gymnasium env, but this is a PettingZoo env; use a wrapper from "
                "pettingzoo.utils or SuperSuit"
            )
        env = wrapper(env)
        if not (is_pettingzoo(env) or isinstance(env, gym.Env)):
            raise UsageError(f"the wrapper {_name(wrapper)} must return an env, got {env!r:.60}")
    env = as_gymnasium(env, max_episode_steps)
    # A wrapper may also have left one agent to learn, in a Gymnasium env.
    return env if isinstance(env.observation_space, TeamSpace) else _with_limit(env, max_episode_steps)


def _from_spec(spec: EnvSpec, max_episode_steps: int | None, env_kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
    try:
        if is_game(spec):
            return build_game(spec, max_episode_steps, env_kwargs)
        return gym.make(spec, max_episode_steps, disable_env_checker=True, **env_kwargs)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise UsageError(f"{spec.id} cannot be built: {error}") from error


def _with_limit(env: Any, max_episode_steps: int | None) -> gym.Env[Any, Any]:
    env = check_built(env)
    if max_episode_steps is None:
        return env
    if max_episode_steps != NO_LIMIT:
        return gym.wrappers.TimeLimit(env, max_episode_steps)
    if any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers(env)):
        raise UsageError("max_episode_steps=-1 cannot remove a factory's own TimeLimit; give it to gym.make")
    return env
