"""The one training loop. Its clock counts env steps, or on a dataset updates."""

import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from tianshou_like.collect import AsyncCollector, Collector, evaluate
from tianshou_like.core.errors import UsageError, check_count, check_flag
from tianshou_like.core.files import PathLike
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.state import State
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs import EnvPool
from tianshou_like.envs.team_pool import teams_of
from tianshou_like.learning.backend import left_alone
from tianshou_like.policy import Policy
from tianshou_like.training import checks, history
from tianshou_like.training.building import build_callbacks, build_loggers
from tianshou_like.training.callbacks import display_name, get_states, hooked, set_states
from tianshou_like.training.loggers import Logger, logging_to
from tianshou_like.training.outputs import Outputs
from tianshou_like.training.planned import Planned, check_may_change
from tianshou_like.training.process import TorchDraws, default_threads, deferred_signals, thread_limit
from tianshou_like.training.progress import Averages, ProgressBar
from tianshou_like.training.recorder import Recorder
from tianshou_like.training.results import EvalRecord, TrainResult
from tianshou_like.training.state import StateField, TrainerState
from tianshou_like.training.units import ENV_STEPS, UPDATES

_BAR_EVERY = 32  # ticks of the clock, as tqdm is too slow to call at each


class Trainer(Planned):
    """Collects, updates, and then evaluates, logs and checkpoints whatever has come due.

    A setting left at None takes the policy's default, unless it says otherwise. Settings are attributes too:
    one that is assigned, as by a callback, takes effect from the next collect on, or is refused by name.

    Given a buffer in the place of a collector, it learns offline. It collects nothing, `trainer.dataset` is
    that buffer, and the budget, schedules and intervals below count updates instead of env steps.

    Attributes:
        plan: The settings as resolved.
        composed_from: How `train` composed the parts, as plain data for settings.json and the loggers.

    Args:
        policy: What to train.
        collector: A collector that acts with `policy`, or a buffer that holds a dataset.
        test_envs: Separate envs to evaluate on; None for no evaluation.
        run_dir: Where logs, policies and the checkpoint go; None to write nothing.
        resume: Carry on from what `run_dir` holds, if anything, instead of refusing it.
        may_change: The settings, of the policy or the trainer, that may differ from those of the run that is
            resumed. The run records each change.
        step_per_collect: The env steps between updates, over all envs. On-policy, the rollout's length.
        update_per_step: Off-policy, the gradient steps for each env step. Fractions carry over.
        batch_size: The rows in a gradient step.
        repeat: On-policy, the passes over each rollout.
        start_steps: Off-policy, the random env steps before learning begins. Left at None, a policy that has
            been trained before takes these steps itself.
        priority_beta: The exponent of a prioritised buffer's importance weights: a number or a Schedule.
            None goes from 0.4 to 1 over the first `run`.
        eval_every: The env steps between evaluations, with one more at the end; None for never.
        eval_episodes: The episodes in an evaluation.
        target_return: Stop once an evaluation's mean return reaches this.
        log_every: The env steps between rows of progress.csv.
        log_info: Keys of `info` whose means over episodes join the logs and evaluations, as for `evaluate`.
        tensorboard: Also write the logs to `run_dir` as TensorBoard events.
        loggers: `Logger` objects that receive every row of the logs, with or without a `run_dir`.
        checkpoint_every: The env steps between checkpoints. With None there is one only at the end and on
            SIGINT or SIGTERM.
        snapshot_every: The env steps between copies of the policy that stay in `run_dir`; None for none.
        threads: The threads for torch, BLAS and compiled methods during `run`. None means one for networks of
            under a million parameters, and no change for larger ones.
        callbacks: Functions called with the trainer after each collect and its updates, or `Callback`
            objects, which have more hooks. An import path stands for either, as it does for a logger.
        progress: Show a progress bar.
    """

    env_steps = StateField[int]()
    """The env steps of training so far."""
    updates = StateField[int]()
    """The gradient steps so far."""
    metrics = StateField[dict[str, float]]()
    """Those of the latest update."""
    evaluations = StateField[list[EvalRecord]]()
    """Every evaluation so far."""

    def __init__(
        self,
        policy: Policy,
        collector: Collector | AsyncCollector | CachedReplayBuffer,
        *,
        test_envs: EnvPool | None = None,
        run_dir: PathLike | None = None,
        resume: bool = False,
        may_change: Collection[str] = (),
        step_per_collect: int | None = None,
        update_per_step: float | None = None,
        batch_size: int | None = None,
        repeat: int | None = None,
        start_steps: int | None = None,
        priority_beta: float | Schedule | None = None,
        eval_every: int | None = 5000,
        eval_episodes: int = 10,
        target_return: float | None = None,
        log_every: int = 1000,
        log_info: Sequence[str] = (),
        tensorboard: bool = False,
        loggers: Sequence[Logger | str | Mapping[str, Any]] = (),
        checkpoint_every: int | None = 100_000,
        snapshot_every: int | None = None,
        threads: int | None = None,
        callbacks: Sequence[Callable[["Trainer"], object] | str | Mapping[str, Any]] = (),
        progress: bool = True,
    ) -> None:
        self.callbacks = build_callbacks(callbacks)
        self.loggers = build_loggers(loggers)
        self.progress = check_flag("progress", progress)
        if check_flag("resume", resume) and run_dir is None:
            raise UsageError("resume=True needs the run_dir to resume from")
        if check_flag("tensorboard", tensorboard) and run_dir is None:
            raise UsageError("tensorboard=True needs a run_dir to write to")
        self._recorder = (
            None if run_dir is None else Recorder(run_dir, resume=resume, tensorboard=tensorboard)
        )
        settings = {
            "step_per_collect": step_per_collect,
            "update_per_step": update_per_step,
            "batch_size": batch_size,
            "repeat": repeat,
            "start_steps": start_steps,
            "priority_beta": priority_beta,
            "eval_every": eval_every,
            "eval_episodes": eval_episodes,
            "target_return": target_return,
            "log_every": log_every,
            "log_info": log_info,
            "checkpoint_every": checkpoint_every,
            "snapshot_every": snapshot_every,
            "threads": threads,
        }
        fixed = {"run_dir": run_dir, "resume": resume, "tensorboard": tensorboard, "may_change": may_change}
        super().__init__(policy, collector, test_envs, settings, fixed)
        self._may_change = check_may_change(may_change, policy)
        self.composed_from: dict[str, Any] | None = None
        eval_seed = policy.seed if test_envs is None or test_envs.seed is None else test_envs.seed
        self.run_state = TrainerState(eval_seed, self._source.unit)
        self._torch_draws = TorchDraws(derive_seed(policy.seed, "torch"))
        self._recorded_for_evaluation: Averages | None = None
        self._stopping = False
        self._is_fused = False

    def run(self, total_steps: int | None = None, *, total_updates: int | None = None) -> TrainResult:
        """Train until the budget is reached, counting earlier calls and what a resumed run had done.

        The policy's clock, `policy.env_steps`, goes on from wherever it stands. With a run directory, SIGINT
        and SIGTERM take effect after a checkpoint.

        Args:
            total_steps: The env steps in all. On a dataset, a number in this place counts updates.
            total_updates: On a dataset, the updates in all.
        """
        unit = self._source.unit
        if total_updates is not None and unit is ENV_STEPS:
            raise UsageError("total_updates is the budget of a Trainer on a dataset; give total_steps")
        if total_updates is not None and total_steps is not None:
            raise UsageError("a Trainer on a dataset takes no env steps; give total_updates alone")
        total = check_count(unit.budget, total_steps if total_updates is None else total_updates)
        run_dir = self._recorder.dir.path if self._recorder else None
        with ExitStack() as stack:
            signals = stack.enter_context(deferred_signals(active=run_dir is not None))
            stack.enter_context(self._recorder.dir.locked() if self._recorder else nullcontext())
            stack.enter_context(self._running())
            settings = self._open(total)
            self._prepare(total)
            stack.enter_context(self._source.in_use(self.policy))
            clock = self.run_state.clock
            stack.enter_context(logging_to(self.loggers, settings, run_dir, clock))
            stack.enter_context(thread_limit(self.plan.threads or default_threads(self.policy)))
            stack.enter_context(torch.enable_grad())  # an interrupt can leave a no_grad block unfinished
            stack.enter_context(nullcontext() if self.callbacks or self.loggers else left_alone(self.policy))
            stack.enter_context(self._torch_draws.in_use(self.policy.device))
            with ProgressBar(clock, total, unit=unit.short, shown=self.progress) as bar:
                self._outputs = Outputs(self.run_state, self._recorder, self.loggers, bar)
                self._loop(total, signals)
                if not signals:  # an interrupted run must not differ by a row
                    self._finish()
            self._checkpoint()
        return TrainResult(self.policy, self.env_steps, self.updates, tuple(self.evaluations), run_dir)

    def stop(self) -> None:
        """End `run` after the present collect and its updates."""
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

    def _open(self, total: int) -> dict[str, Any]:
        """Restore a run that is resumed, bring its files in step, and return its settings for the loggers."""
        record: history.Record = {}
        if self._recorder or self.loggers:
            record = history.describe_run(self.policy, self._source, self.plan, self.composed_from)
            recorded = (callback for callback in self.callbacks if getattr(callback, "is_recorded", True))
            record["callbacks"] = [display_name(callback) for callback in recorded]
            record["loggers"] = [display_name(logger) for logger in self.loggers]
        if self._recorder:
            restored = self._recorder.open(record, self.policy, self._source, self._may_change)
            if restored:
                self.run_state = restored.state
                self._change(restored.assigned)
                self._torch_draws.set_state(restored.state.torch_rng)
                set_states(self.callbacks, restored.state.callbacks)
                self._restore_test_envs(restored.state.test_env_changes)
        state = self.run_state
        if total < state.clock:
            raise UsageError(
                f"{state.unit.budget} counts from the start of the run, which is already at {state.clock}; "
                f"got {total}"
            )
        if self._recorder:
            self._recorder.start(state, total)
        if not self.loggers:
            return {}
        label = {"clock": UPDATES.column} if state.unit is UPDATES else {}
        return history.flat_settings(record) | {state.unit.budget: total} | label

    def _restore_test_envs(self, changes: list[State]) -> None:
        if self.test_envs is None or not changes:
            return
        count = teams_of(self.test_envs).num_envs
        if len(changes) != count:
            warnings.warn(
                f"there are now {count} test envs instead of {len(changes)}, so all take "
                "what call and set_attr did to the first",
                stacklevel=4,
            )
            changes = [changes[0]] * count
        self.test_envs.apply_changes(changes)

    def _prepare(self, total: int) -> None:
        state = self.run_state
        self._stopping = self._is_on_target()
        if not self._stopping:
            checks.warn_of_spent_rates(self.policy, total - state.clock, state.unit)
        elif state.clock < total:
            warnings.warn(
                f"the run reached its target_return at {state.unit.short} {state.clock:,}, so it trains no "
                "further",
                stacklevel=3,
            )
        if state.default_beta is None:
            state.default_beta = Schedule(0.4, 1.0, total)
        if not state.env_steps:
            state.random_start = self._given["start_steps"] is not None or not checks.has_learned(self.policy)

    def _loop(self, total: int, signals: list[int]) -> None:
        state = self.run_state
        if state.unit is ENV_STEPS and not state.env_steps and len(self.collector.buffer):
            self._checkpoint()  # a restart would not find the data of a warm start again
        for callback in hooked(self.callbacks):
            callback.on_start(self)
        self._is_fused = self.policy.backend == "fused"
        next_due = 0
        clock = state.clock
        while clock < total and not self._stopping and not signals:
            before = clock
            self._source.advance(self, total)
            clock = state.clock
            if self.callbacks:
                self._do_what_is_due(before, total)
                clock = state.clock
            elif clock >= next_due:
                self._do_what_is_due(before, total)
                next_due = self._next_due()
        self._show_progress()

    def _show_progress(self) -> None:
        """Move the bar, and say once if the policy has fallen back, as a method may at its first call."""
        self._outputs.show_steps()
        if self._is_fused and self.policy.backend != "fused":
            self._is_fused = False
            ProgressBar.write(f"the backend is now {checks.describe_backend(self.policy)}", file=sys.stderr)

    def _next_due(self) -> int:
        """The first point of the clock at which there is more to do than collecting and learning."""
        plan = self.plan
        intervals = (_BAR_EVERY, plan.eval_every, plan.log_every, plan.snapshot_every, plan.checkpoint_every)
        return min((self.run_state.clock // every + 1) * every for every in intervals if every)

    def _do_what_is_due(self, before: int, total: int) -> None:
        plan, state = self.plan, self.run_state
        now = state.clock
        if plan.eval_every and now // plan.eval_every > before // plan.eval_every:
            self._evaluate()
        is_log_due = now // plan.log_every > before // plan.log_every
        if is_log_due and state.recorded is None:  # or else the row waits for what the callbacks record
            self._log()
        if now // _BAR_EVERY > before // _BAR_EVERY:
            self._show_progress()
        for callback in self.callbacks:
            callback(self)
        if is_log_due:
            self._log()
        if self._recorder is None:
            return
        if plan.snapshot_every and now // plan.snapshot_every > before // plan.snapshot_every:
            checks.check_weights(self.policy, state)
            self._recorder.save_snapshot(self.policy, now)
        every = plan.checkpoint_every
        if every and now // every > before // every and now < total:
            self._checkpoint()

    def _finish(self) -> None:
        checks.warn_of_held_updates(self.policy, self.run_state)
        self._evaluate()
        for callback in hooked(self.callbacks):
            callback.on_end(self)
        self._log()

    def _evaluate(self) -> None:
        """Evaluate, unless that is off or already done at this step. The seed depends on the step alone."""
        plan, state = self.plan, self.run_state
        if self.test_envs is None or plan.eval_every is None or state.evaluated_step == state.clock:
            return
        for callback in hooked(self.callbacks):
            callback.before_evaluation(self)
        checks.check_weights(self.policy, state)
        seed = derive_seed(state.eval_seed, "evaluation", state.clock)
        scores = evaluate(self.policy, self.test_envs, plan.eval_episodes, seed=seed, log_info=plan.log_info)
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
            state.torch_rng = self._torch_draws.get_state()
            state.callbacks = get_states(self.callbacks)
            if self.test_envs is not None:
                state.test_env_changes = self.test_envs.get_changes()
            self._recorder.checkpoint(self.policy, self._source, self.plan, state)

    def _is_on_target(self) -> bool:
        target = self.plan.target_return
        return target is not None and bool(self.evaluations) and self.evaluations[-1].return_mean >= target
