"""Where updates take their batches from: the rollout, samples of the buffer, or samples of a dataset."""

from typing import Any

from tianshou_like.collect import CollectResult
from tianshou_like.core.errors import UsageError
from tianshou_like.core.schedule import value_at
from tianshou_like.data import Batch, CachedReplayBuffer
from tianshou_like.learning import ReplayHooks
from tianshou_like.policy import Policy, Update
from tianshou_like.training.plan import Plan, update_ratio
from tianshou_like.training.state import TrainerState


def learn_from_rollout(policy: Policy, rollout: Batch, plan: Plan, state: TrainerState) -> None:
    """Update once on the whole of `rollout`."""
    options: dict[str, Any] = plan.rollout_options()
    _count(policy.update(rollout, **options), state)


def steps_to_learn(policy: Policy, result: CollectResult, state: TrainerState) -> int:
    """The env steps whose updates are due after a collect. A policy with hooks may hold them back."""
    if not isinstance(policy, ReplayHooks):
        return result.n_step
    if result.n_episode:
        policy.on_episodes(result.returns, result.lengths)
    n_step = state.held_steps + result.n_step
    state.held_steps = n_step if policy.holds_updates(n_step) else 0
    return n_step - state.held_steps


def learn_from_replay(
    policy: Policy, buffer: CachedReplayBuffer, n_step: int, plan: Plan, state: TrainerState
) -> None:
    """Make the updates that `n_step` more env steps have earned. Fractions carry over without rounding."""
    numerator, denominator = update_ratio(plan.update_per_step)
    if denominator != state.remainder_unit:
        state.set_remainder_unit(denominator)
    n_update, state.update_remainder = divmod(state.update_remainder + n_step * numerator, denominator)
    beta = _beta(policy, plan, state) if buffer.prioritized else 1.0
    for _ in range(n_update):
        _count(_update_on_sample(policy, buffer, plan, beta), state)


def learn_from_dataset(policy: Policy, dataset: CachedReplayBuffer, plan: Plan, state: TrainerState) -> None:
    """Update on one sample. That is one tick of the clock, however many gradient steps it takes."""
    beta = _beta(policy, plan, state) if dataset.prioritized else 1.0
    update = _update_on_sample(policy, dataset, plan, beta)
    _count(update if update.updates == 1 else update._replace(updates=1), state)


def _update_on_sample(policy: Policy, buffer: CachedReplayBuffer, plan: Plan, beta: float) -> Update:
    rows = plan.batch_size or 0
    batch = buffer.sample(
        rows, n_step=policy.n_step, gamma=policy.gamma, beta=beta, reward_clip=policy.reward_clip
    )
    update = policy.update(batch)
    if buffer.prioritized:
        if update.priorities is None:
            raise UsageError(f"{type(policy).__name__} returns no priorities for a prioritised buffer")
        buffer.update_priorities(batch, update.priorities)
    if isinstance(policy, ReplayHooks):
        policy.on_update(buffer)
    return update


def _beta(policy: Policy, plan: Plan, state: TrainerState) -> float:
    """A given schedule follows the policy's clock, like any other. The default spans the trainer's budget."""
    if plan.priority_beta is None:
        return value_at(state.default_beta or 0.0, state.clock)
    return value_at(plan.priority_beta, policy.env_steps)


def _count(update: Update, state: TrainerState) -> None:
    state.updates += update.updates
    state.metrics = update.metrics
    state.averages.add(update.metrics)
