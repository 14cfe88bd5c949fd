"""A trainer's settings and parts as attributes: assigning one takes effect, or is refused by name."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tianshou_like.collect import Collector
from tianshou_like.core.errors import UsageError, unknown
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs import EnvPool
from tianshou_like.learning.settings import adjustable
from tianshou_like.policy import Policy
from tianshou_like.training.plan import Plan, make_offline_plan, make_plan
from tianshou_like.training.sources import DatasetSource, EnvSource, Source

PLAN_FIELDS = frozenset(field.name for field in dataclasses.fields(Plan))
_FIXED_WHILE_RUNNING = frozenset(("policy", "loggers", "progress", "threads", "total_steps"))


class _Setting:
    """Reads the field of the plan that has its name, unless a subclass has set an attribute of its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        return self if trainer is None else getattr(trainer.plan, self._name)


class Planned:
    """Keeps `plan` in step with the settings and parts that it was made from.

    Args:
        policy: What is trained.
        collector: What acts with it, or a buffer to learn from offline.
        test_envs: What it is evaluated on, or None.
        settings: A value for each field of `Plan`, where None stands for the policy's default.
        fixed: The settings that can never change, with their values.
    """

    plan: Plan
    collector: Collector
    dataset: CachedReplayBuffer
    _source: Source
    step_per_collect = _Setting()
    update_per_step = _Setting()
    batch_size = _Setting()
    repeat = _Setting()
    start_steps = _Setting()
    priority_beta = _Setting()
    eval_every = _Setting()
    eval_episodes = _Setting()
    target_return = _Setting()
    log_every = _Setting()
    log_info = _Setting()
    checkpoint_every = _Setting()
    snapshot_every = _Setting()
    threads = _Setting()

    def __init__(
        self,
        policy: Policy,
        collector: Collector | CachedReplayBuffer,
        test_envs: EnvPool | None,
        settings: Mapping[str, Any],
        fixed: Mapping[str, Any],
    ) -> None:
        self.policy = policy
        self.__dataset = None
        if isinstance(collector, CachedReplayBuffer):
            self.__dataset = collector
            vars(self).update(collector=None, dataset=collector)
        else:
            self.collector = collector
        self.test_envs = test_envs
        self._given = dict(settings)
        self._is_running = False
        self._fixed = dict(fixed)
        self._change({})

    def __setattr__(self, name: str, value: Any) -> None:
        if "plan" not in vars(self):  # still being built
            super().__setattr__(name, value)
        elif name in self._fixed and str(value) != str(self._fixed[name]):  # a path may be text
            raise UsageError(f"{name} cannot change once a Trainer is built; give it to a new Trainer")
        elif self.__dataset is not None and name in ("collector", "dataset"):
            raise UsageError(f"{name} cannot change in a Trainer on a dataset; build a new Trainer")
        elif self._is_running and name in _FIXED_WHILE_RUNNING and value is not getattr(self, name, None):
            raise UsageError(f"{name} cannot change during Trainer.run; stop the run, and change it then")
        elif name in PLAN_FIELDS:
            self._change({name: value})
        elif name == "plan":
            self._change({key: new for key, new in vars(value).items() if new != getattr(self.plan, key)})
        elif self._is_running and name in ("collector", "test_envs"):
            self._change({}, **{name: value})
        else:  # between runs, the parts are checked together as the next one begins
            super().__setattr__(name, value)

    def _change(self, settings: Mapping[str, Any], **parts: Any) -> None:
        """Take new settings or parts. If they are refused, nothing changes."""
        given = self._given | dict(settings)
        parts = {name: getattr(self, name) for name in ("policy", "collector", "test_envs")} | parts
        if self.__dataset is None:
            plan = make_plan(**parts, **given)
        else:
            plan = make_offline_plan(parts["policy"], self.__dataset, parts["test_envs"], **given)
        if plan.snapshot_every and self._fixed["run_dir"] is None:
            raise UsageError("snapshot_every needs a run_dir to write to")
        source: Source
        if self.__dataset is not None:
            source = DatasetSource(self.__dataset, parts["policy"])
        else:
            source = EnvSource(parts["collector"])
            if plan.log_info or "log_info" in settings:
                parts["collector"].log_info(plan.log_info)
        vars(self).update(parts, plan=plan, _given=given, _source=source)
        for name in settings:
            vars(self).pop(name, None)  # a subclass's attribute of that name would hide the new value

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._change({})
        self._is_running = True
        try:
            yield
        finally:
            self._is_running = False


def check_may_change(names: Collection[str], policy: Policy) -> frozenset[str]:
    """`names` as a set, if a run of `policy` can go on with new values for them."""
    if isinstance(names, str) or not isinstance(names, Collection):
        raise UsageError(f"may_change must be a list of the names of settings, got {names!r}")
    valid = PLAN_FIELDS | adjustable(type(policy))
    for name in names:
        if name not in valid and name in policy.settings:
            raise UsageError(f"{name} cannot change once a run has begun")
        if name not in valid:
            raise unknown("setting", name, sorted(valid))
    return frozenset(names)
