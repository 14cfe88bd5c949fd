"""The flat settings of `train`: the run's own, and those that it hands to each part."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tianshou_like.core.catalog import VARIANTS
from tianshou_like.core.errors import UsageError, check_choice, unknown
from tianshou_like.core.imports import import_path, is_path
from tianshou_like.core.other_names import refuse_other_names
from tianshou_like.core.settings import Setting, declared, setting
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.data.hindsight import STRATEGIES
from tianshou_like.envs import EnvPool
from tianshou_like.learning.settings import keywords
from tianshou_like.policy import ALGORITHMS, Policy
from tianshou_like.training import Trainer
from tianshou_like.training.logs import ENV_STEPS, UPDATES, Unit
from tianshou_like.training.settings import OF_COLLECTING


def _fixed(default: Any, meaning: str, **options: Any) -> Any:
    """A setting that `resume` cannot change."""
    return setting(default, meaning, fixed=True, **options)


def _check_type(name: str, expected: str, kinds: Any, value: Any) -> Any:
    if not isinstance(value, kinds | None):
        raise UsageError(f"{name} must be {expected}, got {value!r:.80}")
    return value


def _check_hindsight(value: Any) -> Any:
    if value not in (None, False, True, *STRATEGIES):
        raise UsageError(f"hindsight must be True, False or one of {', '.join(STRATEGIES)}; got {value!r}")
    return value


_STEPS = "a buffer or the path of a dataset", CachedReplayBuffer | str | os.PathLike


class RunSettings:
    """The settings of `train` that belong to no one part."""

    total_steps: int = setting(100_000, "The env steps to train for.", at_least=1)
    total_updates: int | None = setting(None, "On a dataset, the updates to train for.", at_least=1)
    preset: str | None = _fixed(
        None,
        'The family of settings to start from; "fast" saves time instead of env steps. None follows the env.',
        choices=("atari", "batched", "classic", "fast", "mujoco", "plain"),
    )
    init_from: Any = _fixed(
        None,
        "A saved policy or a run to fine-tune.",
        validate=partial(_check_type, "init_from", "the path of a policy file or a run", str | os.PathLike),
    )
    # It may move, as the checkpoint tells whether it holds the same steps.
    dataset: Any = setting(
        None, "Steps to learn from offline.", validate=partial(_check_type, "dataset", *_STEPS)
    )
    warm_start: Any = _fixed(
        None, "Steps to begin with.", validate=partial(_check_type, "warm_start", *_STEPS)
    )
    asynchronous: bool = _fixed(False, "Collect with an `AsyncCollector`.")
    test_env: Any = setting(None, "What to evaluate on, if not `env`.")
    test_env_kwargs: Any = setting(
        None,
        "All the keywords of the evaluation envs.",
        validate=partial(_check_type, "test_env_kwargs", "a dict", Mapping),
    )
    test_opponents: Any = setting(
        None,
        'The `opponents` of the evaluation envs; {} for none. None means those of training, or else "random" '
        "in a zero-sum game.",
        formerly={},
    )
    eval_num_envs: int | None = setting(
        None, "The envs that evaluate, spread over `workers`.", at_least=1, affects="measuring"
    )
    buffer_size: int | None = _fixed(None, "None means one rollout, or off-policy a million.", at_least=1)
    life_lost: bool = _fixed(False, 'Stop bootstrapping where `info["life_lost"]` is set.')
    buffer: Any = _fixed(None, "Your own buffer: an instance, a class or an import path.")
    sampler: Any = _fixed(None, "Your own sampler, likewise.")
    hindsight: Any = _fixed(None, "Replay steps with goals that were achieved.", validate=_check_hindsight)
    hindsight_share: float | None = _fixed(
        None, "The share of a batch with such goals.", at_least=0, at_most=1
    )


BUFFER_NAMES = {
    "buffer_size": "size",
    "cache_size": "cache_size",
    "info_keys": "info_keys",
    "prioritized": "prioritized",
    "priority_alpha": "alpha",
}
"""The buffer's settings that `train` takes, with their names in the buffer."""

POOL_NAMES = tuple(name for name in declared(EnvPool) if name != "seed")

ONLINE_ONLY = (
    *("total_steps", "num_envs", "replay", "asynchronous", "warm_start", "past_every", "past_copies"),
    *("buffer", "buffer_size", "cache_size", "info_keys", "life_lost", *OF_COLLECTING),
)
"""The settings that say how steps are collected and stored, which a run on a dataset does not have."""

RUN_SETTINGS: dict[str, Setting] = {
    **declared(RunSettings),
    **{
        name: dataclasses.replace(declared(CachedReplayBuffer)[own], name=name, fixed=True)
        for name, own in BUFFER_NAMES.items()
        if name not in declared(RunSettings)
    },
    **{name: declared(EnvPool)[name] for name in POOL_NAMES},
    **declared(Trainer),
}
"""Every setting of `train` that is not the policy's."""


def policy_class(algorithm: Any) -> type[Policy]:
    """The class for a name in any case, such as "sac" or "SAC", for an import path, or the class itself."""
    if is_path(algorithm):
        imported = import_path(algorithm, "a subclass of tl.Policy")
        if not (isinstance(imported.target, type) and issubclass(imported.target, Policy)):
            raise UsageError(
                f"{imported.path!r} should be a subclass of tl.Policy, but it is {imported.target!r:.60}"
            )
        return imported.target
    if isinstance(algorithm, type) and issubclass(algorithm, Policy):
        return algorithm
    name = algorithm.lower() if isinstance(algorithm, str) else algorithm
    if isinstance(name, str) and name in VARIANTS:
        base, settings = VARIANTS[name]
        raise UsageError(f"{name} is the algorithm {base} with these settings: {settings}")
    return ALGORITHMS[check_choice("algorithm", name, ALGORITHMS)]


def algorithm_label(cls: type[Policy]) -> str:
    """The name under which runs of `cls` are reported: "sac" for SACPolicy, "tqc" for a user's TQC."""
    registered = (name for name, known in ALGORITHMS.items() if known is cls)
    return next(registered, cls.__name__.removesuffix("Policy").lower() or "policy")


def policy_defaults(cls: type[Policy]) -> dict[str, Any]:
    """The settings that go to the policy. The seed is the run's."""
    return {name: parameter.default for name, parameter in keywords(cls).items() if name != "seed"}


def defaults(cls: type[Policy]) -> dict[str, Any]:
    """Every setting of a run of `cls`, with its default."""
    own = policy_defaults(cls)
    for name in sorted(own.keys() & RUN_SETTINGS.keys()):
        raise UsageError(f"{cls.__name__} has a setting {name!r}, which is also one of train; rename it")
    shared = {name: one.default for name, one in RUN_SETTINGS.items()}
    # None leaves these to the parts: only a buffer with priorities has a priority_beta.
    return shared | vars(cls.defaults) | {"priority_beta": None, "info_keys": None} | own


def former_defaults(cls: type[Policy]) -> dict[str, Any]:
    """The value of each setting in a run that is older than the setting."""
    former = {name: one.formerly for name, one in declarations(cls).items() if one.formerly is not ...}
    return defaults(cls) | former


def declarations(*classes: type[Policy]) -> dict[str, Setting]:
    """The declared settings of runs of these algorithms."""
    return {name: one for cls in classes for name, one in declared(cls).items()} | RUN_SETTINGS


def unit_of(settings: Mapping[str, Any]) -> Unit:
    """What the clock of a run with these settings counts."""
    return ENV_STEPS if settings.get("dataset") is None else UPDATES


def applicable(settings: Mapping[str, Any], unit: Unit) -> dict[str, Any]:
    """`settings`, but for a run on a dataset without those of collecting."""
    return {name: value for name, value in settings.items() if unit is ENV_STEPS or name not in ONLINE_ONLY}


def check_given(
    cls: type[Policy],
    given: Mapping[str, Any],
    unit: Unit,
    serves: Callable[[type[Policy], str], bool] | None = None,
) -> None:
    """Refuse a name that is no setting of a run of `cls`, or none of a run that counts `unit`.

    The error names the algorithms that have such a setting, as far as `serves(class, name)` holds.
    """
    valid = defaults(cls)
    refuse_other_names(given, valid)
    for name, value in given.items():
        if name not in valid:
            others = [other for other, known in ALGORITHMS.items() if name in policy_defaults(known)]
            if others and serves and not (others := [one for one in others if serves(ALGORITHMS[one], name)]):
                raise UsageError(
                    f"{name!r} is not a setting of {cls.__name__}, and no algorithm takes this value of it "
                    "on this env; leave it out"
                )
            if others:
                raise UsageError(f"{name!r} is a setting of {', '.join(others)}, not of {cls.__name__}")
            raise unknown("setting", name, valid)
        if value is None:
            continue
        if unit is ENV_STEPS and name in ("dataset", "total_updates"):
            raise UsageError(f"{name} is for a run that begins with a dataset; this one counts total_steps")
        if unit is UPDATES and name == "total_steps":
            raise UsageError("a run on a dataset takes no env steps; give total_updates, not total_steps")
        if unit is UPDATES and name in ONLINE_ONLY:
            raise UsageError(f"{name} does not apply to a run on a dataset, which collects nothing")


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with the values checked that no part checks under the same name."""
    names = [name for name in (*declared(RunSettings), "priority_alpha") if name in settings]
    return dict(settings) | {name: RUN_SETTINGS[name].check(settings[name]) for name in names}


def evaluation_kwargs(env: Any, settings: Mapping[str, Any]) -> Any:
    """The keywords of the env that evaluates: its own, or else those of `env` if it is built from that."""
    if settings.get("test_env_kwargs") is not None:
        return settings["test_env_kwargs"]
    return settings.get("env_kwargs") if settings.get("test_env") in (None, env) else None
