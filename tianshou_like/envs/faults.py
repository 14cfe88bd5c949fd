"""The errors for an env that raises, or that departs from Gymnasium's API."""

import inspect
import traceback
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from tianshou_like.core.errors import EnvError, UsageError

RETURNS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}
"""What each method of an env returns."""

_OLD_GYM = "shimmy's GymV21CompatibilityV0 converts an env that was written for the old Gym"


def layers(env: Any) -> Iterator[Any]:
    """An env or a vector env and all that it wraps, outermost first."""
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers(env.env)


def time_limit(env: Any) -> int | None:
    """The steps after which a `TimeLimit` in `env` truncates an episode, if there is one."""
    limits = [one._max_episode_steps for one in layers(env) if isinstance(one, gym.wrappers.TimeLimit)]
    return min(limits, default=None)


def check_built(env: Any) -> gym.Env[Any, Any]:
    """`env`, if it is one that a pool can hold."""
    if not isinstance(env, gym.Env):
        hint = "; call the class" if isinstance(env, type) else ""
        hint = (
            "; give a vector env or a simulator itself, not a factory" if hasattr(env, "num_envs") else hint
        )
        got = env if isinstance(env, type) else type(env).__name__
        raise UsageError(f"a factory must return a gymnasium.Env, got {got}{hint}")
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gym.Space):
            raise UsageError(f"{type(env).__name__} has no Gymnasium space as its {name}")
    return env


def blame(who: str, phase: str, error: Exception, env: Any = None) -> Exception:
    """The error to raise for one that came out of `env`. As text, it can cross to another process."""
    if isinstance(error, UsageError):
        return UsageError(f"{who}, in {phase}: {error}")
    if phase == "reset" and (advice := reset_signature_advice(env, error)):
        return UsageError(f"{who}, in {phase}: {advice}")
    # A wrapper unpacks what the env inside it returns, so the pool never sees a wrong number of values.
    is_wrapped = isinstance(env, gym.Wrapper | gym.vector.VectorEnv)
    if is_wrapped and phase in RETURNS and isinstance(error, TypeError | ValueError):
        values = ", ".join(RETURNS[phase])
        error.add_note(
            f"If unpacking failed: every env and wrapper's {phase} must return ({values}); {_OLD_GYM}"
        )
    trace = "".join(traceback.format_exception(error)).rstrip()
    return EnvError(f"{who} raised {type(error).__name__} in {phase}: {error}\n\n{trace}")


def check_result(method: str, result: Any) -> Any:
    """`result`, if it holds as many values as a "reset" or "step" must return."""
    is_sequence = isinstance(result, (tuple, list))
    if is_sequence and len(result) == len(RETURNS[method]):
        return result
    wanted = f"{method} must return ({', '.join(RETURNS[method])})"
    if method == "step" and is_sequence and len(result) == 4:
        raise UsageError(f"{wanted}, but it returned 4 values, as in the old Gym API; {_OLD_GYM}")
    raise UsageError(f"{wanted}, got {' '.join(repr(result).split()):.80}")


def reset_signature_advice(env: Any, error: Exception) -> str | None:
    """What to change, if `error` came of a `reset` in `env` that does not take Gymnasium's keywords."""
    if isinstance(error, TypeError) and isinstance(env, gym.Env):
        for layer in layers(env):
            try:
                inspect.signature(layer.reset).bind(seed=None, options=None)
            except TypeError:
                return (
                    f"{error}. Declare reset(self, *, seed=None, options=None) in {type(layer).__name__}, "
                    "and call super().reset(seed=seed) in it"
                )
    return None
