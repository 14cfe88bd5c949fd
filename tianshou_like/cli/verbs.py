"""The verbs that train one run, and the one for buffers."""

import os
import re
import secrets
import shlex
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tianshou_like as tl
from tianshou_like.core.errors import UsageError

if TYPE_CHECKING:
    from tianshou_like.data import CachedReplayBuffer
    from tianshou_like.training import TrainResult


def train(
    algorithm: str,
    env: str | None,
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
        stem = (
            f"{algorithm.lower()}-{env or 'offline'}-seed{options['seed']}-{time.strftime('%Y%m%d-%H%M%S')}"
        )
        options["run_dir"] = os.path.join("runs", re.sub(r"[^\w.-]+", "_", f"{stem}-{secrets.token_hex(2)}"))
    from tianshou_like.experiments.runs import announcing

    with announcing():
        _report(options["run_dir"], lambda: tl.train(algorithm, env, **options))


def resume(run: str, settings: dict[str, Any], **flags: Any) -> None:
    """Carry a run on, with new values for the settings that are given."""
    if "run_dir" in settings:
        raise UsageError("--run-dir is not a flag of resume; write: tianshou-like resume RUN")
    _report(run, lambda: tl.resume(run, **(flags | settings)))


def list_settings(algorithm: str, env: str, settings: dict[str, Any]) -> None:
    """Print each setting as a flag, with the value that `train` would give it."""
    from tianshou_like.cli.settings_help import as_flag
    from tianshou_like.experiments.compose import build_policy
    from tianshou_like.experiments.fast import is_auto, settle_auto
    from tianshou_like.experiments.settings import choose, policy_class

    if is_auto(algorithm):
        algorithm, settings = settle_auto(algorithm, env, settings)
        print(f"auto chooses {algorithm}", file=sys.stderr)
    cls = policy_class(algorithm)
    choice = choose(cls, env, settings)
    listed = choice.settings | {"preset": choice.preset}
    building = {name: settings[name] for name in ("env_kwargs", "wrappers") if settings.get(name)}
    # Built once, as a misspelt id would silently get the wrong preset, and a constructor may change defaults.
    with tl.make_envs(env, **building) as envs, suppress(UsageError):
        built = build_policy(cls, envs, 0, choice.settings, choice.chosen).settings
        for name in built.keys() & listed.keys() - choice.chosen:
            if listed[name] is not None:  # None stands for a value that depends on the env
                listed[name] = built[name]
    for name, value in sorted(listed.items()):
        if value or name not in ("callbacks", "loggers", "actor", "critic", "critic1", "critic2", "q_net"):
            print(as_flag(name, value))


def buffer(action: str, source: str, target: str | None = None) -> None:
    """Describe a dataset, or write it in our format or Minari's."""
    from tianshou_like.data import describe

    refuse_existing(target)
    checkpoint = Path(source, "checkpoint.h5").expanduser()  # a run directory stands for its buffer
    steps = tl.import_dataset(checkpoint if checkpoint.exists() else source)
    if target is None:
        print(describe(steps))
        return
    if action == "import":
        steps.save_hdf5(target)
    elif checkpoint.exists():
        _export_run(steps, source, target)
    else:
        tl.export_minari(steps, target)
    print(f"wrote {len(steps):,} steps to {target}")


def _export_run(steps: "CachedReplayBuffer", run: str, target: str) -> None:
    """Write a run's steps as a Minari dataset, which names the run's env if Minari can build that."""
    from tianshou_like.experiments.env_spec import env_spec_of

    try:
        tl.export_minari(steps, target, env=env_spec_of(run))
    except UsageError as error:
        tl.export_minari(steps, target)  # raises again unless the env was at fault
        warnings.warn(f"the dataset does not name its env: {error}", stacklevel=2)


def refuse_existing(target: str | None) -> None:
    """No verb writes over a file."""
    if target is not None and os.path.lexists(os.path.expanduser(target)):
        raise UsageError(f"{target} exists already; choose another name")


def _report(run_dir: str, run: Callable[[], "TrainResult"]) -> None:
    try:
        result = run()
    except (KeyboardInterrupt, SystemExit):
        if Path(run_dir, "settings.json").expanduser().exists():
            print(f"stopped; carry on with: tianshou-like resume {shlex.quote(run_dir)}", file=sys.stderr)
        raise
    counts = f"{result.updates:,} updates"
    if result.env_steps:
        counts = f"{result.env_steps:,} env steps and {counts}"
    print(f"{counts} on the {result.policy.backend} backend")
    if result.best:
        last = result.evaluations[-1].return_mean
        best = result.best
        print(f"return: last {last:.1f}, best {best.return_mean:.1f} at {best.unit.short} {best.clock:,}")
    print(f"run directory: {run_dir}")


VERBS: dict[str, Callable[..., None]] = {
    "train": train,
    "resume": resume,
    "settings": list_settings,
    "buffer": buffer,
}
