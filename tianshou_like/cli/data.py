"""The verbs that look at envs and datasets: `check` and `buffer`."""

import warnings
from pathlib import Path
from typing import Any

import tianshou_like as tl
from tianshou_like.cli.values import refuse_existing
from tianshou_like.core.errors import UsageError
from tianshou_like.data import describe


def check(env: str, **options: Any) -> int:
    """Print what is wrong with an env, and return 1 if anything is."""
    report = tl.check_env(env, **options)
    print(report)
    return 0 if report.ok else 1


def describe_buffer(source: str) -> None:
    """Describe a dataset."""
    print(describe(_read_steps(source)))


def import_buffer(source: str, target: str) -> None:
    """Write a dataset as a buffer file."""
    refuse_existing(target)
    steps = _read_steps(source)
    steps.save_hdf5(target)
    print(f"wrote {len(steps):,} steps to {target}")


def export_buffer(source: str, target: str, trust: bool = False) -> None:
    """Write a dataset in Minari's format. That of a run names the run's env, if Minari can build it."""
    from tianshou_like.experiments.recipe import env_spec_of, find_recipe  # they import torch
    from tianshou_like.training.rundir import RunDir

    refuse_existing(target)
    steps = _read_steps(source)
    recipe = find_recipe(RunDir(source)) if Path(source, "checkpoint.h5").expanduser().exists() else None
    if recipe is not None:  # the env is built, to check that the steps could come from it
        used = {name: recipe.settings.get(name) for name in ("env_kwargs", "wrappers")}
        recipe.check_trust(used | {"env": recipe.env}, trust)
    try:
        tl.export_minari(steps, target, env=env_spec_of(recipe) if recipe else None)
    except UsageError as error:
        tl.export_minari(steps, target)  # raises again unless the env was at fault
        warnings.warn(f"the dataset does not name its env: {error}", stacklevel=2)
    print(f"wrote {len(steps):,} steps to {target}")


def _read_steps(source: str) -> tl.CachedReplayBuffer:
    checkpoint = Path(source, "checkpoint.h5").expanduser()  # a run directory stands for its buffer
    return tl.import_dataset(checkpoint if checkpoint.exists() else source)
