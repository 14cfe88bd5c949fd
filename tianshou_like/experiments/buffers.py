"""The buffer or the dataset of a run, and its sampler, built from the run's flat settings."""

import inspect
import math
import warnings
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from tianshou_like.collect.on_device import check_can_collect
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.core.imports import Imported, import_path, is_path
from tianshou_like.core.seeding import derive_seed
from tianshou_like.data import CachedReplayBuffer, Hindsight, Sampler, import_dataset, offline
from tianshou_like.data.hindsight import check_goals
from tianshou_like.data.layout import check_columns, check_info_keys
from tianshou_like.data.windows import NO_WINDOWS
from tianshou_like.envs import EnvPool
from tianshou_like.envs.vector import VectorAdapter
from tianshou_like.experiments.goals import goal_functions
from tianshou_like.experiments.settings import BUFFER_NAMES
from tianshou_like.nets.gpu import check_device, is_remote
from tianshou_like.policy import Policy
from tianshou_like.training.settings import ROLLOUT

_SIZE = 10**6
# The samplers that runs have given to buffers. A later run on the same buffer does not inherit one.
_GIVEN: "weakref.WeakKeyDictionary[CachedReplayBuffer, weakref.ref[Sampler]]" = weakref.WeakKeyDictionary()


def make_buffer(policy: Policy, envs: EnvPool, seed: int, settings: Mapping[str, Any]) -> CachedReplayBuffer:
    """The buffer that a run collects into, with the steps of any warm start."""
    options = {option: settings[name] for name, option in BUFFER_NAMES.items()}
    source = settings["warm_start"]
    if source is not None and policy.on_policy:
        raise UsageError(f"{type(policy).__name__} is on-policy, so it cannot learn from a warm_start buffer")
    warm_start = source if isinstance(source, CachedReplayBuffer | None) else import_dataset(source)
    if options["size"] is None and warm_start is not None:
        options["size"] = max(_SIZE, len(warm_start) + min(settings["total_steps"], _SIZE))
    elif policy.on_policy:  # the caches hold a rollout, so that most steps are written only once
        rollout = settings["step_per_collect"] or policy.defaults.step_per_collect or ROLLOUT
        rollout = check_count("step_per_collect", rollout)
        sizes = {"size": rollout, "cache_size": math.ceil(rollout / envs.num_envs)}
        options |= {name: value for name, value in sizes.items() if options[name] is None}
    elif options["size"] is None:
        options["size"] = _SIZE
    if options["info_keys"] is not None:  # they replace a warm start's, and the policy's must stay
        options["info_keys"] = {**policy.info_keys, **check_info_keys(options["info_keys"])}
    options |= {
        "num_envs": envs.num_envs,
        "seed": derive_seed(seed, "buffer"),
        "obs_dtype": "float32",
        "frame_stack": policy.frame_stack,
        "store_obs_next": not policy.codec.images,
        "columns": {"life_lost": Column((), "bool")} if settings["life_lost"] else {},
    }
    spaces = {"observation_space": envs.observation_space, "action_space": envs.action_space}
    given = settings["buffer"]
    if isinstance(given, CachedReplayBuffer):
        if warm_start is not None:
            raise UsageError("a ready-made buffer begins with the steps that it holds; leave warm_start out")
        _drop_earlier_sampler(given)
        given.bind(
            envs.observation_space, envs.action_space, columns=options["columns"], seed=options["seed"]
        )
        return given
    usual = (
        CachedReplayBuffer(**options) if warm_start is None else _warm_buffer(warm_start, options | spaces)
    )
    if given is None:
        _join_simulator(usual, policy, envs, settings)
        return usual
    factory = _factory(given, "buffer", "a tl.CachedReplayBuffer")
    for name, option in BUFFER_NAMES.items():
        if option in factory.kwargs:
            raise UsageError(f"give the setting {name}, and not {option} among the buffer's kwargs")
    buffer = _build(factory, CachedReplayBuffer, {option: getattr(usual, option) for option in options})
    if len(usual):
        buffer.bind(**spaces)
        buffer.add(usual.transitions())
    return buffer


def _join_simulator(
    buffer: CachedReplayBuffer, policy: Policy, envs: EnvPool, settings: Mapping[str, Any]
) -> None:
    """Put `buffer` on the GPU that the policy and a simulator share, unless something needs the host."""
    if not (is_remote(policy.device) and isinstance(envs, VectorAdapter) and envs.device is not None):
        return
    samples_windows = policy.recurrent and not policy.on_policy
    needs_info = policy.info_keys or buffer.info_keys or "life_lost" in buffer.columns or settings["log_info"]
    may_have_masks = not isinstance(envs.action_space, Box)
    if samples_windows or needs_info or may_have_masks or settings["hindsight"] or settings["sampler"]:
        return
    with suppress(UsageError):  # such as for images, frame stacks or too little memory
        check_can_collect(policy, envs, policy.device, is_async=settings["asynchronous"])
        if check_device(envs.device) == policy.device:
            buffer.bind(envs.observation_space, envs.action_space, columns=policy.extra_columns)
            buffer.device = policy.device


def _warm_buffer(data: CachedReplayBuffer, options: dict[str, Any]) -> CachedReplayBuffer:
    """A buffer with these options that holds the steps of `data`, with their extras."""
    if len(data) > options["size"]:
        warnings.warn(
            f"buffer_size={options['size']:,} keeps only the newest of the {len(data):,} steps in warm_start",
            stacklevel=2,
        )
    stored = {"columns": data.columns | options["columns"]}
    if options["info_keys"] is None:
        stored["info_keys"] = data.info_keys
    return data.resized(**options | stored, sampler=None, device=None)


def open_dataset(source: Any) -> CachedReplayBuffer:
    """The buffer that the setting `dataset` stands for."""
    dataset = source if isinstance(source, CachedReplayBuffer) else import_dataset(source, compact=True)
    if not len(dataset):
        raise UsageError("the dataset holds no steps")
    _drop_earlier_sampler(dataset)
    return dataset


def view_for(
    policy: Policy, dataset: CachedReplayBuffer, seed: int, settings: Mapping[str, Any]
) -> CachedReplayBuffer:
    """What an offline run samples from. `dataset` does not change, and is copied only to stack its frames."""
    if dataset.frame_stack == 1 < policy.frame_stack:
        dataset = offline.stacked(dataset, policy.frame_stack)
    priorities = {"prioritized": settings["prioritized"], "alpha": settings["priority_alpha"]}
    view = offline.view_of(dataset, seed=derive_seed(seed, "buffer"), **priorities)
    spaces = policy.observation_space, policy.action_space
    offline.fit_to_spaces(view, *spaces)
    summed = {name: column for name, column in check_columns(policy.extra_columns).items() if column.summed}
    view.bind(*spaces, columns=summed, info_keys=policy.info_keys)
    return view


def set_sampler(
    buffer: CachedReplayBuffer,
    policy: Policy,
    env: Any,
    envs: EnvPool | None,
    settings: Mapping[str, Any],
    stack: ExitStack,
) -> None:
    """Give `buffer` the sampler that `settings` ask for, if any.

    Args:
        buffer: The run's buffer or dataset.
        policy: The run's policy.
        env: As for `make_envs`, or None.
        envs: The pool that the run steps, if there is one.
        settings: Every setting of `train`.
        stack: Closes any env that is built for `hindsight`.
    """
    sampler, hindsight, share = settings["sampler"], settings["hindsight"], settings["hindsight_share"]
    if share is not None and not hindsight:
        raise UsageError("hindsight_share needs hindsight=True")
    if sampler is None and not hindsight:
        return
    name = "hindsight" if hindsight else "sampler"
    if policy.on_policy:
        raise UsageError(
            f"{name} does not apply to {type(policy).__name__}, which is on-policy and so samples nothing; "
            "DQN serves Discrete actions, and SAC a Box"
        )
    if policy._memory:
        raise UsageError(NO_WINDOWS)
    if hindsight and sampler is not None:
        raise UsageError(
            "hindsight is a sampler, so give only one of the two; tl.Hindsight can be subclassed"
        )
    if hindsight:
        options: dict[str, Any] = {"strategy": hindsight} if isinstance(hindsight, str) else {}
        options |= {} if share is None else {"share": share}
        check_goals(policy.observation_space)
        sampler = Hindsight(*goal_functions(env, envs, settings, stack), **options)
    elif not isinstance(sampler, Sampler):
        sampler = _build(_factory(sampler, "sampler", "a tl.Sampler"), Sampler, {})
    if (own := buffer.sampler) is sampler:
        return
    if own is not None:
        raise UsageError(f"the buffer already has a {type(own).__name__} as its sampler; leave {name} out")
    buffer.sampler = sampler
    _GIVEN[buffer] = weakref.ref(sampler)


def _drop_earlier_sampler(buffer: CachedReplayBuffer) -> None:
    """Take from `buffer` the sampler that an earlier run gave it."""
    given = _GIVEN.pop(buffer, None)
    if given is not None and given() is buffer.sampler:
        buffer.sampler = None


def _factory(given: Any, name: str, expected: str) -> Imported:
    if is_path(given):
        return import_path(given, f"a {name}")
    if not callable(given):
        raise UsageError(f"{name} must be {expected}, a subclass, or its import path; got {given!r:.80}")
    return Imported(getattr(given, "__name__", repr(given)), given, {})


def _build(factory: Imported, kind: type, options: dict[str, Any]) -> Any:
    """An instance of `kind`, from `options` and the kwargs that came with the path."""
    options = options | factory.kwargs
    expected = f"{factory.path!r} should build a tl.{kind.__name__}"
    try:
        inspect.signature(factory.target).bind(**options)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{expected}, but cannot be called with the keywords {list(options)}: {error}"
        ) from None
    built = factory.target(**options)
    if not isinstance(built, kind):
        raise UsageError(f"{expected}, but gave {built!r:.60}")
    return built


class Spaces(NamedTuple):
    """What a policy is built for, where there are no envs."""

    observation_space: Space[Any]
    action_space: Space[Any]


def spaces_of(dataset: CachedReplayBuffer) -> Spaces:
    """The dataset's own spaces. Actions that have no bounds get some, with a warning."""
    observation_space, action_space = dataset.observation_space, dataset.action_space
    assert observation_space is not None
    assert action_space is not None
    return Spaces(observation_space, _with_bounds(dataset, action_space, "act"))


def _with_bounds(dataset: CachedReplayBuffer, space: Space[Any], name: str) -> Space[Any]:
    if isinstance(space, Dict):
        return Dict([(key, _with_bounds(dataset, part, f"{name}[{key!r}]")) for key, part in space.items()])
    if isinstance(space, Tuple):
        return Tuple(_with_bounds(dataset, part, f"{name}[{i}]") for i, part in enumerate(space))
    if not isinstance(space, Box) or np.isfinite([space.low, space.high]).any():
        return space
    lowest, highest = offline.action_range(dataset, name)
    radius = np.maximum(np.maximum(abs(lowest), abs(highest)), 1)
    space = Box(-radius, radius, space.shape, radius.dtype.type)
    warnings.warn(
        f"the dataset states no bounds for {name}, and there is no env, so the policy acts in {space}, "
        "which holds the data and [-1, 1]; give the env for its own bounds, if need be with eval_every=None",
        stacklevel=2,
    )
    return space
