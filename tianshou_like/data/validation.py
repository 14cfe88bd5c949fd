"""Checking rows before they are stored.

Arrays of the right shapes and dtypes get a plan, and the kernel checks their values. Anything else, and
anything that the kernel refuses, goes through `convert`, which takes its time and words the errors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.core.tree import Array
from tianshou_like.data.layout import Field
from tianshou_like.data.ring import ENV_ID, OBS

__all__ = ["as_numbers", "cast", "convert", "plan_for"]

_LAST = Field(("last",), (), np.dtype(bool))


def plan_for(fields: list[Field], values: Sequence[Any], frame_stack: int) -> Array | None:
    """Where each of `values` lies once they are packed end to end, or None if they need converting."""
    if not all(isinstance(value, np.ndarray) and value.ndim for value in values):
        return None
    n, start = len(values[ENV_ID]), 0
    plan = np.zeros((len(fields) + 1, 6), np.int64)
    for line, field, value in zip(plan, [*fields, _LAST], values):
        stack = _stack_axis(field, fields, values, frame_stack)
        narrow = value.dtype == np.float64 and field.dtype == np.float32
        if value.shape != (n, *stack, *field.shape) or not (narrow or value.dtype == field.dtype):
            return None
        stride = math.prod(field.shape) * value.itemsize
        finite = field.must_be_finite and value.dtype in (np.float32, np.float64)
        line[:] = start, stride, math.prod(stack), value.itemsize, narrow, finite
        start += value.nbytes
    return plan


def convert(fields: list[Field], values: Sequence[Any], frame_stack: int, steps: Array) -> list[Array]:
    """`values` in the stored dtypes, or an error that names the cause. `steps` counts each env's so far."""
    fields = [*fields, _LAST]
    env_id = as_numbers(fields[ENV_ID], values[ENV_ID], lambda row: f"row {row}")
    if env_id.ndim != 1:
        raise UsageError(
            f"add takes a batch of rows, so rew and env_id need the shape (rows,); env_id has {env_id.shape}"
        )
    env_id = cast(fields[ENV_ID], env_id, lambda row: f"row {row}")
    outside = env_id[(env_id < 0) | (env_id >= len(steps))]
    if len(outside):
        raise UsageError(f"env_id {outside[0]} is out of range for a buffer with num_envs={len(steps)}")

    def locate(row: int) -> str:
        if row >= len(env_id):
            return f"row {row}"
        env = env_id[row]
        return f"env {env}, step {steps[env] + np.count_nonzero(env_id[: row + 1] == env)}"

    arrays = [as_numbers(field, value, locate) for field, value in zip(fields, values)]
    for i, (field, array) in enumerate(zip(fields, arrays)):
        expected = (len(env_id), *_stack_axis(field, fields, arrays, frame_stack), *field.shape)
        if array.shape == (0,) and not len(env_id):
            array = array.reshape(expected)
        if array.shape != expected:
            source = f"{locate(0)}: " if len(env_id) and array.shape[:1] == expected[:1] else ""
            raise UsageError(
                f"{source}{field.name} has the shape {array.shape}, expected {expected}: "
                f"{len(env_id)} rows of shape {field.shape}"
            )
        arrays[i] = cast(field, array, locate)
    return arrays


def cast(field: Field, array: Array, locate: Callable[[int], str]) -> Array:
    """`array` in the field's dtype. Rounding between floats is the only change of value allowed."""
    with np.errstate(all="ignore"):
        stored = array.astype(field.dtype, order="C", copy=False)

    def first(bad: Array) -> str:
        index = tuple(np.argwhere(bad)[0])
        return f"{locate(int(index[0]))}: {field.name} holds {array[index]}"

    if field.must_be_finite and array.dtype.kind == "f" and not np.isfinite(array).all():
        raise DivergenceError(f"{first(~np.isfinite(array))}; nothing was stored")
    if stored is array:
        return stored
    if field.dtype.kind != "f" and (stored != array).any():
        raise UsageError(f"{first(stored != array)}, which its dtype {field.dtype} cannot represent")
    if field.must_be_finite and not np.isfinite(stored).all():
        raise DivergenceError(f"{first(~np.isfinite(stored))}, which is infinite as {field.dtype}")
    return stored


def as_numbers(field: Field, value: Any, locate: Callable[[int], str]) -> Array:
    """`value` as an array of real numbers or booleans."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        for row, item in enumerate(value if isinstance(value, list | tuple) else ()):
            shape = np.asarray(item, dtype=object).shape
            if shape != field.shape:
                raise UsageError(
                    f"{locate(row)}: {field.name} has the shape {shape}, expected {field.shape}"
                ) from None
        raise UsageError(f"{field.name} is not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{field.name} must hold real numbers or booleans, got the dtype {array.dtype}")
    return array


def _stack_axis(field: Field, fields: list[Field], values: Sequence[Array], stack: int) -> tuple[int, ...]:
    """The axis that observations have if they come as whole stacks, as `transitions` returns them."""
    stacked = stack > 1 and values[OBS].shape[1:] == (stack, *fields[OBS].shape)
    return (stack,) if stacked and field.path[0] in ("obs", "obs_next") else ()
