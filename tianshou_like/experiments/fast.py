"""The preset "fast", and the algorithm "auto" that goes with it."""

import copy
import functools
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box

from tianshou_like.core.errors import UsageError
from tianshou_like.envs import make_envs
from tianshou_like.experiments.families import family_of, mujoco_name

AUTO, FAST = "auto", "fast"


def is_auto(algorithm: object) -> bool:
    """Whether `algorithm` leaves the choice to us."""
    return isinstance(algorithm, str) and algorithm.strip().lower() == AUTO


def settle_auto(algorithm: Any, env: Any, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The algorithm and the settings of a run. For "auto", the preset is "fast" unless another is given."""
    if not is_auto(algorithm):
        return algorithm, dict(settings)
    if env is None or settings.get("dataset") is not None:
        raise UsageError(
            '"auto" chooses an algorithm to train on an env; for a dataset name one, such as iql'
        )
    preset = FAST if settings.get("preset") is None else settings["preset"]
    return _fastest_algorithm(env, settings), {**settings, "preset": preset}


def fast_settings(algorithm: str | None, env: object, family: str) -> dict[str, Any]:
    """What the preset "fast" changes in the preset of the env's family."""
    tables = [_tables().get(name, {}).get(algorithm, {}) for name in (family, mujoco_name(env) or family)]
    return copy.deepcopy(tables[0] | tables[1])


def _fastest_algorithm(env: Any, settings: Mapping[str, Any]) -> str:
    family = family_of(env, settings.get("env_kwargs"))
    if family == "mujoco":
        by_algorithm = _tables().get(mujoco_name(env) or family, _tables()[family])
        return str(next(iter(by_algorithm)))
    if family == "atari" or settings.get("recurrent"):
        return "ppo"
    # On small control tasks SAC learns with its usual settings, where PPO needs tuning.
    actions = _action_space(env, settings)
    return "sac" if isinstance(actions, Box) and actions.is_bounded() else "ppo"


def _action_space(env: Any, settings: Mapping[str, Any]) -> Space[Any]:
    if hasattr(env, "action_space") and not callable(env):  # vector envs that exist already
        return getattr(env, "single_action_space", env.action_space)
    names = ("env_kwargs", "wrappers", "workers", "start_method")
    options = {name: settings[name] for name in names if settings.get(name)}
    with make_envs(env[:1] if isinstance(env, list | tuple) else env, **options) as envs:
        return envs.action_space


@functools.cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
