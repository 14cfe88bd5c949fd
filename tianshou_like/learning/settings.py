"""What policies add to the declaration of settings: shared ones, networks, and the trainer's defaults."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import nn

from tianshou_like.core.errors import UsageError
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.settings import Setting, declared, is_same, keywords, setting


@dataclass(frozen=True, kw_only=True)
class TrainingDefaults:
    """What a Trainer does with a policy unless told otherwise. `Trainer` describes each field.

    `prioritized` and `priority_alpha` are for the buffer that `train` builds.
    """

    step_per_collect: int | None = None
    update_per_step: float | None = None
    batch_size: int | None = None
    repeat: int | None = None
    start_steps: int = 0
    prioritized: bool = dataclasses.field(default=False, repr=False)
    priority_alpha: float = dataclasses.field(default=0.6, repr=False)
    priority_beta: float | Schedule | None = dataclasses.field(default=None, repr=False)


class CommonSettings:
    """Declarations to use in a policy's class, as in `tau: float = CommonSettings.tau.changed(default=1.0)`.

    Attributes:
        hidden_sizes: With the widths that `tune` tries for an algorithm that learns from replay.
        normalize_obs: On by default, for an algorithm that learns values from replay.
        normalize_rewards: Likewise. It needs `add_reward_scale`.
        n_step: The rewards in a target.
        tau: The step of Polyak averaging.
        critic_lr: The critics' own learning rate.
        alpha: The temperature of a maximum-entropy algorithm.
        initial_alpha: Where a learned one starts.
        actor: A deterministic actor's module.
        critic: The module of a critic Q(s, a).
        twin: That of a second one.
        n_critics: The size of an ensemble of critics.
        further_critics: The module of the second critic in an ensemble, or a factory of all but the first.
        noise: The kind of noise of `noisy_action`.
        noise_std: Its size.
        noise_theta: Its decay.
        target_noise: The noise that smooths a target's action.
        target_noise_clip: Its limit.
    """

    hidden_sizes = setting(None, search=[[64, 64], [128, 128], [256, 256]])
    normalize_obs = setting(True, formerly=False)
    normalize_rewards = setting(
        True,
        "Let the networks learn values in units of a typical reward: the root mean square of those that are "
        "not 0. Predictions and the logs' `q` stay in the env's units.",
        fixed=True,
        must_match=True,
        formerly=False,
    )
    n_step = setting(1, "How many rewards a target sums before it bootstraps.", at_least=1, search=[1, 3, 5])
    tau = setting(0.005, "How far a target network moves towards its network each time.", above=0, at_most=1)
    critic_lr = setting(None, "The critics' learning rate; None for `lr`.", at_least=0)
    alpha = setting(
        "auto",
        'The temperature, which weighs entropy against reward; "auto" learns it.',
        at_least=0,
        choices=["auto"],
    )
    initial_alpha = setting(
        1.0, "Where a learned temperature starts, in the unit that the critics learn in.", above=0, fixed=True
    )
    actor = setting(
        None, "A module from observations to one unsquashed number an action dimension; None for an MLP."
    )
    critic = setting(None, "A module from observations and actions in [-1, 1] to one value; None for an MLP.")
    twin = setting(None, "Its separately built twin.")
    n_critics = setting(2, "How many critics there are.", at_least=1, at_most=1000, fixed=True)
    further_critics = setting(None, "Its separately built twin; with more critics, a factory of the rest.")
    noise = setting(
        "gaussian",
        '"gaussian", or "ou" for Ornstein-Uhlenbeck noise, which each env carries through its episode.',
        choices=("gaussian", "ou"),
        fixed=True,
    )
    noise_std = setting(
        0.1,
        'The standard deviation of the noise (for "ou", once settled), where the action range is [-1, 1].',
        at_least=0,
        search={"low": 0.05, "high": 0.5, "log": True},
    )
    noise_theta = setting(0.15, 'The share by which "ou" noise decays at each step.', above=0, at_most=1)
    target_noise = setting(0.2, "The standard deviation of the noise on the target's action.", at_least=0)
    target_noise_clip = setting(0.5, "The largest size of that noise.", at_least=0)


def is_network(one: Setting) -> bool:
    """Whether the setting takes a module or a factory of one, which the policy builds under the same name."""
    return nn.Module in one.kinds


def refuse_unused(policy: Any, names: Iterable[str], reason: str) -> None:
    """Raise if one of the settings `names` differs from its default. `reason` says why it does nothing."""
    current, known = policy.settings, declared(type(policy))
    for name in names:
        if not is_same(current[name], known[name].default):
            raise UsageError(f"{name} would do nothing, as {reason}; leave it out")


def wrong_actions(policy: Any, needed: str) -> UsageError:
    """The error for a `policy` that needs another kind of action space, with algorithms that do serve."""
    space, online, offline = policy.action_space, "PPO", "BC"
    if isinstance(space, Discrete):
        online, offline = "DQN or PPO", "CQL or BC"
    elif policy.actions.is_bounded:
        online, offline = "SAC or PPO", "IQL or BC"
    return UsageError(
        f"{type(policy).__name__.removesuffix('Policy')} needs {needed}, not {space}; "
        f"with an env use {online}, and with a dataset {offline}"
    )


def search_space(cls: type, total_steps: int) -> dict[str, Any]:
    """What `tune` tries for each setting of `cls` that declares it, and for its trainer."""
    known = keywords(cls)
    entries = {name: one.search for name, one in declared(cls).items() if one.search and name in known}
    entries = {name: entry(total_steps) if callable(entry) else entry for name, entry in entries.items()}
    return entries | dict(getattr(cls, "trainer_search", {}))


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Whether tensors on `device` can be float64. On Apple's MPS they cannot."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True
