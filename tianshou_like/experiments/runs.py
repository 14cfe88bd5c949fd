"""`train` and `resume`: the parts composed from flat settings."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

from gymnasium.envs.registration import EnvSpec

from tianshou_like.collect import AsyncCollector, Collector
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError, check_count, check_flag, check_number, require
from tianshou_like.core.files import PathLike
from tianshou_like.core.hdf5 import check_memory
from tianshou_like.core.seeding import derive_seed, resolve_seed
from tianshou_like.data import CachedReplayBuffer, import_dataset
from tianshou_like.envs import EnvPool, make_envs
from tianshou_like.experiments import settings as flat
from tianshou_like.experiments.recipe import read_recipe, write_recipe
from tianshou_like.learning.files import CUSTOM
from tianshou_like.learning.settings import keywords
from tianshou_like.nets.mlp import check_sizes
from tianshou_like.policy import Policy
from tianshou_like.training import Logger, Trainer, TrainResult
from tianshou_like.training.plan import ROLLOUT
from tianshou_like.training.rundir import RunDir


def train(
    algorithm: str | type[Policy],
    env: Any,
    *,
    total_steps: int | None = None,
    seed: int | None = 0,
    run_dir: PathLike | None = None,
    **settings: Any,
) -> TrainResult:
    """Compose envs, a policy, a buffer, a collector and a trainer from a preset, and run them.

    Args:
        algorithm: "a2c", "ddpg", "dqn", "ppo", "sac", "td3", or a Policy subclass.
        env: As for `make_envs`.
        total_steps: The env steps to train for; None for the preset's.
        seed: Seeds everything; None for a fresh one.
        run_dir: Where logs, policies and the checkpoint go; None to write nothing.
        **settings: Keywords of the policy, of `Trainer` and of `make_envs`; the buffer's `buffer_size`,
            `cache_size`, `info_keys`, `prioritized` and `priority_alpha`; `life_lost`, to stop
            bootstrapping where `info["life_lost"]` is set; `warm_start`, a buffer or the path of a dataset
            to begin with; `asynchronous`, for an `AsyncCollector`; and `test_env`, to evaluate on something
            other than `env`.
    """
    cls = flat.policy_class(algorithm)
    settings = _resolve(cls, env, settings | ({} if total_steps is None else {"total_steps": total_steps}))
    if run_dir is not None:
        RunDir(run_dir).require_unused()
    with _compose(cls, env, resolve_seed(seed), settings, run_dir) as trainer:
        return trainer.run(settings["total_steps"])


def rehearse(algorithm: str | type[Policy], env: Any, **settings: Any) -> None:
    """Raise whatever `train` would raise for these arguments before its first step. Nothing is written."""
    cls = flat.policy_class(algorithm)
    settings = _resolve(cls, env, settings)
    if settings["tensorboard"] is True:  # it would need a run directory
        require("tensorboard", "tensorboard")
        settings["tensorboard"] = False
    with _compose(cls, env, 0, settings, None):
        pass


def resume(
    run_dir: PathLike,
    *,
    total_steps: int | None = None,
    env: Any = None,
    policy: Policy | None = None,
    test_env: Any = None,
    callbacks: Sequence[Callable[[Trainer], object]] = (),
    loggers: Sequence[Logger] = (),
    tensorboard: bool | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> TrainResult:
    """Carry on a run of `train` from its checkpoint, or from its start if it has none yet.

    Args:
        run_dir: The run.
        total_steps: The env steps to reach in all; None for what the run was last asked for.
        env: The env, if the run's was a factory or an object, which no file holds.
        policy: A policy built like the run's, if that had custom modules or was of a custom class.
        test_env: Likewise, the run's `test_env`.
        callbacks: As for `Trainer`. They replace the run's.
        loggers: Likewise.
        tensorboard: Whether to write TensorBoard events; None for as before.
        device: Another device than the run's.
        progress: Whether to show a progress bar; None for as before.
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
    cls = None if policy is None else type(policy)
    if cls is None and recipe.algorithm != CUSTOM:
        cls = flat.policy_class(recipe.algorithm)
    saved = recipe.settings
    needs = {
        "env": env is None and CUSTOM in (recipe.env, saved.get("env_kwargs")),
        "test_env": test_env is None and saved.get("test_env") == CUSTOM,
        "policy": policy is None and (cls is None or CUSTOM in map(saved.get, flat.policy_defaults(cls))),
    }
    if cls is None or any(needs.values()):
        missing = " and ".join(f"{name}=" for name, needed in needs.items() if needed)
        raise UsageError(f"this run was given objects that no file can hold; pass {missing} to tl.resume")

    changes = {"total_steps": total_steps, "test_env": test_env, "device": device, "progress": progress}
    changes["tensorboard"] = tensorboard
    # Settings added to the library since the run began take their defaults, never a preset's.
    settings: dict[str, Any] = flat.defaults(cls) | saved | {"callbacks": callbacks, "loggers": loggers}
    settings |= {name: value for name, value in changes.items() if value is not None}
    if folder.checkpoint.exists():
        settings["warm_start"] = None
    elif settings["warm_start"] == CUSTOM:
        raise UsageError("this run ended before its warm-start buffer was saved; train it afresh")
    if settings["env_kwargs"] == CUSTOM:
        settings["env_kwargs"] = None  # `env` has them built in
    env = recipe.env if env is None else env
    with _compose(cls, env, recipe.seed, settings, run_dir, policy=policy, resuming=True) as trainer:
        return trainer.run(settings["total_steps"])


def _resolve(cls: type[Policy], env: Any, given: dict[str, Any]) -> dict[str, Any]:
    settings = flat.resolve(cls, env, given)
    if not _is_one_kind(env):
        settings["num_envs"] = given.get("num_envs", 1)  # the envs say how many they are
    if _is_built(env) and settings["test_env"] is env:
        raise UsageError("test_env must be separate from env, as evaluation resets it")
    return settings


@contextmanager
def _compose(
    cls: type[Policy],
    env: Any,
    seed: int,
    settings: dict[str, Any],
    run_dir: PathLike | None,
    *,
    policy: Policy | None = None,
    resuming: bool = False,
) -> Iterator[Trainer]:
    """A trainer for `settings`, whose envs are closed afterwards."""

    def part(names: dict[str, Any]) -> dict[str, Any]:
        return {name: settings[name] for name in names}

    check_count("total_steps", settings["total_steps"])
    _check_scale(settings)
    with ExitStack() as stack:
        options = part(flat.ENV_DEFAULTS | flat.POOL_DEFAULTS)
        envs = stack.enter_context(make_envs(env, seed=derive_seed(seed, "train envs"), **options))
        if policy is None:
            options = part(flat.policy_defaults(cls)) | ({"seed": seed} if "seed" in keywords(cls) else {})
            policy = cls(envs.observation_space, envs.action_space, **options)
        buffer = _buffer(policy, envs, seed, settings)
        asynchronous = check_flag("asynchronous", settings["asynchronous"])
        collector = (AsyncCollector if asynchronous else Collector)(
            policy, envs, buffer, seed=derive_seed(seed, "collector")
        )
        test_envs = _test_envs(env, seed, settings)
        if test_envs is not None:
            stack.enter_context(test_envs)
        options = part(flat.TRAINER_DEFAULTS)
        trainer = Trainer(policy, collector, test_envs=test_envs, run_dir=run_dir, resume=resuming, **options)
        if trainer._recorder:
            trainer._recorder.recipe = write_recipe(trainer, env, seed, settings)
        yield trainer


def _check_scale(settings: dict[str, Any]) -> None:
    """Refuse sizes that no memory holds, which would otherwise end in a freeze or in torch's allocator."""
    n_env = check_count("num_envs", settings["num_envs"])
    check_memory(f"num_envs={n_env:,}", 1e4 * n_env)
    for name in ("hidden_sizes", "critic_hidden_sizes"):
        if isinstance(settings.get(name), list | tuple):
            widths = [1, *check_sizes(name, settings[name]), 1]
            weights = sum(float(a) * b for a, b in pairwise(widths))
            check_memory(f"{name}={settings[name]!r:.60}", 16 * weights)  # with a gradient and two moments
    if settings.get("recurrent"):
        size = check_count("recurrent_size", settings.get("recurrent_size", 1))
        check_memory(f"recurrent_size={size:,}", 16 * 6 * float(size) ** 2)


def _buffer(policy: Policy, envs: EnvPool, seed: int, settings: dict[str, Any]) -> CachedReplayBuffer:
    size, source = settings["buffer_size"], settings["warm_start"]
    if size is None and policy.on_policy:
        rollout = settings["step_per_collect"] or policy.defaults.step_per_collect or ROLLOUT
        size = check_count("step_per_collect", rollout)
    size = check_count("buffer_size", 10**6 if size is None else size)
    options = {
        "num_envs": envs.num_envs,
        "cache_size": settings["cache_size"],
        "seed": derive_seed(seed, "buffer"),
        "obs_dtype": "float32",
        "info_keys": settings["info_keys"],
        "prioritized": check_flag("prioritized", settings["prioritized"]),
        "alpha": check_number("priority_alpha", settings["priority_alpha"], 0, 1),
        "frame_stack": policy.frame_stack,
        "store_obs_next": not policy.codec.images,
        "columns": {"life_lost": Column((), "bool")}
        if check_flag("life_lost", settings["life_lost"])
        else {},
    }
    if source is None:
        return CachedReplayBuffer(size, **options)
    if policy.on_policy:
        raise UsageError(f"{type(policy).__name__} is on-policy, so it cannot learn from a warm_start buffer")
    if not isinstance(source, CachedReplayBuffer | str | os.PathLike):
        raise UsageError(f"warm_start must be a buffer or the path of a dataset, got {source!r:.80}")
    data = source if isinstance(source, CachedReplayBuffer) else import_dataset(source)
    if len(data) > size:
        warnings.warn(
            f"buffer_size={size:,} keeps only the newest of the {len(data):,} steps in warm_start",
            stacklevel=5,
        )
    options |= {"observation_space": envs.observation_space, "action_space": envs.action_space}
    return data.resized(size, **options)


def _test_envs(env: Any, seed: int, settings: dict[str, Any]) -> EnvPool | None:
    if settings["eval_every"] is None:
        return None
    if settings["test_env"] is not None:
        env = settings["test_env"]
    elif _is_built(env):
        warnings.warn("a vector env cannot be copied, so nothing is evaluated; give test_env", stacklevel=5)
        return None
    count = min(check_count("eval_episodes", settings["eval_episodes"]), 10) if _is_one_kind(env) else 1
    names = [] if _is_built(env) else list(flat.ENV_DEFAULTS)
    if names and (settings["step_timeout"] or settings["max_restarts"]):
        names += ["workers", "start_method", "step_timeout", "max_restarts"]  # a flaky env is so here too
    options = {name: settings[name] for name in names}
    return make_envs(env, count, seed=derive_seed(seed, "test envs"), replay=False, **options)


def _is_one_kind(env: Any) -> bool:
    """Whether any number of envs can be built from `env`."""
    return isinstance(env, str | EnvSpec) or callable(env)


def _is_built(env: Any) -> bool:
    return not (_is_one_kind(env) or isinstance(env, list | tuple))
