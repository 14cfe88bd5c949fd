"""Starting a policy from the weights of another: of its own algorithm, of a parent class, or any actor."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tianshou_like.core.errors import UsageError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.imports import is_path
from tianshou_like.core.settings import CUSTOM, declared, with_former_values
from tianshou_like.core.spaces import space_from_json
from tianshou_like.learning.actions import action_codec

CRITIC_WARM_UP = 5000
"""The env steps in which a fresh critic learns beside an actor that was taken over, and stays as it is."""
_LOG_STD = math.log(0.2)  # of such an actor, where it had none
_TARGET_KL = 0.01  # PPO's limit for such an actor, which may be far more sensitive than one that it trained
_LAYOUT = (
    *("hidden_sizes", "critic_hidden_sizes", "recurrent", "recurrent_size"),
    *("dueling", "noisy", "n_critics", "n_quantiles", "embedding_size"),
)
# How each algorithm's actor gives an action in a Box: as tanh of its outputs, of their first half, or as is.
_OUTPUTS = {
    **dict.fromkeys(("BCPolicy", "DDPGPolicy", "IQLPolicy", "TD3BCPolicy", "TD3Policy"), "tanh"),
    **dict.fromkeys(("CQLPolicy", "DiscreteSACPolicy", "SACPolicy", "TQCPolicy"), "gaussian"),
    **dict.fromkeys(("A2CPolicy", "PPOPolicy", "TRPOPolicy"), "linear"),
}
_OF_THE_ACTOR = ("body.cnn.", "body.encoder.", "body.actor_core.", "actor.")
_FROZEN = (*_OF_THE_ACTOR, "log_std", "log_alpha")


def class_name(saved: State) -> str:
    """The name of the class in a policy file, without its module."""
    return saved["class"].rpartition(".")[2]


def is_same_algorithm(cls: type, saved: State) -> bool:
    """Whether `cls` is the class in a policy file, or extends it."""
    return class_name(saved) in [base.__name__ for base in cls.__mro__]


def starting_settings(cls: type, saved: State) -> dict[str, Any]:
    """The settings with which a `cls` has networks that fit those in a policy file. Code is left out."""
    known = declared(cls)
    fitting = {
        name: value
        for name, value in with_former_values(cls, saved["settings"]).items()
        if name in known and (known[name].must_match or name in _LAYOUT)
        if value != CUSTOM and not is_path(value)
    }
    if is_same_algorithm(cls, saved):
        return fitting
    fitting.pop("share_encoder", None)
    if not any(name.startswith(("critic_target.", "critic1_target.")) for name in saved["state"]["weights"]):
        fitting.pop("normalize_rewards", None)  # no values come along whose unit would have to stay
    is_squashed = _saved_outputs(saved) not in ("linear", "logits")
    further = {"squash_mean": is_squashed, "target_kl": _TARGET_KL}
    return fitting | {name: value for name, value in further.items() if name in known}


def with_new_parts(policy: Any, saved: State, ours: State) -> State:
    """The saved weights; and for a subclass of the saved class, its own for the parts that it adds."""
    theirs = saved["state"]["weights"]
    if class_name(saved) == type(policy).__name__:
        return theirs
    parts = {name.partition(".")[0] for name in theirs}
    return {name: array for name, array in ours.items() if name.partition(".")[0] not in parts} | theirs


def take_actor(policy: Any, saved: State) -> None:
    """Give `policy` the actor and the normaliser of another algorithm's file, and its critics if they fit."""
    state, theirs = policy.get_state(), saved["state"]["weights"]
    ours = state["weights"]
    names, arrays = _actor_weights(ours), [theirs[name] for name in _actor_weights(theirs)]
    source = _saved_outputs(saved)
    target = next(filter(None, (_OUTPUTS.get(base.__name__) for base in type(policy).__mro__)), None)
    if not (source and target and names and arrays):
        raise UsageError(
            f"the saved policy is a {class_name(saved)}, whose actor {type(policy).__name__} cannot take over"
        )
    core = saved["settings"].get("recurrent")
    if core and policy.on_policy != (_OUTPUTS[class_name(saved)] == "linear"):
        raise UsageError(
            "the recurrent actors of PPO and A2C have other layers than those of the algorithms that learn "
            f"from replay, so the saved one cannot be taken over; go on with {class_name(saved)}"
        )
    if source != "logits":
        target = "tanh" if policy.settings.get("squash_mean") else target
        arrays[-2:] = _converted_head(policy, source, target, *arrays[-2:])
    if [ours[name].shape for name in names] != [array.shape for array in arrays]:
        raise UsageError(
            f"the saved actor does not fit this one; give both the same layers, such as "
            f"hidden_sizes={saved['settings']['hidden_sizes']} and recurrent={core!r}"
        )
    taken = dict(zip(names, arrays))
    taken |= {name.replace("actor.", "actor_target.", 1): array for name, array in taken.items()}
    critics = [name for name in ours if name.startswith("critic")]
    critics += [name for name in ours | theirs if name.startswith("reward_scale")]  # their values' unit
    do_critics_fit = all(
        name in ours and name in theirs and theirs[name].shape == ours[name].shape for name in critics
    )
    taken |= {name: theirs[name] for name in critics if do_critics_fit}
    if "log_std" in ours:
        taken["log_std"] = theirs.get("log_std", np.full_like(ours["log_std"], _LOG_STD))
    if (moments := theirs.get("obs_moments._extra_state")) is not None:
        # An endless count keeps them as they are, since moving them would change how the actor acts.
        taken["obs_moments._extra_state"] = np.concatenate([[math.inf], moments[1:]])
    state["weights"] = {name: taken.get(name, array) for name, array in ours.items()}
    policy.set_state(state)
    if policy.freeze_actor_steps is None and not do_critics_fit:
        policy.freeze_actor_steps = CRITIC_WARM_UP


@contextmanager
def frozen_actor(policy: Any) -> Iterator[None]:
    """Within the block, only the critics of `policy` learn."""
    frozen = [
        parameter
        for name, parameter in policy.named_parameters(remove_duplicate=False)
        if parameter.requires_grad and name.startswith(_FROZEN)
    ]

    def set_trainable(wanted: bool) -> None:
        for parameter in frozen:
            parameter.requires_grad_(wanted)
        policy.executor.note_edit()

    set_trainable(False)
    try:
        yield
    finally:
        set_trainable(True)


def unfreeze_actor(policy: Any) -> None:
    """Restart the actor's optimisers, as one that it shares with the critic has counted steps without it.

    Adam would no longer correct the actor's empty moments, and would take steps up to 6 times too long.
    """
    for optimizer in policy.optimizers.values():
        if any(name.startswith(_FROZEN) for name in optimizer.parameters):
            optimizer.restart()


def _saved_outputs(saved: State) -> str | None:
    """As in `_OUTPUTS`, or "logits" for choices."""
    kind = _OUTPUTS.get(class_name(saved))
    if kind is None or (box := action_codec(space_from_json(saved["action_space"])).box) is None:
        return kind and "logits"
    if not box.is_bounded:
        return "linear"
    return "tanh" if saved["settings"].get("squash_mean") else kind


def _actor_weights(weights: State) -> list[str]:
    """The names of the actor's weights, from its first layer to its last."""
    return [name for prefix in _OF_THE_ACTOR for name in weights if name.startswith(prefix)]


def _converted_head(policy: Any, source: str, target: str, weight: Any, bias: Any) -> list[Any]:
    """The last layer of an actor with `source` outputs, as that of one with `target` outputs."""
    if source == target or (source == "linear" and not policy.actions.box.is_bounded):
        return [weight, bias]
    if source == "linear":
        raise UsageError(
            f"the saved actor's actions are not squashed, as those of {type(policy).__name__} are"
        )
    if target == "linear":
        raise UsageError("the saved actor's actions go through tanh; build this policy with squash_mean=True")
    if source == "gaussian":
        return [weight[: len(bias) // 2], bias[: len(bias) // 2]]
    return [
        np.concatenate([weight, np.zeros_like(weight)]),
        np.concatenate([bias, np.full_like(bias, _LOG_STD)]),
    ]
