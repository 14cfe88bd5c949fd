"""The buffer or the dataset of a run, and its sampler, built from the run's flat settings."""

import inspect
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.core.imports import Imported, import_path, is_path
from tianshou_like.core.seeding import derive_seed
from tianshou_like.data import CachedReplayBuffer, Hindsight, Sampler, import_dataset, offline
from tianshou_like.data.hindsight import check_goals
from tianshou_like.data.layout import check_columns
from tianshou_like.envs import EnvPool, make_envs
from tianshou_like.envs.changes import Request
from tianshou_like.envs.faults import layers
from tianshou_like.envs.local import LocalPool
from tianshou_like.experiments.settings import BUFFER_NAMES
from tianshou_like.policy import Policy
from tianshou_like.training.settings import ROLLOUT

_SIZE = 10**6
_ADVICE = "give sampler=tl.Hindsight(compute_reward, compute_terminated) in place of hindsight"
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
    elif options["size"] is None:
        rollout = settings["step_per_collect"] or policy.defaults.step_per_collect or ROLLOUT
        options["size"] = check_count("step_per_collect", rollout) if policy.on_policy else _SIZE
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
        given.bind(**spaces, columns=options["columns"], seed=options["seed"])
        return given
    usual = (
        CachedReplayBuffer(**options) if warm_start is None else _warm_buffer(warm_start, options | spaces)
    )
    if given is None:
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
    return data.resized(**options | stored, sampler=None)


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
    view.bind(*spaces, columns=summed, info_keys=getattr(policy, "info_keys", None))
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
    if hindsight and sampler is not None:
        raise UsageError(
            "hindsight is a sampler, so give only one of the two; tl.Hindsight can be subclassed"
        )
    if hindsight:
        options: dict[str, Any] = {"strategy": hindsight} if isinstance(hindsight, str) else {}
        options |= {} if share is None else {"share": share}
        check_goals(policy.observation_space)
        sampler = Hindsight(*_goal_functions(env, envs, settings, stack), **options)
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
    if not isinstance(action_space, Box) or np.isfinite([action_space.low, action_space.high]).any():
        return Spaces(observation_space, action_space)
    lowest, highest = offline.action_range(dataset)
    radius = np.maximum(np.maximum(abs(lowest), abs(highest)), 1)
    action_space = Box(-radius, radius, action_space.shape, radius.dtype.type)
    warnings.warn(
        f"the dataset states no bounds for act, and there is no env, so the policy acts in {action_space}, "
        "which holds the data and [-1, 1]; give the env for its own bounds, if need be with eval_every=None",
        stacklevel=2,
    )
    return Spaces(observation_space, action_space)


def _goal_functions(
    env: Any, envs: EnvPool | None, settings: Mapping[str, Any], stack: ExitStack
) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
    """The first env's `compute_reward`, and its `compute_terminated` if it has one."""
    mirror = None
    if isinstance(envs, LocalPool):
        first = envs.env(0)
    elif isinstance(env, gym.vector.VectorEnv) and isinstance(env.unwrapped, gym.vector.SyncVectorEnv):
        first = env.unwrapped.envs[0]
    else:
        local = stack.enter_context(_build_one(env, settings))
        local.reset()
        first = local.env(0)
        mirror = None if envs is None else _Mirror(envs, local)
    if not first.has_wrapper_attr("compute_reward"):
        raise UsageError(
            f"hindsight needs the env's compute_reward(achieved_goal, desired_goal, info), which "
            f"{type(first.unwrapped).__name__} lacks; add it, or {_ADVICE}"
        )
    compute_reward = _method(first, "compute_reward", mirror)
    if not first.has_wrapper_attr("compute_terminated"):
        return compute_reward, None
    return compute_reward, _method(first, "compute_terminated", mirror)


def _method(env: gym.Env[Any, Any], name: str, mirror: "_Mirror | None") -> Callable[..., Any]:
    """The method of the outermost layer that has it. It is looked up at each call, as it may be replaced."""
    owner = next(layer for layer in layers(env) if hasattr(layer, name))

    def call(*args: Any) -> Any:
        if mirror is not None:
            mirror.catch_up()
        return getattr(owner, name)(*args)

    return call


def _build_one(env: Any, settings: Mapping[str, Any]) -> LocalPool:
    source = env[0] if isinstance(env, list | tuple) else env
    is_id = isinstance(source, str) and not source.startswith("envpool:")
    if not (is_id or callable(source) or isinstance(source, EnvSpec)):
        raise UsageError(
            f"hindsight needs an env to ask for rewards, and cannot build {env!r:.60}; {_ADVICE}"
        )
    options = {name: settings[name] for name in ("max_episode_steps", "env_kwargs", "wrappers")}
    pool = make_envs(source, seed=0, replay=True, **options)
    if not isinstance(pool, LocalPool):
        pool.close()
        raise UsageError(f"hindsight cannot ask an env of many agents for rewards; {_ADVICE}")
    return pool


class _Mirror:
    """Repeats on an env in this process what `call` and `set_attr` did to a worker's, as in a curriculum.

    Asking the worker itself would take a round trip for each batch, or even for each step in it.
    """

    def __init__(self, envs: EnvPool, local: EnvPool) -> None:
        self._envs = envs
        self._local = local
        self._done: list[Request] = []
        self._losses: set[str] = set()

    def catch_up(self) -> None:
        """Make the changes that have been made to the first env since the last call."""
        history = self._envs.histories[0]
        if not history.losses <= self._losses:
            lost = "; ".join(sorted(history.losses - self._losses))
            warnings.warn(
                f"the env that hindsight asks for rewards lacks these changes: {lost}", stacklevel=2
            )
            self._losses |= history.losses
        timeline = history.timeline(self._envs.episodes[0])
        if timeline and not (self._done and timeline[-1][1] is self._done[-1]):
            done = set(map(id, self._done))
            self._done = [request for _, request in timeline]
            self._local.repeat({0: [request for request in self._done if id(request) not in done]})
