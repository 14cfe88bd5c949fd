"""The count of env steps that every schedule of a policy reads."""

from typing import Self

from tianshou_like.core.errors import check_count


class Clock:
    """Collecting advances it, until the user's code sets it."""

    __slots__ = ("collected", "env_steps", "is_manual")

    def __init__(self) -> None:
        self.env_steps = 0
        self.collected = 0  # the part of it that collecting has added since it was last set
        self.is_manual = False

    def advance(self, n_step: int) -> None:
        """Count steps that were collected."""
        if not self.is_manual:
            self.env_steps += n_step
            self.collected += n_step

    def set(self, env_steps: int, *, is_manual: bool) -> None:
        """Put it at `env_steps`."""
        self.env_steps = check_count("env_steps", env_steps, 0)
        self.collected = 0
        self.is_manual = is_manual

    def read(self) -> int:
        """The count, as a user's code sees it."""
        if not self.collected:
            return self.env_steps
        reading = _Reading(self.env_steps)
        reading.collected = self.collected
        return reading


class _Reading(int):
    """So that a loop with `policy.env_steps += result.n_step` does not count its first steps twice."""

    collected = 0

    def __iadd__(self, steps: int) -> Self:  # type: ignore[override]
        return self - self.collected + steps  # type: ignore[return-value]
