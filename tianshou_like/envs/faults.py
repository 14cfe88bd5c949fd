"""Wording what went wrong in an env."""

import dis
import inspect
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import gymnasium as gym

from tianshou_like.core.errors import EnvError, UsageError

__all__ = ["RETURNS", "api_slip", "blame", "failed_instruction", "last_frame", "layers", "wrong_result"]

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


def blame(who: str, phase: str, error: Exception, env: Any = None) -> Exception:
    """The error to raise for one that came out of `env`. As text, it can cross to another process."""
    if isinstance(error, UsageError):
        return UsageError(f"{who}, in {phase}: {error}")
    if slip := api_slip(env, phase, error):
        return UsageError(f"{who}, in {phase}: {slip}")
    trace = "".join(traceback.format_exception(error)).rstrip()
    return EnvError(f"{who} raised {type(error).__name__} in {phase}: {error}\n\n{trace}")


def wrong_result(method: str, result: Any) -> UsageError:
    """The error for a "reset" or "step" that returned something other than its `RETURNS`."""
    wanted = f"{method} must return ({', '.join(RETURNS[method])})"
    if method == "step" and isinstance(result, tuple | list) and len(result) == 4:
        return UsageError(f"{wanted}, but it returned 4 values, as in the old Gym API; {_OLD_GYM}")
    return UsageError(f"{wanted}, got {' '.join(repr(result).split()):.80}")


def api_slip(env: Any, method: str, error: Exception) -> str | None:
    """The departure from Gymnasium's API that explains `error`, which came out of `env`'s `method`."""
    if method not in RETURNS or not isinstance(error, TypeError | ValueError):
        return None
    trace = last_frame(error)
    code, raiser = trace.tb_frame.f_code, trace.tb_frame.f_locals.get("self")
    # A wrapper unpacks what the env below it returned, so the pool never sees a wrong number of values.
    is_relay = isinstance(raiser, gym.Wrapper | gym.vector.VectorEnv) and code.co_name == method
    if is_relay and failed_instruction(error) == "UNPACK_SEQUENCE":
        return (
            f"{method} must return ({', '.join(RETURNS[method])}) in the env and in each wrapper, but "
            f"{type(raiser).__name__} ({code.co_filename}, line {trace.tb_lineno}) says: {error}; {_OLD_GYM}"
        )
    if method == "reset" and isinstance(error, TypeError) and isinstance(env, gym.Env):
        for layer in layers(env):
            try:
                inspect.signature(layer.reset).bind(seed=None, options=None)
            except TypeError:
                return (
                    f"{error}. Declare reset(self, *, seed=None, options=None) in {type(layer).__name__}, "
                    "and call super().reset(seed=seed) in it"
                )
    return None


def last_frame(error: BaseException) -> TracebackType:
    """The entry of a raised error's traceback for the place where it was raised."""
    trace = error.__traceback__
    assert trace is not None
    while trace.tb_next:
        trace = trace.tb_next
    return trace


def failed_instruction(error: BaseException) -> str:
    """The name of the bytecode instruction that raised `error`."""
    if error.__traceback__ is None:
        return ""
    trace = last_frame(error)
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]]
