"""What each verb does."""

import json
import os
import re
import secrets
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
    # Spelt with an underscore, these three arrive among the settings.
    options: dict[str, Any] = {"total_steps": total_steps, "seed": seed, "run_dir": run_dir, **settings}
    for name in ("algorithm", "env"):
        if name in options:
            raise UsageError(f"--{name} is not a flag; write: tianshou-like train ALGORITHM ENV")
    if options["run_dir"] is None:
        # The token keeps apart the runs that a shell loop starts within one second.
        stem = f"{algorithm.lower()}-{env}-seed{options['seed']}-{time.strftime('%Y%m%d-%H%M%S')}"
        options["run_dir"] = os.path.join("runs", re.sub(r"[^\w.-]+", "_", f"{stem}-{secrets.token_hex(2)}"))
    _allow_local_imports()
    _report(options["run_dir"], lambda: tl.train(algorithm, env, **options))


def resume(run: str, total_steps: int | None, device: str | None, progress: bool | None) -> None:
    """Carry a run on."""
    _allow_local_imports()
    _report(run, lambda: tl.resume(run, total_steps=total_steps, device=device, progress=progress))


def list_settings(algorithm: str, env: str, settings: dict[str, Any]) -> None:
    """Print each setting as a flag, with the value that `train` would give it."""
    from tianshou_like.experiments.settings import policy_class, resolve
    from tianshou_like.training.rundir import as_json

    _allow_local_imports()
    cls = policy_class(algorithm)
    # Built once, as a misspelt id would silently get the wrong preset.
    tl.make_envs(env, env_kwargs=settings.get("env_kwargs")).close()
    for name, value in sorted(as_json(resolve(cls, env, settings)).items()):
        if name not in ("callbacks", "loggers", "actor", "critic", "critic1", "critic2", "q_net"):
            text = value if isinstance(value, str) else json.dumps(value)
            print(f"--{name.replace('_', '-'):24}{text}")


def score(run: str, episodes: int, seed: int, best: bool, stochastic: bool, env: str | None) -> None:
    """Evaluate a saved policy on the env that its run was evaluated on."""
    from tianshou_like.experiments.recipe import read_recipe
    from tianshou_like.policy.files import CUSTOM
    from tianshou_like.training.process import thread_limit
    from tianshou_like.training.rundir import RunDir

    path, episodes = Path(run).expanduser(), check_count("--episodes", episodes)
    if not path.exists():
        raise UsageError(f"{run} does not exist; give a run directory or a policy file")
    folder = RunDir(path if path.is_dir() else path.parent)
    if best and not (path.is_dir() and folder.best.exists()):
        raise UsageError(f"--best needs a run directory with a {folder.best.name}, which {run} is not")
    # Until its first checkpoint a run has only a best policy.
    use_best = best or (path.is_dir() and folder.best.exists() and not folder.last.exists())
    policy = tl.load_policy(folder.best if use_best else path)
    source: Any = env
    options: dict[str, Any] = {}
    if env is None:
        recipe = read_recipe(folder) if folder.settings.exists() else None
        if recipe is not None:
            source = recipe.settings.get("test_env") or recipe.env
            options = {name: recipe.settings.get(name) for name in ("max_episode_steps", "env_kwargs")}
        if recipe is None or CUSTOM in (source, options["env_kwargs"]):
            raise UsageError(f"{run} does not record an env that can be built again; give --env")
    _allow_local_imports()
    count = min(episodes, 10) if isinstance(source, str) else 1
    with tl.make_envs(source, count, seed=seed, **options) as envs, thread_limit(1):
        scores = tl.evaluate(policy, envs, episodes, deterministic=not stochastic)
    print(
        f"{source}: return {scores.mean:.2f} +- {scores.std:.2f} over {len(scores.returns)} episodes, "
        f"mean length {scores.lengths.mean():.1f}"
    )


def buffer(action: str, source: str, target: str | None = None) -> None:
    """Describe a dataset, or write it in our format or Minari's."""
    from tianshou_like.data import describe

    if target is not None and os.path.lexists(os.path.expanduser(target)):
        raise UsageError(f"{target} exists already; choose another name")
    checkpoint = Path(source, "checkpoint.h5").expanduser()  # a run directory stands for its buffer
    steps = tl.import_dataset(checkpoint if checkpoint.exists() else source)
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
        if Path(run_dir, "settings.json").expanduser().exists():
            print(f"stopped; carry on with: tianshou-like resume {shlex.quote(run_dir)}", file=sys.stderr)
        raise
    counts = f"{result.env_steps:,} env steps and {result.updates:,} updates"
    print(f"{counts} on the {result.policy.backend} backend")
    if result.best:
        last = result.evaluations[-1].return_mean
        print(f"return: last {last:.1f}, best {result.best.return_mean:.1f} at step {result.best.env_step:,}")
    print(f"run directory: {run_dir}")


def _allow_local_imports() -> None:
    """Let "module:factory" find a module in the current folder, as it does under `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


VERBS: dict[str, Callable[..., None]] = {
    "train": train,
    "resume": resume,
    "settings": list_settings,
    "eval": score,
    "buffer": buffer,
}
