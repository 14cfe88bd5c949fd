"""`make_envs`: one entry point for every source of envs."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from tianshou_like.core.errors import UsageError, check_count, check_number
from tianshou_like.envs.envpool_adapter import EnvpoolAdapter, is_envpool
from tianshou_like.envs.local import LocalPool
from tianshou_like.envs.parallel import is_pettingzoo
from tianshou_like.envs.pool import EnvPool
from tianshou_like.envs.sources import NO_LIMIT, resolve, resolve_wrappers, to_factory
from tianshou_like.envs.team_env import TeamSpace
from tianshou_like.envs.team_pool import TeamPool
from tianshou_like.envs.vector_adapter import VectorAdapter
from tianshou_like.envs.worker_pool import WorkerPool

__all__ = ["make_envs"]


def make_envs(
    env: Any,
    num_envs: int = 1,
    *,
    seed: int | None = None,
    workers: int = 0,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    start_method: str | None = None,
    step_timeout: float | None = None,
    max_restarts: int = 0,
    replay: bool | None = None,
    wrappers: Sequence[Any] | None = None,
) -> EnvPool:
    """Build a pool of envs for a collector or for `evaluate`.

    Args:
        env: A Gymnasium id, a factory, "package.module:factory", a list of those (one env each),
            a Gymnasium `VectorEnv`, "envpool:" followed by an id, or an envpool pool. The id of an Atari
            game gives preprocessed frames, unless `env_kwargs` has `preprocess=False`. A factory may build a
            PettingZoo parallel env; the pool's `num_envs` then counts each possible agent of each env.
        num_envs: How many envs to build. A list, a `VectorEnv` and an envpool pool bring their own number.
        seed: What each env's seed is derived from. None takes one from the operating system.
        workers: The number of processes to spread the envs over, at most one an env; 0 steps them here.
        max_episode_steps: Truncate episodes at this length. It replaces the limit of a registered id,
            and -1 removes that.
        env_kwargs: Keyword arguments for the env's constructor or the factory.
        start_method: How workers start: "fork" (the default on Linux), "spawn" (elsewhere) or "forkserver".
        step_timeout: The seconds after which a worker counts as stuck, for each env that it was asked to
            step or reset. None waits for ever.
        max_restarts: How many times in all a worker that died, got stuck or raised is replaced.
        replay: Whether a resumed run may restore running episodes by sending their actions again.
            None means yes for registered ids, and no for factories, whose envs may drive real hardware.
        wrappers: What to wrap each env in, in order, on top of its own preprocessing and time limit.
            Each is a class or function that takes the env, or its import path: "module:Name", or
            {"path": "module:Name", "kwargs": {...}}.
    """
    num_envs, workers = check_count("num_envs", num_envs), check_count("workers", workers, 0)
    max_restarts = check_count("max_restarts", max_restarts, 0)
    if seed is not None:
        seed = check_count("seed", seed, 0)
    if max_episode_steps not in (None, NO_LIMIT):
        max_episode_steps = check_count("max_episode_steps", max_episode_steps)
    if step_timeout is not None:
        step_timeout = check_number("step_timeout", step_timeout, 0, above=True)
    if not isinstance(env_kwargs, Mapping | None):
        raise UsageError(f"env_kwargs must be a dict, got {env_kwargs!r}")
    if not isinstance(replay, bool | None):
        raise UsageError(f"replay must be True, False or None, got {replay!r}")
    wrappers = resolve_wrappers(wrappers)
    if not workers:
        _refuse("without workers", step_timeout=step_timeout, max_restarts=max_restarts)

    if isinstance(env, str) and env.startswith("envpool:"):
        _refuse("with envpool", workers=workers, replay=replay, wrappers=wrappers)
        if max_episode_steps == NO_LIMIT:
            raise UsageError("max_episode_steps=-1 cannot be used with envpool; give a large limit")
        options = {"max_episode_steps": max_episode_steps} if max_episode_steps else {}
        options.update(env_kwargs or {})
        return EnvpoolAdapter.from_id(env.removeprefix("envpool:"), num_envs, seed=seed, options=options)
    if is_envpool(env) or isinstance(env, gym.vector.VectorEnv):
        _refuse(
            "with envs that are already built",
            workers=workers,
            max_episode_steps=max_episode_steps,
            env_kwargs=env_kwargs,
            replay=replay,
            wrappers=wrappers,
        )
        _check_size(num_envs, len(env) if is_envpool(env) else env.num_envs)
        return EnvpoolAdapter(env, seed=seed) if is_envpool(env) else VectorAdapter(env, seed=seed)

    if isinstance(env, list | tuple):
        _check_size(num_envs, len(env))
        sources = [_source(item) for item in env]
    else:
        sources = [_source(env)] * num_envs
    factories = [to_factory(source, max_episode_steps, env_kwargs or {}, wrappers) for source in sources]
    if replay is None:
        replay = all(isinstance(source, EnvSpec) for source in sources)
    pool: EnvPool
    if workers:
        pool = WorkerPool(
            factories,
            min(workers, len(factories)),
            seed=seed,
            replay=replay,
            start_method=start_method,
            step_timeout=step_timeout,
            max_restarts=max_restarts,
        )
    else:
        pool = LocalPool(factories, seed=seed, replay=replay)
    return TeamPool(pool) if isinstance(pool.observation_space, TeamSpace) else pool


def _source(env: Any) -> Any:
    if isinstance(env, str):
        return resolve(env)
    if isinstance(env, gym.Env) or is_pettingzoo(env):
        raise UsageError(f"got the env {env} itself; give its id or a factory, such as lambda: MyEnv()")
    if not (callable(env) or isinstance(env, EnvSpec)):
        raise UsageError(f"env must be an id, a factory, a list of them or a VectorEnv, got {env!r:.80}")
    return env


def _check_size(num_envs: int, given: int) -> None:
    if given == 0:
        raise UsageError("the list of envs is empty")
    if num_envs not in (1, given):
        raise UsageError(f"num_envs is {num_envs}, but {given} envs were given; leave num_envs out")


def _refuse(where: str, **options: Any) -> None:
    for name, value in options.items():
        if value:
            raise UsageError(f"{name} cannot be used {where}")
