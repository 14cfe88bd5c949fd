"""`train`: a whole run from flat settings."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike
from tianshou_like.core.seeding import resolve_seed
from tianshou_like.envs import EnvPool
from tianshou_like.experiments import settings as flat
from tianshou_like.experiments.compose import build_policy, compose, is_one_kind
from tianshou_like.experiments.families import family_of_built
from tianshou_like.experiments.fast import FAST, settle_auto
from tianshou_like.experiments.offline import Spaces
from tianshou_like.experiments.recipe import write_recipe
from tianshou_like.experiments.resuming import resume
from tianshou_like.learning import Policy
from tianshou_like.training import Trainer, TrainResult
from tianshou_like.training.logs import ENV_STEPS, UPDATES
from tianshou_like.training.progress import describe_backend
from tianshou_like.training.rundir import RunDir

__all__ = ["rehearse", "resume", "train"]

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
        **settings: Keywords of the policy, of `Trainer` and of `make_envs`, where `wrappers`, `callbacks`
            and `loggers` may hold import paths; `preset`, which is "classic", "mujoco", "atari", "plain",
            or "fast" to save time instead of env steps;
            the buffer's `buffer_size`, `cache_size`, `info_keys`, `prioritized` and `priority_alpha`;
            `buffer` and `sampler`, to use your own; `hindsight` and `hindsight_share`, for goal envs;
            `life_lost`, to stop bootstrapping where `info["life_lost"]` is set; `warm_start`, a buffer or
            the path of a dataset to begin with; `init_from`, a saved policy to fine-tune; `asynchronous`,
            for an `AsyncCollector`; `test_env` and `test_env_kwargs`, to evaluate on something other than
            `env`; and `eval_num_envs`, the number of envs that evaluate, spread over `workers`.
    """
    if total_steps is not None:
        settings["total_steps"] = total_steps
    if run_dir is not None:
        RunDir(run_dir).require_unused()
    with _new_run(algorithm, env, resolve_seed(seed), settings, run_dir) as (trainer, choice):
        if trainer.progress or _ANNOUNCING.get():
            print(_starting_line(trainer.policy, choice), file=sys.stderr)
        return trainer.run(choice.settings[choice.unit.budget])


def rehearse(algorithm: str | Mapping[str, Any] | type[Policy], env: Any, **settings: Any) -> None:
    """Raise whatever `train` would raise for these arguments before its first step. Nothing is written."""
    with _new_run(algorithm, env, 0, settings, Path("rehearsal"), resume=True):
        pass  # a trainer leaves its directory alone until it runs


@contextmanager
def _new_run(
    algorithm: Any, env: Any, seed: int, given: dict[str, Any], run_dir: PathLike | None, **options: Any
) -> Iterator[tuple[Trainer, flat.Choice]]:
    algorithm, given = settle_auto(algorithm, env, given)
    cls = flat.policy_class(algorithm)
    if isinstance(algorithm, Mapping):
        given = {**algorithm.get("kwargs", {}), **given}
    choice = flat.choose(cls, env, given)
    if choice.unit is ENV_STEPS and env is None:
        raise UsageError("env is None; give an env to train on, or a dataset to learn from offline")
    if choice.unit is ENV_STEPS and not is_one_kind(env):
        choice.settings["num_envs"] = given.get("num_envs", 1)  # the envs say how many they are

    def make_policy(envs: EnvPool | Spaces) -> Policy:
        if choice.preset == "classic" and given.get("preset") in (None, FAST) and isinstance(envs, EnvPool):
            _warn_of_family(cls, envs, env)
        return build_policy(cls, envs, seed, choice.settings, choice.chosen)

    with compose(cls, env, seed, choice.settings, make_policy, run_dir=run_dir, **options) as trainer:
        trainer.composed_from = write_recipe(trainer, env, seed, choice)
        yield trainer, choice


def _warn_of_family(cls: type[Policy], envs: EnvPool, env: Any) -> None:
    family = family_of_built(envs, env)
    if family != "classic":
        advice = f"give preset={family!r} for that family's" if flat.has_preset(cls, family) else None
        warnings.warn(
            f"this env is of the {family} family, but it gets the preset 'classic', which is meant for "
            f"small tasks; {advice or 'give settings of your own'}, or preset='classic' to keep it",
            stacklevel=2,
        )


def _starting_line(policy: Policy, choice: flat.Choice) -> str:
    name = flat.algorithm_label(type(policy))
    preset = choice.preset
    if choice.asked != preset:
        where = " on this env" if choice.asked == FAST else ""
        preset += f" ({choice.asked} has no settings for {name}{where})"
    offline = " offline" if choice.unit is UPDATES else ""
    return f"training {name}{offline} with preset {preset}, backend {describe_backend(policy)}"
