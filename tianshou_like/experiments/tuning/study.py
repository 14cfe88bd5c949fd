"""An Optuna study whose trials are jobs in processes of their own. Only this process opens the study."""

import functools
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from tianshou_like.core.errors import DivergenceError, FileFormatError, UsageError
from tianshou_like.core.seeding import derive_seed
from tianshou_like.experiments.jobs import Job, run_job
from tianshou_like.experiments.processes import Child, tell_parent, wait
from tianshou_like.experiments.sweep import LOG
from tianshou_like.experiments.text import label, show
from tianshou_like.experiments.tuning.scores import RUNGS, final_return, read_evaluations
from tianshou_like.experiments.tuning.space import Space, suggest
from tianshou_like.training.process import deferred_signals
from tianshou_like.training.rundir import RunDir, as_json

__all__ = ["Search", "open_study"]

_NAME = "tune"
_RANDOM_TRIALS = 8  # before the sampler has enough to model
_UNPRUNED_TRIALS, _UNPRUNED_RUNGS = 4, 3
_HOPELESS = 5  # trials that all failed


@contextmanager
def open_study(path: Path, question: dict[str, Any], *, prune: bool) -> Iterator[optuna.Study]:
    """Create or load a study.

    Args:
        path: Its SQLite file.
        question: All that decides what a trial's score means. A study is carried on only for the same.
        prune: Whether to stop trials that lag behind the median.
    """
    median = optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, _UNPRUNED_RUNGS)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = None
    try:
        try:
            # Not by URL, which gives a meaning to some characters that a path may hold.
            connect = functools.partial(sqlite3.connect, path, check_same_thread=False)
            storage = optuna.storages.RDBStorage("sqlite:///study.db", {"creator": connect})
            pruner = median if prune else optuna.pruners.NopPruner()
            study = optuna.create_study(
                storage=storage, study_name=_NAME, direction="maximize", pruner=pruner, load_if_exists=True
            )
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise FileFormatError(f"{path} cannot be opened as a study: {reason}") from error
        _check_same(study, as_json(question), path.parent)
        yield study
    finally:
        optuna.logging.set_verbosity(verbosity)
        if storage is not None:
            storage.engine.dispose()


def _check_same(study: optuna.Study, question: dict[str, Any], folder: Path) -> None:
    if "question" not in study.user_attrs:
        study.set_user_attr("question", question)
    for name, was in study.user_attrs["question"].items():
        if question.get(name, was) != was:
            raise UsageError(
                f"{folder} holds a search with {name} = {show(was)}, which is now {show(question[name])}; "
                "choose another output folder, or delete this one"
            )


class Search:
    """Runs a study's trials.

    Args:
        study: The study.
        start: The job that each trial varies.
        space: What it varies.
        folder: Where the trials' run directories go.
        say: Called with a line on each trial that ends.
    """

    def __init__(
        self, study: optuna.Study, start: Job, space: Space, folder: Path, say: Callable[[str], object]
    ) -> None:
        self._study, self._start, self._space, self._folder, self._say = study, start, space, folder, say
        self._settings = start.resolved()
        self._rungs: dict[int, int] = {}  # the last that each trial has reported

    def run(self, trials: int, workers: int, deadline: float) -> list[FrozenTrial]:
        """Finish the interrupted trials, add new ones, and return those that finished, the best first.

        SIGINT and SIGTERM take effect once the running trials have written their checkpoints.

        Args:
            trials: How many the study should hold in all.
            workers: How many run at a time.
            deadline: The `time.monotonic()` after which none is added, once there is one.
        """
        pending = self._trials(trials, deadline)
        running: dict[Child, optuna.Trial] = {}
        with deferred_signals(active=True) as signals:
            try:
                while True:
                    while len(running) < workers and not signals and (trial := next(pending, None)):
                        running[self._launch(trial)] = trial
                    if not running:
                        break
                    wait(running)
                    for child, trial in list(running.items()):
                        if signals:  # the trial stays open, for the next call
                            child.interrupt()
                        else:
                            self._follow(child, trial)
                        if child.ended:
                            del running[child]
            finally:
                for child in running:
                    child.kill()
        if not self._all(TrialState.COMPLETE):
            raise UsageError(f"no trial has finished; the last {self._all()[-1].user_attrs.get('outcome')}")
        return sorted(self._all(TrialState.COMPLETE), key=lambda trial: trial.values, reverse=True)

    def _all(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def _trials(self, trials: int, deadline: float) -> Iterator[optuna.Trial]:
        for old in self._all(TrialState.RUNNING):
            self._seed(old.number)
            self._rungs[old.number] = old.last_step or 0
            yield optuna.Trial(self._study, old._trial_id)
        first = len(self._all(TrialState.PRUNED, TrialState.FAIL))
        for number in range(len(self._all()), trials):
            lost = len(self._all(TrialState.PRUNED, TrialState.FAIL)) - first
            hopeless = lost >= _HOPELESS and not self._all(TrialState.COMPLETE)
            if hopeless or (number and time.monotonic() > deadline):
                return
            self._seed(number)
            yield self._study.ask()

    def _seed(self, number: int) -> None:
        """A sampler for each trial: one that was seeded once would repeat its draws after an interruption."""
        seed = derive_seed(self._start.seed, "tune", number) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)

    def _launch(self, trial: optuna.Trial) -> Child:
        point, run_dir = suggest(self._space, trial, self._settings), self._run_dir(trial)
        trial.set_user_attr("settings", point)
        variant = f"{self._start.algorithm} trial {trial.number}"
        job = replace(self._start, settings=self._start.settings | point, variant=variant)
        call = functools.partial(run_job, job, run_dir, keep_checkpoint=False, tell=tell_parent)
        return Child(call, run_dir / LOG)

    def _run_dir(self, trial: optuna.Trial) -> Path:
        return self._folder / f"{trial.number:03}"

    def _follow(self, child: Child, trial: optuna.Trial) -> None:
        """Report a trial's new evaluations one by one, so that its fate does not depend on when we look."""
        run_dir, total = self._run_dir(trial), self._settings["total_steps"]
        for step, mean in read_evaluations(run_dir):
            rung = step * RUNGS // total
            if rung > self._rungs.get(trial.number, 0):
                self._rungs[trial.number] = rung
                trial.report(mean, rung)
                if rung < RUNGS and trial.should_prune():
                    child.kill()
                    child.poll()
                    RunDir(run_dir).checkpoint.unlink(missing_ok=True)
                    return self._close(
                        trial, TrialState.PRUNED, f"was pruned at step {step:,} with {mean:.1f}"
                    )
        if not child.ended:
            return None
        if child.error is None:
            score = final_return(run_dir, total)
            return self._close(trial, TrialState.COMPLETE, f"scored {score:.1f}", score)
        # The sampler learns to avoid what was pruned, and learns nothing from what failed.
        state = TrialState.PRUNED if child.error.startswith(DivergenceError.__name__) else TrialState.FAIL
        return self._close(trial, state, f"failed: {child.error} (see {run_dir / LOG})")

    def _close(
        self, trial: optuna.Trial, state: TrialState, outcome: str, score: float | None = None
    ) -> None:
        trial.set_user_attr("outcome", outcome)
        line = label(f"trial {trial.number} {outcome}:", trial.user_attrs["settings"])
        self._study.tell(trial, score, state)
        self._say(line)
