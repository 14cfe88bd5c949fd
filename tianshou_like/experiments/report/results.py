"""What a report holds, as Python objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tianshou_like.experiments.report.comparison import Duel
from tianshou_like.experiments.report.statistics import Estimate

__all__ = ["Report", "Returns"]


@dataclass(frozen=True)
class Returns:
    """How one variant did on one env: a row of a report's first table.

    Args:
        env: The env's name.
        variant: The variant's name.
        seeds: How many runs count.
        env_steps: The step at which they are scored, which offline is 0.
        finished: Whether they have finished.
        final_mean: The mean over the seeds of the return in the last tenth of the steps.
        final_std: Its sample standard deviation; None for one seed.
        peak_mean: The highest point of the mean curve.
        peak_std: The sample standard deviation there; None for one seed.
        wall_seconds: The mean time of one run; None where it was not logged.
        updates: Offline, the update at which they are scored; otherwise None.
    """

    env: str
    variant: str
    seeds: int
    env_steps: int
    finished: bool
    final_mean: float
    final_std: float | None
    peak_mean: float
    peak_std: float | None
    wall_seconds: float | None
    updates: int | None = None


@dataclass(frozen=True)
class Report:
    """What `report` found. It prints as Markdown, and a notebook shows it with its figures.

    Args:
        page: The HTML page, beside which lie the figures and the CSV files.
        returns: One row for each env and variant. `pandas.DataFrame` takes them as they are.
        aggregate: Each variant's interquartile mean across envs, the highest first, with its `value`,
            `interval` and `seeds`.
        improvements: Pairs of variants, with `first`, `second`, the `probability` that a run of the first
            beats one of the second, and a `verdict`.
        notes: What was left out, and what to be careful of.
        markdown: The notes and the tables.
        html: The same with the figures, as a part of a page.
    """

    page: Path
    returns: tuple[Returns, ...]
    aggregate: Mapping[str, Estimate]
    improvements: tuple[Duel, ...]
    notes: tuple[str, ...]
    markdown: str = field(repr=False)
    html: str = field(repr=False)

    def __str__(self) -> str:
        return self.markdown

    def _repr_html_(self) -> str:
        return self.html
