"""A policy's settings are its constructor's keywords, and those of the base classes it passes the rest to."""

import inspect
from dataclasses import dataclass
from typing import Any

from tianshou_like.core.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class TrainingDefaults:
    """What a Trainer does with a policy unless told otherwise. `Trainer` describes each field."""

    step_per_collect: int | None = None
    update_per_step: float | None = None
    batch_size: int | None = None
    repeat: int | None = None
    start_steps: int = 0


def keywords(cls: type) -> dict[str, inspect.Parameter]:
    """The parameters of `cls` that have a default, following `**kwargs` up through its bases."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            found = {p.name: p for p in parameters if p.default is not p.empty} | found
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return found


def is_data(value: Any) -> bool:
    """Whether a file can hold this setting."""
    if isinstance(value, list | tuple):
        return all(is_data(item) for item in value)
    return value is None or isinstance(value, bool | int | float | str | Schedule)


def adjustable(cls: type) -> frozenset[str]:
    """The settings of `cls` that may be assigned a new value once a policy is built."""
    rates = {"lr", "critic_lr", "epsilon", "noise_std", "entropy_weight", "clip_range", "tau", "gamma"}
    return frozenset(rates & keywords(cls).keys())
