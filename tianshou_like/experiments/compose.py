"""The envs, policy, buffer, collector and trainer of a run, built from its flat settings."""

import inspect
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

from gymnasium.envs.registration import EnvSpec

from tianshou_like.collect import AsyncCollector, Collector
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError, check_count, check_flag, check_number
from tianshou_like.core.hdf5 import check_memory
from tianshou_like.core.schedule import Schedule, is_schedule_table
from tianshou_like.core.seeding import derive_seed
from tianshou_like.data import CachedReplayBuffer, import_dataset
from tianshou_like.envs import EnvPool, make_envs
from tianshou_like.envs.team_pool import teams_of
from tianshou_like.experiments import replay
from tianshou_like.experiments import settings as flat
from tianshou_like.experiments.offline import Spaces, open_dataset, spaces_of, view_for
from tianshou_like.learning import Policy
from tianshou_like.learning.settings import keywords
from tianshou_like.nets.mlp import check_sizes
from tianshou_like.training import Trainer
from tianshou_like.training.callbacks import as_list
from tianshou_like.training.logs import UPDATES
from tianshou_like.training.settings import ROLLOUT, check_learns_from

_OF_EVALUATION = (
    *("env_kwargs", "test_env_kwargs", "max_episode_steps", "wrappers", "eval_num_envs", "log_info"),
    *("workers", "start_method", "step_timeout", "max_restarts"),
)


@contextmanager
def compose(
    cls: type[Policy],
    env: Any,
    seed: int,
    settings: Mapping[str, Any],
    make_policy: Callable[[EnvPool | Spaces], Policy],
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
    unit = flat.unit_of(cls, settings)
    check_count(unit.budget, settings[unit.budget])
    check_learns_from(cls, on_policy=cls.on_policy is True, has_dataset=unit is UPDATES)
    settings = flat.without_policys_own(cls, settings)
    if unit is UPDATES:
        settings |= dict.fromkeys(flat.ONLINE_ONLY) | {"num_envs": 1}
    _check_scale(settings)
    options |= {name: settings[name] for name in flat.TRAINER_DEFAULTS}
    with ExitStack() as stack:
        if unit is UPDATES:
            yield _offline_trainer(env, seed, settings, make_policy, options, stack)
            return
        env_options = {name: settings[name] for name in flat.ENV_DEFAULTS | flat.POOL_DEFAULTS}
        envs = make_envs(env, seed=derive_seed(seed, "train envs"), **env_options, **_wrappers(settings))
        stack.enter_context(envs)
        policy = make_policy(envs)
        _initialize(policy, settings["init_from"])
        buffer = replay.own_buffer(_buffer(policy, envs, seed, settings), envs, settings)
        replay.set_sampler(buffer, policy, env, envs, settings, stack)
        asynchronous = check_flag("asynchronous", settings["asynchronous"])
        collector = (AsyncCollector if asynchronous else Collector)(
            policy, envs, buffer, seed=derive_seed(seed, "collector")
        )
        test_envs = _test_envs(env, seed, settings, stack)
        yield Trainer(policy, collector, test_envs=test_envs, **options)


def _offline_trainer(
    env: Any,
    seed: int,
    settings: Mapping[str, Any],
    make_policy: Callable[[EnvPool | Spaces], Policy],
    options: Mapping[str, Any],
    stack: ExitStack,
) -> Trainer:
    """A trainer on the dataset. Its policy has the spaces of the env, or without one those of the data."""
    if env is None and settings["test_env"] is None:
        if unused := [name for name in _OF_EVALUATION if settings[name]]:
            raise UsageError(f"{unused[0]} needs an env, and there is none; give one to evaluate on")
        dataset = open_dataset(settings["dataset"])
        policy = make_policy(spaces_of(dataset))
        test_envs = None
    else:
        # The envs come first, so that workers are not forked from a process that holds the dataset.
        envs = _evaluation_envs(env, seed, settings, stack, is_alone=True)
        policy = make_policy(envs)
        dataset = open_dataset(settings["dataset"])
        test_envs = None if settings["eval_every"] is None else envs
    _initialize(policy, settings["init_from"])
    replay.drop_given_sampler(dataset)
    view = view_for(policy, dataset, seed, settings)
    replay.set_sampler(view, policy, env, None, settings, stack)
    return Trainer(policy, view, test_envs=test_envs, **options)


def _initialize(policy: Policy, init_from: Any) -> None:
    if init_from is None:
        return
    if not isinstance(init_from, str | os.PathLike):
        raise UsageError(f"init_from must be the path of a policy file or a run, got {init_from!r:.80}")
    Policy.load_weights(policy, init_from)  # a subclass may have one of its own


def build_policy(
    cls: type[Policy], envs: EnvPool | Spaces, seed: int, settings: Mapping[str, Any], names: Collection[str]
) -> Policy:
    """A policy that is passed only the settings in `names`, so that its constructor decides the others."""
    options = {name: settings[name] for name in flat.policy_defaults(cls) if name in names}
    options |= {name: Schedule(**value) for name, value in options.items() if is_schedule_table(value)}
    if "seed" in keywords(cls):
        options["seed"] = seed
    return cls(envs.observation_space, envs.action_space, **options)


def is_one_kind(env: Any) -> bool:
    """Whether any number of envs can be built from `env`."""
    return isinstance(env, str | EnvSpec) or callable(env)


def is_built(env: Any) -> bool:
    """Whether `env` is a vector env that exists already."""
    return not (is_one_kind(env) or isinstance(env, list | tuple))


def _wrappers(settings: Mapping[str, Any]) -> dict[str, Any]:
    wrappers = as_list(settings["wrappers"])
    return {"wrappers": wrappers} if wrappers else {}


def _check_scale(settings: Mapping[str, Any]) -> None:
    """Refuse sizes that no memory holds, which would otherwise end in a freeze or in torch's allocator."""
    n_env = check_count("num_envs", settings["num_envs"])
    check_memory(f"num_envs={n_env:,}", 1e4 * n_env)
    for name in ("hidden_sizes", "critic_hidden_sizes"):
        if isinstance(settings.get(name), list | tuple):
            widths = [1, *check_sizes(name, settings[name]), 1]
            weights = sum(float(a) * b for a, b in pairwise(widths))
            check_memory(f"{name}={settings[name]!r:.60}", 16 * weights)  # with a gradient and two moments
    if settings.get("recurrent"):
        size = check_count("recurrent_size", settings.get("recurrent_size", 1))
        check_memory(f"recurrent_size={size:,}", 16 * 6 * float(size) ** 2)


def _buffer(policy: Policy, envs: EnvPool, seed: int, settings: Mapping[str, Any]) -> CachedReplayBuffer:
    size, source = settings["buffer_size"], settings["warm_start"]
    if size is None and policy.on_policy:
        rollout = settings["step_per_collect"] or policy.defaults.step_per_collect or ROLLOUT
        size = check_count("step_per_collect", rollout)
    size = check_count("buffer_size", 10**6 if size is None else size)
    options = {
        "num_envs": envs.num_envs,
        "cache_size": settings["cache_size"],
        "seed": derive_seed(seed, "buffer"),
        "obs_dtype": "float32",
        "info_keys": settings["info_keys"],
        "prioritized": check_flag("prioritized", settings["prioritized"]),
        "alpha": check_number("priority_alpha", settings["priority_alpha"], 0, 1),
        "frame_stack": policy.frame_stack,
        "store_obs_next": not policy.codec.images,
        "columns": {"life_lost": Column((), "bool")}
        if check_flag("life_lost", settings["life_lost"])
        else {},
    }
    if source is None:
        return CachedReplayBuffer(size, **options)
    if policy.on_policy:
        raise UsageError(f"{type(policy).__name__} is on-policy, so it cannot learn from a warm_start buffer")
    if not isinstance(source, CachedReplayBuffer | str | os.PathLike):
        raise UsageError(f"warm_start must be a buffer or the path of a dataset, got {source!r:.80}")
    data = source if isinstance(source, CachedReplayBuffer) else import_dataset(source)
    if len(data) > size:
        warnings.warn(
            f"buffer_size={size:,} keeps only the newest of the {len(data):,} steps in warm_start",
            stacklevel=6,
        )
    options |= {"observation_space": envs.observation_space, "action_space": envs.action_space}
    return data.resized(size, **options)


def _test_envs(env: Any, seed: int, settings: Mapping[str, Any], stack: ExitStack) -> EnvPool | None:
    if settings["eval_every"] is None:
        return None
    source = env if settings["test_env"] is None else settings["test_env"]
    if source is env and is_built(env):
        if settings["test_env"] is env:
            raise UsageError("test_env must be separate from env, as evaluation resets it")
        warnings.warn("a vector env cannot be copied, so nothing is evaluated; give test_env", stacklevel=5)
        return None
    return _evaluation_envs(env, seed, settings, stack)


def _evaluation_envs(
    env: Any, seed: int, settings: Mapping[str, Any], stack: ExitStack, *, is_alone: bool = False
) -> EnvPool:
    """The envs that evaluate. `is_alone` says that the run has no others, so that `workers` are for these."""
    source = env if settings["test_env"] is None else settings["test_env"]
    asked = settings["eval_num_envs"]
    count = min(check_count("eval_episodes", settings["eval_episodes"]), 10) if is_one_kind(source) else 1
    if settings["eval_every"] is None:  # only their spaces are needed
        count = 1
    count = count if asked is None else check_count("eval_num_envs", asked)
    options = {"env_kwargs": flat.evaluation_kwargs(env, settings), **_wrappers(settings)}
    if not isinstance(settings["test_env_kwargs"], Mapping | None):
        raise UsageError(f"test_env_kwargs must be a dict, got {settings['test_env_kwargs']!r:.80}")
    if settings["env_kwargs"] and options["env_kwargs"] is None and _takes_keywords(source):
        warnings.warn(
            "env_kwargs are for env alone, so test_env is built without them; give test_env_kwargs, "
            "which may be {}",
            stacklevel=6,
        )
    if not is_built(source):
        options["max_episode_steps"] = settings["max_episode_steps"]
        # An env that needs a process of its own, or watching over, needs it here too.
        if is_alone or asked is not None or settings["step_timeout"] or settings["max_restarts"]:
            options |= {
                name: settings[name] for name in ("workers", "start_method", "step_timeout", "max_restarts")
            }
    envs = stack.enter_context(
        make_envs(source, count, seed=derive_seed(seed, "test envs"), replay=False, **options)
    )
    if asked is not None and (built := teams_of(envs).num_envs) != count:
        raise UsageError(f"eval_num_envs is {count}, but {built} envs were given; leave it out")
    return envs


def _takes_keywords(source: Any) -> bool:
    return bool(inspect.signature(source).parameters) if callable(source) else not is_built(source)
