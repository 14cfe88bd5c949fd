"""What `Policy` does for every subclass, so that no algorithm has to.

Three steps serve any algorithm: finishing its construction, stacking frames ahead of `act`, and following the
observations' statistics around `update`. Each runs once for a call, however many classes define the method
and call `super()`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from tianshou_like.core.acting import Action
from tianshou_like.core.errors import UsageError, unknown
from tianshou_like.core.other_names import refuse_other_names
from tianshou_like.core.settings import Setting, declared, document_settings, keywords, setting
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.learning.files import AnyPolicy
from tianshou_like.learning.networks import check_optimized
from tianshou_like.learning.observations import ObservationCodec
from tianshou_like.learning.settings import is_network
from tianshou_like.learning.transfer import frozen_actor, unfreeze_actor


def prepare_class(cls: Any) -> None:
    """Put the steps around the methods of a new policy class, and collect its settings."""
    inherited = {call for base in cls.__mro__[1:] for call in vars(base).get("_outermost", ())}
    steps: dict[str, Any] = {"__init__": _construct, "act": _act_on_stacks, "update": _update_and_observe}
    for name, step in steps.items():
        if getattr(cls, name) not in inherited:
            setattr(cls, name, _around(step, getattr(cls, name)))
    cls._outermost = {getattr(cls, name) for name in steps}
    _prepare_settings(cls)
    cls._declared, cls._keywords = declared(cls), keywords(cls)
    document_settings(cls)


def greedy_actions(policy: AnyPolicy, stacks: Tree, mask: Array | None = None) -> Array:
    """The greedy actions for observations as the buffer gives them: with `frame_stack`, stacked already."""
    return type(policy).act.__wrapped__(policy, stacks, mask=mask).act


@contextmanager
def standardized_by(policy: AnyPolicy, batches: Iterable[Tree]) -> Iterator[None]:
    """Fit the statistics of `normalize_obs`, if that is on, and keep updates from moving them in the block.

    Args:
        policy: The policy. If it has statistics already they stay, as its weights were learned under them.
        batches: All the raw observations, in batches.
    """
    if not policy.normalize_obs:
        yield
        return
    moments = policy.obs_moments
    if not moments.count:
        unfitted = moments.get_extra_state()
        try:
            for obs in batches:
                _observe(policy, obs)
        except BaseException:  # the statistics of a part would pass for those of the whole
            moments.set_extra_state(unfitted)
            raise
    moments.is_frozen = True
    try:
        yield
    finally:
        moments.is_frozen = False


def _construct(policy: AnyPolicy, init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Check and note the keywords, and finish the policy once its own constructor has returned."""
    cls, signature = type(policy), inspect.signature(init)
    for name in kwargs.keys() - cls._keywords.keys() - signature.parameters.keys():
        refuse_other_names(kwargs, cls._keywords)
        raise unknown(f"{cls.__name__} setting", name, cls._keywords)
    init(policy, *args, **kwargs)
    given = signature.bind(policy, *args, **kwargs).arguments | kwargs
    policy._arguments = {name: value for name, value in given.items() if name in cls._keywords}
    policy._builder.custom |= {
        name for name, value in policy._arguments.items() if isinstance(value, nn.Module)
    }
    check_optimized(policy, policy._optimized)
    if (
        policy.given_networks["encoder"] is not None or policy.share_encoder
    ) and not policy._builder.encoders:
        raise UsageError(f"{cls.__name__} builds no network with `network`, so it takes no encoder")
    _settle_integer_ids(policy)
    for part in filter(None, (policy._frames, policy._memory)):
        policy.state_columns = {**policy.state_columns, **part.columns}
    policy._is_built = True
    policy.eval().to(policy.device)
    policy.executor.reason(policy)  # under "fused", raises if the kernels cannot serve


def _settle_integer_ids(policy: AnyPolicy) -> None:
    """Whether integers are ids shows only once the networks are built."""
    if policy.integer_ids is None:
        has_embedding = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in policy.modules())
        policy.integer_ids = has_embedding and bool(policy.codec.integers)
    if policy.integer_ids:
        policy.codec = ObservationCodec(policy.observation_space, policy.frame_stack, ids=True)
        if hasattr(policy, "obs_moments"):
            del policy.obs_moments
            policy._add_obs_moments()


def _act_on_stacks(policy: AnyPolicy, act: Callable[..., Action], /, obs: Tree, **options: Any) -> Action:
    """With `frame_stack`, turn the caller's frames into stacks, and keep them in the state.

    After `add_memory`, the acting network's core then reads the observation.
    """
    if policy._memory:
        act = functools.partial(policy._memory.act, act)
    frames = policy._frames
    if frames is None:
        return act(policy, obs, **options)
    state = options.get("state")
    stacks, kept = frames.push(obs, state)
    own = {key: value for key, value in (state or {}).items() if key not in frames.columns}
    action = act(policy, stacks, **options | {"state": own or None})
    return action._replace(state={**(action.state or {}), **kept})


def _update_and_observe(
    policy: AnyPolicy, update: Callable[..., Any], /, batch: Batch, *args: Any, **options: Any
) -> Any:
    """Draw from the policy's own generators, and with `normalize_obs` let the statistics follow the batch."""
    attributes: Any = vars(policy)
    attributes["masked"] = "mask" in vars(batch)
    if policy.on_policy:
        attributes["_rollout_steps"] = len(batch)
    elif policy.normalize_obs:
        _observe(policy, batch.obs)
    try:
        is_frozen = policy._env_steps <= (policy.freeze_actor_steps or -1)
        if policy._was_frozen and not is_frozen:
            unfreeze_actor(policy)
        attributes["_was_frozen"] = is_frozen
        if policy.generators.are_in_use and not is_frozen:
            result = update(policy, batch, *args, **options)
        else:
            with (
                policy.generators.in_use(policy.device),
                frozen_actor(policy) if is_frozen else nullcontext(),
            ):
                result = update(policy, batch, *args, **options)
    finally:
        attributes["_rollout_steps"] = 0
        attributes["executor"].check_replays()
    if policy.normalize_obs and policy.on_policy:  # only now: the actions were drawn under the old statistics
        _observe(policy, batch.obs)
    return result


def _around(step: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(policy: AnyPolicy, /, *args: Any, **kwargs: Any) -> Any:
        if call in policy._outermost:
            return step(policy, method, *args, **kwargs)
        return method(policy, *args, **kwargs)

    return call


def _observe(policy: AnyPolicy, obs: Tree) -> None:
    """Let the statistics of `normalize_obs` take in a batch of raw observations."""
    if not policy.obs_moments.is_frozen:
        policy.obs_moments.update(policy.codec.rows(policy.features(obs)))


def _prepare_settings(cls: Any) -> None:
    """Fit the declarations of a new policy class to torch's modules."""
    for name, one in declared(cls).items():
        found = inspect.getattr_static(cls, name, one)
        if not (isinstance(found, Setting) or hasattr(type(found), "__get__")):
            setting(found).__set_name__(cls, name)  # `gamma = 0.9` in a class's body is another default
    for base in cls.__mro__:
        for name, one in list(vars(base).items()):
            if isinstance(one, Setting) and is_network(one):
                base.__settings__[name] = dataclasses.replace(one, fixed=True)
                delattr(base, name)  # or it would hide the module of that name
    if isinstance(backend := inspect.getattr_static(cls, "backend"), Setting):
        cls.backend = property(_backend_in_use, backend.__set__, doc=_backend_in_use.__doc__)


def _backend_in_use(policy: Any) -> str:
    """The backend in use: "fused" or "torch". `settings` has the one that was asked for."""
    return "torch" if policy.backend_reason else "fused"
