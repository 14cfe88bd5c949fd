"""Turning a budget of seconds into one of steps, by timing the start of a run."""

import functools
import math
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from tianshou_like.core.schedule import is_schedule_table
from tianshou_like.experiments.runs import train
from tianshou_like.studies.jobs import Job
from tianshou_like.studies.launcher import Child, Failure, Tell
from tianshou_like.training import Trainer
from tianshou_like.training.callbacks import as_list
from tianshou_like.training.settings import thread_limit

_LAPS = 3  # that are timed; their median counts, as one may include a recording
_LAP_SHARE = 0.01  # of the budget
_SILENT = {"eval_every": None, "target_return": None, "loggers": (), "tensorboard": False, "progress": False}


def fit_to_time(job: Job, seconds: float, log: Path) -> dict[str, Any] | Failure:
    """The budget that `job` gets through in `seconds` of training, and its schedules scaled to that length.

    A short run in another process, whose output goes to `log`, measures its speed.
    """
    with Child(functools.partial(_time_briefly, job, seconds), log) as child:
        child.wait_while()
    if child.failure is not None:
        return child.failure
    scale = child.result / job.budget()
    schedules = {
        name: value | {"horizon": max(1, round(value["horizon"] * scale))}
        for name, value in job.resolved().items()
        if is_schedule_table(value)
    }
    return {job.unit.budget: child.result, **schedules}


def _time_briefly(job: Job, seconds: float, tell: Tell) -> int:
    timer = _LapTimer(_LAP_SHARE * seconds)
    settings: dict[str, Any] = job.settings | _SILENT
    settings |= {"threads": 1, "snapshot_every": None, job.unit.budget: 10**12}
    settings["callbacks"] = [*as_list(settings.get("callbacks")), timer]
    with thread_limit(1):
        train(job.algorithm, job.env, seed=job.seed, **settings)
    return timer.steps_within(seconds)


class _LapTimer:
    """A callback that times a few laps from the first update on, and then stops the run."""

    def __init__(self, lap_seconds: float) -> None:
        self._lap_seconds = lap_seconds
        self._marks: list[tuple[int, float]] = []  # the clock and the CPU time
        self._updates = 0  # at the last mark
        self._stride = 1

    def __call__(self, trainer: Trainer) -> None:
        now = time.process_time()
        if trainer.updates == self._updates or (
            self._marks and now <= self._marks[-1][1] + self._lap_seconds
        ):
            return
        self._marks.append((trainer.run_state.clock, now))
        self._updates = trainer.updates
        self._stride = trainer.step_per_collect
        if len(self._marks) > _LAPS:
            trainer.stop()

    def steps_within(self, seconds: float) -> int:
        """The steps up to the first update, and the whole collects that take `seconds` from there."""
        laps = pairwise(self._marks)
        speed = statistics.median((later - clock) / (end - start) for (clock, start), (later, end) in laps)
        return self._marks[0][0] + math.floor(seconds * speed / self._stride) * self._stride
