"""Calling an env's `compute_reward` or `compute_terminated` for many steps."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Array

__all__ = ["GoalFunction"]

_PROBED_STEPS = 64


class GoalFunction:
    """A function of one step's achieved goal, desired goal and info, applied to each step of a batch.

    Many such functions also take a whole batch, which is far faster. Others accept one and give a wrong
    answer, such as one distance for all steps. So the first call tries both ways, and compares them.

    Args:
        name: What to call it in errors.
        function: The function.
        dtype: That of the results.
    """

    def __init__(self, name: str, function: Callable[..., Any], dtype: npt.DTypeLike) -> None:
        if not callable(function):
            raise UsageError(
                f"{name} must be a function of (achieved_goal, desired_goal, info), got {function!r:.80}"
            )
        self._name = name
        self._function = function
        self._dtype = dtype
        self._takes_batches: bool | None = None

    def __call__(self, achieved: Array, desired: Array, info: dict[str, Array]) -> Array:
        """One result for each step. There is at least one step."""
        if self._takes_batches is None:
            self._takes_batches = self._probe(achieved, desired, info)
        call = self._together if self._takes_batches else self._one_by_one
        return call(achieved, desired, info)

    def _probe(self, achieved: Array, desired: Array, info: dict[str, Array]) -> bool:
        count = _PROBED_STEPS
        while count in achieved.shape[1:]:  # or a result along the wrong axis would have the right shape
            count += 1
        steps = np.arange(count) % len(achieved)
        arguments = achieved[steps], desired[steps], {key: values[steps] for key, values in info.items()}
        try:
            together = self._together(*arguments)
        except Exception:  # a real fault is raised again when the steps come one by one
            return False
        try:
            one_by_one = self._one_by_one(*arguments)
        except Exception:  # it was written for batches alone
            return True
        return np.allclose(together, one_by_one, rtol=1e-4, atol=1e-6)

    def _together(self, achieved: Array, desired: Array, info: dict[str, Array]) -> Array:
        # Copies, since the function may compute in place.
        return self._checked(self._function(achieved.copy(), desired.copy(), _Info(info)), len(achieved))

    def _one_by_one(self, achieved: Array, desired: Array, info: dict[str, Array]) -> Array:
        infos = [_Info(zip(info, values)) for values in zip(*info.values())] or [_Info()] * len(achieved)
        return self._checked(list(map(self._function, achieved.copy(), desired.copy(), infos)), len(achieved))

    def _checked(self, results: Any, count: int) -> Array:
        array = np.asarray(results)
        if array.dtype.kind not in "biuf" or array.shape not in ((count,), (count, 1)):
            raise UsageError(
                f"{self._name} must return one number for a step; for {count} steps it gave "
                f"{array.dtype}{list(array.shape)}"
            )
        return array.astype(self._dtype).ravel()


class _Info(dict[str, Any]):
    """The values of `info` that the buffer kept. Asking for another does not pass unnoticed."""

    def __missing__(self, key: str) -> NoReturn:
        raise _NotKept(_advice(key))

    def get(self, key: str, default: Any = None, /) -> Any:
        if key not in self:
            warnings.warn(_advice(key), stacklevel=2)
        return super().get(key, default)


class _NotKept(UsageError, KeyError):
    """Also a KeyError, which the function may be prepared for."""

    __str__ = UsageError.__str__


def _advice(key: str) -> str:
    return f"hindsight needs info[{key!r}], which the buffer does not keep; add {key!r} to info_keys"
