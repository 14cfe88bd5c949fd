"""The one training loop. Its clock counts env steps, or on a dataset updates."""

import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from tianshou_like.collect import Collector, evaluate
from tianshou_like.core.errors import UsageError, check_count, check_flag, unknown
from tianshou_like.core.files import PathLike
from tianshou_like.core.interrupts import deferred_signals
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.settings import declared, document_settings, init_settings, setting
from tianshou_like.core.state import State
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs import EnvPool
from tianshou_like.envs.episodes import check_log_info
from tianshou_like.envs.team_pool import teams_of
from tianshou_like.learning.backend import left_alone
from tianshou_like.learning.settings import adjustable
from tianshou_like.policy import Policy
from tianshou_like.training import checks, history
from tianshou_like.training.building import build_callbacks, build_loggers
from tianshou_like.training.callbacks import display_name, get_states, hooked, set_states
from tianshou_like.training.loggers import Logger, logging_to
from tianshou_like.training.outputs import Outputs
from tianshou_like.training.progress import Averages, ProgressBar
from tianshou_like.training.recorder import Recorder
from tianshou_like.training.results import EvalRecord, TrainResult
from tianshou_like.training.settings import default_threads, resolve, thread_limit
from tianshou_like.training.sources import DatasetSource, EnvSource, Source
from tianshou_like.training.state import TrainerState
from tianshou_like.training.units import ENV_STEPS, UPDATES

_BAR_EVERY = 32  # ticks of the clock, as tqdm is too slow to call at each


@document_settings
class Trainer:
    """Collects, updates, and then evaluates, logs and checkpoints whatever has come due.

    A setting left at None takes the policy's default, unless it says otherwise. Settings are attributes too:
    one that is assigned, as by a callback, takes effect from the next collect on, or is refused by name.

    Given a buffer in the place of a collector, it learns offline. It collects nothing, `trainer.dataset` is
    that buffer, and the budget, schedules and intervals count updates instead of env steps.

    Attributes:
        composed_from: How `train` composed the parts, as plain data for settings.json and the loggers.

    Args:
        policy: What to train.
        collector: A collector that acts with `policy`, or a buffer that holds a dataset.
        test_envs: Separate envs to evaluate on; None for no evaluation.
        run_dir: Where logs, policies and the checkpoint go; None to write nothing.
        resume: Carry on from what `run_dir` holds, if anything, instead of refusing it.
        may_change: The settings, of the policy or the trainer, that may differ from those of the run that is
            resumed. The run records each change.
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
    _source: Source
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
        **settings: Any,
    ) -> None:
        init_settings(self, settings)
        if check_flag("resume", resume) and run_dir is None:
            raise UsageError("resume=True needs the run_dir to resume from")
        if self.tensorboard and run_dir is None:
            raise UsageError("tensorboard=True needs a run_dir to write to")
        self._recorder = (
            None if run_dir is None else Recorder(run_dir, resume=resume, tensorboard=self.tensorboard)
        )
        is_offline = isinstance(collector, CachedReplayBuffer)
        vars(self).update(
            collector=None if is_offline else collector, dataset=collector if is_offline else None
        )
        self.policy = policy
        self.test_envs = test_envs
        self._given = self._stored_settings()
        self._change({})
        self._may_change = _check_may_change(may_change, policy)
        self.composed_from: dict[str, Any] | None = None
        eval_seed = policy.seed if test_envs is None or test_envs.seed is None else test_envs.seed
        self.run_state = TrainerState(eval_seed, self._source.unit)
        self._recorded_for_evaluation: Averages | None = None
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

    @property
    def plan(self) -> Any:
        """The settings that a run stores."""
        return types.SimpleNamespace(**self._stored_settings())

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
            with nullcontext() if runs_user_code else left_alone(self.policy):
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
        unit = self._source.unit
        if total_updates is not None and unit is ENV_STEPS:
            raise UsageError("total_updates is the budget of a Trainer on a dataset; give total_steps")
        if total_updates is not None and total_steps is not None:
            raise UsageError("a Trainer on a dataset takes no env steps; give total_updates alone")
        self._total = check_count(unit.budget, total_steps if total_updates is None else total_updates)
        with ExitStack() as resources:
            with deferred_signals(active=self._recorder is not None):
                self._open(resources)
            self._resources = resources.pop_all()
        with self._turn():
            for callback in hooked(self.callbacks):
                callback.on_start(self)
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
            self._outputs.show_progress(self.policy)
            if not signals:  # a run that is resumed must not have a row more than an uninterrupted one
                checks.warn_of_held_updates(self.policy, self.run_state)
                self._evaluate()
                for callback in hooked(self.callbacks):
                    callback.on_end(self)
                self._log()
            self.close()
        run_dir = self._recorder.dir.path if self._recorder else None
        return TrainResult(self.policy, self.env_steps, self.updates, tuple(self.evaluations), run_dir)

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
        state = self.run_state
        taken = state.averages.totals.keys() | state.metrics.keys()
        number = checks.check_recorded(name, value, taken, state.unit)
        if self._recorded_for_evaluation is not None:
            self._recorded_for_evaluation.add({name: number})
            return
        state.recorded = state.recorded or Averages()
        state.recorded.add({name: number})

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
        data = parts["collector"] if self.dataset is None else self.dataset
        known = declared(type(self))
        resolved = resolve(given, self.policy, data, parts["test_envs"])
        values = {name: known[name].check(value) for name, value in resolved.items()}
        if values["snapshot_every"] and self._recorder is None:
            raise UsageError("snapshot_every needs a run_dir to write to")
        source = EnvSource(data, self.policy) if self.dataset is None else DatasetSource(data, self.policy)
        if self.dataset is None and (values["log_info"] or "log_info" in settings):
            data.log_info(values["log_info"])
        vars(self).update(parts, **values, _given=given, _source=source, _next_due=0)

    def _stored_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STORED_SETTINGS}

    # Starting and ending

    def _open(self, resources: ExitStack) -> None:
        """Restore a run that is resumed, bring its files in step, and add what it holds to `resources`."""
        recorder, total = self._recorder, self._total
        self._change({})
        record: history.Record = {}
        if recorder or self.loggers:
            record = history.describe_run(
                self.policy, self._source, self._stored_settings(), self.composed_from
            )
            recorded = (callback for callback in self.callbacks if getattr(callback, "is_recorded", True))
            record["callbacks"] = [display_name(callback) for callback in recorded]
            record["loggers"] = [display_name(logger) for logger in self.loggers]
        if recorder:
            resources.enter_context(recorder.dir.locked())
            if restored := recorder.open(record, self.policy, self._source, self._may_change):
                self.run_state = restored.state
                self._change(restored.assigned)
                set_states(self.callbacks, restored.state.callbacks)
                self._restore_test_envs(restored.state.test_env_changes)
        state, unit = self.run_state, self._source.unit
        if total < state.clock:
            raise UsageError(
                f"{unit.budget} counts from the start of the run, which is already at {state.clock}; "
                f"got {total}"
            )
        if recorder:
            recorder.start(state, total)
        self._prepare()
        resources.enter_context(self._source.in_use())
        if self.loggers:
            label = {"clock": UPDATES.column} if unit is UPDATES else {}
            settings = history.flat_settings(record) | {unit.budget: total} | label
            run_dir = recorder.dir.path if recorder else None
            resources.enter_context(logging_to(self.loggers, settings, run_dir, state.clock))
        bar = resources.enter_context(ProgressBar(state.clock, total, unit=unit.short, shown=self.progress))
        self._outputs = Outputs(state, recorder, self.loggers, bar, self.policy.backend)
        self._thread_limit = self.threads or default_threads(self.policy), ThreadpoolController()
        if unit is ENV_STEPS and not state.env_steps and len(self.collector.buffer):
            self._checkpoint()  # a restart would not find the data of a warm start again

    def _restore_test_envs(self, changes: list[State]) -> None:
        if self.test_envs is None or not changes:
            return
        count = teams_of(self.test_envs).num_envs
        if len(changes) != count:
            warnings.warn(
                f"there are now {count} test envs instead of {len(changes)}, so all take "
                "what call and set_attr did to the first",
                stacklevel=5,
            )
            changes = [changes[0]] * count
        self.test_envs.apply_changes(changes)

    def _prepare(self) -> None:
        state = self.run_state
        self._stopping = self._is_on_target()
        if not self._stopping:
            checks.warn_of_spent_rates(self.policy, self._total - state.clock, state.unit)
        elif state.clock < self._total:
            warnings.warn(
                f"the run reached its target_return at {state.unit.short} {state.clock:,}, so it trains no "
                "further",
                stacklevel=5,
            )
        if state.default_beta is None:
            state.default_beta = Schedule(0.4, 1.0, self._total)
        if not state.env_steps:
            state.random_start = self._given["start_steps"] is not None or not checks.has_learned(self.policy)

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
        with deferred_signals(active=self._recorder is not None) as signals:
            try:
                self._signals = signals
                generators = self.policy.generators.in_use(self.policy.device)
                # Gradients are switched on, as an interrupt can leave a no_grad block unfinished.
                with thread_limit(*self._thread_limit), generators, torch.enable_grad():
                    yield signals
                if signals:
                    self.close()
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
        now = self._source.advance(self, self._total)
        if now >= self._next_due or self.callbacks:
            self._do_what_is_due(before, now)
        return True

    def _do_what_is_due(self, before: int, now: int) -> None:
        def is_due(every: int | None) -> bool:
            return every is not None and now // every > before // every

        if is_due(self.eval_every):
            self._evaluate()
        is_log_due = is_due(self.log_every)
        if is_log_due and self.run_state.recorded is None:  # or else it waits for what callbacks record
            self._log()
        if now >= self._next_due:
            self._outputs.show_progress(self.policy)
            bar_every = _BAR_EVERY if self.progress else None
            intervals = bar_every, self.eval_every, self.log_every, self.snapshot_every, self.checkpoint_every
            self._next_due: int = min((now // every + 1) * every for every in intervals if every)
        for callback in self.callbacks:
            callback(self)
        if is_log_due:
            self._log()
        if self._recorder and is_due(self.snapshot_every):
            checks.check_weights(self.policy, self.run_state)
            self._recorder.save_snapshot(self.policy, now)
        if self._recorder and is_due(self.checkpoint_every) and now < self._total:
            self._checkpoint()

    def _evaluate(self) -> None:
        """Evaluate, unless that is off or already done at this step. The seed depends on the step alone."""
        state = self.run_state
        if self.test_envs is None or self.eval_every is None or state.evaluated_step == state.clock:
            return
        for callback in hooked(self.callbacks):
            callback.before_evaluation(self)
        checks.check_weights(self.policy, state)
        seed = derive_seed(state.eval_seed, "evaluation", state.clock)
        scores = evaluate(self.policy, self.test_envs, self.eval_episodes, seed=seed, log_info=self.log_info)
        update = state.updates if state.unit is UPDATES else None
        record = EvalRecord(
            state.env_steps, float(scores.mean), float(scores.std), scores.info_means, update=update
        )
        state.evaluations.append(record)
        self._stopping |= self._is_on_target()
        if self._recorder and all(record.return_mean >= other.return_mean for other in state.evaluations):
            self._recorder.save_best(self.policy)
        recorded = self._recorded_for_evaluation = Averages()
        try:
            for callback in hooked(self.callbacks):
                callback.on_evaluation(self, record)
        finally:
            self._recorded_for_evaluation = None
        self._note_masks()
        self._outputs.log_evaluation(record, recorded.take())

    def _log(self) -> None:
        self._note_masks()
        self._outputs.log_progress(self.policy.now(self.policy.lr))

    def _note_masks(self) -> None:
        if self._recorder and self._source.is_masked:
            self._recorder.note_masks()

    def _checkpoint(self) -> None:
        state = self.run_state
        state.elapsed = self._outputs.wall_time()
        checks.check_weights(self.policy, state)
        if self._recorder:
            state.callbacks = get_states(self.callbacks)
            if self.test_envs is not None:
                state.test_env_changes = self.test_envs.get_changes()
            self._recorder.checkpoint(self.policy, self._source, self._stored_settings(), state)

    def _is_on_target(self) -> bool:
        target = self.target_return
        return target is not None and bool(self.evaluations) and self.evaluations[-1].return_mean >= target


STORED_SETTINGS = tuple(
    name for name in declared(Trainer) if name not in ("callbacks", "loggers", "progress", "tensorboard")
)
"""The trainer's settings that settings.json and checkpoints hold as values."""
PLAN_FIELDS = frozenset(STORED_SETTINGS)


def _check_may_change(names: Collection[str], policy: Policy) -> frozenset[str]:
    """`names` as a set, if a run of `policy` can go on with new values for them."""
    if isinstance(names, str) or not isinstance(names, Collection):
        raise UsageError(f"may_change must be a list of the names of settings, got {names!r}")
    valid = adjustable(type(policy)).union(STORED_SETTINGS)
    for name in names:
        if name not in valid and name in policy.settings:
            raise UsageError(f"{name} cannot change once a run has begun")
        if name not in valid:
            raise unknown("setting", name, sorted(valid))
    return frozenset(names)
