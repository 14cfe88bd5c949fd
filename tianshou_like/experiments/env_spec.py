"""A run's env as a Gymnasium spec, from which other libraries can build it."""

import dataclasses
from typing import Any

from gymnasium.envs.registration import EnvSpec, WrapperSpec

from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike
from tianshou_like.core.imports import import_path
from tianshou_like.core.settings import CUSTOM
from tianshou_like.envs.atari import is_game
from tianshou_like.envs.make import resolve
from tianshou_like.envs.pool import NO_LIMIT
from tianshou_like.experiments.plugins import announce_imports
from tianshou_like.experiments.recipe import read_recipe
from tianshou_like.training.callbacks import as_list
from tianshou_like.training.rundir import RunDir


def env_spec_of(run: PathLike) -> EnvSpec | None:
    """The env that a run trained on, with its arguments, time limit and wrappers.

    It is None unless `train` was given one Gymnasium id, and for Atari games, which get our preprocessing.
    """
    folder = RunDir(run)
    recipe = read_recipe(folder) if folder.settings.exists() else None
    if recipe is None or not isinstance(recipe.env, str) or recipe.env.startswith((CUSTOM, "envpool:")):
        return None
    announce_imports([recipe.env])
    spec = resolve(recipe.env)
    if not isinstance(spec, EnvSpec) or is_game(spec):
        return None
    env_kwargs, wrappers, limit = map(recipe.settings.get, ("env_kwargs", "wrappers", "max_episode_steps"))
    if CUSTOM in (env_kwargs, wrappers):
        raise UsageError("the run was given env_kwargs or wrappers that no file can hold")
    wrappers = as_list(wrappers)
    announce_imports([wrappers])
    return dataclasses.replace(
        spec,
        kwargs=spec.kwargs | (env_kwargs or {}),
        max_episode_steps=None if limit == NO_LIMIT else limit or spec.max_episode_steps,
        additional_wrappers=(*spec.additional_wrappers, *map(_wrapper_spec, wrappers)),
    )


def _wrapper_spec(entry: Any) -> WrapperSpec:
    wrapper = import_path(entry, "a wrapper")
    return WrapperSpec(wrapper.path.rpartition(":")[2], wrapper.path, wrapper.kwargs)
