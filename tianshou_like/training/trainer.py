"""The one training loop. Its clock counts env steps, or on a dataset updates."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from tianshou_like.collect import Collector, evaluate
from tianshou_like.core.errors import UsageError, check_count, check_flag, require
from tianshou_like.core.files import PathLike
from tianshou_like.core.interrupts import deferred_signals
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.settings import declared, document_settings, init_settings, setting
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs import EnvPool
from tianshou_like.envs.episodes import check_log_info
from tianshou_like.learning import Policy, files
from tianshou_like.training.callbacks import build_callbacks, build_loggers, get_states, hooked
from tianshou_like.training.checkpoint import RunWriter, TrainerState, check_weights, write_policy
from tianshou_like.training.logs import ENV_STEPS, UPDATES, Averages
from tianshou_like.training.progress import Reporter, check_recorded
from tianshou_like.training.results import EvalRecord, TrainResult
from tianshou_like.training.rundir import describe_run
from tianshou_like.training.settings import (
    check_may_change,
    check_new_run,
    check_rates,
    default_threads,
    resolve,
    thread_limit,
)
from tianshou_like.training.sources import DatasetSource, EnvSource, Source
from tianshou_like.training.trackers import Logger

_BAR_EVERY = 32  # ticks of the clock, as tqdm is too slow to call at each


@document_settings
class Trainer:
    """Collects, updates, and then evaluates, logs and checkpoints whatever has come due.

    A setting left at None takes the policy's default, unless it says otherwise. Settings are attributes too:
    one that is assigned, as by a callback, takes effect from the next collect on, or is refused by name.

    Given a buffer in the place of a collector, it learns offline. It collects nothing, `trainer.dataset` is
    that buffer, and the budget, schedules and intervals count updates instead of env steps.

    Attributes:
        source: What it learns from: the collector's envs, or the dataset.
        run_state: Its counters and evaluations.
        composed_from: How `train` composed the parts, as plain data for settings.json and the loggers.

    Args:
        policy: What to train.
        collector: A collector that acts with `policy`, or a buffer that holds a dataset.
        test_envs: Separate envs to evaluate on; None for no evaluation, or for `eval_on_training`.
        run_dir: Where logs, policies and the checkpoint go; None to write nothing.
        resume: Carry on from what `run_dir` holds, if anything, instead of refusing it.
        may_change: The settings, of the policy or the trainer, that may differ from those of the run that is
            resumed. The run records each change. "test_envs" starts the best policy afresh, and "callbacks"
            drops the saved state of those that are not given again.
        trust: Repeat the calls of env methods that the checkpoint lists, though another user made the run.
        **settings: Any of the following.
    """

    step_per_collect: int = setting(
        None, "The env steps between updates, over all envs. On-policy, the rollout's length.", at_least=1
    )
    update_per_step: float | None = setting(
        None, "Off-policy, the gradient steps for each env step. Fractions carry over.", at_least=0
    )
    batch_size: int | None = setting(None, "The rows in a gradient step.", at_least=1)
    repeat: int | None = setting(None, "On-policy, the passes over each rollout.", at_least=1)
    start_steps: int = setting(
        None,
        "Off-policy, the random env steps before learning. Left at None, a pretrained policy acts instead.",
        at_least=0,
    )
    priority_beta: float | Schedule | None = setting(
        None,
        "The exponent of a prioritised buffer's importance weights. None goes from 0.4 to 1 over the run.",
        at_least=0,
        at_most=1,
    )
    eval_every: int | None = setting(
        5000,
        "The env steps between evaluations, with one more at the end; None for never.",
        at_least=1,
        affects="measuring",
    )
    eval_episodes: int = setting(10, "The episodes in an evaluation.", at_least=1, affects="measuring")
    eval_on_training: bool = setting(
        False,
        "Without test envs, let each evaluation score the training episodes that have ended since the last. "
        "`train` turns it on for a batched simulator.",
        affects="measuring",
        formerly=False,
    )
    target_return: float | None = setting(None, "Stop once an evaluation's mean return reaches this.")
    log_every: int = setting(1000, "The env steps between rows of the log.", at_least=1, affects="measuring")
    log_info: tuple[str, ...] = setting(
        (),
        "Keys of `info` whose means over episodes join the logs and evaluations, as for `evaluate`.",
        validate=check_log_info,
        affects="measuring",
    )
    tensorboard: bool = setting(
        False, "Also write the logs to `run_dir` as TensorBoard events.", fixed=True, affects="running"
    )
    loggers: list[Logger] = setting(
        (),
        "`Logger` objects, or import paths, that get every row.",
        validate=build_loggers,
        affects="running",
    )
    checkpoint_every: int | None = setting(
        100_000,
        "The env steps between checkpoints. With None there is one only at the end and on SIGINT or SIGTERM.",
        at_least=1,
        affects="running",
    )
    snapshot_every: int | None = setting(
        None,
        "The env steps between lasting copies of the policy in `run_dir`.",
        at_least=1,
        affects="running",
    )
    threads: int | None = setting(
        None,
        "The threads for torch, BLAS and compiled methods while training. None means one for networks of "
        "under a million parameters, and no change for larger ones.",
        at_least=1,
        affects="running",
    )
    callbacks: list[Callable[[Any], object]] = setting(
        (),
        "Functions called with the trainer after each collect and its updates, or `Callback` objects, which "
        "have more hooks. An import path stands for either.",
        validate=build_callbacks,
    )
    progress: bool = setting(True, "Show a progress bar.", affects="running")

    policy: Policy
    collector: Collector
    dataset: CachedReplayBuffer | None
    test_envs: EnvPool | None
    source: Source
    _resources: ExitStack | None = None  # what is held from `start` until the run ends

    def __init__(
        self,
        policy: Policy,
        collector: Collector | CachedReplayBuffer,
        *,
        test_envs: EnvPool | None = None,
        run_dir: PathLike | None = None,
        resume: bool = False,
        may_change: Collection[str] = (),
        trust: bool = False,
        **settings: Any,
    ) -> None:
        init_settings(self, settings)
        if check_flag("resume", resume) and run_dir is None:
            raise UsageError("resume=True needs the run_dir to resume from")
        if self.tensorboard:
            if run_dir is None:
                raise UsageError("tensorboard=True needs a run_dir to write to")
            require("tensorboard", "tensorboard")
        is_offline = isinstance(collector, CachedReplayBuffer)
        vars(self)["dataset"] = collector if is_offline else None
        vars(self)["collector"] = None if is_offline else collector
        self.policy = policy
        self.test_envs = test_envs
        self._given = self.stored_settings()
        self._writer = None if run_dir is None else RunWriter(run_dir, resume, may_change, trust)
        if not (self._writer and self._writer.dir.holds_run()):  # a run that has begun may always go on
            check_new_run(policy, collector, test_envs, self.callbacks)
        self._change({})
        check_may_change(may_change, policy, (*STORED_SETTINGS, "test_envs", "callbacks"))
        self.composed_from: dict[str, Any] | None = None
        eval_seed = policy.seed if test_envs is None or test_envs.seed is None else test_envs.seed
        self.run_state = TrainerState(self.source.unit, eval_seed)
        self._signals: list[int] | None = None  # those received in this turn; None between turns

    @property
    def env_steps(self) -> int:
        """The env steps of training so far."""
        return self.run_state.env_steps

    @property
    def updates(self) -> int:
        """The gradient steps so far."""
        return self.run_state.updates

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the latest update."""
        return self.run_state.metrics

    @property
    def evaluations(self) -> list[EvalRecord]:
        """Every evaluation so far."""
        return self.run_state.evaluations

    def run(self, total_steps: int | None = None, *, total_updates: int | None = None) -> TrainResult:
        """Train until the budget is reached, counting earlier calls and what a resumed run had done.

        This is `start`, a loop of `step`, and `finish`. The policy's clock, `policy.env_steps`, goes on from
        wherever it stands. With a run directory, SIGINT and SIGTERM take effect after a checkpoint.

        Args:
            total_steps: The env steps in all. On a dataset, a number in this place counts updates.
            total_updates: On a dataset, the updates in all.
        """
        with self.start(total_steps, total_updates=total_updates), self._turn():
            runs_user_code = self.callbacks or self.loggers or type(self) is not Trainer
            with nullcontext() if runs_user_code else self.policy.check_staleness_once():
                while self.step():
                    pass
            return self.finish()

    def start(
        self, total_steps: int | None = None, *, total_updates: int | None = None
    ) -> AbstractContextManager["Trainer"]:
        """Begin a run that you drive with `step`: lock its directory, resume it, and start the loggers.

        It takes the arguments of `run`, and returns a context manager that calls `close`.
        """
        if self._resources is not None:
            raise UsageError("this Trainer is already running; call finish or close first")
        unit = self.source.unit
        if total_updates is not None and unit is ENV_STEPS:
            raise UsageError("total_updates is the budget of a Trainer on a dataset; give total_steps")
        if total_updates is not None and total_steps is not None:
            raise UsageError("a Trainer on a dataset takes no env steps; give total_updates alone")
        self._total = check_count(unit.budget, total_steps if total_updates is None else total_updates)
        with ExitStack() as resources:
            with deferred_signals(active=self._writer is not None):
                self._open(resources)
            self._resources = resources.pop_all()
        with self._turn():
            for callback in hooked(self.callbacks):
                callback.on_start(self)
            if self._writer:
                _check_states(self.callbacks)
        return closing(self)

    def step(self) -> bool:
        """Collect once, make the updates, and do what is due. Return False instead if nothing is left to do.

        An error ends the run and releases all that it holds. So does a signal, after a checkpoint.
        """
        if self._signals is not None:
            return self._step()
        with self._turn():
            return self._step()

    def finish(self) -> TrainResult:
        """End the run where it stands, with a last evaluation, a last row of the log and a checkpoint."""
        with self._turn() as signals:
            self._reporter.show_progress()
            if not signals:  # a run that is resumed must not have a row more than an uninterrupted one
                if self.run_state.held_steps and not self.updates:
                    warnings.warn(
                        f"no update was made, as {type(self.policy).__name__} still holds back those of "
                        f"{self.run_state.held_steps:,} env steps; if it waits for an episode to end, give "
                        "max_episode_steps",
                        stacklevel=3,
                    )
                self._evaluate()
                for callback in hooked(self.callbacks):
                    callback.on_end(self)
                self._reporter.log_progress()
            self.close()
        run_dir = self._writer.dir.path if self._writer else None
        counts = self.env_steps, self.updates
        return TrainResult(
            self.policy, *counts, tuple(self.evaluations), run_dir, self.run_state.first_comparable
        )

    def close(self) -> None:
        """Leave the run as a signal does, with only a checkpoint. If it has ended, do nothing."""
        if self._resources is not None:
            with self._turn():
                self._checkpoint()
                self._release()

    def stop(self) -> None:
        """End the run after the present collect and its updates."""
        self._stopping = True

    def record(self, name: str, value: float) -> None:
        """Add a number of your own to the logs: progress.csv, TensorBoard and every logger.

        A row has the mean of the values since the row before. Within `Callback.on_evaluation`, the value
        joins the row of that evaluation instead.

        Args:
            name: The column's name.
            value: One number, which may be an array or a tensor.
        """
        self.run_state.recorded.add({name: check_recorded(name, value, self.run_state)})

    def stored_settings(self) -> dict[str, Any]:
        """The value of each setting that settings.json holds, as resolved."""
        return {name: getattr(self, name) for name in STORED_SETTINGS}

    # Assigning settings and parts

    def __setattr__(self, name: str, value: Any) -> None:
        is_running = self._resources is not None
        if name in ("run_dir", "resume", "may_change", "dataset") or (
            name == "collector" and self.dataset is not None
        ):
            raise UsageError(f"{name} cannot change once a Trainer is built; give it to a new Trainer")
        if is_running and name in ("policy", "total_steps", "loggers", "progress", "threads"):
            raise UsageError(f"{name} cannot change during a run; stop the run, and change it then")
        if is_running and name in ("collector", "test_envs"):
            self._change({}, **{name: value})
        else:  # between runs, the parts are checked together as the next one starts
            super().__setattr__(name, value)
        if value is None and name in STORED_SETTINGS:  # which may stand for the policy's default
            self._change({})

    def _apply_setting(self, name: str, value: Any) -> None:
        if name in STORED_SETTINGS:
            self._change({name: value})

    def _change(self, settings: Mapping[str, Any], **parts: Any) -> None:
        """Take new settings or parts, and resolve all settings again. If that fails, nothing changes."""
        given = self._given | dict(settings)
        parts = {"collector": self.collector, "test_envs": self.test_envs} | parts
        data: Any = parts["collector"] if self.dataset is None else self.dataset
        known = declared(type(self))
        resolved = resolve(given, self.policy, data, parts["test_envs"])
        values = {name: known[name].check(value) for name, value in resolved.items()}
        if values["snapshot_every"] and self._writer is None:
            raise UsageError("snapshot_every needs a run_dir to write to")
        source = EnvSource(data, self.policy) if self.dataset is None else DatasetSource(data, self.policy)
        if self.dataset is None and (values["log_info"] or "log_info" in settings):
            data.log_info(values["log_info"])
        vars(self).update(parts, **values, _given=given, source=source, _next_due=0)

    # Starting and ending

    def _open(self, resources: ExitStack) -> None:
        """Restore a run that is resumed, bring its files in step, and add what it holds to `resources`."""
        self._change({})
        if self._writer:
            resources.enter_context(self._writer.dir.locked())
            self._writer.open(self, describe_run(self))
        state, unit, total = self.run_state, self.source.unit, self._total
        if total < state.clock:
            raise UsageError(
                f"{unit.budget} counts from the start of the run, which is already at {state.clock}; "
                f"got {total}"
            )
        self._stopping = self._is_on_target()
        if not self._stopping:
            is_begun = self._writer is not None and total <= self._writer.earlier_budget
            check_rates(self.policy, total - state.clock, unit, is_begun=is_begun)
        elif state.clock < total:
            message = f"the run reached its target_return at {unit.short} {state.clock:,}"
            warnings.warn(f"{message}, so it trains no further", stacklevel=4)
        if self._writer:
            self._writer.start(state, total)
        if state.default_beta is None:
            state.default_beta = Schedule(0.4, 1.0, total)
        if not state.env_steps:
            state.random_start = self._given["start_steps"] is not None or not _is_pretrained(self.policy)
        resources.enter_context(self.source.in_use())
        self._reporter = Reporter(self, total, self._writer, resources)
        self._thread_limit = self.threads or default_threads(self.policy), ThreadpoolController()
        if unit is ENV_STEPS and not state.env_steps and len(self.collector.buffer):
            self._checkpoint()  # a restart would not find the data of a warm start again

    @contextmanager
    def _turn(self) -> Iterator[list[int]]:
        """Give this run the process's signal handlers, threads and torch generators, and yield its signals.

        All are put back after the block, so that runs can take turns. Blocks may be nested.
        """
        if self._resources is None:
            raise UsageError("this Trainer is not running; call start first")
        if self._signals is not None:
            yield self._signals
            return
        with deferred_signals(active=self._writer is not None) as signals:
            try:
                self._signals = signals
                generators = self.policy.generators.in_use(self.policy.device)
                # Gradients are switched on, as an interrupt can leave a no_grad block unfinished.
                with thread_limit(*self._thread_limit), generators, torch.enable_grad():
                    yield signals
                if signals:
                    self.close()
            except torch.OutOfMemoryError as error:
                self._release()
                raise MemoryError(
                    f"{self.policy.device} ran out of memory. Any checkpoint is intact; resume with a "
                    f"smaller batch_size, or with device='cpu'. {error}"
                ) from error
            except BaseException:
                self._release()
                raise
            finally:
                self._signals = None

    def _release(self) -> None:
        resources, self._resources = self._resources, None
        if resources is not None:
            resources.close()

    # One iteration

    def _step(self) -> bool:
        before = self.run_state.clock
        if before >= self._total or self._stopping or self._signals:
            return False
        now = self.source.advance(self, self._total)
        if now >= self._next_due or self.callbacks:
            self._do_what_is_due(before, now)
        return True

    def _do_what_is_due(self, before: int, now: int) -> None:
        def is_due(every: int | None) -> bool:
            return every is not None and now // every > before // every

        if self._writer and self.source.is_masked:
            self._writer.note_masks()
        if is_due(self.eval_every):
            self._evaluate()
        if now >= self._next_due:
            self._reporter.show_progress()
            bar_every = _BAR_EVERY if self.progress else None
            intervals = bar_every, self.eval_every, self.log_every, self.snapshot_every, self.checkpoint_every
            self._next_due: int = min((now // every + 1) * every for every in intervals if every)
        for callback in self.callbacks:
            callback(self)
        if is_due(self.log_every):
            self._reporter.log_progress()
        if self._writer and is_due(self.snapshot_every):
            check_weights(self.policy, self.run_state)
            write_policy(files.describe(self.policy), self._writer.dir.snapshot(now))
        if self._writer and is_due(self.checkpoint_every) and now < self._total:
            self._checkpoint()

    def _evaluate(self) -> None:
        """Evaluate, unless that is off or already done at this step. The seed depends on the step alone."""
        state = self.run_state
        has_episodes = self.test_envs is not None or state.scores.totals
        if not has_episodes or self.eval_every is None or state.evaluated_step == state.clock:
            return
        for callback in hooked(self.callbacks):
            callback.before_evaluation(self)
        check_weights(self.policy, state)
        scores = state.take_scores()
        if (envs := self.test_envs) is not None:
            seed = derive_seed(state.eval_seed, "evaluation", state.clock)
            played = evaluate(self.policy, envs, self.eval_episodes, seed=seed, log_info=self.log_info)
            scores = played.mean, played.std, played.info_means
        record = EvalRecord(state.env_steps, *scores, update=state.updates if state.unit is UPDATES else None)
        state.evaluations.append(record)
        self._stopping |= self._is_on_target()
        comparable = state.evaluations[state.first_comparable :]
        if self._writer and all(record.return_mean >= other.return_mean for other in comparable):
            self._writer.save_best(self.policy)
        for_progress, state.recorded = state.recorded, Averages()  # what is recorded here has its own row
        try:
            for callback in hooked(self.callbacks):
                callback.on_evaluation(self, record)
            self._reporter.log_evaluation(record)
        finally:
            state.recorded = for_progress

    def _checkpoint(self) -> None:
        self.run_state.elapsed = self._reporter.wall_time()
        check_weights(self.policy, self.run_state)
        if self._writer:
            self._writer.checkpoint(self)

    def _is_on_target(self) -> bool:
        target, comparable = self.target_return, self.evaluations[self.run_state.first_comparable :]
        return target is not None and bool(comparable) and comparable[-1].return_mean >= target


STORED_SETTINGS = tuple(
    name for name in declared(Trainer) if name not in ("callbacks", "loggers", "progress", "tensorboard")
)
"""The trainer's settings that settings.json and checkpoints hold as values."""


def _check_states(callbacks: list[Any]) -> None:
    """Refuse a state that cannot be saved, before any work is spent."""
    try:
        get_states(callbacks)
    except UsageError:
        raise
    except Exception:  # a callback may have no state to give before its first collect
        return


def _is_pretrained(policy: Policy) -> bool:
    return policy.env_steps > 0 and any(np.any(optimizer.steps) for optimizer in policy.optimizers.values())
