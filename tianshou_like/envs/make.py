"""`make_envs`: one entry point for every source of envs."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from tianshou_like.core.errors import UsageError, unknown
from tianshou_like.core.settings import declared
from tianshou_like.envs.envpool_adapter import EnvpoolAdapter, is_envpool
from tianshou_like.envs.local import LocalPool
from tianshou_like.envs.parallel import is_pettingzoo
from tianshou_like.envs.pool import EnvPool
from tianshou_like.envs.sources import resolve, resolve_wrappers, to_factory
from tianshou_like.envs.team_env import TeamSpace
from tianshou_like.envs.team_pool import TeamPool
from tianshou_like.envs.vector_adapter import VectorAdapter
from tianshou_like.envs.worker_pool import WorkerPool

__all__ = ["make_envs"]


def make_envs(env: Any, num_envs: int = 1, **settings: Any) -> EnvPool:
    """Build a pool of envs for a collector or for `evaluate`.

    Args:
        env: A Gymnasium id, a factory, "package.module:factory", a list of those (one env each),
            a Gymnasium `VectorEnv`, "envpool:" followed by an id, or an envpool pool. The id of an Atari
            game gives preprocessed frames, unless `env_kwargs` has `preprocess=False`. A factory may build a
            PettingZoo parallel env; the pool's `num_envs` then counts each possible agent of each env.
        num_envs: How many envs to build. A list, a `VectorEnv` and an envpool pool bring their own number.
        **settings: The other settings of `EnvPool`: `seed`, `max_episode_steps`, `env_kwargs`, `wrappers`,
            `replay`, `workers`, `start_method`, `step_timeout` and `max_restarts`.
    """
    known = declared(EnvPool)
    for name in settings.keys() - known.keys():
        raise unknown("setting of make_envs", name, known)
    settings["num_envs"] = num_envs
    settings = {name: one.check(settings.get(name, one.default)) for name, one in known.items()}
    wrappers = resolve_wrappers(settings["wrappers"])
    if not settings["workers"]:
        _refuse(settings, "without workers", "step_timeout", "max_restarts")

    if isinstance(env, str) and env.startswith("envpool:"):
        _refuse(settings, "with envpool", "workers", "replay", "wrappers")
        return EnvpoolAdapter.from_id(env.removeprefix("envpool:"), **settings)
    if is_envpool(env) or isinstance(env, gym.vector.VectorEnv):
        building = "workers", "max_episode_steps", "env_kwargs", "replay", "wrappers"
        _refuse(settings, "with envs that are already built", *building)
        settings["num_envs"] = _check_size(num_envs, len(env) if is_envpool(env) else env.num_envs)
        return EnvpoolAdapter(env, **settings) if is_envpool(env) else VectorAdapter(env, **settings)

    if isinstance(env, list | tuple):
        settings["num_envs"] = _check_size(num_envs, len(env))
        sources = [_source(item) for item in env]
    else:
        sources = [_source(env)] * settings["num_envs"]
    limit, env_kwargs = settings["max_episode_steps"], settings["env_kwargs"] or {}
    factories = [to_factory(source, limit, env_kwargs, wrappers) for source in sources]
    if settings["replay"] is None:
        settings["replay"] = all(isinstance(source, EnvSpec) for source in sources)
    settings["workers"] = min(settings["workers"], len(factories))
    pool = WorkerPool(factories, **settings) if settings["workers"] else LocalPool(factories, **settings)
    return TeamPool(pool) if isinstance(pool.observation_space, TeamSpace) else pool


def _source(env: Any) -> Any:
    if isinstance(env, str):
        return resolve(env)
    if isinstance(env, gym.Env) or is_pettingzoo(env):
        raise UsageError(f"got the env {env} itself; give its id or a factory, such as lambda: MyEnv()")
    if not (callable(env) or isinstance(env, EnvSpec)):
        raise UsageError(f"env must be an id, a factory, a list of them or a VectorEnv, got {env!r:.80}")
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
