"""The settings `buffer`, `sampler` and `hindsight`: a buffer or a way of sampling of the run's own."""

import inspect
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.core.imports import Imported, import_path, is_path
from tianshou_like.data import CachedReplayBuffer, Hindsight, Sampler
from tianshou_like.data.buffer import sampler_of
from tianshou_like.data.hindsight import STRATEGIES, check_goals
from tianshou_like.data.layout import check_info_keys
from tianshou_like.envs import EnvPool
from tianshou_like.experiments.goal_env import goal_functions
from tianshou_like.learning import Policy

__all__ = ["SETTINGS", "drop_given_sampler", "own_buffer", "set_sampler", "settled_by_buffer"]

SETTINGS = ("buffer", "sampler", "hindsight", "hindsight_share")

# The buffer's options that are settings of `train`, with their names there.
_FLAT_NAMES = {
    "size": "buffer_size",
    "cache_size": "cache_size",
    "info_keys": "info_keys",
    "prioritized": "prioritized",
    "alpha": "priority_alpha",
}
_OTHER_OPTIONS = ("num_envs", "seed", "obs_dtype", "frame_stack", "store_obs_next", "columns")

# The samplers that runs have given to buffers. A later run on the same buffer does not inherit one.
_GIVEN: "weakref.WeakKeyDictionary[CachedReplayBuffer, weakref.ref[Sampler]]" = weakref.WeakKeyDictionary()


def settled_by_buffer(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a ready-made `buffer` among `given` decides. `given` may not say otherwise."""
    buffer = given.get("buffer")
    if not isinstance(buffer, CachedReplayBuffer):
        return {}
    settled = {name: getattr(buffer, option) for option, name in _FLAT_NAMES.items()}
    for name in settled.keys() & given.keys():
        asked = check_info_keys(given[name]) if name == "info_keys" else given[name]
        if given[name] is not None and asked != settled[name]:
            raise UsageError(
                f"{name}={given[name]!r} does not apply to a ready-made buffer, which has {settled[name]!r}; "
                "build it with that, or give its class"
            )
    return settled


def own_buffer(usual: CachedReplayBuffer, envs: EnvPool, settings: Mapping[str, Any]) -> CachedReplayBuffer:
    """The buffer that `settings` give, or else `usual`. A class gets the options and steps of `usual`."""
    given = settings["buffer"]
    if given is None:
        if sampler_of(usual) is not None:  # that of a warm start, from which a run takes only the steps
            usual.sampler = None
        return usual
    spaces = envs.observation_space, envs.action_space
    if isinstance(given, CachedReplayBuffer):
        if settings["warm_start"] is not None:
            raise UsageError("a ready-made buffer begins with the steps that it holds; leave warm_start out")
        drop_given_sampler(given)
        given.bind(*spaces, columns=usual.columns, seed=usual.seed)
        return given
    factory = _factory(given, "buffer", "a tl.CachedReplayBuffer")
    for option, name in _FLAT_NAMES.items():
        if option in factory.kwargs:
            raise UsageError(f"give the setting {name}, and not {option} among the buffer's kwargs")
    options = {name: getattr(usual, name) for name in (*_FLAT_NAMES, *_OTHER_OPTIONS)}
    buffer = _build(factory, CachedReplayBuffer, options)
    if len(usual):
        buffer.bind(*spaces)
        buffer.add(usual.transitions())
    return buffer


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
    sampler, options = settings["sampler"], _hindsight_options(settings)
    if sampler is None and options is None:
        return
    name = "sampler" if options is None else "hindsight"
    if policy.on_policy:
        raise UsageError(
            f"{name} does not apply to {type(policy).__name__}, which is on-policy and so samples nothing; "
            "DQN serves Discrete actions, and SAC a Box"
        )
    if options is not None:
        if sampler is not None:
            raise UsageError(
                "hindsight is a sampler, so give only one of the two; tl.Hindsight can be subclassed"
            )
        check_goals(policy.observation_space)
        sampler = Hindsight(*goal_functions(env, envs, settings, stack), **options)
    elif not isinstance(sampler, Sampler):
        sampler = _build(_factory(sampler, "sampler", "a tl.Sampler"), Sampler, {})
    if (own := sampler_of(buffer)) is sampler:
        return
    if own is not None:
        raise UsageError(f"the buffer already has a {type(own).__name__} as its sampler; leave {name} out")
    buffer.sampler = sampler
    _GIVEN[buffer] = weakref.ref(sampler)


def _hindsight_options(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The keywords of `Hindsight`, or None if it is off."""
    hindsight, share = settings["hindsight"], settings["hindsight_share"]
    if hindsight not in (None, False, True, *STRATEGIES):
        raise UsageError(
            f"hindsight must be True, False or one of {', '.join(STRATEGIES)}; got {hindsight!r}"
        )
    if not hindsight:
        if share is not None:
            raise UsageError("hindsight_share needs hindsight=True")
        return None
    options = {"strategy": hindsight} if isinstance(hindsight, str) else {}
    return options if share is None else options | {"share": share}


def drop_given_sampler(buffer: CachedReplayBuffer) -> None:
    """Take from `buffer` the sampler that an earlier run gave it."""
    given = _GIVEN.pop(buffer, None)
    if given is not None and given() is sampler_of(buffer):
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
