"""A trainer's settings: resolved against the policy's defaults, and checked before anything runs."""

import functools
import inspect
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tianshou_like.collect import Collector
from tianshou_like.collect.info import check_log_info
from tianshou_like.core.errors import UsageError, check_count, check_number
from tianshou_like.core.schedule import Schedule, check_schedule
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.data.buffer import sampler_of
from tianshou_like.envs import EnvPool
from tianshou_like.policy import Policy

ROLLOUT = 2048  # for an on-policy algorithm that has no default of its own
_ROWS = 256  # of a sample, likewise
OF_COLLECTING = ("step_per_collect", "update_per_step", "repeat", "start_steps")


@dataclass(frozen=True)
class Plan:
    """`Trainer` describes each field."""

    step_per_collect: int
    update_per_step: float | None
    batch_size: int | None
    repeat: int | None
    start_steps: int
    priority_beta: float | Schedule | None
    eval_every: int | None
    eval_episodes: int
    target_return: float | None
    log_every: int
    log_info: tuple[str, ...]
    checkpoint_every: int | None
    snapshot_every: int | None
    threads: int | None

    def rollout_options(self) -> dict[str, int]:
        """The keywords for the `update` of an on-policy algorithm."""
        options = {"batch_size": self.batch_size, "repeat": self.repeat}
        return {name: value for name, value in options.items() if value is not None}


@functools.cache
def update_ratio(update_per_step: float | None) -> tuple[int, int]:
    """`update_per_step` as a numerator and a denominator."""
    return Fraction(update_per_step or 0).limit_denominator(10**6).as_integer_ratio()


def check_learns_from(cls: type[Policy], *, on_policy: bool, has_dataset: bool) -> None:
    """Refuse an algorithm that cannot learn from a dataset, or one that can learn from nothing else."""
    if has_dataset and on_policy:
        raise UsageError(
            f"{cls.__name__} is on-policy, so it cannot learn from a dataset; use bc, td3_bc, iql, cql, or "
            "any algorithm that learns from replay"
        )
    if not has_dataset and getattr(cls, "offline_only", False):
        raise UsageError(
            f"{cls.__name__} learns only from a dataset; give train a dataset, or Trainer a buffer in the "
            "place of the collector"
        )


def make_plan(policy: Policy, collector: Collector, test_envs: EnvPool | None, **given: Any) -> Plan:
    """The plan for the settings in `given`, where None stands for the policy's default."""
    _check_policy(policy)
    if not isinstance(collector, Collector):
        raise UsageError(
            "collector must be a Collector or an AsyncCollector, or a buffer to learn from offline; "
            f"got {collector!r:.80}"
        )
    if collector.policy is not policy:
        raise UsageError("the collector acts with another policy than the one to be trained")
    check_learns_from(type(policy), on_policy=policy.on_policy, has_dataset=False)
    unused = ("update_per_step", "start_steps", "priority_beta") if policy.on_policy else ("repeat",)
    for key in unused:
        if given[key]:
            kind = "on-policy" if policy.on_policy else "off-policy"
            raise UsageError(f"{key} does not apply to {type(policy).__name__}, which is {kind}")
    if policy.on_policy:
        fallback: dict[str, Any] = {"step_per_collect": ROLLOUT}
    else:
        fallback = {"step_per_collect": collector.envs.num_envs, "update_per_step": 1.0, "batch_size": _ROWS}
    plan = _resolve(policy, collector.buffer, test_envs, given, fallback)
    if test_envs is collector.envs:
        raise UsageError("test_envs must be separate from the collector's, as evaluation resets them")
    if policy.on_policy:
        _check_rollout(plan.step_per_collect, collector)
        _check_update_takes(plan.rollout_options(), policy)
    return plan


def make_offline_plan(
    policy: Policy, dataset: CachedReplayBuffer, test_envs: EnvPool | None, **given: Any
) -> Plan:
    """Like `make_plan`, for learning from `dataset`: each tick of the clock is one update."""
    _check_policy(policy)
    check_learns_from(type(policy), on_policy=policy.on_policy, has_dataset=True)
    for key in OF_COLLECTING:
        if given[key]:
            raise UsageError(f"{key} does not apply to a run on a dataset, which collects nothing")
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
    one_update = {"step_per_collect": 1, "update_per_step": 1.0, "start_steps": 0}
    return _resolve(policy, dataset, test_envs, given | one_update, {"batch_size": _ROWS})


def _check_policy(policy: Policy) -> None:
    if not isinstance(policy, Policy):
        raise UsageError(f"policy must be a Policy, got {policy!r:.80}")


def _resolve(
    policy: Policy,
    buffer: CachedReplayBuffer,
    test_envs: EnvPool | None,
    given: dict[str, Any],
    fallback: dict[str, Any],
) -> Plan:
    """Each setting from `given`, or else the policy's defaults, or else `fallback`."""
    if given["priority_beta"] is not None and not buffer.prioritized:
        raise UsageError("priority_beta needs a prioritised buffer; set prioritized=True")

    values: dict[str, Any] = {
        key: getattr(policy.defaults, key, None) if value is None else value for key, value in given.items()
    }
    if not buffer.prioritized:
        values["priority_beta"] = None
    if test_envs is None:
        values["eval_every"] = None
    values |= {key: default for key, default in fallback.items() if values[key] is None}

    for key in ("step_per_collect", "eval_episodes", "log_every"):
        values[key] = check_count(key, values[key])
    for key in ("batch_size", "repeat", "eval_every", "checkpoint_every", "snapshot_every", "threads"):
        values[key] = None if values[key] is None else check_count(key, values[key])
    values["start_steps"] = check_count("start_steps", values["start_steps"], 0)
    if not policy.on_policy:
        values["update_per_step"] = check_number("update_per_step", values["update_per_step"], 0)
    if values["priority_beta"] is not None:
        values["priority_beta"] = check_schedule("priority_beta", values["priority_beta"], 0, 1)
    if values["target_return"] is not None:
        values["target_return"] = check_number("target_return", values["target_return"])
    values["log_info"] = check_log_info(values["log_info"])
    plan = Plan(**values)
    if plan.target_return is not None and plan.eval_every is None:
        raise UsageError("target_return needs evaluations: give test envs and eval_every")
    if test_envs is not None:
        _check_test_envs(test_envs, policy)
    return plan


def _check_test_envs(test_envs: EnvPool, policy: Policy) -> None:
    if not isinstance(test_envs, EnvPool):
        raise UsageError(f"test_envs must come from make_envs, got {test_envs!r}")
    for name in ("observation_space", "action_space"):
        if getattr(test_envs, name) != getattr(policy, name):
            raise UsageError(f"test_envs have the {name} {getattr(test_envs, name)}, unlike the policy")


def _check_update_takes(options: dict[str, int], policy: Policy) -> None:
    parameters = inspect.signature(policy.update).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    refused = " and ".join(name for name in options if name not in parameters)
    if refused:
        raise UsageError(
            f"{refused} cannot be used with {type(policy).__name__}, whose update takes no such keyword and "
            "gets each rollout whole; set its length with step_per_collect, or add the keyword to update"
        )


def _check_rollout(n_step: int, collector: Collector) -> None:
    if n_step > collector.buffer.size:
        raise UsageError(
            f"a rollout of {n_step} steps does not fit a buffer of size {collector.buffer.size}; "
            "enlarge the buffer or lower step_per_collect"
        )
    if n_step % collector.rollout_multiple:
        raise UsageError(
            f"these envs can only step all together, so step_per_collect ({n_step}) must be a multiple of "
            f"{collector.rollout_multiple}"
        )
    if sampler_of(collector.buffer) is not None:
        raise UsageError("an on-policy algorithm uses every step once, so it has no use for a sampler")
    if collector.buffer.prioritized:
        raise UsageError(
            "an on-policy algorithm uses every step once, so it has no use for a prioritised buffer"
        )
