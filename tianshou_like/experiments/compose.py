"""The envs, policy, buffer, collector and trainer of a run, built from its flat settings."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

from gymnasium.envs.registration import EnvSpec

from tianshou_like.collect import AsyncCollector, Collector
from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.core.hdf5 import check_memory
from tianshou_like.core.schedule import Schedule, is_schedule_table
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.settings import declared, names_affecting
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs import EnvPool, make_envs
from tianshou_like.envs.team_pool import teams_of
from tianshou_like.experiments.buffers import (
    Spaces,
    make_buffer,
    open_dataset,
    set_sampler,
    spaces_of,
    view_for,
)
from tianshou_like.experiments.settings import (
    POOL_NAMES,
    applicable,
    checked,
    evaluation_kwargs,
    policy_defaults,
    unit_of,
)
from tianshou_like.learning.settings import keywords
from tianshou_like.nets.mlp import check_sizes
from tianshou_like.policy import Policy
from tianshou_like.training import Trainer
from tianshou_like.training.callbacks import as_list
from tianshou_like.training.logs import UPDATES
from tianshou_like.training.settings import check_learns_from

MakePolicy = Callable[[EnvPool | Spaces], Policy]

_OF_WORKERS = sorted(names_affecting(EnvPool, "running"))
_NEED_AN_ENV = ("env_kwargs", "test_env_kwargs", "max_episode_steps", "wrappers", "eval_num_envs", "log_info")


@contextmanager
def compose(
    cls: type[Policy],
    env: Any,
    seed: int,
    settings: Mapping[str, Any],
    make_policy: MakePolicy,
    **options: Any,
) -> Iterator[Trainer]:
    """A trainer for `settings`, whose envs are closed afterwards.

    Args:
        cls: The policy's class.
        env: As for `make_envs`. With a dataset it is only evaluated on, and may be None.
        seed: The run's seed.
        settings: Every setting of `train`.
        make_policy: Builds the policy for the envs.
        **options: The keywords of `Trainer` that are no settings.
    """
    unit = unit_of(settings)
    check_learns_from(cls, on_policy=cls.on_policy is True, has_dataset=unit is UPDATES)
    settings = checked(applicable(settings, unit))
    settings["wrappers"] = as_list(settings["wrappers"])
    _check_scale(settings)
    options |= {name: settings[name] for name in declared(Trainer) if name in settings}
    with ExitStack() as stack:
        if unit is UPDATES:
            policy, dataset, test_envs = _offline_parts(env, seed, settings, make_policy, stack)
            source: Any = view_for(policy, dataset, seed, settings)
            set_sampler(source, policy, env, None, settings, stack)
        else:
            pool_options = {name: settings[name] for name in POOL_NAMES}
            envs = stack.enter_context(make_envs(env, seed=derive_seed(seed, "train envs"), **pool_options))
            policy = make_policy(envs)
            buffer = make_buffer(policy, envs, seed, settings)
            set_sampler(buffer, policy, env, envs, settings, stack)
            collector_class = AsyncCollector if settings["asynchronous"] else Collector
            source = collector_class(policy, envs, buffer, seed=derive_seed(seed, "collector"))
            test_envs = _test_envs(env, seed, settings, stack)
        if settings["init_from"] is not None:
            policy.load_weights(settings["init_from"])
        yield Trainer(policy, source, test_envs=test_envs, **options)


def _offline_parts(
    env: Any, seed: int, settings: Mapping[str, Any], make_policy: MakePolicy, stack: ExitStack
) -> tuple[Policy, CachedReplayBuffer, EnvPool | None]:
    """The policy, the dataset and the test envs. Without an env, the policy has the spaces of the data."""
    if env is None and settings["test_env"] is None:
        if unused := [name for name in (*_NEED_AN_ENV, *_OF_WORKERS) if settings[name]]:
            raise UsageError(f"{unused[0]} needs an env, and there is none; give one to evaluate on")
        dataset = open_dataset(settings["dataset"])
        return make_policy(spaces_of(dataset)), dataset, None
    # The envs come first, so that workers are not forked from a process that holds the dataset.
    envs = _evaluation_envs(env, seed, settings, stack)
    return (
        make_policy(envs),
        open_dataset(settings["dataset"]),
        None if settings["eval_every"] is None else envs,
    )


def build_policy(
    cls: type[Policy], envs: EnvPool | Spaces, seed: int, settings: Mapping[str, Any], names: Collection[str]
) -> Policy:
    """A policy that is passed only the settings in `names`, so that its constructor decides the others."""
    options = {name: settings[name] for name in policy_defaults(cls) if name in names}
    options |= {name: Schedule(**value) for name, value in options.items() if is_schedule_table(value)}
    if "seed" in keywords(cls):
        options["seed"] = seed
    return cls(envs.observation_space, envs.action_space, **options)


def is_one_kind(env: Any) -> bool:
    """Whether any number of envs can be built from `env`."""
    return isinstance(env, str | EnvSpec) or callable(env)


def _is_built(env: Any) -> bool:
    """Whether `env` is a vector env that exists already."""
    return not (is_one_kind(env) or isinstance(env, list | tuple))


def _check_scale(settings: Mapping[str, Any]) -> None:
    """Refuse sizes that no memory holds, which would otherwise end in a freeze or in torch's allocator."""
    n_env = check_count("num_envs", settings.get("num_envs", 1))
    check_memory(f"num_envs={n_env:,}", 1e4 * n_env)
    for name in ("hidden_sizes", "critic_hidden_sizes"):
        if isinstance(settings.get(name), list | tuple):
            widths = [1, *check_sizes(name, settings[name]), 1]
            weights = sum(float(a) * b for a, b in pairwise(widths))
            check_memory(f"{name}={settings[name]!r:.60}", 16 * weights)  # with a gradient and two moments
    if settings.get("recurrent"):
        size = check_count("recurrent_size", settings.get("recurrent_size", 1))
        check_memory(f"recurrent_size={size:,}", 16 * 6 * float(size) ** 2)


def _test_envs(env: Any, seed: int, settings: Mapping[str, Any], stack: ExitStack) -> EnvPool | None:
    if settings["eval_every"] is None:
        return None
    source = env if settings["test_env"] is None else settings["test_env"]
    if source is env and _is_built(env):
        if settings["test_env"] is env:
            raise UsageError("test_env must be separate from env, as evaluation resets it")
        warnings.warn("a vector env cannot be copied, so nothing is evaluated; give test_env", stacklevel=5)
        return None
    return _evaluation_envs(env, seed, settings, stack)


def _evaluation_envs(env: Any, seed: int, settings: Mapping[str, Any], stack: ExitStack) -> EnvPool:
    source = env if settings["test_env"] is None else settings["test_env"]
    asked = settings["eval_num_envs"]
    count = min(check_count("eval_episodes", settings["eval_episodes"]), 10) if is_one_kind(source) else 1
    if settings["eval_every"] is None:  # only their spaces are needed
        count = 1
    count = asked or count
    options = {"env_kwargs": evaluation_kwargs(env, settings), "wrappers": settings["wrappers"]}
    if settings["env_kwargs"] and options["env_kwargs"] is None and _takes_keywords(source):
        warnings.warn(
            "env_kwargs are for env alone, so test_env is built without them; give test_env_kwargs, "
            "which may be {}",
            stacklevel=6,
        )
    if not _is_built(source):
        options["max_episode_steps"] = settings["max_episode_steps"]
        # Offline, `workers` can only mean these envs. And an env that may hang in training may hang here.
        if unit_of(settings) is UPDATES or asked or settings["step_timeout"] or settings["max_restarts"]:
            options |= {name: settings[name] for name in _OF_WORKERS}
    envs = stack.enter_context(
        make_envs(source, count, seed=derive_seed(seed, "test envs"), replay=False, **options)
    )
    if asked is not None and (built := teams_of(envs).num_envs) != count:
        raise UsageError(f"eval_num_envs is {count}, but {built} envs were given; leave it out")
    return envs


def _takes_keywords(source: Any) -> bool:
    return bool(inspect.signature(source).parameters) if callable(source) else not _is_built(source)
