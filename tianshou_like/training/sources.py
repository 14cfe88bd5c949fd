"""What a trainer learns from: envs, through a collector, or a fixed dataset."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import h5py

from tianshou_like.collect import Collector
from tianshou_like.core import hdf5
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.state import State
from tianshou_like.data import CachedReplayBuffer, offline
from tianshou_like.learning.standardizing import standardized_by
from tianshou_like.policy import Policy
from tianshou_like.training.callbacks import hooked
from tianshou_like.training.learners import (
    learn_from_dataset,
    learn_from_replay,
    learn_from_rollout,
    steps_to_learn,
)
from tianshou_like.training.plan import Plan
from tianshou_like.training.state import TrainerState
from tianshou_like.training.units import ENV_STEPS, UPDATES, Unit


class Loop(Protocol):
    """The attributes of `Trainer` that a source reads. A callback may replace `plan` during a step."""

    policy: Policy
    plan: Plan
    run_state: TrainerState
    callbacks: list[Any]


class Source(Protocol):
    """The part of training that depends on where the batches come from."""

    unit: Unit

    @property
    def is_masked(self) -> bool:
        """Whether the steps come with action masks."""

    def describe(self) -> dict[str, Any]:
        """Its share of settings.json: "collector", "buffer", and for a dataset "dataset"."""

    def in_use(self, policy: Policy) -> AbstractContextManager[None]:
        """Make ready for a call of `Trainer.run`, which lasts as long as the block."""

    def advance(self, trainer: Loop, total: int) -> None:
        """Move the clock on, but not past `total`."""

    def get_state(self) -> State:
        """Its keys in a checkpoint's state."""

    def write_steps(self, file: h5py.File) -> None:
        """Add to a checkpoint the steps that exist nowhere else."""

    def restore(self, file: h5py.File, saved: State) -> None:
        """Carry on from a checkpoint and the state in it."""


class EnvSource:
    """Collects, and then learns from the rollout or from samples of the buffer."""

    unit = ENV_STEPS

    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    @property
    def is_masked(self) -> bool:
        return bool(self._collector.envs.masked)

    def describe(self) -> dict[str, Any]:
        names = ("size", "num_envs", "cache_size", "prioritized", "alpha")
        buffer = {name: getattr(self._collector.buffer, name) for name in names}
        return {"collector": type(self._collector).__name__, "buffer": buffer}

    @contextmanager
    def in_use(self, policy: Policy) -> Iterator[None]:
        if policy.on_policy:
            self._collector.buffer.clear()
        yield

    def advance(self, trainer: Loop, total: int) -> None:
        policy, plan, state = trainer.policy, trainer.plan, trainer.run_state
        is_starting = state.env_steps < plan.start_steps
        left = (min(plan.start_steps, total) if is_starting else total) - state.env_steps
        n_step = left if left < plan.step_per_collect else plan.step_per_collect
        clock = policy.env_steps
        collector = self._collector
        buffer = collector.buffer
        result = collector.collect(n_step=n_step, random=is_starting and state.random_start)
        Policy.set_clock(policy, clock + result.n_step)  # a subclass may have another use for the name
        state.env_steps += result.n_step
        if result.n_episode:
            state.add_episodes(result)
        callbacks = hooked(trainer.callbacks) if trainer.callbacks else ()
        for callback in callbacks:
            callback.on_collect(trainer, result)
        if policy.on_policy:
            rollout = buffer.transitions()
            for callback in callbacks:
                callback.on_rollout(trainer, rollout)
            learn_from_rollout(policy, rollout, trainer.plan, state)
            buffer.clear()
        elif not is_starting:
            learn_from_replay(policy, buffer, steps_to_learn(policy, result, state), trainer.plan, state)

    def get_state(self) -> State:
        return {"collector": self._collector.get_state()}

    def write_steps(self, file: h5py.File) -> None:
        self._collector.buffer.write_to(file.create_group("buffer"))

    def restore(self, file: h5py.File, saved: State) -> None:
        self._collector.buffer.restore_from(hdf5.member(file, "buffer"))
        self._collector.set_state(saved["collector"])


class DatasetSource:
    """Learns from samples of a buffer that nothing adds to. A checkpoint holds only its checksum."""

    unit = UPDATES

    def __init__(self, dataset: CachedReplayBuffer, policy: Policy) -> None:
        spaces = policy.observation_space, policy.action_space
        offline.fit_to_spaces(dataset, *spaces)
        dataset.bind(*spaces, seed=derive_seed(policy.seed, "buffer"))
        self._dataset = dataset

    @property
    def is_masked(self) -> bool:
        return "mask" in self._dataset.columns

    def describe(self) -> dict[str, Any]:
        buffer = {name: getattr(self._dataset, name) for name in ("prioritized", "alpha")}
        return {"collector": None, "buffer": buffer, "dataset": self._identity()}

    def in_use(self, policy: Policy) -> AbstractContextManager[None]:
        return standardized_by(policy, offline.observations(self._dataset))

    def advance(self, trainer: Loop, total: int) -> None:
        policy = trainer.policy
        learn_from_dataset(policy, self._dataset, trainer.plan, trainer.run_state)
        Policy.set_clock(policy, policy.env_steps + 1)

    def get_state(self) -> State:
        return {"dataset": self._identity(), "sampling": offline.get_sampling_state(self._dataset)}

    def write_steps(self, file: h5py.File) -> None:
        """There are none."""

    def restore(self, file: h5py.File, saved: State) -> None:
        offline.set_sampling_state(self._dataset, saved["sampling"])

    def _identity(self) -> dict[str, Any]:
        return {"steps": len(self._dataset), "checksum": offline.checksum(self._dataset)}
