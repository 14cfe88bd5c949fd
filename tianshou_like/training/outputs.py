"""Making the rows of the logs, and sending each to the run directory, the loggers and the progress bar."""

import sys
import time
from collections.abc import Mapping, Sequence

from tianshou_like.policy import Policy
from tianshou_like.training.checks import describe_backend
from tianshou_like.training.loggers import Logger, tagged
from tianshou_like.training.progress import ProgressBar
from tianshou_like.training.recorder import Recorder
from tianshou_like.training.results import EvalRecord
from tianshou_like.training.state import TrainerState
from tianshou_like.training.units import ENV_STEPS


class Outputs:
    """The logging of one call of `Trainer.run`.

    Args:
        state: The trainer's.
        recorder: The run directory's, or None.
        loggers: The trainer's.
        bar: The progress bar.
        backend: The policy's, as the run starts.
    """

    def __init__(
        self,
        state: TrainerState,
        recorder: Recorder | None,
        loggers: Sequence[Logger],
        bar: ProgressBar,
        backend: str,
    ) -> None:
        self._state = state
        self._recorder = recorder
        self._loggers = loggers
        self._bar = bar
        self._is_fused = backend == "fused"
        self._origin = time.perf_counter() - max(state.elapsed, state.logged_time)

    def wall_time(self) -> float:
        """The seconds that the run has taken, earlier attempts included."""
        return time.perf_counter() - self._origin

    def show_progress(self, policy: Policy) -> None:
        """Move the bar, and say once if the policy has fallen back to torch."""
        self._bar.update(self._state.clock - self._bar.n)
        if self._is_fused and policy.backend != "fused":
            self._is_fused = False
            ProgressBar.write(f"the backend is now {describe_backend(policy)}", file=sys.stderr)

    def log_evaluation(self, record: EvalRecord, recorded: Mapping[str, float]) -> None:
        """Write the row of an evaluation, with the values that callbacks recorded for it."""
        self._bar.show("eval", record.return_mean)
        row = {"return_mean": record.return_mean, "return_std": record.return_std}
        row |= {f"info/{name}": mean for name, mean in record.info.items()}
        self._write("eval", row | dict(recorded))

    def log_progress(self, lr: float) -> None:
        """Write the row for where the run stands. If there is one, only add what has been recorded since."""
        state = self._state
        recorded = state.recorded.take() if state.recorded else {}
        if state.logged_step == state.clock:
            if recorded:
                self._write("train", recorded, amend=True)
            return
        now = self.wall_time()
        speed = (state.clock - state.logged_step) / (now - state.logged_time)
        state.logged_step = state.clock
        state.logged_time = now
        row = state.averages.take()
        if "return_mean" in row:
            self._bar.show("return", row["return_mean"])
        row["lr"] = lr
        if state.unit is ENV_STEPS:
            row |= {"updates": state.updates, "episodes": state.episodes}
        row |= {"wall_time": round(now, 3), state.unit.speed_column: round(speed, 1)}
        self._write("train", row | recorded)

    def _write(self, kind: str, row: Mapping[str, float], *, amend: bool = False) -> None:
        clock = self._state.clock
        row = {self._state.unit.column: clock, **row}
        if self._recorder:
            self._recorder.log(kind, clock, row, amend=amend)
        for logger in self._loggers:
            logger.log(clock, tagged(kind, row))
