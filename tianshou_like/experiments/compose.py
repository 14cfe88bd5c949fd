"""The envs, policy, buffer, collector and trainer of a run, built from its flat settings."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from gymnasium.envs.registration import EnvSpec

from tianshou_like.collect import AsyncCollector, Collector
from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.core.hdf5 import check_memory
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.schedule import Schedule, is_schedule_table
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.settings import CUSTOM, as_data, declared, differences, names_affecting
from tianshou_like.envs import EnvPool
from tianshou_like.envs.make import batching_obstacle, borrow_envs, is_simulator
from tianshou_like.envs.objects import is_env_object
from tianshou_like.envs.opponents import RANDOM
from tianshou_like.envs.team_pool import teams_of
from tianshou_like.experiments.buffers import (
    Spaces,
    make_buffer,
    open_dataset,
    set_sampler,
    spaces_of,
    view_for,
)
from tianshou_like.experiments.opponents import evaluation_opponents, is_constant_sum
from tianshou_like.experiments.settings import (
    POOL_NAMES,
    applicable,
    checked,
    evaluation_kwargs,
    policy_defaults,
    unit_of,
)
from tianshou_like.learning.files import construct
from tianshou_like.learning.networks import FromFile
from tianshou_like.learning.settings import keywords
from tianshou_like.policy import Policy
from tianshou_like.training import Trainer
from tianshou_like.training.callbacks import as_list
from tianshou_like.training.logs import UPDATES
from tianshou_like.training.settings import check_learns_from

MakePolicy = Callable[[EnvPool | Spaces], Policy]

_BYTES_AN_ENV = 1e4  # at the least
_OF_WORKERS = sorted(names_affecting(EnvPool, "running") - {"batched"})
_NEED_AN_ENV = (
    "env_kwargs",
    "test_env_kwargs",
    "max_episode_steps",
    "wrappers",
    "eval_num_envs",
    "log_info",
    "opponents",
    "test_opponents",
)


@contextmanager
def compose(
    cls: type[Policy],
    env: Any,
    seed: int,
    settings: Mapping[str, Any],
    make_policy: MakePolicy,
    revise: Callable[[EnvPool], Mapping[str, Any]] | None = None,
    **options: Any,
) -> Iterator[Trainer]:
    """A trainer for `settings`, whose envs are closed afterwards.

    Args:
        cls: The policy's class.
        env: As for `make_envs`. With a dataset it is only evaluated on, and may be None.
        seed: The run's seed.
        settings: Every setting of `train`.
        make_policy: Builds the policy for the envs.
        revise: Gives the settings anew once envs are built, which may show what preset they need.
        **options: The keywords of `Trainer` that are no settings.
    """
    unit = unit_of(settings)
    check_learns_from(cls, on_policy=cls.on_policy is True, has_dataset=unit is UPDATES)
    settings = _checked(settings)
    with ExitStack() as stack:
        stack.push(_mask_error)
        envs = _first_envs(env, seed, settings, stack)
        if envs is not None and revise is not None:
            earlier, settings = settings, _checked(revise(envs))
            if settings.get("num_envs") != earlier.get("num_envs"):
                envs.close()
                envs = _first_envs(env, seed, settings, stack)
        if unit is UPDATES:
            dataset = open_dataset(settings["dataset"])
            policy = make_policy(spaces_of(dataset) if envs is None else envs)
            source: Any = view_for(policy, dataset, seed, settings)
            set_sampler(source, policy, env, None, settings, stack)
            test_envs = None if settings["eval_every"] is None else envs
        else:
            assert envs is not None
            policy = make_policy(envs)
            buffer = make_buffer(policy, envs, seed, settings)
            set_sampler(buffer, policy, env, envs, settings, stack)
            collector_class = AsyncCollector if settings["asynchronous"] else Collector
            source = collector_class(policy, envs, buffer, seed=derive_seed(seed, "collector"))
            test_envs = _test_envs(env, seed, settings, stack)
        if settings["init_from"] is not None:
            policy.load_weights(settings["init_from"])
        options |= {name: settings[name] for name in declared(Trainer) if name in settings}
        yield Trainer(policy, source, test_envs=test_envs, **options)


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    return checked(applicable(settings, unit_of(settings))) | {"wrappers": as_list(settings["wrappers"])}


def _mask_error(kind: object, error: BaseException | None, traceback: object) -> None:
    """Mask secrets in an error and its causes. Gymnasium's, for one, repeat an env's arguments."""
    while error is not None:
        if all(isinstance(part, str) for part in error.args):
            error.args = mask_secrets(error.args)
        error = error.__cause__


def _first_envs(env: Any, seed: int, settings: Mapping[str, Any], stack: ExitStack) -> EnvPool | None:
    """The envs to train on, or offline any to evaluate on.

    They come first, so that workers are not forked from a process that holds a dataset.
    """
    if unit_of(settings) is not UPDATES:
        n_env = check_count("num_envs", settings["num_envs"])
        check_memory(f"num_envs={n_env:,}", _BYTES_AN_ENV * n_env)
        options = {name: settings[name] for name in POOL_NAMES}
        options["threads"] = settings["threads"] if settings["batched"] else None
        return stack.enter_context(borrow_envs(env, seed=derive_seed(seed, "train envs"), **options))
    if env is not None or settings["test_env"] is not None:
        return _evaluation_envs(env, seed, settings, stack)
    if unused := [name for name in (*_NEED_AN_ENV, *_OF_WORKERS) if settings[name]]:
        raise UsageError(f"{unused[0]} needs an env, and there is none; give one to evaluate on")
    return None


def build_policy(
    cls: type[Policy], envs: EnvPool | Spaces, seed: int, settings: Mapping[str, Any], names: Collection[str]
) -> Policy:
    """A policy whose constructor is passed only the settings in `names`, so that it may decide the others.

    Where it does not, they have their values in `settings`. So a resumed run keeps the defaults that it began
    with, also after the class's have changed.
    """
    values = {name: settings[name] for name in policy_defaults(cls)}
    values |= {name: Schedule(**value) for name, value in values.items() if is_schedule_table(value)}
    options = {name: value for name, value in values.items() if name in names}
    defaults = {name: as_data(value) for name, value in policy_defaults(cls).items() if name in declared(cls)}
    moved = differences(defaults, {name: as_data(values[name]) for name in values}, ignore=names)
    recorded = {name: value for name, (_, value) in moved.items() if value != CUSTOM}
    if "seed" in keywords(cls):
        options["seed"] = seed
    return construct(cls, (envs.observation_space, envs.action_space), options, FromFile(recorded))


def is_one_kind(env: Any) -> bool:
    """Whether any number of envs can be built from `env`."""
    return isinstance(env, str | EnvSpec) or callable(env) or is_env_object(env)


def _is_built(env: Any) -> bool:
    """Whether `env` is a vector env that exists already."""
    return not (is_one_kind(env) or isinstance(env, list | tuple))


def _test_envs(env: Any, seed: int, settings: Mapping[str, Any], stack: ExitStack) -> EnvPool | None:
    if settings["eval_every"] is None or (settings["eval_on_training"] and settings["test_env"] is None):
        return None
    source = env if settings["test_env"] is None else settings["test_env"]
    if source is env and _is_built(env):
        if settings["test_env"] is env:
            raise UsageError("test_env must be separate from env, as evaluation resets it")
        warnings.warn(
            "a batch of envs cannot be copied, so nothing is evaluated; give test_env", stacklevel=5
        )
        return None
    return _evaluation_envs(env, seed, settings, stack)


def _evaluation_envs(env: Any, seed: int, settings: Mapping[str, Any], stack: ExitStack) -> EnvPool:
    source = env if settings["test_env"] is None else settings["test_env"]
    asked = settings["eval_num_envs"]
    needs_many = is_one_kind(source) and settings["eval_every"] is not None  # or else only their spaces
    needs_many = needs_many and not is_env_object(settings["test_env"])  # which may be impossible to copy
    count = asked or (min(check_count("eval_episodes", settings["eval_episodes"]), 10) if needs_many else 1)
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
    if is_simulator(source):
        options["action_bound"] = settings["action_bound"]
    elif settings["batched"] and not batching_obstacle(source, options):
        options |= {"batched": True, "threads": settings["threads"]}
    options |= {"seed": derive_seed(seed, "test envs"), "replay": False}
    opponents = evaluation_opponents(settings)
    envs = stack.enter_context(borrow_envs(source, count, opponents=opponents, **options))
    if opponents is None and settings["eval_every"] is not None and is_constant_sum(envs):
        envs.close()
        envs = stack.enter_context(borrow_envs(source, count, opponents=RANDOM, **options))
    if asked is not None and (built := teams_of(envs).num_envs) != count:
        raise UsageError(f"eval_num_envs is {count}, but {built} envs were given; leave it out")
    return envs


def _takes_keywords(source: Any) -> bool:
    if callable(source):
        return bool(inspect.signature(source).parameters)
    return isinstance(source, str | EnvSpec | list | tuple)
