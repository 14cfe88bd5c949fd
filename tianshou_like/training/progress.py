"""Reporting a run's progress: making the rows of the logs, sending them out, and the progress bar."""

import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from tianshou_like.core.errors import UsageError
from tianshou_like.envs import EnvPool
from tianshou_like.learning import Policy
from tianshou_like.training.checkpoint import RunWriter, TrainerState
from tianshou_like.training.logs import ENV_STEPS, Averages
from tianshou_like.training.results import EvalRecord
from tianshou_like.training.rundir import describe_run, flat_settings
from tianshou_like.training.trackers import EventFile, tagged

_COLUMN_NAME = re.compile(r"\w([\w ./:-]*\w)?")  # never a formula in a spreadsheet


class ProgressBar(tqdm):
    """tqdm without its background thread, as a process that forks workers is safer without one."""

    monitor_interval = 0


class Reporter:
    """Sends the rows of one run to its directory, its loggers and its progress bar.

    Args:
        trainer: The trainer, as its run starts.
        total: The run's budget.
        writer: That of the run directory, or None.
        resources: Takes the loggers and the bar, which are started here, to close them as the run ends.
    """

    def __init__(self, trainer: Any, total: int, writer: RunWriter | None, resources: ExitStack) -> None:
        self._state = state = trainer.run_state
        self._policy, self._trainer = trainer.policy, trainer
        self._writer = writer
        self._loggers = ([EventFile(writer.dir)] if writer and trainer.tensorboard else []) + trainer.loggers
        label = {} if state.unit is ENV_STEPS else {"clock": state.unit.column}
        for logger in self._loggers:
            settings = flat_settings(describe_run(trainer)) | {state.unit.budget: total} | label
            logger.set_run(settings, writer.dir.path if writer else None)
            logger.start(state.clock)
            resources.callback(logger.close)
        self._bar = ProgressBar(
            initial=state.clock,
            total=total,
            unit=state.unit.short,
            disable=not trainer.progress,
            mininterval=0.25 if os.isatty(2) else 10.0,  # a log file does not need four lines a second
            miniters=1,
        )
        self._returns: dict[str, str] = {}  # the latest of training and of evaluation, for the bar
        resources.callback(self._bar.close)
        self._is_fused = trainer.policy.backend == "fused"
        self._origin = time.perf_counter() - max(state.elapsed, state.logged_time)

    def wall_time(self) -> float:
        """The seconds that the run has taken, earlier attempts included."""
        return time.perf_counter() - self._origin

    def show_progress(self) -> None:
        """Move the bar, and say once if the policy has fallen back to torch."""
        self._bar.update(self._state.clock - self._bar.n)
        if self._is_fused and self._policy.backend != "fused":
            self._is_fused = False
            ProgressBar.write(f"the backend is now {describe_backend(self._policy)}", file=sys.stderr)

    def log_evaluation(self, record: EvalRecord) -> None:
        """Write the row of an evaluation, with the values that callbacks recorded for it."""
        row = {"return_mean": record.return_mean, "return_std": record.return_std}
        row |= {f"info/{name}": mean for name, mean in record.info.items()}
        self._write("eval", row | self._state.recorded.take())

    def log_progress(self) -> None:
        """Write the row for where the run stands. If there is one, only add what has been recorded since."""
        state = self._state
        recorded = state.recorded.take()
        if state.logged_step == state.clock:
            if recorded:
                self._write("train", recorded)
            return
        now = self.wall_time()
        speed = (state.clock - state.logged_step) / (now - state.logged_time)
        state.logged_step = state.clock
        state.logged_time = now
        row = state.averages.take()
        row.setdefault("lr", self._policy.now(self._policy.lr))  # unless the updates say what they used
        if state.unit is ENV_STEPS:
            row |= {"updates": state.updates, "episodes": state.episodes}
            row |= _take_metrics(self._trainer.collector.envs)
        row |= {"wall_time": round(now, 3), state.unit.speed_column: round(speed, 1)}
        self._write("train", row | recorded)

    def _write(self, kind: str, row: Mapping[str, float]) -> None:
        clock = self._state.clock
        row = {self._state.unit.column: clock, **row}
        if "return_mean" in row and not self._bar.disable:
            self._returns["eval" if kind == "eval" else "return"] = f"{row['return_mean']:.1f}"
            self._bar.set_postfix(self._returns, refresh=False)
        if self._writer:
            self._writer.logs[kind].add(row)
        for logger in self._loggers:
            logger.log(clock, tagged(kind, row))


def _take_metrics(envs: EnvPool) -> dict[str, float]:
    """The means of a simulator's own metrics since the last row, under names that any tracker accepts."""
    means = Averages(envs.metrics).take()
    envs.metrics.clear()
    return {"env/" + re.sub(r"[^\w./-]+", "_", str(name)).strip("/_"): mean for name, mean in means.items()}


def describe_backend(policy: Policy) -> str:
    """The backend in use, and for torch the reason, on one line."""
    reason = policy.backend_reason
    return policy.backend if reason is None else f"{policy.backend} ({' '.join(reason.split())})"


def check_recorded(name: Any, value: Any, state: TrainerState) -> float:
    """`value` as a float, if `Trainer.record` can log it under `name`."""
    if not (isinstance(name, str) and _COLUMN_NAME.fullmatch(name)):
        raise UsageError(f"record takes a name of letters, digits, spaces and _./:-, got {name!r:.60}")
    ours = (*ENV_STEPS.progress_columns, *state.unit.progress_columns, *state.unit.eval_columns, "lr")
    if name.lower() in ours or name in state.averages.totals or name in state.metrics:
        raise UsageError(f"the logs already have a column {name!r}; record it under another name")
    number = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    if number.size != 1 or number.dtype.kind not in "biuf":
        raise UsageError(f"record takes one number for {name!r}, got {value!r:.60}")
    return float(number.item())
