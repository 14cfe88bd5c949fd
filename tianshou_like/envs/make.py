"""`make_envs`: from whatever a user names as an env to a pool that steps it."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator, parse_env_id

from tianshou_like.core.errors import UsageError, missing_extra, require, unknown
from tianshou_like.core.imports import Imported, import_path, is_path
from tianshou_like.core.settings import declared, keywords
from tianshou_like.envs.atari import build_game, check_preprocessed_once, is_game
from tianshou_like.envs.envpool import EnvpoolAdapter, is_envpool
from tianshou_like.envs.faults import check_built, time_limit
from tianshou_like.envs.local import LocalPool
from tianshou_like.envs.mujoco_batch import MujocoPool, find_obstacle
from tianshou_like.envs.objects import ObjectFactory, is_env_object
from tianshou_like.envs.opponents import Opponents
from tianshou_like.envs.pool import NO_LIMIT, EnvPool
from tianshou_like.envs.simulators import adapter_for, count_envs
from tianshou_like.envs.team_env import TeamEnv, TeamSpace, is_pettingzoo
from tianshou_like.envs.team_pool import TeamPool
from tianshou_like.envs.turn_env import TurnEnv
from tianshou_like.envs.worker_pool import WorkerPool

Wrapper = Callable[[Any], Any]


def make_envs(env: Any, num_envs: int = 1, *, trust: bool = False, **settings: Any) -> EnvPool:
    """Build a pool of envs for a collector or for `evaluate`.

    Args:
        env: A Gymnasium id, a factory, "package.module:factory", an env, a list of those (one env each),
            "envpool:" followed by an id, an envpool pool, or a batched simulator: a Gymnasium `VectorEnv` of
            arrays or tensors, an env in the style of Isaac Lab or mjlab, or an rsl_rl `VecEnv`. The id of an
            Atari game gives preprocessed frames, unless `env_kwargs` has `preprocess=False`. A factory may
            build a PettingZoo env; the pool's `num_envs` then counts all possible agents but the opponents.
            An env object is the first env and is left open; any others are copies of it.
        num_envs: How many envs to build. A list, a simulator and an envpool pool bring their own number.
        trust: Import and call what the run of an opponent names, though you did not make it. Once is enough.
        **settings: The other settings of `EnvPool`: `seed`, `max_episode_steps`, `env_kwargs`, `wrappers`,
            `opponents`, `past_every`, `past_copies`, `replay`, `batched`, `action_bound`, `stagger`,
            `workers`, `start_method`, `step_timeout` and `max_restarts`. With `batched=True` there is also
            `threads`, the threads that step the envs.
    """
    known = declared(MujocoPool)  # those of every pool, and `threads`
    for name in settings.keys() - known.keys():
        raise unknown("setting of make_envs", name, known)
    settings["num_envs"] = num_envs
    settings = {name: one.check(settings.get(name, one.default)) for name, one in known.items()}
    wrappers = resolve_wrappers(settings["wrappers"])
    opponents = Opponents(settings["opponents"], trust)
    for name in ("past_every", "past_copies"):
        if settings[name] != known[name].default and not opponents.has_past:
            raise UsageError(f'{name} needs an opponent that is "past"')
    if not settings["batched"]:
        _refuse(settings, "without batched=True", "threads")
        del settings["threads"]
    elif obstacle := batching_obstacle(env, settings):
        raise UsageError(f"batched=True cannot be used with {obstacle}; give batched=False")
    if not settings["workers"]:
        _refuse(settings, "without workers", "step_timeout", "max_restarts")
    if not is_simulator(env):
        _refuse(settings, "without a batched simulator; give the env a bounded action space", "action_bound")

    if isinstance(env, str) and env.startswith("envpool:"):
        _refuse(settings, "with envpool", "workers", "replay", "wrappers", "opponents")
        return EnvpoolAdapter.from_id(env.removeprefix("envpool:"), **settings)
    if is_envpool(env) or is_simulator(env):
        building = "workers", "max_episode_steps", "env_kwargs", "replay", "wrappers", "opponents"
        _refuse(settings, "with envs that are already built", *building)
        settings["num_envs"] = _check_size(num_envs, len(env) if is_envpool(env) else count_envs(env) or 0)
        return (EnvpoolAdapter if is_envpool(env) else adapter_for(env))(env, **settings)

    if isinstance(env, list | tuple):
        settings["num_envs"] = _check_size(num_envs, len(env))
        sources = [_source(item) for item in env]
    else:
        sources = [_source(env)] * settings["num_envs"]
    limit, env_kwargs = settings["max_episode_steps"], dict(settings["env_kwargs"] or {})
    if any(isinstance(source, ObjectFactory) for source in sources):
        _refuse(settings, "with an env that is already built", "env_kwargs")
    # A factory holds an id's spec and not its name, which a new process may not have registered.
    factories = [
        functools.partial(_build, source, limit, env_kwargs, wrappers, opponents) for source in sources
    ]
    if settings["replay"] is None:
        settings["replay"] = all(isinstance(source, EnvSpec) for source in sources)
    if settings["batched"]:
        return MujocoPool(sources[0], factories[0], **settings)
    settings["workers"] = min(settings["workers"], len(factories))
    pool = WorkerPool(factories, **settings) if settings["workers"] else LocalPool(factories, **settings)
    return TeamPool(pool, opponents) if isinstance(pool.observation_space, TeamSpace) else pool


def borrow_envs(env: Any, num_envs: int = 1, **settings: Any) -> EnvPool:
    """As `make_envs`, but closing the pool leaves a simulator open for whoever built it."""
    pool = make_envs(env, num_envs, **settings)
    pool.closes_simulator = False
    return pool


def is_simulator(env: Any) -> bool:
    """Whether `env` is a vector env or another batched simulator."""
    return count_envs(env) is not None and not is_envpool(env)


def batching_obstacle(env: Any, settings: Mapping[str, Any]) -> str | None:
    """What `batched=True` cannot serve in `env` or in these settings of `make_envs` or `train`, or None."""
    is_name = isinstance(env, str) and not env.startswith("envpool:")
    return find_obstacle(resolve(env) if is_name else env, settings)


def _source(env: Any) -> Any:
    if isinstance(env, str):
        return resolve(env)
    if is_env_object(env):
        return ObjectFactory(env)
    if is_pettingzoo(env):
        raise UsageError(f"got the env {env} itself; give its id or a factory, such as lambda: MyEnv()")
    if not (callable(env) or isinstance(env, EnvSpec)):
        raise UsageError(
            f"env must be an id, a factory, an env, a list of them or a batched simulator, got {env!r:.80}"
        )
    return env


def _check_size(num_envs: int, given: int) -> int:
    if given == 0:
        raise UsageError("the list of envs is empty")
    if num_envs not in (1, given):
        raise UsageError(f"num_envs is {num_envs}, but {given} envs were given; leave num_envs out")
    return given


def _refuse(settings: Mapping[str, Any], where: str, *names: str) -> None:
    for name in names:
        if settings[name]:
            raise UsageError(f"{name} cannot be used {where}")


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


def wrap(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    """A Gymnasium or PettingZoo `env` inside each of `wrappers`, the first innermost."""
    for wrapper in wrappers:
        target = wrapper.target if isinstance(wrapper, Imported) else wrapper
        if is_pettingzoo(env) and isinstance(target, type) and issubclass(target, gym.Wrapper):
            raise UsageError(
                f"{_name(wrapper)} wraps a Gymnasium env, but this is a PettingZoo env; use a wrapper from "
                "pettingzoo.utils or SuperSuit"
            )
        env = wrapper(env)
        if not (isinstance(env, gym.Env) or is_pettingzoo(env)):
            raise UsageError(f"the wrapper {_name(wrapper)} must return an env, got {env!r:.60}")
    return env


def as_gymnasium(env: Any, max_episode_steps: int | None, opponents: Opponents) -> gym.Env[Any, Any]:
    """`env` itself, or for a PettingZoo env the `TeamEnv` with this limit and these opponents."""
    if not is_pettingzoo(env):
        if opponents:
            raise UsageError(
                f"opponents needs a PettingZoo env, but {env} has one agent; leave it out, or for a "
                f"run's test_env give test_opponents={{}}"
            )
        return check_built(env)
    if max_episode_steps == NO_LIMIT:
        raise UsageError("max_episode_steps=-1 cannot remove a PettingZoo env's own limit; use env_kwargs")
    return (TurnEnv if hasattr(env, "agent_iter") else TeamEnv)(env, max_episode_steps, opponents)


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
    source: Any,
    max_episode_steps: int | None,
    env_kwargs: dict[str, Any],
    wrappers: Sequence[Wrapper],
    opponents: Opponents,
) -> gym.Env[Any, Any]:
    try:
        if isinstance(source, EnvSpec):
            env = _from_spec(source, max_episode_steps, env_kwargs)
        else:
            env = source(**env_kwargs)
    except TypeError as error:
        if env_kwargs and _has_unknown_keyword(creator_of(source), env_kwargs):
            name = source.id if isinstance(source, EnvSpec) else _name(source)
            raise UsageError(f"{name} refuses env_kwargs: {error.__cause__ or error}") from error
        raise
    if is_pettingzoo(env):
        # A wrapper may make the env parallel or its spaces equal, or leave one agent in a Gymnasium env.
        env = as_gymnasium(wrap(env, wrappers), max_episode_steps, opponents)
        return env if isinstance(env.observation_space, TeamSpace) else _with_limit(env, max_episode_steps)
    if not isinstance(source, EnvSpec):
        env = _with_limit(env, max_episode_steps)
    env = as_gymnasium(wrap(env, wrappers), None, opponents)
    check_preprocessed_once(env)
    return env


def _has_unknown_keyword(creator: Callable[..., Any], given: Mapping[str, Any]) -> bool:
    parameters = dict(inspect.signature(creator).parameters)
    if isinstance(creator, type):
        parameters |= keywords(creator)  # it may pass **kwargs on to its base classes
    elif any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return False
    return not given.keys() <= parameters.keys()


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
    if time_limit(env) is not None:
        raise UsageError("max_episode_steps=-1 cannot remove a factory's own TimeLimit; give it to gym.make")
    return env
