"""Where a run stands, and writing it to the run directory and reading it back to resume."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from tianshou_like.collect import CollectResult
from tianshou_like.core import hdf5
from tianshou_like.core.errors import DivergenceError, FileFormatError, UsageError
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.core.hdf5 import State, read_state, write_state
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.settings import CUSTOM, differences, names_affecting, with_former_values
from tianshou_like.core.spaces import space_from_json
from tianshou_like.envs import EnvPool
from tianshou_like.envs.changes import Request
from tianshou_like.envs.team_pool import teams_of
from tianshou_like.learning import Policy, files
from tianshou_like.training import rundir
from tianshou_like.training.callbacks import get_states, set_states, unclaimed_states
from tianshou_like.training.logs import ENV_STEPS, Averages, CsvLog, Unit
from tianshou_like.training.results import EvalRecord
from tianshou_like.training.rundir import Record, RunDir
from tianshou_like.training.sources import update_ratio
from tianshou_like.training.trust import check_trust, is_signed, recipe_code

CHECKPOINT_VERSION = 1
_COUNTS = ("env_steps", "updates", "owed", "held_steps", "eval_seed", "episodes", "first_comparable")


@dataclass(slots=True)
class TrainerState:
    """All that a run changes outside its policy, collector and buffer."""

    unit: Unit  # what the clock counts
    eval_seed: int  # what the seed of each evaluation is derived from
    env_steps: int = 0
    updates: int = 0  # gradient steps
    episodes: int = 0  # of training, that have ended
    owed: int = 0  # the fraction of an update that carries over, as a numerator
    owed_denominator: int = 1
    held_steps: int = 0  # the env steps whose updates the policy has held back
    random_start: bool = True  # whether the steps before learning are random, or the policy's
    default_beta: float | Schedule | None = None  # what stands for priority_beta=None
    logged_step: int = 0  # the clock at the last row of progress.csv
    logged_time: float = 0.0  # that row's wall time
    elapsed: float = 0.0  # the wall time of all attempts, as of the last checkpoint
    evaluations: list[EvalRecord] = field(default_factory=list)
    first_comparable: int = 0  # the index of the first evaluation on the present test env
    averages: Averages = field(default_factory=Averages)  # of the metrics and returns since the last row
    recorded: Averages = field(default_factory=Averages)  # likewise of `Trainer.record`
    scores: Averages = field(default_factory=Averages)  # of the training episodes since the last evaluation
    metrics: dict[str, float] = field(default_factory=dict)  # of the latest update; not saved

    @property
    def clock(self) -> int:
        """Where the run stands: its env steps, or offline its updates."""
        return self.env_steps if self.unit is ENV_STEPS else self.updates

    @property
    def evaluated_step(self) -> int:
        """The clock at the last evaluation; -1 before the first."""
        return self.evaluations[-1].clock if self.evaluations else -1

    def add_episodes(self, result: CollectResult) -> None:
        """Count the episodes that ended in a collect. Those played from their start join the means."""
        self.episodes += result.n_episode
        if not len(returns := result.returns[result.is_whole]):
            return
        total, n_step = returns.sum(), result.lengths[result.is_whole].sum()
        self.averages.add({"return_mean": total, "length_mean": n_step}, len(returns))
        self.scores.add({"return": total, "square": np.square(returns).sum()}, len(returns))
        for name, values in result.info.items():
            if len(known := values[result.is_whole & ~np.isnan(values)]):
                for means in (self.averages, self.scores):
                    means.add({f"info/{name}": known.sum()}, len(known))

    def take_scores(self) -> tuple[float, float, dict[str, float]]:
        """The returns' mean and standard deviation and the means of `log_info`, and start these afresh."""
        means = self.scores.take()
        mean, square = means.pop("return", 0.0), means.pop("square", 0.0)
        info = {name.removeprefix("info/"): value for name, value in means.items()}
        return mean, max(square - mean * mean, 0.0) ** 0.5, info

    def earn_updates(self, n_step: int, ratio: tuple[int, int]) -> int:
        """The updates that are due for `n_step` more env steps. Fractions carry over without rounding."""
        numerator, denominator = ratio
        if denominator != self.owed_denominator:  # update_per_step has changed
            self.owed = self.owed * denominator // self.owed_denominator
            self.owed_denominator = denominator
        n_update, self.owed = divmod(self.owed + n_step * numerator, denominator)
        return n_update

    def add_update(self, metrics: dict[str, float], n_gradient_step: int) -> None:
        """Count an update, and its metrics towards the next row."""
        self.updates += n_gradient_step
        self.metrics = metrics
        self.averages.add(metrics)

    def to_saved(self) -> State:
        """This state as a checkpoint holds it."""
        return {
            **{name: getattr(self, name) for name in _COUNTS},
            "random_start": self.random_start,
            "beta": self.default_beta,
            "logged": (self.logged_step, self.logged_time),
            "elapsed": self.elapsed,
            "evaluations": [dataclasses.asdict(record) for record in self.evaluations],
            "averages": self.averages.totals,
            "recorded": self.recorded.totals,
            "scores": self.scores.totals,
        }

    @classmethod
    def from_saved(cls, saved: State, unit: Unit, owed_denominator: int) -> Self:
        """The inverse of `to_saved`."""
        newer = {"held_steps": 0, "random_start": True, "recorded": None, "first_comparable": 0}
        saved = newer | saved  # older files lack these
        counts = {name: saved[name] for name in _COUNTS}
        for name, count in counts.items():
            if type(count) is not int or count < 0 or (name == "owed" and count >= owed_denominator):
                raise FileFormatError(f"is inconsistent: the trainer's {name} is {count!r}")
        return cls(
            unit,
            **counts,
            owed_denominator=owed_denominator,
            random_start=bool(saved["random_start"]),
            default_beta=saved["beta"],
            logged_step=int(saved["logged"][0]),
            logged_time=float(saved["logged"][1]),
            elapsed=float(saved["elapsed"]),
            evaluations=[EvalRecord(**record) for record in saved["evaluations"]],
            averages=Averages(saved["averages"]),
            recorded=Averages(saved["recorded"]),
            scores=Averages(saved.get("scores")),
        )


class RunWriter:
    """Writes one trainer's run directory, and resumes from it. It is used while the directory is locked.

    `resume`, `may_change` and `trust` are the keywords of `Trainer`.

    Attributes:
        earlier_budget: What the run was last asked for; 0 for a new run.
    """

    def __init__(self, path: PathLike, resume: bool, may_change: Collection[str], trust: bool) -> None:
        self.dir = RunDir(path)
        self._resume = resume
        self._may_change = may_change
        self._trust = trust
        self._is_trusted = True  # whether the record may be signed as the user's own
        self.earlier_budget = 0
        self._record: Record = {}
        self._best: State | None = None
        self._stamp: object = None  # tells the checkpoint that this trainer knows from any other
        if not resume:
            self.dir.require_unused()

    def open(self, trainer: Any, record: Record) -> None:
        """Take up the directory for `trainer`, which `record` describes, and restore it if that resumes."""
        if self._record:
            if self._stamp != self._checkpoint_stamp():
                raise UsageError(f"another run has written to {self.dir.path} since; resume from it instead")
        elif self._resume and self.dir.holds_run():
            self._record = self._take_over(trainer, record)
        else:
            self.dir.require_unused()
            self._record = record
        self.earlier_budget = self._record.get(trainer.source.unit.budget, 0)
        self._record |= {kind: record[kind] for kind in ("callbacks", "loggers", "dataset") if kind in record}
        self._stamp = self._checkpoint_stamp()

    def start(self, state: TrainerState, total: int) -> None:
        """Bring the files in step with `state`. What was written after it, before a kill, is undone."""
        self.logs = {
            "train": CsvLog(self.dir.progress, state.unit.progress_columns, keep_until=state.logged_step),
            "eval": CsvLog(self.dir.evaluations, state.unit.eval_columns, keep_until=state.evaluated_step),
        }
        self._record[state.unit.budget] = total
        self._record.pop("stopped", None)
        self.dir.write_settings(self._record, signed=self._is_trusted)
        for log in self.logs.values():
            log.start()
        if self._best:
            write_policy(self._best, self.dir.best)
        else:
            self.dir.best.unlink(missing_ok=True)
        for clock, path in self.dir.snapshots().items():
            if clock > state.clock:
                path.unlink()

    def note_masks(self) -> None:
        """Record that the envs give action masks. Only a reset shows it, and an export needs to know."""
        if "masked" not in self._record:
            self._record["masked"] = True
            self.dir.write_settings(self._record, signed=self._is_trusted)

    def save_best(self, policy: Policy) -> None:
        """Keep `policy` as the best so far."""
        self._best = files.describe(policy)
        write_policy(self._best, self.dir.best)

    def checkpoint(self, trainer: Any) -> None:
        """Save all that the run consists of in one file, and then the policy in its own."""
        try:
            callback_states = get_states(trainer.callbacks)
        except Exception:  # the weights, at least, are not lost with it
            write_policy(files.describe(trainer.policy), self.dir.last)
            raise
        parts = {
            "callbacks": callback_states,
            "test_env_changes": [] if trainer.test_envs is None else trainer.test_envs.get_changes(),
        }
        saved = {
            "began_with": rundir.decisive_settings(self._record),
            "n_change": len(self._record.get("changes", ())),
            "plan": trainer.stored_settings(),
            "trainer": trainer.run_state.to_saved() | parts,
            "policy": files.describe(trainer.policy),
            "best": self._best,
            **trainer.source.get_state(),
        }
        for log in self.logs.values():
            log.sync()  # so that no power cut leaves a checkpoint that is ahead of the logs
        with hdf5.create_file(self.dir.checkpoint, "checkpoint", CHECKPOINT_VERSION) as file:
            write_state(file, saved)
            trainer.source.write_steps(file)
        self._stamp = self._checkpoint_stamp()
        _keep_private(self.dir.checkpoint, saved["policy"])
        write_policy(saved["policy"], self.dir.last)
        if trainer._stopping and trainer.run_state.clock < self._record[trainer.source.unit.budget]:
            self._record["stopped"] = True  # on purpose, so a report counts it as finished
            self.dir.write_settings(self._record, signed=self._is_trusted)

    def _take_over(self, trainer: Any, given: Record) -> Record:
        """Restore `trainer` from the run in the directory, and return the record that it goes on with."""
        stored = self.dir.read_settings()
        # Going on with a stranger's run must not sign what it names.
        self._is_trusted = self._trust or is_signed(stored) or not recipe_code(stored)
        record = rundir.as_json(stored)
        for name, part in (("policy", trainer.policy), ("trainer", trainer)):
            record["settings"][name] = with_former_values(type(part), record["settings"][name])
        rundir.check_same(record["settings"], given["settings"], _free(trainer), apart_from=self._may_change)
        n_change = 0  # those that the checkpoint knows of
        if self.dir.checkpoint.exists():
            n_change = self._restore(trainer, stored, given)
        elif self.dir.last.exists():
            raise UsageError(f"{self.dir.checkpoint} is missing, and starting again would overwrite the run")
        state = trainer.run_state
        with blaming(self.dir.settings):
            if not self.dir.checkpoint.exists():
                rundir.check_same_dataset(record, given)
            rundir.warn_of_differences(record, given)
            record = rundir.revised(record, given, self._may_change, state.clock)
            changed = {name for change in record.get("changes", [])[n_change:] for name in change["to"]}
        is_new_task = changed & {"test_env", "test_env_kwargs", "test_opponents"}
        if self._best and (is_new_task or "test_envs" in self._may_change):
            write_policy(self._best, self.dir.path / f"best_policy_until_{state.clock:09d}.h5")
            self._best = None
            state.first_comparable = len(state.evaluations)
        return record

    def _restore(self, trainer: Any, record: Record, given: Record) -> int:
        """Restore `trainer` from the checkpoint, and return how many of the record's changes preceded it."""
        policy, free = trainer.policy, _free(trainer)

        def assigned(part: str, values: Mapping[str, Any]) -> dict[str, Any]:
            """Those of `values` that a callback had assigned, and that no resume has set since."""
            ignored = {*newer, *self._may_change, *free[part]}
            found = differences(mask_secrets(began_with[part]), mask_secrets(values), ignore=ignored)
            # Only the part's own values: a file must not bring in callbacks, which would be imported.
            return {name: values[name] for name in found if name in given["settings"][part]}

        with hdf5.open_file(self.dir.checkpoint, "checkpoint", CHECKPOINT_VERSION) as file:
            saved = read_state(file)
            rundir.check_same_dataset(saved, given)
            check_trust(self.dir.path, record, _env_calls(saved), self._trust)
            began_with = saved["began_with"]
            later_changes = record.get("changes", [])[saved.get("n_change", 0) :]
            newer = {name for change in later_changes for name in change["to"]}
            # Any other difference means an edited settings.json, or another run's checkpoint.
            rundir.check_same(began_with, rundir.decisive_settings(record), free, apart_from=newer)

            wanted = policy.settings | assigned("policy", saved["policy"]["settings"])
            files.restore(policy, saved["policy"])
            for name in differences(policy.settings, wanted, ignore=free["policy"]):
                if wanted[name] != CUSTOM:
                    setattr(policy, name, wanted[name])
            if "torch_rng" in saved["trainer"]:  # in older checkpoints; the policy's state holds it now
                policy.generators.set_state(saved["trainer"]["torch_rng"])
            trainer.source.restore(file, saved)
            self._best = saved["best"]

            settings = saved.get("plan", began_with["trainer"])
            _, denominator = update_ratio(settings["update_per_step"])
            trainer.run_state = TrainerState.from_saved(saved["trainer"], trainer.source.unit, denominator)
            changes = assigned("trainer", settings)
            callback_states = dict(saved["trainer"].get("callbacks", {}))
            test_env_changes = list(saved["trainer"].get("test_env_changes", ()))
        # A sweep's own callbacks are not in the record.
        lost = set(unclaimed_states(trainer.callbacks, callback_states)) & set(record.get("callbacks", ()))
        if lost and "callbacks" not in self._may_change:
            raise UsageError(
                f"this run has saved the state of {' and '.join(sorted(lost))}; pass that in callbacks= "
                "again. To go on without it, give resume callbacks=None, or Trainer "
                "may_change=['callbacks']"
            )
        set_states(trainer.callbacks, callback_states)
        _restore_test_envs(trainer.test_envs, test_env_changes)
        trainer._change(changes)
        return int(saved.get("n_change", 0))

    def _checkpoint_stamp(self) -> object:
        status = self.dir.checkpoint.stat() if self.dir.checkpoint.exists() else None
        return status and (status.st_ino, status.st_mtime_ns)


def saved_spaces(folder: RunDir) -> tuple[Any, Any]:
    """The observation space and the action space of the policy in a run's checkpoint."""
    with hdf5.open_file(folder.checkpoint, "checkpoint", CHECKPOINT_VERSION) as file:
        policy = read_state(file)["policy"]
        return space_from_json(policy["observation_space"]), space_from_json(policy["action_space"])


def write_policy(saved: State, path: Path) -> None:
    """Write a result of `files.describe` as one of a run's files."""
    files.write(saved, path)
    _keep_private(path, saved)


def _keep_private(path: Path, policy: State) -> None:
    """Let only its owner read a file that holds `policy`, if that has a secret among its settings."""
    if mask_secrets(policy["settings"]) != policy["settings"]:
        path.chmod(0o600)


def _env_calls(saved: State) -> list[str]:
    """The methods of the envs that restoring the checkpoint `saved` would call by name."""
    histories = [
        *saved.get("collector", {}).get("changes", ()),
        *saved["trainer"].get("test_env_changes", ()),
    ]
    requests = (Request(*fields) for history in histories for _, *fields in history["changes"])
    return [f"env.{one.name}" for one in requests if one.kind == "call" and one.name != "reset"]


def check_weights(policy: Policy, state: TrainerState) -> None:
    """Refuse weights that are not finite. An optimiser sees its own overflow only at the step after."""
    bad = [name for name, parameter in policy.named_parameters() if not parameter.isfinite().all()]
    # A buffer may be infinite on purpose, as an attention mask is.
    bad += [name for name, buffer in policy.named_buffers() if buffer.isnan().any()]
    if bad:
        raise DivergenceError(f"the policy's {bad[0]} is not finite at {state.unit.noun} {state.clock:,}")


def _free(trainer: Any) -> dict[str, frozenset[str]]:
    """The settings of each part that may always differ when a run is resumed."""
    parts = {"policy": trainer.policy, "trainer": trainer}
    return {name: names_affecting(type(part), "running") for name, part in parts.items()}


def _restore_test_envs(test_envs: EnvPool | None, changes: list[State]) -> None:
    if test_envs is None or not changes:
        return
    count = teams_of(test_envs).num_envs
    if len(changes) != count:
        warnings.warn(
            f"there are now {count} test envs instead of {len(changes)}, so all take "
            "what call and set_attr did to the first",
            stacklevel=2,
        )
        changes = [changes[0]] * count
    test_envs.apply_changes(changes)
