"""What a run's clock counts, and what that is called in settings, logs and messages."""

from collections.abc import Mapping
from enum import Enum
from typing import Any


class Unit(Enum):
    """The names of one kind of tick.

    Args:
        column: The first column of the logs.
        budget: The setting that says how long a run is.
        noun: One tick, in a sentence.
        short: The same where the kind is plain from the context, as on a progress bar.
    """

    ENV_STEPS = ("env_step", "total_steps", "env step", "step")
    UPDATES = ("update", "total_updates", "update", "update")

    def __init__(self, column: str, budget: str, noun: str, short: str) -> None:
        self.column = column
        self.budget = budget
        self.noun = noun
        self.short = short

    @property
    def speed_column(self) -> str:
        """The column of progress.csv that holds the ticks a second."""
        return f"{self.short}s_per_second"


ENV_STEPS = Unit.ENV_STEPS
UPDATES = Unit.UPDATES


def unit_of_record(record: Mapping[str, Any]) -> Unit:
    """The unit of the run whose settings.json holds `record`."""
    return UPDATES if UPDATES.budget in record else ENV_STEPS
