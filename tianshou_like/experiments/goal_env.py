"""Finding the `compute_reward` and `compute_terminated` of a run's envs, wherever those run."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from tianshou_like.core.errors import UsageError
from tianshou_like.envs import EnvPool, make_envs
from tianshou_like.envs.changes import Request
from tianshou_like.envs.faults import layers
from tianshou_like.envs.local import LocalPool

__all__ = ["goal_functions"]

_ADVICE = "give sampler=tl.Hindsight(compute_reward, compute_terminated) in place of hindsight"


def goal_functions(
    env: Any, envs: EnvPool | None, settings: Mapping[str, Any], stack: ExitStack
) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
    """The first env's `compute_reward`, and its `compute_terminated` if it has one.

    Args:
        env: As for `make_envs`.
        envs: The pool that the run steps, if there is one.
        settings: Every setting of `train`.
        stack: Closes the env that is built for this, where no other is in this process.
    """
    replica = None
    if isinstance(envs, LocalPool):
        first = envs.env(0)
    elif isinstance(env, gym.vector.VectorEnv) and isinstance(env.unwrapped, gym.vector.SyncVectorEnv):
        first = env.unwrapped.envs[0]
    else:
        local = stack.enter_context(_build_one(env, settings))
        local.reset()
        first = local.env(0)
        replica = None if envs is None else _Replica(envs, local)
    if not first.has_wrapper_attr("compute_reward"):
        raise UsageError(
            f"hindsight needs the env's compute_reward(achieved_goal, desired_goal, info), which "
            f"{type(first.unwrapped).__name__} lacks; add it, or {_ADVICE}"
        )
    compute_reward = _method(first, "compute_reward", replica)
    if not first.has_wrapper_attr("compute_terminated"):
        return compute_reward, None
    return compute_reward, _method(first, "compute_terminated", replica)


def _method(env: gym.Env[Any, Any], name: str, replica: "_Replica | None") -> Callable[..., Any]:
    """The method of the outermost layer that has it. It is looked up at each call, as it may be replaced."""
    owner = next(layer for layer in layers(env) if hasattr(layer, name))

    def call(*args: Any) -> Any:
        if replica is not None:
            replica.catch_up()
        return getattr(owner, name)(*args)

    return call


def _build_one(env: Any, settings: Mapping[str, Any]) -> LocalPool:
    source = env[0] if isinstance(env, list | tuple) else env
    is_id = isinstance(source, str) and not source.startswith("envpool:")
    if not (is_id or callable(source) or isinstance(source, EnvSpec)):
        raise UsageError(
            f"hindsight needs an env to ask for rewards, and cannot build {env!r:.60}; {_ADVICE}"
        )
    options = {name: settings[name] for name in ("max_episode_steps", "env_kwargs", "wrappers")}
    pool = make_envs(source, seed=0, replay=True, **options)
    if not isinstance(pool, LocalPool):
        pool.close()
        raise UsageError(f"hindsight cannot ask an env of many agents for rewards; {_ADVICE}")
    return pool


class _Replica:
    """Does to an env in this process what `call` and `set_attr` did to a worker's, as in a curriculum.

    Asking the worker itself would take a round trip for each batch, or even for each step in it.
    """

    def __init__(self, envs: EnvPool, local: EnvPool) -> None:
        self._envs = envs
        self._local = local
        self._done: list[Request] = []
        self._losses: set[str] = set()

    def catch_up(self) -> None:
        """Make the changes that have been made to the first env since the last call."""
        history = self._envs.histories[0]
        if not history.losses <= self._losses:
            lost = "; ".join(sorted(history.losses - self._losses))
            warnings.warn(
                f"the env that hindsight asks for rewards lacks these changes: {lost}", stacklevel=2
            )
            self._losses |= history.losses
        timeline = history.timeline(self._envs.episodes[0])
        if timeline and not (self._done and timeline[-1][1] is self._done[-1]):
            done = set(map(id, self._done))
            self._done = [request for _, request in timeline]
            self._local.repeat({0: [request for request in self._done if id(request) not in done]})
