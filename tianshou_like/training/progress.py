"""The averages that go into the logs, and the progress bar."""

import os
from collections.abc import Mapping, Sequence

from tqdm import tqdm


class Averages:
    """Means of named numbers since they were last taken.

    Args:
        totals: The sum and the count so far, by name.
    """

    def __init__(self, totals: Mapping[str, Sequence[float]] | None = None) -> None:
        self.totals = {name: [float(total), int(count)] for name, (total, count) in (totals or {}).items()}

    def add(self, values: Mapping[str, float], count: int = 1) -> None:
        """Take in `values`, each the sum of `count` numbers."""
        for name, value in values.items():
            total = self.totals.get(name) or self.totals.setdefault(name, [0.0, 0])
            total[0] += float(value)
            total[1] += count

    def take(self) -> dict[str, float]:
        """The means, after which it starts afresh."""
        totals, self.totals = self.totals, {}
        return {name: total / count for name, (total, count) in totals.items()}


class ProgressBar(tqdm):
    """tqdm over the run's clock, with the latest training and evaluation returns."""

    monitor_interval = 0  # no background thread: a process that forks workers is safer without

    def __init__(self, start: int, total: int, *, unit: str, shown: bool) -> None:
        interval = 0.25 if os.isatty(2) else 10.0  # a log file does not need four lines a second
        super().__init__(
            initial=start, total=total, unit=unit, disable=not shown, mininterval=interval, miniters=1
        )
        self._returns: dict[str, str] = {}

    def show(self, name: str, value: float) -> None:
        """Show a return from the next refresh on."""
        self._returns[name] = f"{value:.1f}"
        if not self.disable:
            self.set_postfix(self._returns, refresh=False)
