"""A trainer's settings: resolving them against the policy's defaults, and checking them against its parts."""

import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from tianshou_like.collect import Collector
from tianshou_like.core.errors import UsageError, unknown
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.settings import adjustable, declared
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs import EnvPool
from tianshou_like.learning import Policy
from tianshou_like.training.callbacks import check_called
from tianshou_like.training.logs import Unit
from tianshou_like.training.wrappers import check_stateless

ROLLOUT = 2048  # for an on-policy algorithm that has no default of its own
_BATCH_SIZE = 256  # for an off-policy one, likewise
OF_COLLECTING = ("step_per_collect", "update_per_step", "repeat", "start_steps", "eval_on_training")
# Below this many parameters a second thread gains little, and loses much on a busy core.
_SMALL_NETWORKS = 1_000_000


def resolve(
    given: Mapping[str, Any], policy: Policy, data: Collector | CachedReplayBuffer, test_envs: EnvPool | None
) -> dict[str, Any]:
    """Each setting from `given`, or where that has None the default, if they suit these parts."""
    if not isinstance(policy, Policy):
        raise UsageError(f"policy must be a Policy, got {policy!r:.80}")
    values: dict[str, Any] = {
        name: getattr(policy.defaults, name, None) if value is None else value
        for name, value in given.items()
    }
    if isinstance(data, CachedReplayBuffer):
        buffer = data
        _check_dataset(given, policy, data)
        values |= {"step_per_collect": 1, "update_per_step": 1.0, "start_steps": 0}
        fallback: dict[str, Any] = {"batch_size": _BATCH_SIZE}
    else:
        _check_collector(given, policy, data)
        buffer = data.buffer
        replay = {"step_per_collect": data.envs.num_envs, "update_per_step": 1.0, "batch_size": _BATCH_SIZE}
        fallback = {"step_per_collect": ROLLOUT} if policy.on_policy else replay
    values |= {name: default for name, default in fallback.items() if values[name] is None}

    if not buffer.prioritized:
        if given["priority_beta"] is not None:
            raise UsageError("priority_beta needs a prioritised buffer; set prioritized=True")
        values["priority_beta"] = None
    if test_envs is not None:
        _check_test_envs(test_envs, policy, data)
    elif not values["eval_on_training"]:
        values["eval_every"] = None
    if values["target_return"] is not None and values["eval_every"] is None:
        raise UsageError("target_return needs evaluations: give test envs and eval_every")
    if policy.on_policy and isinstance(data, Collector):
        _check_rollout(values["step_per_collect"], data)
        _check_update_takes(rollout_options(values), policy)
    return values


def rollout_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for the `update` of an on-policy algorithm."""
    return {name: settings[name] for name in ("batch_size", "repeat") if settings[name] is not None}


def check_learns_from(cls: type[Policy], *, on_policy: bool, has_dataset: bool) -> None:
    """Refuse a dataset for an on-policy algorithm, and envs for one that learns only from a dataset."""
    if has_dataset and on_policy:
        raise UsageError(
            f"{cls.__name__} is on-policy, so it cannot learn from a dataset; use bc, td3_bc, iql, cql, or "
            "any algorithm that learns from replay"
        )
    if not has_dataset and cls.offline_only:
        raise UsageError(
            f"{cls.__name__} learns only from a dataset; give train a dataset, or Trainer a buffer in the "
            "place of the collector"
        )


def check_may_change(names: Collection[str], policy: Policy, of_trainer: Collection[str]) -> None:
    """Refuse any of `names` that is no setting for which a run of `policy` can take a new value."""
    if isinstance(names, str) or not isinstance(names, Collection):
        raise UsageError(f"may_change must be a list of the names of settings, got {names!r}")
    valid = adjustable(type(policy)).union(of_trainer)
    for name in names:
        if name not in valid and name in policy.settings:
            raise UsageError(f"{name} cannot change once a run has begun")
        if name not in valid:
            raise unknown("setting", name, sorted(valid))


def check_new_run(policy: Any, data: Any, test_envs: Any, callbacks: Sequence[object]) -> None:
    """Refuse envs whose state would not be saved with the policy, and callbacks that are never called.

    Parts of the wrong type are left for `resolve` to refuse.
    """
    for envs in (getattr(data, "envs", None), test_envs):
        if isinstance(envs, EnvPool):
            check_stateless(envs, can_normalize_returns="normalize_returns" in declared(type(policy)))
    if isinstance(data, CachedReplayBuffer):
        check_called(callbacks, {"on_collect", "on_rollout"}, "a run on a dataset")
    elif isinstance(policy, Policy) and not policy.on_policy:
        check_called(callbacks, {"on_rollout"}, f"the off-policy {type(policy).__name__}")


def check_rates(policy: Policy, n_step: int, unit: Unit, *, is_begun: bool) -> None:
    """Refuse `n_step` more ticks of the clock if every learning rate has run down to 0, or warn of a part.

    With `is_begun` they are the rest of a budget that was accepted before, and are not refused.
    """
    rates = {name: rate for name in ("lr", "critic_lr") if (rate := getattr(policy, name, None)) is not None}
    ends = {
        name: rate.horizon for name, rate in rates.items() if isinstance(rate, Schedule) and rate.end == 0
    }
    if n_step and not is_begun and ends.keys() == rates.keys() and max(ends.values()) <= policy.env_steps:
        raise UsageError(
            f"{' and '.join(ends)} reached 0 at {unit.noun} {max(ends.values()):,}, so more updates "
            "would change nothing; give resume a new rate, such as lr=1e-4, or assign policy.lr"
        )
    for name, horizon in ends.items():
        if (wasted := min(n_step, policy.env_steps + n_step - horizon)) > 0:
            warnings.warn(
                f"{name} is 0 from {unit.noun} {horizon:,} on, so {wasted:,} of the next {n_step:,} "
                f"{unit.short}s would be spent at a learning rate of 0; give a new {name} to train or resume",
                stacklevel=5,
            )


def default_threads(module: torch.nn.Module) -> int | None:
    """One thread for small networks. For others None, which changes nothing."""
    n_parameter = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    return 1 if n_parameter < _SMALL_NETWORKS else None


@contextmanager
def thread_limit(threads: int | None, pools: ThreadpoolController | None = None) -> Iterator[None]:
    """Let torch and BLAS use `threads` threads, unless that is None. Giving `pools` saves searching them."""
    if threads is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with (pools or ThreadpoolController()).limit(limits=threads, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)


def _check_collector(given: Mapping[str, Any], policy: Policy, collector: Collector) -> None:
    if not isinstance(collector, Collector):
        raise UsageError(
            "collector must be a Collector or an AsyncCollector, or a buffer to learn from offline; "
            f"got {collector!r:.80}"
        )
    if collector.policy is not policy:
        raise UsageError("the collector acts with another policy than the one to be trained")
    check_learns_from(type(policy), on_policy=policy.on_policy, has_dataset=False)
    for name in ("update_per_step", "start_steps", "priority_beta") if policy.on_policy else ("repeat",):
        if given[name]:
            kind = "on-policy" if policy.on_policy else "off-policy"
            raise UsageError(f"{name} does not apply to {type(policy).__name__}, which is {kind}")


def _check_dataset(given: Mapping[str, Any], policy: Policy, dataset: CachedReplayBuffer) -> None:
    check_learns_from(type(policy), on_policy=policy.on_policy, has_dataset=True)
    for name in OF_COLLECTING:
        if given[name]:
            raise UsageError(f"{name} does not apply to a run on a dataset, which collects nothing")
    if policy.frame_stack != dataset.frame_stack:
        raise UsageError(
            f"the dataset has frame_stack={dataset.frame_stack}, but the policy has "
            f"frame_stack={policy.frame_stack}; give both the same"
        )
    if missing := sorted(policy.extra_columns.keys() - dataset.columns.keys()):
        raise UsageError(
            f"the dataset has no column {missing[0]!r}, which {type(policy).__name__} stores as it explores; "
            "use the buffer of a run of that algorithm, or add the column with the buffer's bind"
        )


def _check_test_envs(test_envs: EnvPool, policy: Policy, data: Collector | CachedReplayBuffer) -> None:
    if not isinstance(test_envs, EnvPool):
        raise UsageError(f"test_envs must come from make_envs, got {test_envs!r}")
    if isinstance(data, Collector) and test_envs is data.envs:
        raise UsageError("test_envs must be separate from the collector's, as evaluation resets them")
    for name in ("observation_space", "action_space"):
        if getattr(test_envs, name) != getattr(policy, name):
            raise UsageError(f"test_envs have the {name} {getattr(test_envs, name)}, unlike the policy")


def _check_update_takes(options: dict[str, int], policy: Policy) -> None:
    parameters = inspect.signature(policy.update).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    if refused := " and ".join(name for name in options if name not in parameters):
        raise UsageError(
            f"{refused} cannot be used with {type(policy).__name__}, whose update takes no such keyword and "
            "gets each rollout whole; set its length with step_per_collect, or add the keyword to update"
        )


def _check_rollout(n_step: int, collector: Collector) -> None:
    buffer = collector.buffer
    if n_step > buffer.size:
        raise UsageError(
            f"a rollout of {n_step} steps does not fit a buffer of size {buffer.size}; "
            "enlarge the buffer or lower step_per_collect"
        )
    if n_step % collector.rollout_multiple:
        raise UsageError(
            f"these envs can only step all together, so step_per_collect ({n_step}) must be a multiple of "
            f"{collector.rollout_multiple}"
        )
    if buffer.sampler is not None or buffer.prioritized:
        unused = "a prioritised buffer" if buffer.prioritized else "a sampler"
        raise UsageError(f"an on-policy algorithm uses every step once, so it has no use for {unused}")
