"""The one training loop. Its only clock is the number of env steps."""

import dataclasses
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from fractions import Fraction
from typing import Any

import numpy as np
from torch import nn

from tianshou_like.collect import AsyncCollector, Collector, CollectResult, evaluate
from tianshou_like.core.errors import DivergenceError, FileFormatError, UsageError, check_count, check_flag
from tianshou_like.core.files import PathLike
from tianshou_like.core.schedule import Schedule, value_at
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.state import State
from tianshou_like.envs import EnvPool
from tianshou_like.policy import Policy, Update
from tianshou_like.training.loggers import Logger, check_loggers, logging_to, tagged
from tianshou_like.training.plan import make_plan
from tianshou_like.training.process import TorchDraws, deferred_signals, thread_limit
from tianshou_like.training.progress import Averages, ProgressBar
from tianshou_like.training.recorder import Recorder
from tianshou_like.training.results import EvalRecord, TrainResult

# Below this many parameters a second thread gains little, and loses much on a busy core.
_SMALL_NETWORKS = 1_000_000
_COUNTS = ("env_steps", "updates", "_owed", "_eval_seed", "_episodes")


class Trainer:
    """Collects, updates, and then evaluates, logs and checkpoints whatever has come due.

    A setting left at None takes the policy's default, unless it says otherwise.

    Args:
        policy: What to train.
        collector: A collector that acts with `policy`.
        test_envs: Separate envs to evaluate on; None for no evaluation.
        run_dir: Where logs, policies and the checkpoint go; None to write nothing.
        resume: Carry on from what `run_dir` holds, if anything, instead of refusing it.
        step_per_collect: The env steps between updates, over all envs. On-policy, the rollout's length.
        update_per_step: Off-policy, the gradient steps for each env step. Fractions carry over.
        batch_size: The rows in a gradient step.
        repeat: On-policy, the passes over each rollout.
        start_steps: Off-policy, the random env steps before learning begins.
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
        threads: The threads for torch and BLAS during `run`. None means one for networks of under a million
            parameters, and no change for larger ones.
        callbacks: Functions called with the trainer after each collect and its updates. They may read
            `env_steps`, `updates`, `metrics` and `evaluations`, and call `stop`.
        progress: Show a progress bar.
    """

    def __init__(
        self,
        policy: Policy,
        collector: Collector | AsyncCollector,
        *,
        test_envs: EnvPool | None = None,
        run_dir: PathLike | None = None,
        resume: bool = False,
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
        loggers: Sequence[Logger] = (),
        checkpoint_every: int | None = 100_000,
        threads: int | None = None,
        callbacks: Sequence[Callable[["Trainer"], object]] = (),
        progress: bool = True,
    ) -> None:
        self.policy, self.collector, self.test_envs = policy, collector, test_envs
        self.plan = make_plan(
            policy,
            collector,
            step_per_collect=step_per_collect,
            update_per_step=update_per_step,
            batch_size=batch_size,
            repeat=repeat,
            start_steps=start_steps,
            priority_beta=priority_beta,
            eval_every=None if test_envs is None else eval_every,
            eval_episodes=eval_episodes,
            target_return=target_return,
            log_every=log_every,
            log_info=log_info,
            checkpoint_every=checkpoint_every,
            threads=threads,
        )
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise UsageError(
                f"callbacks must be a list of functions that take the trainer, got {callbacks!r}"
            )
        if check_flag("resume", resume) and run_dir is None:
            raise UsageError("resume=True needs the run_dir to resume from")
        if check_flag("tensorboard", tensorboard) and run_dir is None:
            raise UsageError("tensorboard=True needs a run_dir to write to")
        self._check_parts()
        self.loggers = check_loggers(loggers)
        self.callbacks, self.progress = list(callbacks), check_flag("progress", progress)
        self._recorder = (
            None if run_dir is None else Recorder(self, run_dir, resume=resume, tensorboard=tensorboard)
        )
        if self.plan.log_info:
            collector.log_info(self.plan.log_info)

        self.env_steps = self.updates = 0
        self.metrics: dict[str, float] = {}  # of the latest update
        self.evaluations: list[EvalRecord] = []
        self._owed = 0  # updates, in units of 1 / the denominator of `_rate`, so that nothing is rounded
        self._rate = Fraction(self.plan.update_per_step or 0).limit_denominator(10**6).as_integer_ratio()
        self._beta = self.plan.priority_beta
        self._eval_seed = policy.seed if test_envs is None or test_envs.seed is None else test_envs.seed
        self._torch_draws = TorchDraws(derive_seed(policy.seed, "torch"))
        self._averages, self._episodes = Averages(), 0
        self._logged = (0, 0.0)  # the env step and wall time of the last row
        self._elapsed, self._started, self._stopping = 0.0, 0.0, False

    def run(self, total_steps: int) -> TrainResult:
        """Train until `total_steps` env steps in all, counting those of earlier calls and of a resumed run.

        With a run directory, SIGINT and SIGTERM take effect after a checkpoint.
        """
        total_steps, recorder = check_count("total_steps", total_steps), self._recorder
        with (
            deferred_signals(active=recorder is not None) as signals,
            recorder.writing(total_steps) if recorder else nullcontext(),  # restores a resumed run
            logging_to(self.loggers, self.env_steps),
            thread_limit(self._threads()),
            nullcontext() if self.callbacks else self.policy.unedited(),
            self._torch_draws.in_use(self.policy.device),
        ):
            self._prepare(total_steps)
            with ProgressBar(self.env_steps, total_steps, shown=self.progress) as self._bar:
                self._loop(total_steps, signals)
                if not signals:  # an interrupted run must not differ by a row
                    self._evaluate()
                    self._log()
            self._checkpoint()
        path = recorder.dir.path if recorder else None
        return TrainResult(self.policy, self.env_steps, self.updates, tuple(self.evaluations), path)

    def stop(self) -> None:
        """End `run` after the present collect and its updates."""
        self._stopping = True

    def _prepare(self, total_steps: int) -> None:
        self._check_total(total_steps)
        self._started = time.perf_counter() - max(self._elapsed, self._logged[1])
        self._stopping = self._on_target()
        if self._stopping and self.env_steps < total_steps:
            warnings.warn(
                f"the run reached its target_return at step {self.env_steps:,}, so it trains no further",
                stacklevel=3,
            )
        self._beta = Schedule(0.4, 1.0, total_steps) if self._beta is None else self._beta
        self.policy.env_steps = self.env_steps
        if self.policy.on_policy:
            self.collector.buffer.clear()
        elif not self.env_steps and len(self.collector.buffer):
            self._checkpoint()  # a restart would not find the data of a warm start again

    def _loop(self, total_steps: int, signals: list[int]) -> None:
        plan, policy, collect = self.plan, self.policy, self.collector.collect
        learn = self._learn_rollout if policy.on_policy else self._learn_replay
        while self.env_steps < total_steps and not self._stopping and not signals:
            before = self.env_steps
            random = before < plan.start_steps
            limit = min(plan.start_steps, total_steps) if random else total_steps
            result = collect(n_step=min(plan.step_per_collect, limit - before), random=random)
            now = self.env_steps = policy.env_steps = before + result.n_step
            if result.n_episode:
                self._note_episodes(result)
            if not random:
                learn(result.n_step)

            if plan.eval_every and now // plan.eval_every > before // plan.eval_every:
                self._evaluate()
            if now // plan.log_every > before // plan.log_every:
                self._log()
            if now >> 5 != before >> 5:  # tqdm is too slow to call at every step
                self._bar.update(now - self._bar.n)
            for callback in self.callbacks:
                callback(self)
            every = plan.checkpoint_every
            if self._recorder and every and now // every > before // every and now < total_steps:
                self._checkpoint()
        self._bar.update(self.env_steps - self._bar.n)

    def _learn_rollout(self, n_step: int) -> None:
        buffer = self.collector.buffer
        options = {"batch_size": self.plan.batch_size, "repeat": self.plan.repeat}
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self._note(self.policy.update(buffer.transitions(), **given))
        buffer.clear()

    def _learn_replay(self, n_step: int) -> None:
        policy, buffer, rows = self.policy, self.collector.buffer, self.plan.batch_size or 0
        due, self._owed = divmod(self._owed + n_step * self._rate[0], self._rate[1])
        beta = value_at(self._beta or 0.0, self.env_steps) if buffer.prioritized else 1.0
        for _ in range(due):
            batch = buffer.sample(
                rows, n_step=policy.n_step, gamma=policy.gamma, beta=beta, reward_clip=policy.reward_clip
            )
            update = policy.update(batch)
            if buffer.prioritized:
                if update.priorities is None:
                    raise UsageError(
                        f"{type(policy).__name__} returns no priorities for a prioritised buffer"
                    )
                buffer.update_priorities(batch, update.priorities)
            self._note(update)

    def _note(self, update: Update) -> None:
        self.updates += update.updates
        self.metrics = update.metrics
        self._averages.add(update.metrics)

    def _note_episodes(self, result: CollectResult) -> None:
        self._episodes += result.n_episode
        sums = {"return_mean": result.returns.sum(), "length_mean": result.lengths.sum()}
        self._averages.add(sums, result.n_episode)
        for name, values in result.info.items():
            if count := int(np.count_nonzero(~np.isnan(values))):
                self._averages.add({f"info/{name}": np.nansum(values)}, count)

    def _evaluate(self) -> None:
        """Evaluate, unless that is off or already done at this step. The seed depends on the step alone."""
        done = self.evaluations and self.evaluations[-1].env_step == self.env_steps
        if self.test_envs is None or self.plan.eval_every is None or done:
            return
        self._check_weights()
        seed = derive_seed(self._eval_seed, "evaluation", self.env_steps)
        scores = evaluate(
            self.policy, self.test_envs, self.plan.eval_episodes, seed=seed, log_info=self.plan.log_info
        )
        record = EvalRecord(self.env_steps, float(scores.mean), float(scores.std), scores.info_means)
        self.evaluations.append(record)
        self._bar.show("eval", record.return_mean)
        self._stopping |= self._on_target()
        info = {f"info/{name}": mean for name, mean in record.info.items()}
        self._write("eval", {"return_mean": record.return_mean, "return_std": record.return_std} | info)
        if self._recorder and all(record.return_mean >= earlier.return_mean for earlier in self.evaluations):
            self._recorder.save_best()

    def _log(self) -> None:
        (last_step, last_time), now = self._logged, time.perf_counter() - self._started
        if last_step == self.env_steps:
            return
        self._logged, means = (self.env_steps, now), self._averages.take()
        if "return_mean" in means:
            self._bar.show("return", means["return_mean"])
        if self._recorder or self.loggers:
            counts = {"updates": self.updates, "episodes": self._episodes}
            speed = round((self.env_steps - last_step) / (now - last_time), 1)
            means["lr"] = self.policy.now(self.policy.lr)
            self._write("train", means | counts | {"wall_time": round(now, 3), "steps_per_second": speed})

    def _write(self, kind: str, row: dict[str, float]) -> None:
        if self._recorder:
            self._recorder.append(kind, {"env_step": self.env_steps} | row)
        for logger in self.loggers:
            logger.log(self.env_steps, tagged(kind, row))

    def _checkpoint(self) -> None:
        self._elapsed = time.perf_counter() - self._started
        self._check_weights()
        if self._recorder:
            self._recorder.checkpoint()

    def _check_weights(self) -> None:
        """An optimiser checks the gradient before its step, so only the step after would see an overflow."""
        for name, tensor in (*self.policy.named_parameters(), *self.policy.named_buffers()):
            # A buffer may be infinite on purpose, as an attention mask is.
            bad = tensor.isnan() | tensor.isinf() if isinstance(tensor, nn.Parameter) else tensor.isnan()
            if bad.any():
                raise DivergenceError(f"the policy's {name} is not finite at env step {self.env_steps:,}")

    def _on_target(self) -> bool:
        target = self.plan.target_return
        return target is not None and bool(self.evaluations) and self.evaluations[-1].return_mean >= target

    def _threads(self) -> int | None:
        small = sum(p.numel() for p in self.policy.parameters() if p.requires_grad) < _SMALL_NETWORKS
        return self.plan.threads or (1 if small else None)

    def _check_total(self, total_steps: int) -> None:
        if total_steps < self.env_steps:
            raise UsageError(
                f"total_steps counts from the start of the run, which is already at {self.env_steps}; "
                f"got {total_steps}"
            )

    def _check_parts(self) -> None:
        if self.plan.target_return is not None and self.plan.eval_every is None:
            raise UsageError("target_return needs evaluations: give test envs and eval_every")
        if self.test_envs is None:
            return
        if not isinstance(self.test_envs, EnvPool):
            raise UsageError(f"test_envs must come from make_envs, got {self.test_envs!r}")
        if self.test_envs is self.collector.envs:
            raise UsageError("test_envs must be separate from the collector's, as evaluation resets them")
        for name in ("observation_space", "action_space"):
            if getattr(self.test_envs, name) != getattr(self.policy, name):
                raise UsageError(
                    f"test_envs have the {name} {getattr(self.test_envs, name)}, unlike the policy"
                )

    def _get_state(self) -> State:
        return {
            **{name.lstrip("_"): getattr(self, name) for name in _COUNTS},
            "beta": self._beta,
            "logged": self._logged,
            "elapsed": self._elapsed,
            "evaluations": [dataclasses.asdict(record) for record in self.evaluations],
            "averages": self._averages.totals,
            "torch_rng": self._torch_draws.get_state(),
        }

    def _set_state(self, state: State) -> None:
        for name in _COUNTS:
            count = state[name.lstrip("_")]
            if type(count) is not int or count < 0 or (name == "_owed" and count >= self._rate[1]):
                raise FileFormatError(f"is inconsistent: the trainer's {name.lstrip('_')} is {count!r}")
            setattr(self, name, count)
        self._beta, self._elapsed = state["beta"], float(state["elapsed"])
        self._logged = int(state["logged"][0]), float(state["logged"][1])
        self.evaluations = [EvalRecord(**record) for record in state["evaluations"]]
        self._averages.totals = {name: [float(a), int(b)] for name, (a, b) in state["averages"].items()}
        self._torch_draws.set_state(state["torch_rng"])
