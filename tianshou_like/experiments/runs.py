"""`train` and `resume`: the parts composed from flat settings."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from tianshou_like.collect import AsyncCollector, Collector
from tianshou_like.core.errors import UsageError, check_count, check_flag
from tianshou_like.core.files import PathLike
from tianshou_like.core.seeding import derive_seed, resolve_seed
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs import EnvPool, make_envs
from tianshou_like.experiments import settings as flat
from tianshou_like.nets.mlp import layer_name
from tianshou_like.policy import Policy
from tianshou_like.policy.files import CUSTOM
from tianshou_like.policy.registry import ALGORITHMS
from tianshou_like.policy.settings import is_data, keywords
from tianshou_like.training import Trainer, TrainResult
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
        **settings: Keywords of the policy, of `Trainer` and of `make_envs`, and `buffer_size`, `cache_size`,
            `prioritized`, `priority_alpha`, `warm_start`, `asynchronous` and `test_env`.
    """
    cls = flat.policy_class(algorithm)
    resolved = flat.resolve(
        cls, env, settings | ({} if total_steps is None else {"total_steps": total_steps})
    )
    if not _can_be_rebuilt(env) or isinstance(env, list | tuple):
        resolved["num_envs"] = settings.get("num_envs", 1)  # the envs say how many they are
    if not _can_be_rebuilt(env) and resolved["test_env"] is None and resolved["eval_every"] is not None:
        warnings.warn("a vector env cannot be copied, so nothing is evaluated; give test_env", stacklevel=2)
        resolved["eval_every"] = None
    if run_dir is not None:
        RunDir(run_dir).require_unused()
    return _run(cls, env, resolve_seed(seed), resolved, run_dir)


def resume(
    run_dir: PathLike,
    *,
    total_steps: int | None = None,
    env: Any = None,
    policy: Policy | None = None,
    test_env: Any = None,
    callbacks: Sequence[Callable[[Trainer], object]] = (),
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
        callbacks: As for `Trainer`. No file holds those of the first call.
        device: Another device than the run's.
        progress: Whether to show a progress bar; None for as before.
    """
    record = RunDir(run_dir).read_settings()
    recipe = read_recipe(record, run_dir)
    saved = recipe["settings"] | {"total_steps": record["total_steps"], "callbacks": callbacks}
    changes = {"total_steps": total_steps, "test_env": test_env, "device": device, "progress": progress}
    saved |= {name: value for name, value in changes.items() if value is not None}
    if RunDir(run_dir).checkpoint.exists() or saved["warm_start"] == CUSTOM:
        if saved["warm_start"] and not RunDir(run_dir).checkpoint.exists():
            raise UsageError("this run ended before its warm-start buffer was saved; train it afresh")
        saved["warm_start"] = None
    if env is not None and saved["env_kwargs"] == CUSTOM:
        saved["env_kwargs"] = None
    cls = type(policy) if policy is not None else ALGORITHMS.get(recipe["algorithm"])
    needs = {
        "env": env is None and CUSTOM in (recipe["env"], saved["env_kwargs"]),
        "test_env": saved["test_env"] == CUSTOM,
        "policy": policy is None and (cls is None or CUSTOM in record["settings"]["policy"].values()),
    }
    if cls is None or any(needs.values()):
        missing = " and ".join(f"{name}=" for name, needed in needs.items() if needed)
        raise UsageError(f"this run was given objects that no file can hold; pass {missing} to tl.resume")
    env = recipe["env"] if env is None else env
    # Settings added to the library since the run began take their defaults, never a preset's.
    resolved = flat.defaults(cls) | saved
    return _run(cls, env, recipe["seed"], resolved, run_dir, policy=policy, resuming=True)


def read_recipe(record: dict[str, Any], run_dir: PathLike) -> dict[str, Any]:
    """How `train` composed the run whose settings are `record`."""
    recipe = record.get("train")
    if not isinstance(recipe, dict) or not {"algorithm", "env", "seed", "settings"} <= set(recipe):
        raise UsageError(
            f"{run_dir} was composed by hand, so its env is not recorded; build the same parts again "
            "and use Trainer(..., resume=True)"
        )
    return recipe


def _run(
    cls: type[Policy],
    env: Any,
    seed: int,
    settings: dict[str, Any],
    run_dir: PathLike | None,
    *,
    policy: Policy | None = None,
    resuming: bool = False,
) -> TrainResult:
    def part(names: dict[str, Any]) -> dict[str, Any]:
        return {name: settings[name] for name in names}

    total_steps = check_count("total_steps", settings["total_steps"])
    with ExitStack() as stack:
        options = part(flat.ENV_DEFAULTS | flat.POOL_DEFAULTS)
        envs = stack.enter_context(make_envs(env, seed=derive_seed(seed, "train envs"), **options))
        if policy is None:
            takes_seed: dict[str, Any] = {"seed": seed} if "seed" in keywords(cls) else {}
            policy = cls(
                envs.observation_space, envs.action_space, **takes_seed, **part(flat.policy_defaults(cls))
            )
        buffer = _buffer(policy, envs, seed, settings)
        collector_class = (
            AsyncCollector if check_flag("asynchronous", settings["asynchronous"]) else Collector
        )
        collector = collector_class(policy, envs, buffer, seed=derive_seed(seed, "collector"))
        test_envs = (
            None if settings["eval_every"] is None else stack.enter_context(_test_envs(env, seed, settings))
        )
        options = part(flat.TRAINER_DEFAULTS)
        trainer = Trainer(policy, collector, test_envs=test_envs, run_dir=run_dir, resume=resuming, **options)
        if trainer._recorder:
            # What was settled from the parts is stored as settled, so that later defaults cannot change it.
            final = (
                settings | vars(trainer.plan) | {"buffer_size": buffer.size, "cache_size": buffer.cache_size}
            )
            stored = {
                name: _stored(value)
                for name, value in final.items()
                if name not in ("callbacks", "total_steps")
            }
            name = flat.algorithm_name(cls) if cls in ALGORITHMS.values() else CUSTOM
            trainer._recorder.recipe = {
                "algorithm": name,
                "env": _stored(env),
                "seed": seed,
                "settings": stored,
            }
        return trainer.run(total_steps)


def _buffer(policy: Policy, envs: EnvPool, seed: int, settings: dict[str, Any]) -> CachedReplayBuffer:
    size, source = settings["buffer_size"], settings["warm_start"]
    if size is None:
        size = (
            check_count("step_per_collect", settings["step_per_collect"] or 2048)
            if policy.on_policy
            else 10**6
        )
    size = check_count("buffer_size", size)
    options = {
        "num_envs": envs.num_envs,
        "cache_size": settings["cache_size"],
        "seed": derive_seed(seed, "buffer"),
        "obs_dtype": "float32",
        "prioritized": settings["prioritized"],
        "alpha": settings["priority_alpha"],
    }
    if source is None:
        return CachedReplayBuffer(size, **options)
    if policy.on_policy:
        raise UsageError(f"{type(policy).__name__} is on-policy, so it cannot learn from a warm_start buffer")
    from tianshou_like.data import import_dataset

    data = source if isinstance(source, CachedReplayBuffer) else import_dataset(source)
    return data.resized(
        size, observation_space=envs.observation_space, action_space=envs.action_space, **options
    )


def _test_envs(env: Any, seed: int, settings: dict[str, Any]) -> EnvPool:
    env = env if settings["test_env"] is None else settings["test_env"]
    many = _can_be_rebuilt(env) and not isinstance(env, list | tuple)
    count = min(check_count("eval_episodes", settings["eval_episodes"]), 10) if many else 1
    options = {name: settings[name] for name in flat.ENV_DEFAULTS}
    if settings["step_timeout"] or settings["max_restarts"]:  # an env that needs these needs them here too
        options |= {name: settings[name] for name in ("start_method", "step_timeout", "max_restarts")}
        options["workers"] = min(settings["workers"], count) if many else settings["workers"]
    return make_envs(env, count, seed=derive_seed(seed, "test envs"), replay=False, **options)


def _can_be_rebuilt(env: Any) -> bool:
    return isinstance(env, str | list | tuple) or callable(env)


def _stored(value: Any) -> Any:
    """`value` as settings.json holds it."""
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if isinstance(value, dict):
        items = {name: _stored(item) for name, item in value.items()}
        return CUSTOM if CUSTOM in items.values() else items
    value = layer_name(value.tolist() if hasattr(value, "tolist") else value)
    return value if is_data(value) else str(value) if type(value).__name__ == "device" else CUSTOM
