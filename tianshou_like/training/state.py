"""Where a trainer stands, as plain data that a checkpoint can hold."""

import dataclasses
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tianshou_like.collect import CollectResult
from tianshou_like.core.errors import FileFormatError
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.state import State
from tianshou_like.training.progress import Averages
from tianshou_like.training.results import EvalRecord
from tianshou_like.training.units import ENV_STEPS, Unit


@dataclass(slots=True)
class TrainerState:
    """All that a run changes outside its policy, collector and buffer.

    Args:
        eval_seed: What the seed of each evaluation is derived from.
        unit: What the clock counts.
        env_steps: The env steps of training.
        updates: The gradient steps.
        episodes: The training episodes that have ended.
        update_remainder: The fraction of an update that carries over, as a numerator over `remainder_unit`.
        remainder_unit: The denominator of `update_per_step`.
        held_steps: The env steps whose updates the policy has held back.
        random_start: Whether the steps before learning are random. If not, the policy takes them.
        default_beta: The schedule of `priority_beta`, where none was given.
        logged_step: The clock at the last row of progress.csv.
        logged_time: Its wall time.
        elapsed: The wall time of all attempts, as of the last checkpoint.
        evaluations: Every evaluation so far.
        averages: The metrics and returns since the last row.
        recorded: Likewise the values of `Trainer.record`; None until there has been one.
        callbacks: The state of each callback that has one, as of the last checkpoint.
        test_env_changes: What `call` and `set_attr` did to the test envs, as of the last checkpoint.
        metrics: Those of the latest update. They are not saved.
    """

    eval_seed: int
    unit: Unit = ENV_STEPS
    env_steps: int = 0
    updates: int = 0
    episodes: int = 0
    update_remainder: int = 0
    remainder_unit: int = 1
    held_steps: int = 0
    random_start: bool = True
    default_beta: float | Schedule | None = None
    logged_step: int = 0
    logged_time: float = 0.0
    elapsed: float = 0.0
    evaluations: list[EvalRecord] = field(default_factory=list)
    averages: Averages = field(default_factory=Averages)
    recorded: Averages | None = None
    callbacks: State = field(default_factory=dict)
    test_env_changes: list[State] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def clock(self) -> int:
        """Where the run stands: its env steps, or offline its updates."""
        return self.env_steps if self.unit is ENV_STEPS else self.updates

    @property
    def position(self) -> str:
        """The clock in words, such as "env step 5,000"."""
        return f"{self.unit.noun} {self.clock:,}"

    @property
    def evaluated_step(self) -> int:
        """The clock at the last evaluation; -1 before the first."""
        return self.evaluations[-1].clock if self.evaluations else -1

    def add_episodes(self, result: CollectResult) -> None:
        """Count the episodes that ended in a collect towards the next row."""
        self.episodes += result.n_episode
        sums = {"return_mean": result.returns.sum(), "length_mean": result.lengths.sum()}
        self.averages.add(sums, result.n_episode)
        for name, values in result.info.items():
            if count := int(np.count_nonzero(~np.isnan(values))):
                self.averages.add({f"info/{name}": np.nansum(values)}, count)

    def earn_updates(self, n_step: int, ratio: tuple[int, int]) -> int:
        """The updates that are due for `n_step` more env steps. Fractions carry over without rounding."""
        numerator, denominator = ratio
        if denominator != self.remainder_unit:  # update_per_step has changed
            self.update_remainder = self.update_remainder * denominator // self.remainder_unit
            self.remainder_unit = denominator
        n_update, self.update_remainder = divmod(self.update_remainder + n_step * numerator, denominator)
        return n_update

    def add_update(self, metrics: dict[str, float], n_gradient_step: int) -> None:
        """Count an update, and its metrics towards the next row."""
        self.updates += n_gradient_step
        self.metrics = metrics
        self.averages.add(metrics)

    def to_saved(self) -> State:
        """The trainer's part of a checkpoint."""
        return {
            "env_steps": self.env_steps,
            "updates": self.updates,
            "owed": self.update_remainder,
            "held_steps": self.held_steps,
            "eval_seed": self.eval_seed,
            "episodes": self.episodes,
            "random_start": self.random_start,
            "beta": self.default_beta,
            "logged": (self.logged_step, self.logged_time),
            "elapsed": self.elapsed,
            "evaluations": [dataclasses.asdict(record) for record in self.evaluations],
            "averages": self.averages.totals,
            "recorded": None if self.recorded is None else self.recorded.totals,
            "callbacks": self.callbacks,
            "test_env_changes": self.test_env_changes,
        }

    @classmethod
    def from_saved(cls, saved: State, unit: Unit, remainder_unit: int) -> Self:
        """The inverse of `to_saved`. A key that older checkpoints lack takes its default."""
        for name in ("env_steps", "updates", "owed", "eval_seed", "episodes"):
            count = saved[name]
            if type(count) is not int or count < 0 or (name == "owed" and count >= remainder_unit):
                raise FileFormatError(f"is inconsistent: the trainer's {name} is {count!r}")
        recorded = saved.get("recorded")
        return cls(
            eval_seed=saved["eval_seed"],
            unit=unit,
            env_steps=saved["env_steps"],
            updates=saved["updates"],
            episodes=saved["episodes"],
            update_remainder=saved["owed"],
            remainder_unit=remainder_unit,
            held_steps=int(saved.get("held_steps", 0)),
            random_start=bool(saved.get("random_start", True)),
            default_beta=saved["beta"],
            logged_step=int(saved["logged"][0]),
            logged_time=float(saved["logged"][1]),
            elapsed=float(saved["elapsed"]),
            evaluations=[EvalRecord(**record) for record in saved["evaluations"]],
            averages=Averages(saved["averages"]),
            recorded=None if recorded is None else Averages(recorded),
            callbacks=dict(saved.get("callbacks", {})),
            test_env_changes=list(saved.get("test_env_changes", ())),
        )
