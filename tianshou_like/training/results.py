"""What training returns."""

from dataclasses import dataclass, field
from pathlib import Path

from tianshou_like.policy import Policy


@dataclass(frozen=True)
class EvalRecord:
    """One evaluation during training.

    Args:
        env_step: The env steps of training before it.
        return_mean: The mean raw return of its episodes.
        return_std: Their standard deviation.
        info: The mean over its episodes of each name in the trainer's `log_info`.
    """

    env_step: int
    return_mean: float
    return_std: float
    info: dict[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class TrainResult:
    """A run so far.

    Args:
        policy: The policy as it is now.
        env_steps: The env steps of training; evaluation's are not counted.
        updates: The gradient steps.
        evaluations: Every evaluation, in order.
        run_dir: Where the run was written, or None.
    """

    policy: Policy
    env_steps: int
    updates: int
    evaluations: tuple[EvalRecord, ...]
    run_dir: Path | None

    @property
    def best(self) -> EvalRecord | None:
        """The evaluation with the highest mean return (the latest of equals), or None if there was none."""
        return max(reversed(self.evaluations), key=lambda record: record.return_mean, default=None)
