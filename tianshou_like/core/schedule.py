"""Values that change with the number of env steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tianshou_like.core.errors import UsageError, check_count, check_number


@dataclass(frozen=True)
class Schedule:
    """A value that moves linearly from `start` to `end` over `horizon` env steps, and then stays.

    Args:
        start: The value at env step 0.
        end: The value from `horizon` on.
        horizon: A number of env steps. It may be longer than the run.
    """

    start: float
    end: float
    horizon: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", check_number("a schedule's start", self.start))
        object.__setattr__(self, "end", check_number("a schedule's end", self.end))
        object.__setattr__(self, "horizon", check_count("a schedule's horizon", self.horizon))

    def __call__(self, env_steps: int) -> float:
        """The value after `env_steps` env steps."""
        if env_steps >= self.horizon:
            return self.end
        return self.start + (self.end - self.start) * env_steps / self.horizon


def is_schedule_table(value: Any) -> bool:
    """Whether `value` is a schedule as flags and files give it: a mapping of its three fields."""
    return isinstance(value, Mapping) and set(value) == {"start", "end", "horizon"}


def check_schedule(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float | Schedule:
    """Accept a number, a Schedule, or a mapping of its three fields, if it stays within [low, high]."""
    if isinstance(value, Mapping):
        if not is_schedule_table(value):
            raise UsageError(f"a schedule for {name} needs start, end and horizon, got {dict(value)}")
        value = Schedule(**value)
    if not isinstance(value, Schedule):
        return check_number(name, value, low, high)
    check_number(f"the start of {name}", value.start, low, high)
    check_number(f"the end of {name}", value.end, low, high)
    return value


def value_at(value: float | Schedule, env_steps: int) -> float:
    """The value of a number or a schedule after `env_steps` env steps."""
    return value(env_steps) if isinstance(value, Schedule) else value
