"""What each verb does."""

import itertools
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tianshou_like as tl
from tianshou_like.core.errors import UsageError, check_count

if TYPE_CHECKING:
    from tianshou_like.training import TrainResult


def train(
    algorithm: str,
    env: str,
    total_steps: int | None,
    seed: int,
    run_dir: str | None,
    settings: dict[str, Any],
) -> None:
    """Train into `run_dir`, or into a fresh folder under runs/."""
    _allow_local_imports(env)
    if run_dir is None:
        stem = re.sub(
            r"[^\w.-]+", "_", f"{algorithm.lower()}-{env}-seed{seed}-{time.strftime('%Y%m%d-%H%M%S')}"
        )
        names = (Path("runs", stem + (f"-{n}" if n > 1 else "")) for n in itertools.count(1))
        run_dir = str(next(path for path in names if not path.exists()))
    options: dict[str, Any] = {"total_steps": total_steps, "seed": seed, "run_dir": run_dir}
    _report(run_dir, lambda: tl.train(algorithm, env, **(options | settings)))


def resume(run: str, total_steps: int | None, device: str | None, progress: bool | None) -> None:
    """Carry a run on."""
    _allow_local_imports(":")
    _report(run, lambda: tl.resume(run, total_steps=total_steps, device=device, progress=progress))


def list_settings(algorithm: str, env: str, settings: dict[str, Any]) -> None:
    """Print each setting as a flag, with the value that `train` would give it."""
    from tianshou_like.experiments.settings import policy_class, resolve
    from tianshou_like.training.rundir import as_json

    _allow_local_imports(env)
    tl.make_envs(env).close()  # a misspelt id would silently get the wrong preset
    resolved = resolve(policy_class(algorithm), env, settings)
    for name, value in sorted(as_json(resolved).items()):
        if name not in ("callbacks", "actor", "critic", "critic1", "critic2", "q_net"):
            print(f"--{name.replace('_', '-'):24}{json.dumps(value)}")


def score(run: str, episodes: int, seed: int, best: bool, stochastic: bool, env: str | None) -> None:
    """Evaluate a saved policy on the env that it was trained on."""
    from tianshou_like.policy.files import CUSTOM
    from tianshou_like.training.process import thread_limit
    from tianshou_like.training.rundir import RunDir

    path = Path(run).expanduser()
    folder = RunDir(path if path.is_dir() else path.parent)
    if best and not (path.is_dir() and folder.best.exists()):
        raise UsageError(f"--best needs a run directory with a {folder.best.name}, which {run} is not")
    # Until its first checkpoint a run has only a best policy.
    use_best = best or (path.is_dir() and folder.best.exists() and not folder.last.exists())
    policy = tl.load_policy(folder.best if use_best else path)
    options: dict[str, Any] = {}
    if env is None:
        recipe = (folder.read_settings().get("train") if folder.settings.exists() else None) or {}
        saved = recipe.get("settings", {})
        env = saved.get("test_env") or recipe.get("env", CUSTOM)
        options = {name: saved.get(name) for name in ("max_episode_steps", "env_kwargs")}
        if CUSTOM in (env, options["env_kwargs"]):
            raise UsageError(f"{run} does not record an env that can be built again; give --env")
    _allow_local_imports(env)
    count = min(check_count("--episodes", episodes), 10)
    with tl.make_envs(env, count, seed=seed, **options) as envs, thread_limit(1):
        scores = tl.evaluate(policy, envs, episodes, deterministic=not stochastic)
    print(
        f"{env}: return {scores.mean:.2f} +- {scores.std:.2f} over {len(scores.returns)} episodes, "
        f"mean length {scores.lengths.mean():.1f}"
    )


def buffer(action: str, source: str, target: str | None = None) -> None:
    """Describe a dataset, or write it in our format or Minari's."""
    from tianshou_like.data import describe

    if target is not None and os.path.lexists(target):
        raise UsageError(f"{target} exists already; choose another name")
    steps = tl.import_dataset(source)
    if target is None:
        print(describe(steps))
        return
    if action == "import":
        steps.save_hdf5(target)
    else:
        tl.export_minari(steps, target)
    print(f"wrote {len(steps):,} steps to {target}")


def _report(run_dir: str, run: Callable[[], "TrainResult"]) -> None:
    try:
        result = run()
    except (KeyboardInterrupt, SystemExit):
        if Path(run_dir, "settings.json").exists():
            print(f"stopped; carry on with: tianshou-like resume {shlex.quote(run_dir)}", file=sys.stderr)
        raise
    counts = f"{result.env_steps:,} env steps and {result.updates:,} updates"
    print(f"{counts} on the {result.policy.backend} backend")
    if result.best:
        last = result.evaluations[-1].return_mean
        print(f"return: last {last:.1f}, best {result.best.return_mean:.1f} at step {result.best.env_step:,}")
    print(f"run directory: {run_dir}")


def _allow_local_imports(env: str) -> None:
    """Let "module:factory" find a module in the current folder, as it does under `python -m`."""
    if ":" in env and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


VERBS: dict[str, Callable[..., None]] = {
    "train": train,
    "resume": resume,
    "settings": list_settings,
    "eval": score,
    "buffer": buffer,
}
