"""What a trainer learns from, and one iteration on each: envs through a collector, or a fixed dataset."""

import functools
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from typing import Any, TypeAlias

import h5py

from tianshou_like.collect import Collector, CollectResult
from tianshou_like.core import hdf5
from tianshou_like.core.errors import UsageError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.schedule import value_at
from tianshou_like.core.seeding import derive_seed
from tianshou_like.data import CachedReplayBuffer, offline
from tianshou_like.learning import Policy, ReplayHooks, Update
from tianshou_like.learning.subclassing import standardized_by
from tianshou_like.training.callbacks import hooked
from tianshou_like.training.logs import ENV_STEPS, UPDATES
from tianshou_like.training.settings import rollout_options


class EnvSource:
    """Collects, and then learns from the rollout or from samples of the buffer."""

    unit = ENV_STEPS

    def __init__(self, collector: Collector, policy: Policy) -> None:
        self._collector = collector
        self._policy = policy
        self._hooks = policy if isinstance(policy, ReplayHooks) else None

    @property
    def is_masked(self) -> bool:
        """Whether the steps come with action masks."""
        return bool(self._collector.envs.masked)

    def describe(self) -> dict[str, Any]:
        """Its entries for settings.json."""
        names = ("size", "num_envs", "cache_size", "prioritized", "alpha")
        buffer = {name: getattr(self._collector.buffer, name) for name in names}
        return {"collector": type(self._collector).__name__, "buffer": buffer}

    def in_use(self) -> AbstractContextManager[None]:
        """Make ready for a run, which lasts as long as the block."""
        if self._policy.on_policy:
            self._collector.buffer.clear()
        return nullcontext()

    def advance(self, trainer: Any, total: int) -> int:
        """Collect once, not past `total`, and learn from it. Return where the run then stands."""
        policy, state, collector = self._policy, trainer.run_state, self._collector
        is_starting = state.env_steps < trainer.start_steps
        left = (min(trainer.start_steps, total) if is_starting else total) - state.env_steps
        n_step = left if left < trainer.step_per_collect else trainer.step_per_collect
        result = collector.collect(n_step=n_step, random=is_starting and state.random_start)
        state.env_steps += result.n_step
        if result.n_episode:
            state.add_episodes(result)
        if self._hooks is not None:
            self._hooks.on_steps(collector.buffer, result.n_step)
        if trainer.callbacks:
            for callback in hooked(trainer.callbacks):
                callback.on_collect(trainer, result)
        if policy.on_policy:
            self._learn_from_rollout(trainer)
        elif not is_starting:
            n_step = result.n_step if self._hooks is None else _release_steps(self._hooks, result, trainer)
            for _ in range(state.earn_updates(n_step, update_ratio(trainer.update_per_step))):
                update = _update_on_sample(trainer, collector.buffer, self._hooks)
                state.add_update(update.metrics, update.updates)
        return state.env_steps

    def get_state(self) -> State:
        """Its keys in a checkpoint's state."""
        return {"collector": self._collector.get_state()}

    def write_steps(self, file: h5py.File) -> None:
        """Add the buffer to a checkpoint."""
        self._collector.buffer.write_to(file.create_group("buffer"))

    def restore(self, file: h5py.File, saved: State) -> None:
        """Carry on from a checkpoint and the state in it."""
        self._collector.buffer.restore_from(hdf5.member(file, "buffer"))
        self._collector.set_state(saved["collector"])

    def _learn_from_rollout(self, trainer: Any) -> None:
        rollout = self._collector.buffer.transitions()
        for callback in hooked(trainer.callbacks):
            callback.on_rollout(trainer, rollout)
        update = self._policy.update(rollout, **rollout_options(vars(trainer)))
        trainer.run_state.add_update(update.metrics, update.updates)
        self._collector.buffer.clear()


class DatasetSource:
    """Learns from samples of a buffer that nothing adds to. Its methods are those of `EnvSource`."""

    unit = UPDATES

    def __init__(self, dataset: CachedReplayBuffer, policy: Policy) -> None:
        spaces = policy.observation_space, policy.action_space
        offline.fit_to_spaces(dataset, *spaces)
        dataset.bind(*spaces, seed=derive_seed(policy.seed, "buffer"))
        self._dataset = dataset
        self._policy = policy
        self._hooks = policy if isinstance(policy, ReplayHooks) else None

    @property
    def is_masked(self) -> bool:
        return "mask" in self._dataset.columns

    def describe(self) -> dict[str, Any]:
        buffer = {name: getattr(self._dataset, name) for name in ("prioritized", "alpha")}
        return {"collector": None, "buffer": buffer, "dataset": self._identity()}

    def in_use(self) -> AbstractContextManager[None]:
        if self._hooks is not None:
            self._hooks.on_steps(self._dataset, 0)
        return standardized_by(self._policy, offline.observations(self._dataset))

    def advance(self, trainer: Any, total: int) -> int:
        """Update on one sample. That counts as one update, however many gradient steps it takes."""
        update = _update_on_sample(trainer, self._dataset, self._hooks)
        trainer.run_state.add_update(update.metrics, 1)
        self._policy.set_clock(self._policy.env_steps + 1)
        return trainer.run_state.updates

    def get_state(self) -> State:
        return {"dataset": self._identity(), "sampling": offline.get_sampling_state(self._dataset)}

    def write_steps(self, file: h5py.File) -> None:
        """A checkpoint holds only the dataset's checksum."""

    def restore(self, file: h5py.File, saved: State) -> None:
        offline.set_sampling_state(self._dataset, saved["sampling"])

    def _identity(self) -> dict[str, Any]:
        return {"steps": len(self._dataset), "checksum": offline.checksum(self._dataset)}


Source: TypeAlias = EnvSource | DatasetSource


@functools.cache
def update_ratio(update_per_step: float | None) -> tuple[int, int]:
    """`update_per_step` as a numerator and a denominator."""
    return Fraction(update_per_step or 0).limit_denominator(10**6).as_integer_ratio()


def _release_steps(hooks: ReplayHooks, result: CollectResult, trainer: Any) -> int:
    """The env steps whose updates are due after a collect, for a policy that may hold them back."""
    state = trainer.run_state
    if result.n_episode:
        hooks.on_episodes(result.returns, result.lengths)
    n_step = state.held_steps + result.n_step
    state.held_steps = n_step if hooks.holds_updates(n_step) else 0
    return n_step - state.held_steps


def _update_on_sample(trainer: Any, buffer: CachedReplayBuffer, hooks: ReplayHooks | None) -> Update:
    policy, is_prioritized = trainer.policy, buffer.prioritized
    batch = buffer.sample(
        trainer.batch_size or 0,
        n_step=policy.n_step,
        gamma=policy.gamma,
        beta=_beta(trainer) if is_prioritized else 1.0,
        reward_clip=policy.reward_clip,
        **(policy._memory.window if policy._memory else {}),
    )
    update = policy.update(batch)
    if is_prioritized:
        if update.priorities is None:
            raise UsageError(f"{type(policy).__name__} returns no priorities for a prioritised buffer")
        buffer.update_priorities(batch, update.priorities)
    if hooks is not None:
        hooks.on_update(buffer)
    return update


def _beta(trainer: Any) -> float:
    """A given schedule follows the policy's clock, like any other. The default spans the trainer's budget."""
    if trainer.priority_beta is None:
        return value_at(trainer.run_state.default_beta or 0.0, trainer.run_state.clock)
    return value_at(trainer.priority_beta, trainer.policy.env_steps)
