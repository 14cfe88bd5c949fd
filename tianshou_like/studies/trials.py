"""An Optuna study whose trials are jobs in processes of their own. Only this process opens the study."""

import math
import sqlite3
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.seeding import derive_seed
from tianshou_like.experiments.settings import algorithm_label, policy_class
from tianshou_like.studies.curves import read_curve
from tianshou_like.studies.jobs import Job
from tianshou_like.studies.launcher import LOG, Failure, LocalWorkers
from tianshou_like.studies.search_space import Choice, Space, suggest
from tianshou_like.studies.sweep import run_jobs, run_sweep
from tianshou_like.studies.text import label
from tianshou_like.studies.time_budget import fit_to_time
from tianshou_like.training.rundir import RunDir

_NAME = "tune"
_RANDOM_TRIALS = 8  # before the sampler has enough to model
_UNPRUNED_TRIALS = 4
_UNPRUNED_RUNGS = 3
_HOPELESS = 5  # a search ends once this many trials have failed and none has finished
_RUNGS = 10  # trials are compared after each of this many equal parts of their steps
_PLAY_OFF_SEEDS = 3
_PATIENCE = 60.0  # seconds, for the process of an interrupted trial to end


@contextmanager
def open_study(path: Path, start: Job, space: Space, trial_minutes: float | None) -> Iterator[optuna.Study]:
    """Create or load a study.

    Args:
        path: Its SQLite file.
        start: The job that each trial varies. A study is carried on only for the same.
        space: What it varies, likewise.
        trial_minutes: The time that each trial trains for, if that is its budget. It too must stay the same.
    """

    def connect() -> sqlite3.Connection:
        # Not by URL, which gives a meaning to some characters that a path may hold.
        connection = sqlite3.connect(path, check_same_thread=False)
        connection.execute("PRAGMA journal_mode=WAL")  # so that no reader, such as a dashboard, holds us up
        return connection

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = None
    try:
        try:
            storage = optuna.storages.RDBStorage("sqlite:///study.db", {"creator": connect})
            study = optuna.create_study(
                storage=storage, study_name=_NAME, direction="maximize", load_if_exists=True
            )
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise FileFormatError(f"{path} cannot be opened as a study: {reason}") from error
        _check_same(study, start, space, trial_minutes, path.parent)
        yield study
    except optuna.exceptions.StorageInternalError as error:
        reason = str(error.__cause__).partition("\n")[0]
        raise OSError(f"{path} cannot be written: {reason}; run the same command to carry on") from error
    finally:
        optuna.logging.set_verbosity(verbosity)
        if storage is not None:
            storage.engine.dispose()


def _check_same(
    study: optuna.Study, start: Job, space: Space, trial_minutes: float | None, folder: Path
) -> None:
    """Refuse to add to a study that began with other settings, as the scores could not be compared."""
    for run_dir in folder.glob("trials/[0-9]*"):
        if run_dir.name.isdecimal() and int(run_dir.name) >= len(study.trials):
            raise UsageError(
                f"{run_dir} belongs to a search whose study.db is gone; choose another output folder, "
                "or delete this one"
            )
    job = evaluated(start, {})
    question: dict[str, Any] = {"algorithm": job.algorithm, "env": job.env, "search's seed": job.seed}
    question |= {"trial_minutes": trial_minutes, "search space": sorted(space)}
    question |= {f"the space of {name}": str(dimension) for name, dimension in space.items()}
    # The checksum stands for a dataset, which may move.
    question = mask_secrets(question | job.resolved() | {"dataset": None} | job.digests)
    if "question" not in study.user_attrs:
        study.set_user_attr("question", question)
    old = {"trial_minutes": None} | mask_secrets(study.user_attrs["question"]) | {"dataset": None}
    old.setdefault("search's seed", old.get("seed"))  # as an older study calls it
    job.check_unchanged(
        old, question, f"the search in {folder}", "choose another output folder, or delete this one"
    )


def trial_job(start: Job, trial: optuna.Trial | FrozenTrial) -> Job:
    """The job that runs a trial whose settings have been drawn."""
    variant = f"{algorithm_label(policy_class(start.algorithm))} trial {trial.number}"
    return replace(evaluated(start, trial.user_attrs["settings"]), variant=variant)


def evaluated(start: Job, changes: Mapping[str, Any]) -> Job:
    """`start` with `changes`. Unless it says how often to evaluate, that is once for each rung."""
    digests = {
        name: one for name, one in start.digests.items() if name.removesuffix("_digest") not in changes
    }
    job = replace(start, settings={**start.settings, **changes}, digests=digests)
    return replace(job, settings={"eval_every": math.ceil(job.budget() / _RUNGS)} | job.settings)


class Search:
    """Runs a study's trials.

    Args:
        study: The study.
        start: The job that each trial varies.
        space: What it varies.
        folder: Where the trials' run directories go.
        prune: Whether to stop trials that lag behind the median.
        say: Called with a line on each trial that ends.
    """

    def __init__(
        self,
        study: optuna.Study,
        start: Job,
        space: Space,
        folder: Path,
        prune: bool,
        say: Callable[[str], object],
    ) -> None:
        self._prunes = prune
        self._study = study
        self._start = start
        self._space = space
        self._folder = folder
        self._say = say
        self._running: dict[Path, optuna.Trial] = {}
        self._settings = start.resolved()
        self._trial_minutes = study.user_attrs["question"].get("trial_minutes")
        self._budgets: dict[Path, int] = {}
        self._rungs: dict[int, int] = {}  # the last that each trial has reported

    def run(self, trials: int, workers: int, deadline: float) -> list[FrozenTrial]:
        """Finish the interrupted trials, add new ones, and return those that finished, the best first.

        SIGINT and SIGTERM take effect once the running trials have written their checkpoints.

        Args:
            trials: How many the study should hold in all.
            workers: How many run at a time.
            deadline: The `time.monotonic()` after which none is added, once there is one.
        """
        pool = LocalWorkers(workers, keep_checkpoints=False)

        def prune_laggards(stopping: bool) -> None:
            for run_dir in () if stopping else pool.steps:  # a stopped trial stays open, for the next call
                if outcome := self._report(run_dir):
                    pool.kill(run_dir)
                    self._prune(run_dir, outcome)

        jobs = filter(None, map(self._draw, self._trials(trials, deadline)))
        run_jobs(jobs, pool, on_ended=self._score, on_progress=prune_laggards)
        if not self._finished():
            raise UsageError(f"no trial has finished; the last {self._all()[-1].user_attrs.get('outcome')}")
        return sorted(self._finished(), key=lambda trial: trial.values, reverse=True)

    def _all(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def _finished(self) -> list[FrozenTrial]:
        """The trials that were run to their end. One from Optuna's `add_trial` only informs the sampler."""
        return [trial for trial in self._all(TrialState.COMPLETE) if "settings" in trial.user_attrs]

    def _trials(self, trials: int, deadline: float) -> Iterator[optuna.Trial]:
        for old in self._all(TrialState.RUNNING):
            _wait_until_free(self._folder / f"{old.number:03}")
            self._seed(old.number)
            self._rungs[old.number] = old.last_step or 0
            yield optuna.Trial(self._study, old._trial_id)
        first = len(self._all(TrialState.PRUNED, TrialState.FAIL))
        while (enqueued := self._all(TrialState.WAITING)) or len(self._all()) < trials:
            number = enqueued[0].number if enqueued else len(self._all())
            lost = len(self._all(TrialState.PRUNED, TrialState.FAIL)) - first
            if (lost >= _HOPELESS and not self._finished()) or (number and time.monotonic() > deadline):
                return
            self._seed(number)
            if not enqueued and all(isinstance(one, Choice) for one in self._space.values()):
                if (untried := self._untried()) is None:
                    self._say("every combination of the search space has been tried")
                    return
                self._study.enqueue_trial(untried)
            yield self._study.ask()

    def _untried(self) -> dict[str, str] | None:
        """In a space of lists alone, the sampler's next point, or one near it if that has been tried."""
        texts = {name: one.texts for name, one in self._space.items() if isinstance(one, Choice)}
        copy = optuna.create_study(sampler=self._study.sampler, direction="maximize")
        copy.add_trials(self._all(TrialState.COMPLETE, TrialState.PRUNED))
        asked = copy.ask({name: optuna.distributions.CategoricalDistribution(texts[name]) for name in texts})
        # If nothing has finished, the failures may have had a cause that is mended by now.
        tried = [one.params for one in self._all() if one.state != TrialState.FAIL or self._finished()]
        nearest_first = (dict.fromkeys([asked.params[name], *texts[name]]) for name in texts)
        points = (dict(zip(texts, point)) for point in product(*nearest_first))
        return next((point for point in points if point not in tried), None)

    def _seed(self, number: int) -> None:
        """Give each trial a new sampler. One that was seeded once would repeat its draws on resuming."""
        seed = derive_seed(self._start.seed, "tune", number) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)

    def _draw(self, trial: optuna.Trial) -> tuple[Job, Path] | None:
        """A trial's job and its directory; None if it failed while it was timed."""
        enqueued = self._all()[trial.number].system_attrs.get("fixed_params", {})
        point = suggest(self._space, trial, self._settings, enqueued)
        trial.set_user_attr("settings", point)
        run_dir = self._folder / f"{trial.number:03}"
        self._running[run_dir] = trial
        if self._trial_minutes is not None:
            fitted = self._fit(trial, trial_job(self._start, trial), run_dir / LOG)
            if isinstance(fitted, Failure):
                self._score(run_dir, fitted)
                return None
            trial.set_user_attr("settings", point | fitted)
        job = trial_job(self._start, trial)
        self._budgets[run_dir] = job.budget()
        return job, run_dir

    def starting_job(self) -> Job:
        """The starting settings, with a budget and evaluations like those of a trial."""
        if self._trial_minutes is None:
            return evaluated(self._start, {})
        fitted = self._fit(self._study, self._start, self._folder / f"start-{LOG}")
        # Settings that fail while they are timed will fail in the check too, which says so.
        return evaluated(self._start, {} if isinstance(fitted, Failure) else fitted)

    def _fit(self, owner: optuna.Study | optuna.Trial, job: Job, log: Path) -> dict[str, Any] | Failure:
        """As `fit_to_time`, but only once, so that an interrupted run carries on with the same budget."""
        if "fitted" not in owner.user_attrs:
            fitted = fit_to_time(job, 60 * self._trial_minutes, log)
            if isinstance(fitted, Failure):
                return fitted
            owner.set_user_attr("fitted", fitted)
        return dict(owner.user_attrs["fitted"])

    def _report(self, run_dir: Path) -> str | None:
        """Report a trial's new evaluations, and return its outcome if it should be pruned.

        They are reported one by one, so that pruning does not depend on when this is called.
        """
        trial = self._running[run_dir]
        try:
            evaluations = read_evaluations(run_dir)
        except FileFormatError as error:  # as after an infinite return
            return f"failed: {error}"
        for step, mean in evaluations:
            rung = step * _RUNGS // self._budgets[run_dir]
            if rung > self._rungs.get(trial.number, 0):
                self._rungs[trial.number] = rung
                trial.report(mean, rung)
                if self._prunes and _UNPRUNED_RUNGS <= rung < _RUNGS and self._lags(mean, rung):
                    return f"was pruned at {self._start.unit.short} {step:,} with {mean:.1f}"
        return None

    def _lags(self, mean: float, rung: int) -> bool:
        """Whether `mean` is below the finished trials' median. Optuna's pruner would take a trial's best."""
        rivals = [
            one.intermediate_values[rung] for one in self._finished() if rung in one.intermediate_values
        ]
        return len(rivals) >= _UNPRUNED_TRIALS and mean < statistics.median(rivals)

    def _prune(self, run_dir: Path, outcome: str) -> None:
        RunDir(run_dir).checkpoint.unlink(missing_ok=True)
        self._close(run_dir, TrialState.PRUNED, outcome)

    def _score(self, run_dir: Path, failure: Failure | None) -> None:
        """Close a trial whose run has ended."""
        if failure and failure.temporary:
            raise OSError(f"{run_dir}: {failure.reason}; the trial stays open, so run the same command later")
        if outcome := self._report(run_dir):
            self._prune(run_dir, outcome)
        elif failure is None:
            score = final_return(run_dir, self._budgets[run_dir])
            self._close(run_dir, TrialState.COMPLETE, f"scored {score:.1f}", score)
        else:
            # The sampler learns to avoid what was pruned, and learns nothing from what failed.
            state = TrialState.PRUNED if failure.diverged else TrialState.FAIL
            self._close(run_dir, state, f"failed: {failure.reason} (see {run_dir / LOG})")

    def _close(self, run_dir: Path, state: TrialState, outcome: str, score: float | None = None) -> None:
        trial = self._running.pop(run_dir)
        trial.set_user_attr("outcome", outcome)
        line = label(f"trial {trial.number} {outcome}:", trial.user_attrs["settings"])
        self._study.tell(trial, score, state)
        self._say(line)


def _wait_until_free(run_dir: Path) -> None:
    """Wait for a trial that outlived a killed search to write its checkpoint; raise if it never does."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(UsageError), RunDir(run_dir).locked():
            return
        time.sleep(0.2)
    raise UsageError(f"{run_dir} is still being written by another process; end that, and run this again")


def read_evaluations(run_dir: Path) -> list[tuple[int, float]]:
    """The clock and the mean return of each evaluation so far."""
    path = RunDir(run_dir).evaluations
    points = zip(*read_curve(path, "return_mean")) if path.exists() else ()
    return [(int(step), float(mean)) for step, mean in points]


def final_return(run_dir: Path, budget: int) -> float:
    """The mean over the last quarter of the budget, as one evaluation alone would reward luck."""
    evaluations = read_evaluations(run_dir)
    if evaluations[-1][0] < budget:  # it stopped at its target_return
        return evaluations[-1][1]
    return statistics.fmean(mean for step, mean in evaluations if step > 0.75 * budget)


def play_off(finalists: list[Job], folder: Path, workers: int, progress: bool) -> list[float]:
    """Each one's mean score on seeds that are neither the search's nor the check's; -inf if a run failed."""
    seeds = [derive_seed(finalists[0].seed, "play-off", i) % 2**31 for i in range(_PLAY_OFF_SEEDS)]
    means = map(statistics.fmean, check_on_seeds(finalists, seeds, folder, workers, progress))
    return [-math.inf if math.isnan(mean) else mean for mean in means]


def check_on_seeds(
    variants: list[Job], seeds: Sequence[int], folder: Path, workers: int, progress: bool
) -> list[tuple[float, ...]]:
    """Each variant's score on each seed; NaN where the run failed."""
    rows = [[replace(variant, seed=seed) for seed in seeds] for variant in variants]
    jobs = [job for row in rows for job in row]
    failures = run_sweep(jobs, folder, workers=workers, keep_checkpoints=False, progress=progress)
    failed = [job for job, _ in failures]

    def score(job: Job) -> float:
        with suppress(FileFormatError):  # as after an infinite return
            if job not in failed:
                return final_return(folder / job.folder, job.budget())
        return math.nan

    return [tuple(map(score, row)) for row in rows]
