"""What training returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tianshou_like.core.errors import UsageError, require
from tianshou_like.learning import Policy
from tianshou_like.training.logs import ENV_STEPS, UPDATES, Unit
from tianshou_like.training.rundir import RunDir


@dataclass(frozen=True)
class EvalRecord:
    """One evaluation during training.

    Args:
        env_step: The env steps of training before it, which offline are 0.
        return_mean: The mean raw return of its episodes.
        return_std: Their standard deviation.
        info: The mean over its episodes of each name in the trainer's `log_info`.
        update: Offline, the updates before it; otherwise None.
    """

    env_step: int
    return_mean: float
    return_std: float
    info: dict[str, float] = field(default_factory=dict, hash=False)
    update: int | None = field(default=None, kw_only=True)

    @property
    def clock(self) -> int:
        """Where the run stood: `env_step`, or offline `update`."""
        return self.env_step if self.update is None else self.update

    @property
    def unit(self) -> Unit:
        """What `clock` counts."""
        return ENV_STEPS if self.update is None else UPDATES


@dataclass(frozen=True)
class TrainResult:
    """A run so far.

    Args:
        policy: The policy as it is now.
        env_steps: The env steps of training; evaluation's are not counted.
        updates: The gradient steps.
        evaluations: Every evaluation, in order.
        run_dir: Where the run was written, or None.
        first_comparable: The index of the first evaluation since a resume last changed the test env.
    """

    policy: Policy
    env_steps: int
    updates: int
    evaluations: tuple[EvalRecord, ...]
    run_dir: Path | None
    first_comparable: int = 0

    @property
    def best(self) -> EvalRecord | None:
        """The evaluation with the highest mean return (the latest of equals), or None if there was none."""
        comparable = self.evaluations[self.first_comparable :]
        return max(reversed(comparable), key=lambda record: record.return_mean, default=None)

    @property
    def snapshots(self) -> dict[int, Path]:
        """The policy files that `snapshot_every` kept, by env step, or offline by update."""
        return {} if self.run_dir is None else RunDir(self.run_dir).snapshots()

    def plot(self, ax: Any = None, *, label: str | None = None) -> Any:
        """Draw the mean return of each evaluation, in a band of one standard deviation, and return the axes.

        Args:
            ax: Matplotlib axes to draw on, such as those of another result; None for a new figure.
            label: The curve's name in a legend; None for no legend.
        """
        if not self.evaluations:
            raise UsageError("this run has no evaluations to plot; train with test envs and eval_every")
        if ax is None:
            ax = require("matplotlib.pyplot", "plot").subplots()[1]
        counted = f"{self.evaluations[0].unit.noun}s"
        if ax.get_xlabel() in {f"{unit.noun}s" for unit in Unit} - {counted}:
            raise UsageError(f"this run counts {counted}, and these axes {ax.get_xlabel()}; use other axes")
        steps = [record.clock for record in self.evaluations]
        mean = np.array([record.return_mean for record in self.evaluations])
        std = np.array([record.return_std for record in self.evaluations])
        (line,) = ax.plot(steps, mean, marker=".", label=label)
        ax.fill_between(steps, mean - std, mean + std, color=line.get_color(), alpha=0.2, linewidth=0)
        ax.set(xlabel=counted, ylabel="return")
        if label is not None:
            ax.legend()
        return ax
