"""The verbs that take a saved policy: `eval`, `collect`, `export` and `import-sb3`."""

import json
import shlex
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import tianshou_like as tl
from tianshou_like.cli.values import parse_names, parse_settings, refuse_existing
from tianshou_like.core.errors import DivergenceError, EnvError, UsageError, check_count, require
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.settings import CUSTOM
from tianshou_like.data import describe
from tianshou_like.experiments.export import export_onnx
from tianshou_like.experiments.opponents import trust_opponents
from tianshou_like.experiments.recipe import Recipe, find_recipe, load_run_policy
from tianshou_like.experiments.settings import algorithm_label
from tianshou_like.studies.curves import run_directories
from tianshou_like.studies.text import count
from tianshou_like.training.rundir import RunDir
from tianshou_like.training.settings import thread_limit


def score(run: Sequence[str], episodes: int | None = None, as_json: bool = False, **options: Any) -> int:
    """Evaluate saved policies, and return 1 if one of several could not be. `_score` takes the `options`."""
    video = options.get("video")
    episodes = (10 if video is None else 1) if episodes is None else check_count("--episodes", episodes)
    if "fps" in options and video is None:
        raise UsageError("--fps needs --video")
    _parse_env_flags(options)
    refuse_existing(video)
    runs = _find_runs(run)
    if video is not None and len(runs) > 1:
        raise UsageError(f"--video films one run, and there are {len(runs)}; give one, such as {runs[0]}")

    results = []
    for path in runs:
        try:
            # What an env prints must not end up in the JSON.
            with redirect_stdout(sys.stderr if as_json else sys.stdout):
                result = _score(path, episodes=episodes, **options)
        except (UsageError, DivergenceError, EnvError, OSError) as error:
            if len(runs) == 1:
                raise
            print(mask_secrets(f"error: {path}: {error}"), file=sys.stderr)
            continue
        results.append(result)
        if not as_json:
            print(_describe(result) if len(runs) == 1 else f"{path}: {_describe(result)}", flush=True)
    if as_json:
        print(json.dumps(mask_secrets(results), indent=2, default=repr))
    elif video is not None:
        print(f"video: {video}")
    return 0 if len(results) == len(runs) else 1


def collect(
    run: str,
    target: str,
    steps: int,
    stochastic: bool = False,
    random: bool = False,
    seed: int = 0,
    num_envs: int = 1,
    workers: int = 0,
    **options: Any,
) -> None:
    """Record a saved policy's steps as a buffer file. `_open` takes the `options`."""
    steps = check_count("--steps", steps)
    if stochastic and random:
        raise UsageError("give only one of --stochastic and --random")
    _parse_env_flags(options)
    refuse_existing(target)
    policy, source, building, own = _open(_one_run(run), **options)
    storing: dict[str, Any] = {"store_obs_next": not policy.codec.images}
    if own.get("life_lost"):
        storing["columns"] = {"life_lost": tl.Column((), "bool")}
    with thread_limit(1), tl.make_envs(source, num_envs, seed=seed, workers=workers, **building) as envs:
        dataset = tl.record_dataset(
            policy, envs, steps, deterministic=not stochastic, random=random, seed=seed, **storing
        )
    dataset.save_hdf5(target)
    print(f"wrote {len(dataset):,} steps of {source} to {target}")
    print(describe(dataset))


def export(run: str, target: str, mask: bool | None = None, float32: bool = False, **options: Any) -> None:
    """Write a saved policy as an ONNX model, and list the model's inputs and outputs."""
    refuse_existing(target)
    path = _one_run(run)
    policy = load_run_policy(path, **options)
    folder = _folder(path)
    if mask is None:
        in_obs = "action_mask" in getattr(policy.observation_space, "spaces", ())
        mask = not in_obs and folder.settings.exists() and folder.read_settings().get("masked") is True
    with thread_limit(1):
        export_onnx(policy, target, mask=mask, float32_inputs=float32)
    onnx = require("onnx", "onnx")
    graph = onnx.load(Path(target).expanduser()).graph
    print(f"wrote {target}, which agrees with the policy in onnxruntime")
    for kind, ports in (("input", graph.input), ("output", graph.output)):
        for port in ports:
            layout = port.type.tensor_type
            shape = ", ".join(str(axis.dim_param or axis.dim_value) for axis in layout.shape.dim)
            print(f"{kind:8}{port.name}: {onnx.helper.tensor_dtype_to_np_dtype(layout.elem_type)} [{shape}]")


def import_sb3(model: str, env: str, target: str, vec_normalize: str | None = None) -> None:
    """Write a model of Stable-Baselines3 as a policy file."""
    refuse_existing(target)
    policy = tl.import_sb3(model, env, vec_normalize=vec_normalize)
    policy.save(target)
    print(f"wrote {target}; to score it, run: tianshou-like eval {shlex.join([target, '--env', env])}")


def _parse_env_flags(options: dict[str, Any]) -> None:
    if not isinstance(options.get("env_kwargs"), dict | None):
        raise UsageError(
            f"""--env-kwargs must be JSON such as '{{"g": 9.81}}', got {options["env_kwargs"]!r}"""
        )
    if "wrappers" in options:
        options["wrappers"] = parse_settings(["--wrappers", *options["wrappers"]])["wrappers"] or []
    if "opponents" in options:
        options["opponents"] = parse_settings(["--opponents", *options["opponents"]])["opponents"] or {}


def _one_run(name: str) -> Path:
    path, *others = _find_runs([name])
    if others:
        raise UsageError(f"{name} holds {len(others) + 1} runs; give one, such as {path}")
    return path


def _find_runs(names: Sequence[str]) -> list[Path]:
    """The policy files and run directories that `names` stand for, each once."""
    found: dict[Path, Path] = {}
    for name in names:
        path = Path(name).expanduser()
        if not path.exists():
            raise UsageError(
                f"{name} does not exist; give a run directory, a sweep's folder or a policy file"
            )
        runs = [path] if not path.is_dir() or _folder(path).holds_run() else run_directories(path)
        if not runs:
            raise UsageError(f"{name} holds no run; give a run directory, a sweep's folder or a policy file")
        found |= {run.resolve(): run for run in runs}
    return list(found.values())


def _folder(path: Path) -> RunDir:
    """The directory that `path` is, or lies in."""
    return RunDir(path if path.is_dir() else path.parent)


def _score(
    path: Path,
    episodes: int,
    seed: int = 0,
    stochastic: bool = False,
    log_info: list[str] | None = None,
    video: str | None = None,
    fps: float | None = None,
    **options: Any,
) -> dict[str, Any]:
    """One policy's scores as plain data. `_open` takes the `options`."""
    policy, source, building, own = _open(path, **options)
    names = own.get("log_info", []) if log_info is None else parse_names(" ".join(log_info))
    playing: dict[str, Any] = {"deterministic": not stochastic, "log_info": names}
    with thread_limit(1):
        if video is not None:
            scores = tl.record_video(
                policy, source, video, n_episode=episodes, seed=seed, fps=fps, **building, **playing
            )
        else:
            num_envs = min(episodes, 10) if isinstance(source, str) else 1
            with tl.make_envs(source, num_envs, seed=seed, **building) as envs:
                scores = tl.evaluate(policy, envs, episodes, **playing)
    return {
        "run": str(path),
        "algorithm": algorithm_label(type(policy)),
        "env": source,
        "env_kwargs": building.get("env_kwargs") or {},
        "seed": seed,
        "episodes": episodes,
        "return_mean": scores.mean,
        "return_std": scores.std,
        "length_mean": float(scores.lengths.mean()),
        "returns": scores.returns.tolist(),
        "lengths": scores.lengths.tolist(),
        "info": scores.info_means,
        "video": video,
    }


def _open(
    path: Path,
    best: bool = False,
    algorithm: str | None = None,
    trust: bool = False,
    env: str | None = None,
    **changes: Any,
) -> tuple[tl.Policy, Any, dict[str, Any], dict[str, Any]]:
    """The policy, its env, that env's keywords for `make_envs`, and the run's settings if it is the run's.

    `changes` are keywords of `make_envs`, with None for the run's.
    """
    recipe = find_recipe(_folder(path))
    changes = {name: value for name, value in changes.items() if value is not None}
    source, building = (CUSTOM, {}) if recipe is None else recipe.test_env_arguments()
    is_own = recipe is not None and env in (None, source, recipe.env)
    if recipe is not None and env is not None:
        building = _carried_over(recipe, env, changes)
    if recipe is not None:
        used = {
            name: value for name, value in building.items() if name == "env_kwargs" or name not in changes
        }
        recipe.check_trust(used | ({"env": source} if env is None else {}), trust)
    policy = load_run_policy(path, best=best, algorithm=algorithm, trust=trust)
    if isinstance(building.get("env_kwargs"), dict) and "env_kwargs" in changes:
        changes["env_kwargs"] = building["env_kwargs"] | changes["env_kwargs"]
    recorded = {name: value for name, value in building.items() if name not in changes}
    if env is None and CUSTOM in (source, recorded.get("env_kwargs")):
        raise UsageError(f"{path} does not record an env that can be built again; give --env")
    for name in ("wrappers", "opponents"):
        if recorded.get(name) == CUSTOM:
            raise UsageError(f"{path} was given {name} that no import path names; give --{name}")
    if trust:
        trust_opponents(recorded | changes)
    return policy, env or source, recorded | changes, recipe.settings if recipe and is_own else {}


def _carried_over(recipe: Recipe, env: str, changes: dict[str, Any]) -> dict[str, Any]:
    """The run's keywords of `make_envs` that apply to `env` too. A warning names any that do not.

    Wrappers make the policy's observations, so they apply to any env. Arguments and the time limit apply to
    the run's own envs only.
    """
    test_env, building = recipe.test_env_arguments()
    if env != test_env and (env == recipe.env or not building["env_kwargs"]):
        building["env_kwargs"] = recipe.settings.get("env_kwargs")
    if env in (test_env, recipe.env):
        left = {"env_kwargs": building.pop("env_kwargs")} if building["env_kwargs"] == CUSTOM else {}
    else:
        left = {name: building.pop(name) for name in ("max_episode_steps", "env_kwargs")}
    for name, value in left.items():
        if value and name not in changes:
            flag = f"--{name.replace('_', '-')}"
            warnings.warn(f"--env {env} is built without the run's {name}={value}; give {flag}", stacklevel=2)
    return building


def _describe(result: dict[str, Any]) -> str:
    means = "".join(f", {name} {mean:.4g}" for name, mean in result["info"].items())
    return (
        f"{result['env']}: return {result['return_mean']:.2f} +- {result['return_std']:.2f} "
        f"over {count(result['episodes'], 'episode')}, mean length {result['length_mean']:.1f}{means}"
    )
