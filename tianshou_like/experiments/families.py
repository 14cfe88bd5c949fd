"""Which family of presets an env belongs to: "mujoco", "atari" or "classic"."""

from collections.abc import Mapping
from typing import Any

import gymnasium

from tianshou_like.core.errors import EnvError, UsageError, require
from tianshou_like.envs import EnvPool
from tianshou_like.envs.atari import is_atari, wants_frames

# An attribute that the envs of each family have, under any wrappers, and that can cross from a worker.
_MARKS = {"mujoco": "init_qpos", "atari": "continuous_action_threshold"}


def family_of(env: object, env_kwargs: object = None) -> str:
    """The family that an id or a spec shows, before anything is built. A factory shows none."""
    is_envpool = isinstance(env, str) and env.startswith("envpool:")
    keywords = env_kwargs if isinstance(env_kwargs, Mapping) else {}
    if not is_envpool and _is_game(env, _id_of(env)) and wants_frames(keywords):
        return "atari"
    return "mujoco" if mujoco_name(env) else "classic"


def mujoco_name(env: object) -> str | None:
    """Such as "Hopper" for any version of one of Gymnasium's MuJoCo envs, and None for any other env."""
    name = _id_of(env)
    specs = (spec for spec in gymnasium.registry.values() if name in (spec.id, spec.name))
    return next((spec.name for spec in specs if ".mujoco." in str(spec.entry_point)), None)


def family_of_built(envs: EnvPool, env: object) -> str:
    """The family of the envs that were built from `env`, whatever wraps them."""
    if isinstance(env, str) and env.startswith("envpool:"):
        config = require("envpool", "envpool").make_spec(env.removeprefix("envpool:")).config
        return "atari" if hasattr(config, "episodic_life") else "classic"
    for family, attribute in _MARKS.items():
        try:
            envs.get_attr(attribute)
        except (AttributeError, EnvError, UsageError):
            continue
        return family
    return "classic"


def _id_of(env: object) -> Any:
    """The id in "envpool:id", "module:id" or an EnvSpec."""
    return env.rpartition(":")[2] if isinstance(env, str) else getattr(env, "id", None)


def _is_game(env: object, name: object) -> bool:
    """Whether `env` is an Atari id. ale-py registers those only once it is imported."""
    spec = gymnasium.registry.get(name) if isinstance(name, str) else None
    if spec is not None:
        return is_atari(spec)
    return isinstance(env, str) and (env.startswith(("ALE/", "ale_py:")) or "NoFrameskip-v" in env)
