"""What a pool keeps of a running episode."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

__all__ = ["MAX_REPLAY_STEPS", "Episode", "Origin", "RngState", "Start", "Tally"]

MAX_REPLAY_STEPS = 10_000
"""The longest running episode that a checkpoint can restore."""

RngState = Mapping[str, Any] | None
"""The state of an env's `np_random` just before a reset; None if that reset was given a seed."""

Start = tuple[RngState, int]
"""How an episode began: its `RngState`, and the number of resets since the one that was given a seed."""


class Origin(NamedTuple):
    """How to reset one env.

    Args:
        seed: The env's seed, or None to carry on with its generator.
        start: With a seed, a later episode to go on to.
        options: The `options` of the env's `reset`.
    """

    seed: int | None = None
    start: Start = (None, 0)
    options: dict[str, Any] | None = None


class Tally:
    """What the steps of an episode have given for one key of `info`."""

    __slots__ = ("count", "last", "max", "sum")

    def __init__(self) -> None:
        self.count = 0
        self.sum = 0.0
        self.last = math.nan
        self.max = -math.inf

    def add(self, value: float) -> None:
        """Take in one step's value."""
        self.count += 1
        self.sum += value
        self.last = value
        self.max = max(self.max, value)

    @property
    def mean(self) -> float:
        """The mean over the steps that gave a value."""
        return self.sum / self.count


class Episode:
    """An episode's totals, and what it takes to replay it: `actions` is None when nothing is recorded."""

    __slots__ = ("actions", "info", "length", "options", "start", "total")

    def __init__(self, start: Start | None, record: bool) -> None:
        self.total = 0.0
        self.length = 0
        self.info: dict[str, Tally] = {}
        self.start = start or (None, 0)
        self.options: dict[str, Any] | None = None
        self.actions = bytearray() if record else None
