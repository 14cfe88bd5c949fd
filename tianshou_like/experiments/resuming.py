"""`resume`: a run of `train` carried on from what its directory records."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.core.files import PathLike
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.settings import adjustable
from tianshou_like.envs import EnvPool
from tianshou_like.experiments import plugins
from tianshou_like.experiments import settings as flat
from tianshou_like.experiments.compose import build_policy, compose
from tianshou_like.experiments.offline import Spaces
from tianshou_like.experiments.recipe import Recipe, read_recipe, stored
from tianshou_like.learning import Policy
from tianshou_like.learning.files import CUSTOM
from tianshou_like.training import Logger, Trainer, TrainResult
from tianshou_like.training.callbacks import as_list
from tianshou_like.training.logs import UPDATES
from tianshou_like.training.rundir import RunDir
from tianshou_like.training.trainer import PLAN_FIELDS

# What a resume may change, besides the trainer's plan and the policy's adjustable settings.
_CHANGEABLE = frozenset(
    (
        *("workers", "start_method", "step_timeout", "max_restarts", "backend"),
        *("test_env", "test_env_kwargs", "eval_num_envs", "tensorboard", "callbacks", "loggers"),
    )
)
_FOR_ONE_CALL = ("device", "progress")


def resume(
    run_dir: PathLike,
    *,
    total_steps: int | None = None,
    env: Any = None,
    policy: Policy | None = None,
    test_env: Any = None,
    callbacks: Sequence[Callable[[Trainer], object] | str | Mapping[str, Any]] | None = (),
    loggers: Sequence[Logger | str | Mapping[str, Any]] | None = (),
    tensorboard: bool | None = None,
    device: str | None = None,
    progress: bool | None = None,
    algorithm: str | type[Policy] | None = None,
    **settings: Any,
) -> TrainResult:
    """Carry on a run of `train` from its checkpoint, or from its start if it has none yet.

    Code that the run names by import paths is imported, which is said on standard error.

    Args:
        run_dir: The run.
        total_steps: The env steps to reach in all; None for what the run was last asked for.
        env: The env, if the run's was an object that no path can name.
        policy: A policy built like the run's, in place of `algorithm` and of the policy's own objects.
        test_env: Likewise the run's `test_env`, or a new one.
        callbacks: As for `train`. They join those that the run names by paths, and replace any of the same
            path. None drops the run's.
        loggers: Likewise.
        tensorboard: Whether to write TensorBoard events; None for as before.
        device: Another device than the run's, for this call.
        progress: Whether to show a progress bar in this call; None for as before.
        algorithm: The policy's class, if no path can name it or it has moved.
        **settings: Other objects that no path can name, such as `q_net` or `wrappers`; and new values for
            rates and schedules, the trainer's settings, evaluation and workers. The run records each change.
            An offline run takes `total_updates`, and `dataset` if the same data have moved or were a buffer.
    """
    if not isinstance(policy, Policy | None):
        raise UsageError(f"policy must be a Policy built like the run's, got {policy!r:.80}")
    folder = RunDir(run_dir)
    recipe = read_recipe(folder)
    if recipe is None:
        raise UsageError(
            f"{run_dir} was composed by hand, so its env is not recorded; build the same parts again "
            "and use Trainer(..., resume=True)"
        )
    named = {"total_steps": total_steps, "test_env": test_env, "tensorboard": tensorboard}
    named |= {"device": device, "progress": progress}
    given = settings | {name: value for name, value in named.items() if value is not None}
    given["callbacks"] = plugins.joined(recipe.settings.get("callbacks"), callbacks)
    given["loggers"] = plugins.joined(recipe.settings.get("loggers"), loggers)
    saved = _still_needed(recipe, folder, env=env, test_env=test_env)
    source = algorithm if policy is None else type(policy)
    recorded = {"algorithm": recipe.algorithm, "env": recipe.env} | saved
    policy_names = {"algorithm", *folder.read_settings()["settings"]["policy"]}
    supplied = {*given, *(name for name, value in (("algorithm", source), ("env", env)) if value is not None)}
    if policy is not None:
        supplied |= policy_names
    elif recipe.chosen is not None:
        supplied |= policy_names - {"algorithm", *recipe.chosen}  # by the policy's own constructor
    needed = {name: value for name, value in recorded.items() if name not in supplied}
    _ask_for_objects([name for name, value in needed.items() if value == CUSTOM], policy_names)
    _announce_imports(needed, saved, given)

    cls = flat.policy_class(source or recipe.algorithm)
    if given.pop("seed", recipe.seed) != recipe.seed:
        raise UsageError(f"seed cannot change once a run has begun; it is {recipe.seed}")
    flat.check_names(cls, given)
    flat.check_apply(cls, given, recipe.unit)
    for name in ("dataset", "total_updates") if recipe.unit is UPDATES else ():
        if given.get(name) is None:  # as the run has it
            given.pop(name, None)
    stretched = _stretched(recipe, given)
    changes = _changes(cls, recipe, given | stretched)
    # Settings added to the library since the run began take their defaults, never a preset's.
    everything: dict[str, Any] = flat.defaults(cls) | saved | given | stretched
    if folder.checkpoint.exists():
        everything |= {"warm_start": None, "init_from": None}

    def make_policy(envs: EnvPool | Spaces) -> Policy:
        if policy is None:
            return _rebuild_policy(cls, envs, recipe, everything, {*given, *changes})
        for name in changes.keys() & flat.policy_defaults(cls):
            setattr(policy, name, changes[name])
        return policy if device in (None, "auto") else policy.to(device)

    may_change = changes.keys() & (PLAN_FIELDS | adjustable(cls))
    options = {"run_dir": run_dir, "resume": True, "may_change": may_change}
    env = recipe.env if env is None else env
    with compose(cls, env, recipe.seed, everything, make_policy, **options) as trainer:
        trainer.composed_from = recipe.revised(changes, stretched=stretched)
        return trainer.run(everything[recipe.unit.budget])


def _still_needed(recipe: Recipe, folder: RunDir, *, env: Any, test_env: Any) -> dict[str, Any]:
    """The run's settings, with None for those that the checkpoint or a given env has made needless."""
    saved = dict(recipe.settings)
    if folder.checkpoint.exists():
        saved |= {"warm_start": None, "init_from": None}
    if env is not None and saved.get("env_kwargs") == CUSTOM:
        saved["env_kwargs"] = None  # it has them built in
    if test_env is not None and saved.get("test_env_kwargs") == CUSTOM:
        saved["test_env_kwargs"] = None
    return saved


def _ask_for_objects(missing: list[str], policy_names: set[str]) -> None:
    if not missing:
        return
    message = "this run was given objects that no import path names; "
    message += f"pass {' and '.join(f'{name}=' for name in missing)} to tl.resume"
    of_the_policy = [name for name in missing if name in policy_names]
    if of_the_policy:
        message += f". In place of {' and '.join(of_the_policy)} you may pass policy= to tl.resume"
    raise UsageError(message)


def _announce_imports(needed: Mapping[str, Any], saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    data = ("dataset", "warm_start", "init_from", "env_kwargs", "test_env_kwargs", "log_info", "info_keys")
    code = [value for name, value in needed.items() if name not in data]
    for kind in ("callbacks", "loggers"):
        code += [entry for entry in saved.get(kind, ()) if entry in as_list(given[kind])]
    plugins.announce_imports(code)


def _stretched(recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Schedule]:
    """The preset's schedules that a new budget would outlast, stretched to it."""
    schedules = {name: Schedule(**recipe.settings[name]) for name in recipe.stretching if name not in given}
    budget = recipe.unit.budget
    total = check_count(budget, given.get(budget, recipe.settings[budget]))
    return {name: dataclasses.replace(s, horizon=total) for name, s in schedules.items() if s.horizon < total}


def _changes(cls: type[Policy], recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """The new values among `given`. The others stand for objects, or repeat what the run has."""
    recorded = flat.defaults(cls) | {"preset": recipe.stored.get("preset")} | recipe.stored["settings"]
    changeable = _CHANGEABLE | PLAN_FIELDS | adjustable(cls)
    if recipe.unit is UPDATES:
        changeable |= {"dataset"}  # the checkpoint tells whether it holds the same steps
    for_one_call = (*_FOR_ONE_CALL, recipe.unit.budget)
    new = {
        name: value for name, value in given.items() if name not in for_one_call and recorded[name] != CUSTOM
    }
    fixed = [
        name
        for name, value in new.items()
        if name not in changeable and stored(name, value) != recorded[name]
    ]
    if fixed:
        raise UsageError(
            f"{' and '.join(fixed)} cannot change once a run has begun; to go on from its weights under "
            "other settings, start a new run with init_from"
        )
    return {name: value for name, value in new.items() if name in changeable}


def _rebuild_policy(
    cls: type[Policy], envs: EnvPool | Spaces, recipe: Recipe, settings: Mapping[str, Any], given: set[str]
) -> Policy:
    """The run's policy, from the keywords that it first had. Only a default that has moved since is added."""
    names = given | {*(recipe.settings if recipe.chosen is None else recipe.chosen)}
    policy = build_policy(cls, envs, recipe.seed, settings, names)
    moved = {
        name
        for name, value in policy.settings.items()
        if name not in names
        and stored(name, value) != recipe.stored["settings"].get(name, stored(name, value))
    }
    return build_policy(cls, envs, recipe.seed, settings, names | moved) if moved else policy
