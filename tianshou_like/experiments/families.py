"""Fitting a preset to the user's own code: a subclass's defaults, a simulator, and what a factory builds."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import takewhile
from typing import Any

from tianshou_like.core.errors import EnvError, UsageError
from tianshou_like.envs import EnvPool
from tianshou_like.envs.make import batching_obstacle, is_simulator
from tianshou_like.envs.simulators import count_envs
from tianshou_like.experiments.buffers import Spaces, open_dataset, spaces_of
from tianshou_like.experiments.presets import (
    FAST,
    ResolvedSettings,
    family_of,
    family_of_built,
    mujoco_name,
    resolve,
    spaces_of_env,
)
from tianshou_like.experiments.settings import check_given, defaults, unit_of
from tianshou_like.policy import ALGORITHMS, Policy
from tianshou_like.training.logs import ENV_STEPS, UPDATES
from tianshou_like.training.settings import ROLLOUT


def resolve_run(cls: type[Policy], env: object, given: Mapping[str, Any]) -> ResolvedSettings:
    """The settings of a new run. A subclass's own defaults win over the preset that it inherits."""
    if env is not None or unit_of(given) is UPDATES:
        spaces = cache(partial(_spaces, env, given))
        check_given(cls, given, unit_of(given), serves=partial(_serves, spaces, given))
    resolved = resolve(cls, env, given)
    resolved.settings.update(
        {name: value for name, value in _fitting(cls, env, resolved) if name not in given}
    )
    own = (_own_defaults(cls) & resolved.chosen) - given.keys()
    return dataclasses.replace(
        resolved,
        settings=resolved.settings | {name: defaults(cls)[name] for name in own},
        chosen=resolved.chosen - own,
        stretching=[name for name in resolved.stretching if name not in own],
    )


def _fitting(cls: type[Policy], env: Any, resolved: ResolvedSettings) -> Iterator[tuple[str, Any]]:
    """The settings that follow from how `env` is stepped."""
    settings = resolved.settings
    if resolved.unit is not ENV_STEPS:
        return
    if is_simulator(env):
        yield "eval_on_training", True
        if not cls.on_policy:
            yield "action_bound", 1.0
        elif isinstance(rollout := settings["step_per_collect"] or ROLLOUT, int):
            yield "step_per_collect", rollout + -rollout % (count_envs(env) or 1)  # whole steps of all envs
    elif resolved.asked == FAST and isinstance(env, str) and mujoco_name(env):
        yield "batched", not batching_obstacle(env, settings)


def resolve_for_built(
    cls: type[Policy], env: object, envs: EnvPool, given: Mapping[str, Any]
) -> ResolvedSettings | None:
    """The settings for the family that `envs` turn out to be of; None if `env` alone had told it."""
    if given.get("preset") not in (None, FAST) or family_of(env, given.get("env_kwargs")) != "classic":
        return None
    family, shape = family_of_built(envs, env), envs.observation_space.shape or ()
    fitting: dict[str, Any] = {}
    if family == "atari" and len(shape) >= 2:
        fitting["life_lost"] = False  # only our own preprocessing reports it
        if len(shape) == 4 or (len(shape) == 3 and min(shape) not in (1, 3)):  # stacked already
            fitting["frame_stack"] = 1
    elif family != "mujoco" or len(shape) != 1:  # such as a game's RAM, or a robot's camera
        return None
    resolved = resolve_run(cls, env, {**given, "preset": family})
    resolved.settings.update(
        {name: fitting[name] for name in fitting.keys() & resolved.chosen - given.keys()}
    )
    return dataclasses.replace(resolved, asked=given.get("preset") or family)


def _spaces(env: Any, given: Mapping[str, Any]) -> Spaces:
    return spaces_of(open_dataset(given["dataset"])) if env is None else spaces_of_env(env, given)


def _serves(spaces: Callable[[], Spaces], given: Mapping[str, Any], cls: type[Policy], name: str) -> bool:
    """Whether `cls` could train on the run's env or dataset with the given value of the setting `name`."""
    if cls.on_policy if unit_of(given) is UPDATES else cls.offline_only:
        return False
    try:
        cls(*spaces(), **{key: given[key] for key in given.keys() & {name, "recurrent"}})
    except (UsageError, EnvError):
        return False
    return True


def _own_defaults(cls: type[Policy]) -> set[str]:
    """The settings to which the user's classes, down to the built-in algorithm, give a default."""
    names: set[str] = set()
    for base in takewhile(lambda base: base not in (Policy, *ALGORITHMS.values()), cls.__mro__):
        names |= vars(base).keys()
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"], follow_wrapped=True).parameters
            names |= {name for name, one in parameters.items() if one.default is not one.empty}
    built_in: Any = next((base for base in cls.__mro__ if base in ALGORITHMS.values()), cls)
    return names | {
        name for name, value in vars(cls.defaults).items() if value != vars(built_in.defaults)[name]
    }
