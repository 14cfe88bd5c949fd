"""The count of env steps that every schedule of a policy reads."""

import numbers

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

    def set(self, env_steps: int) -> None:
        """Put it at `env_steps`."""
        self.env_steps = check_count("env_steps", env_steps, 0)
        self.collected = 0

    def take_over(self, env_steps: int) -> None:
        """Put it at `env_steps`, and leave it to the user's code from now on.

        A loop with `policy.env_steps += result.n_step` counts for itself, so what collecting had added to
        the reading is taken out again.
        """
        self.set(env_steps - env_steps.collected if isinstance(env_steps, _Sum) else env_steps)
        self.is_manual = True

    def read(self) -> int:
        """The count, as a user's code sees it."""
        return _Reading(self.env_steps, self.collected) if self.collected else self.env_steps


class _Reading(int):
    """A count that knows how much of it collecting has added."""

    collected: int

    def __new__(cls, count: int, collected: int = 0) -> "_Reading":
        reading = super().__new__(cls, count)
        reading.collected = collected
        return reading

    def __add__(self, steps: int) -> int:
        total = int(self) + steps
        return _Sum(total, self.collected) if isinstance(total, numbers.Integral) else total


class _Sum(_Reading):
    """A reading plus some steps."""
