"""`train`, a whole run from flat settings, and `resume`, which carries one on from its directory."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError, check_count, check_flag
from tianshou_like.core.files import PathLike
from tianshou_like.core.schedule import Schedule, is_schedule_table
from tianshou_like.core.seeding import resolve_seed
from tianshou_like.core.settings import CUSTOM, adjustable, differences
from tianshou_like.envs import EnvPool
from tianshou_like.envs.vector import VectorAdapter
from tianshou_like.experiments.buffers import Spaces
from tianshou_like.experiments.compose import build_policy, compose, is_one_kind
from tianshou_like.experiments.families import resolve_for_built, resolve_run
from tianshou_like.experiments.opponents import evaluation_opponents, trust_opponents
from tianshou_like.experiments.presets import FAST, ResolvedSettings, settle_auto
from tianshou_like.experiments.recipe import (
    Recipe,
    join_plugins,
    read_recipe,
    stored,
    write_recipe,
)
from tianshou_like.experiments.settings import (
    algorithm_label,
    check_given,
    declarations,
    former_defaults,
    policy_class,
    policy_defaults,
)
from tianshou_like.learning.settings import is_network
from tianshou_like.policy import Policy
from tianshou_like.training import Logger, Trainer, TrainResult
from tianshou_like.training.callbacks import as_list
from tianshou_like.training.checkpoint import saved_spaces
from tianshou_like.training.logs import ENV_STEPS, UPDATES
from tianshou_like.training.progress import describe_backend
from tianshou_like.training.rundir import Record, RunDir, describe_run
from tianshou_like.training.trainer import STORED_SETTINGS

_FOR_ONE_CALL = ("device", "progress")  # of `resume`; the run records any other change
_ANNOUNCING = ContextVar("announcing", default=False)


@contextmanager
def announcing() -> Iterator[None]:
    """Let `train` name its preset and backend even with `progress=False`, which otherwise keeps it quiet."""
    token = _ANNOUNCING.set(True)
    try:
        yield
    finally:
        _ANNOUNCING.reset(token)


def train(
    algorithm: str | Mapping[str, Any] | type[Policy],
    env: Any = None,
    *,
    total_steps: int | None = None,
    seed: int | None = 0,
    run_dir: PathLike | None = None,
    trust: bool = False,
    **settings: Any,
) -> TrainResult:
    """Compose envs, a policy, a buffer, a collector and a trainer from a preset, and run them.

    With `dataset`, a buffer or the path of any dataset that `import_dataset` reads, it learns offline for
    `total_updates`. Schedules and intervals then count updates instead of env steps.

    It begins with one line on standard error that names the preset and the backend. If a compiled
    method turns out to need torch, a second line says why.

    Args:
        algorithm: A name such as "ppo" or "sac", a Policy subclass, or its import path. "auto" chooses the
            one that learns `env` in the least time, with the preset "fast" unless another is given.
        env: As for `make_envs`. With `dataset` it is only evaluated on, and None means no evaluation.
        total_steps: The env steps to train for; None for the preset's.
        seed: Seeds everything; None for a fresh one.
        run_dir: Where logs, policies and the checkpoint go; None to write nothing.
        trust: Import and call what the run of an opponent names, though you did not make it. Once is enough.
        **settings: The settings of the policy, of `Trainer` and of `make_envs`, and the run's own, such as
            `preset`, `buffer_size`, `test_env` and `init_from`. docs/settings.md lists them all.
    """
    if total_steps is not None:
        settings["total_steps"] = total_steps
    if run_dir is not None:
        RunDir(run_dir).require_unused()
    if check_flag("trust", trust):
        trust_opponents(settings)
    with _new_run(algorithm, env, resolve_seed(seed), settings, run_dir) as (trainer, resolved):
        if trainer.progress or _ANNOUNCING.get():
            print(_starting_line(trainer, resolved), file=sys.stderr)
        return trainer.run(resolved.settings[resolved.unit.budget])


def rehearse(algorithm: str | Mapping[str, Any] | type[Policy], env: Any, **settings: Any) -> Record:
    """The record that `train` would write for these arguments, or the error that it would raise at first."""
    with _new_run(algorithm, env, 0, settings, Path("rehearsal"), resume=True) as (trainer, resolved):
        # A trainer leaves its directory alone until it runs.
        return describe_run(trainer) | {resolved.unit.budget: resolved.settings[resolved.unit.budget]}


@contextmanager
def _new_run(
    algorithm: Any, env: Any, seed: int, given: dict[str, Any], run_dir: PathLike | None, **options: Any
) -> Iterator[tuple[Trainer, ResolvedSettings]]:
    algorithm, given = settle_auto(algorithm, env, given)
    cls = policy_class(algorithm)
    if isinstance(algorithm, Mapping):
        given = {**algorithm.get("kwargs", {}), **given}

    def fit_num_envs(resolved: ResolvedSettings) -> ResolvedSettings:
        if resolved.unit is ENV_STEPS and not is_one_kind(env):
            resolved.settings["num_envs"] = given.get("num_envs", 1)  # the envs say how many they are
        return resolved

    resolved = fit_num_envs(resolve_run(cls, env, given))
    if resolved.unit is ENV_STEPS and env is None:
        raise UsageError("env is None; give an env to train on, or a dataset to learn from offline")

    def revise(envs: EnvPool) -> dict[str, Any]:
        nonlocal resolved
        resolved = fit_num_envs(resolve_for_built(cls, env, envs, given) or resolved)
        return resolved.settings

    def make_policy(envs: EnvPool | Spaces) -> Policy:
        return build_policy(cls, envs, seed, resolved.settings, resolved.chosen)

    with compose(
        cls, env, seed, resolved.settings, make_policy, revise, run_dir=run_dir, **options
    ) as trainer:
        trainer.composed_from = write_recipe(trainer, env, seed, resolved)
        yield trainer, resolved


def _starting_line(trainer: Trainer, resolved: ResolvedSettings) -> str:
    policy = trainer.policy
    name = algorithm_label(type(policy))
    preset = resolved.preset
    if resolved.asked != preset:
        where = " on this env" if resolved.asked == FAST else ""
        preset += f" ({resolved.asked} has no settings for {name}{where})"
    offline = " offline" if resolved.unit is UPDATES else ""
    line = f"training {name}{offline} with preset {preset}, backend {describe_backend(policy)}"
    if trainer.test_envs and trainer.test_envs.opponents and not evaluation_opponents(resolved.settings):
        line += "; the game is zero-sum, so evaluation is against random opponents"
    envs = None if offline else trainer.collector.envs
    return "; ".join([line, *(envs.caveats() if isinstance(envs, VectorAdapter) else ())])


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
    trust: bool = False,
    **settings: Any,
) -> TrainResult:
    """Carry on a run of `train` from its checkpoint, or from its start if it has none yet.

    Args:
        run_dir: The run.
        total_steps: The env steps to reach in all; None for what the run was last asked for.
        env: The env, if the run's was an object that no path can name.
        policy: A policy built like the run's, in place of `algorithm` and of the policy's own objects.
        test_env: Likewise the run's `test_env`, or a new one.
        callbacks: As for `train`. They join those that the run names by paths, and replace any of the same
            path. None drops the run's, with any state that they saved.
        loggers: Likewise.
        tensorboard: Whether to write TensorBoard events; None for as before.
        device: Another device than the run's, for this call.
        progress: Whether to show a progress bar in this call; None for as before.
        algorithm: The policy's class, if no path can name it or it has moved.
        trust: Import and call what the run names, though you did not make it. Once is enough.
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
    given["callbacks"] = join_plugins(recipe.settings.get("callbacks"), callbacks)
    given["loggers"] = join_plugins(recipe.settings.get("loggers"), loggers)
    already_applied = {"warm_start": None, "init_from": None} if folder.checkpoint.exists() else {}
    saved = recipe.settings | already_applied
    if device == "cpu" != saved.get("device") and saved.get("backend") == "fused":
        saved["backend"] = "auto"  # the CPU's kernels serve less than a GPU's graphs do
    for name, given_env in (("env_kwargs", env), ("test_env_kwargs", test_env)):
        if given_env is not None and saved.get(name) == CUSTOM:
            saved[name] = None  # the env has them built in
    source = algorithm if policy is None else type(policy)
    # What is taken from the run, and not from this call.
    needed = {name: value for name, value in saved.items() if name not in given}
    needed |= {"algorithm": None if source else recipe.algorithm, "env": recipe.env if env is None else None}
    for kind in ("callbacks", "loggers"):
        needed[kind] = [entry for entry in as_list(saved.get(kind)) if entry in as_list(given[kind])]
    recipe.check_trust(needed, trust)
    _ask_for_objects(recipe, needed, has_policy=policy is not None)

    cls = policy_class(source or recipe.algorithm)
    if given.pop("seed", recipe.seed) != recipe.seed:
        raise UsageError(f"seed cannot change once a run has begun; it is {recipe.seed}")
    check_given(cls, given, recipe.unit)
    for name in ("dataset", "total_updates") if recipe.unit is UPDATES else ():
        if given.get(name) is None:  # as the run has it
            given.pop(name, None)
    stretched = _stretched(recipe, given)
    changes = _changes(cls, recipe, given | stretched)
    everything: dict[str, Any] = former_defaults(cls) | saved | given | stretched | already_applied
    if trust:
        trust_opponents(everything)

    def make_policy(envs: EnvPool | Spaces) -> Policy:
        if isinstance(envs, Spaces) and folder.checkpoint.exists():
            envs = Spaces(*saved_spaces(folder))  # an older release read a Dict's keys in another order
        if policy is None:
            chosen = recipe.settings if recipe.chosen is None else recipe.chosen
            return build_policy(cls, envs, recipe.seed, everything, {*chosen, *given, *changes})
        for name in changes.keys() & policy_defaults(cls):
            setattr(policy, name, changes[name])
        return policy if device in (None, "auto") else policy.to(device)

    may_change = changes.keys() & {*STORED_SETTINGS, *adjustable(cls)} | (
        {"callbacks"} if callbacks is None else set()
    )
    options: dict[str, Any] = {"run_dir": run_dir, "resume": True, "may_change": may_change, "trust": trust}
    env = recipe.env if env is None else env
    with compose(cls, env, recipe.seed, everything, make_policy, **options) as trainer:
        trainer.composed_from = recipe.revised(changes, stretched=stretched)
        return trainer.run(everything[recipe.unit.budget])


def _ask_for_objects(recipe: Recipe, needed: Mapping[str, Any], *, has_policy: bool) -> None:
    policy_names = {"algorithm", *recipe.record["settings"]["policy"]}
    supplied = policy_names if has_policy else set()
    if not has_policy and recipe.chosen is not None:
        supplied = policy_names - {"algorithm", *recipe.chosen}  # by the policy's own constructor
    missing = [
        name
        for name in {"algorithm": None, "env": None, **needed}
        if needed[name] == CUSTOM and name not in supplied
    ]
    if not missing:
        return
    message = "this run was given objects that no import path names; "
    message += f"pass {' and '.join(f'{name}=' for name in missing)} to tl.resume"
    of_the_policy = [name for name in missing if name in policy_names]
    if of_the_policy:
        message += f". In place of {' and '.join(of_the_policy)} you may pass policy= to tl.resume"
    raise UsageError(message)


def _stretched(recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Schedule]:
    """The schedules down to 0 that a new budget would outlast, stretched to it.

    They are the preset's, and any learning rate that was to reach 0 just as the run ends.
    """
    budget = recipe.unit.budget
    rates: dict[str, Any] = {name: recipe.settings.get(name) for name in ("lr", "critic_lr")}
    spanning = [
        name
        for name, rate in rates.items()
        if is_schedule_table(rate) and (rate["end"], rate["horizon"]) == (0, recipe.settings[budget])
    ]
    names = {*recipe.stretching, *spanning} - given.keys()
    schedules = {name: Schedule(**recipe.settings[name]) for name in names}
    total = check_count(budget, given.get(budget, recipe.settings[budget]))
    return {name: dataclasses.replace(s, horizon=total) for name, s in schedules.items() if s.horizon < total}


def _changes(cls: type[Policy], recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """The new values among `given`. The others stand for objects, or repeat what the run has."""
    recorded = former_defaults(cls) | {"preset": recipe.stored.get("preset")} | recipe.stored["settings"]
    changeable = {
        name
        for name, one in declarations(cls).items()
        if one.affects == "running" or not (one.fixed or is_network(one))
    }
    for_one_call = (*_FOR_ONE_CALL, recipe.unit.budget)
    new = {
        name: value for name, value in given.items() if name not in for_one_call and recorded[name] != CUSTOM
    }
    fixed = differences(
        recorded, {name: stored(name, value) for name, value in new.items()}, ignore=changeable
    )
    if fixed:
        raise UsageError(
            f"{' and '.join(fixed)} cannot change once a run has begun; to go on from its weights under "
            "other settings, start a new run with init_from"
        )
    return {name: value for name, value in new.items() if name in changeable}
