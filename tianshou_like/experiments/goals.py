"""The env that hindsight asks for rewards and endings: a spare one, as those functions may change an env."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import takewhile
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from tianshou_like.core.errors import UsageError
from tianshou_like.data.hindsight import ACHIEVED
from tianshou_like.envs import EnvPool, make_envs
from tianshou_like.envs.changes import Request, is_plain, private_copy
from tianshou_like.envs.check_play import legal_action
from tianshou_like.envs.faults import layers
from tianshou_like.envs.local import LocalPool
from tianshou_like.envs.objects import is_env_object

_ADVICE = "give sampler=tl.Hindsight(compute_reward, compute_terminated) in place of hindsight"
_CALLS_A_COPY = 200
_PRIZE = 1e6  # far above any cost that a wrapper adds


def goal_functions(
    env: Any, envs: EnvPool | None, settings: Mapping[str, Any], stack: ExitStack
) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
    """`compute_reward`, and any `compute_terminated`, of an env like the first of `envs`.

    Args:
        env: As for `make_envs`, or None.
        envs: The pool that the run steps, if there is one.
        settings: Every setting of `train`.
        stack: Closes the env that is built.
    """
    if isinstance(env, gym.vector.VectorEnv) and hasattr(env.unwrapped, "env_fns"):
        changing = gym.vector.VectorRewardWrapper | gym.vector.VectorObservationWrapper
        if wrapper := next((layer for layer in layers(env) if isinstance(layer, changing)), None):
            raise UsageError(
                f"hindsight cannot follow a {type(wrapper).__name__}; wrap each env, or {_ADVICE}"
            )
        env = env.unwrapped.env_fns
    pool = stack.enter_context(_build_one(env, settings))
    spare = pool.env(0)
    if not spare.has_wrapper_attr("compute_reward"):
        raise UsageError(
            f"hindsight needs the env's compute_reward(achieved_goal, desired_goal, info), which "
            f"{type(spare.unwrapped).__name__} lacks; add it, or {_ADVICE}"
        )
    _check_wrappers(pool)
    has_endings = spare.has_wrapper_attr("compute_terminated")
    ends_above = None if has_endings else _reward_that_ends(pool)
    pool.reset()
    mirror = None if envs is None else stack.enter_context(closing(_Mirror(envs, pool)))
    owner, wrappers = _owner(spare, "compute_reward")

    def compute_reward(*args: Any) -> Any:
        if mirror is not None:
            mirror.catch_up()
        return _through(wrappers, owner.compute_reward(*args))

    if not has_endings:
        return (
            compute_reward,
            None if ends_above is None else lambda *x: owner.compute_reward(*x) >= ends_above,
        )
    judge, _ = _owner(spare, "compute_terminated")
    return compute_reward, lambda *args: judge.compute_terminated(*args)  # looked up anew: it may be replaced


def _build_one(env: Any, settings: Mapping[str, Any]) -> LocalPool:
    source = env[0] if isinstance(env, list | tuple) else env
    is_id = isinstance(source, str) and not source.startswith("envpool:")
    if not (is_id or callable(source) or isinstance(source, EnvSpec) or is_env_object(source)):
        raise UsageError(
            f"hindsight needs an env to ask for rewards, and cannot build {env!r:.60}; {_ADVICE}"
        )
    options = {name: settings[name] for name in ("max_episode_steps", "env_kwargs", "wrappers")}
    pool = make_envs(source, seed=0, replay=True, **options)
    if not isinstance(pool, LocalPool):
        pool.close()
        raise UsageError(f"hindsight cannot ask an env of many agents for rewards; {_ADVICE}")
    return pool


def _owner(env: gym.Env[Any, Any], name: str) -> tuple[Any, list[Any]]:
    """The outermost layer that has the method `name`, and the wrappers around it, innermost first."""
    wrappers = list(takewhile(lambda layer: not hasattr(layer, name), layers(env)))
    return wrappers[-1].env if wrappers else env, wrappers[::-1]


def _through(wrappers: list[Any], reward: Any) -> Any:
    for wrapper in wrappers:
        if isinstance(wrapper, gym.RewardWrapper):
            reward = wrapper.reward(reward)
    return reward


def _first_step(pool: LocalPool, owner: Any, name: str, stand_in: Callable[..., Any]) -> Any:
    """The result of an episode's first step, always the same one, with a stand-in for a method of `owner`."""
    pool.reset(seed=0)
    mask = pool.board.now.mask if pool.masked else None
    action = legal_action(pool.action_space, mask, np.random.default_rng(0))
    method = getattr(owner, name)
    setattr(owner, name, partial(stand_in, method))
    result = pool.env(0).step(action)
    setattr(owner, name, method)
    return result


def _reward_that_ends(pool: LocalPool) -> float | None:
    """The least result of `compute_reward` that ends an episode, if the env's `step` goes by that."""
    owner, _ = _owner(pool.env(0), "compute_reward")
    rewards = []

    def ends(nearness: float) -> bool:
        def nearer(function: Any, achieved_goal: Any, desired_goal: Any, *info: Any, **more: Any) -> Any:
            own, best = (function(achieved_goal, x, *info, **more) for x in (desired_goal, achieved_goal))
            rewards.append((1 - nearness) * own + nearness * best)
            return rewards[-1]

        return bool(_first_step(pool, owner, "compute_reward", nearer)[2])

    far, near = 0.0, 1.0
    if not ends(near) or ends(far):
        return None
    for _ in range(20):
        middle = (far + near) / 2
        far, near = (far, middle) if ends(middle) else (middle, near)
    ends(near)
    return float(np.squeeze(rewards[-1]))


def _check_wrappers(pool: LocalPool) -> None:
    """Take a step that pays a large prize, and refuse wrappers that change the prize or the achieved goal."""
    owner, wrappers = _owner(pool.env(0), "compute_reward")
    names = [type(x).__name__ for x in wrappers if type(x).__module__ != gym.wrappers.TimeLimit.__module__]
    if not names:
        return
    goals = []

    def pay_prize(step: Any, action: Any) -> Any:
        obs, _, *rest = step(action)
        goals.append(np.array(obs.get(ACHIEVED) if isinstance(obs, Mapping) else None))
        return obs, _PRIZE, *rest

    obs, reward, *_ = _first_step(pool, owner, "step", pay_prize)
    # Where a wrapper makes the goal or lays it out anew, compute_reward may have been written for that.
    is_comparable = goals[-1].dtype != object and goals[-1].shape == np.shape(obs[ACHIEVED])
    is_goal_changed = is_comparable and not np.allclose(goals[-1], obs[ACHIEVED], rtol=1e-3)
    if is_goal_changed or not np.isclose(float(reward), _through(wrappers, _PRIZE), rtol=0.01):
        raise UsageError(
            f"the wrapper {' or '.join(names)} changes the {ACHIEVED if is_goal_changed else 'reward'}, so "
            "hindsight cannot use the env's compute_reward; give that wrapper a compute_reward of its own"
        )


class _Mirror:
    """Keeps the spare env like the first training env, which a curriculum may change.

    Args:
        envs: The pool that the run steps.
        spare: The pool of the spare env.
    """

    def __init__(self, envs: EnvPool, spare: LocalPool) -> None:
        self._envs, self._spare = envs, spare
        self._layers = list(layers(spare.env(0)))
        self._played = list(layers(envs.env(0))) if isinstance(envs, LocalPool) else []
        self._own = [dict(vars(layer)) for layer in self._layers]
        # For each attribute of plain data, the outermost layer that holds it.
        self._holders = {
            name: layer
            for layer in reversed(self._layers)
            for name, value in vars(layer).items()
            if value is not None and is_plain(value)
        }
        self._done: list[Request] = []
        self._calls, self._length = 0, -1

    def catch_up(self) -> None:
        """Repeat what `call` and `set_attr` did, and now and then copy the attributes that are plain data."""
        envs, history = self._envs, self._envs.histories[0]
        timeline = history.timeline(envs.episodes[0])
        if timeline and not (self._done and timeline[-1][1] is self._done[-1]):
            done = set(map(id, self._done))
            self._done = [request for _, request in timeline]
            self._spare.repeat({0: [request for request in self._done if id(request) not in done]})
        # A call that may not be made again shows only in the attributes, so those are read after each step.
        is_due = self._calls % _CALLS_A_COPY == 0 or (history.losses and envs.length(0) != self._length)
        self._calls += 1
        if is_due and not envs.closed:
            self._length = envs.length(0)
            for name, layer in self._holders.items():
                if is_plain(value := envs.get_attr(name)[0]):
                    vars(layer)[name] = private_copy(value)
        for layer, played in zip(self._layers, self._played):  # in one process, numbers can follow at once
            vars(layer).update({name: x for name, x in vars(played).items() if type(x) in (float, int, bool)})

    def close(self) -> None:
        """Close the spare env with its own attributes, as a copied number may be a simulator's handle."""
        with ExitStack() as stack:
            for layer, own in zip(self._layers, self._own):
                stack.callback(vars(layer).update, dict(vars(layer)))
                vars(layer).update(own)
            self._spare.close()
