"""What settings.json says of a run's settings, and how a resume may change that."""

import warnings
from collections import Counter
from collections.abc import Collection
from typing import Any, TypeAlias

from tianshou_like.core.errors import UsageError
from tianshou_like.policy import Policy
from tianshou_like.training.rundir import as_json, versions
from tianshou_like.training.sources import Source
from tianshou_like.training.units import unit_of_record

Record: TypeAlias = dict[str, Any]
"""The contents of settings.json."""

# These may always differ when a run is resumed: they say how it runs, or the checkpoint overrides them.
FREE = {"policy": {"seed", "device", "backend"}, "trainer": {"checkpoint_every", "snapshot_every", "threads"}}
_OF_THE_RUN = ("env", "env_kwargs", "max_episode_steps", "wrappers", "test_env", "test_env_kwargs", "seed")


def describe_run(
    policy: Policy, source: Source, trainer: dict[str, Any], recipe: dict[str, Any] | None
) -> Record:
    """The record of a run that begins with these parts."""
    described = source.describe()
    settings = {
        "policy": {"class": type(policy).__name__, **policy.settings},
        "buffer": described.pop("buffer"),
        "trainer": {"collector": described.pop("collector"), **trainer},
    }
    return as_json({"versions": versions(), "settings": settings, "train": recipe, **described})


def flat_settings(record: Record) -> dict[str, Any]:
    """All settings in `record` in one table, as a tracker shows them."""
    parts, recipe = record["settings"], record.get("train")
    if not recipe:
        buffer = {f"buffer_{name}": value for name, value in parts["buffer"].items()}
        return buffer | parts["trainer"] | parts["policy"]
    return {name: recipe.get(name) for name in ("algorithm", "env", "seed", "preset")} | recipe["settings"]


def decisive_settings(record: Record) -> dict[str, dict[str, Any]]:
    """The settings in `record` that decide what the run computes, by the part that they belong to."""
    recipe = record.get("train") or {}
    flat = recipe | recipe.get("settings", {})
    return record["settings"] | {"run": {name: flat[name] for name in _OF_THE_RUN if name in flat}}


def changed_names(record: Record, *, since: int = 0) -> set[str]:
    """The settings that resumes have changed, leaving out the first `since` changes."""
    return {name for change in record.get("changes", [])[since:] for name in change["to"]}


def check_same(saved: dict[str, Any], given: dict[str, Any], *, apart_from: Collection[str]) -> None:
    """Refuse to resume under other settings. One that the run does not know of is newer than the run."""
    problems = []
    for part, settings in given.items():
        for name, value in settings.items():
            was = saved.get(part, {}).get(name, value)
            if was != value and name not in apart_from and name not in FREE.get(part, ()):
                problems.append(f"the {part}'s {name}={was!r}, and cannot go on with {value!r}")
    if problems:
        raise UsageError(f"this run began with {'; with '.join(problems)}")


def check_same_dataset(saved: Record, given: Record) -> None:
    """Refuse to resume on other data. `saved` may also be the state in a checkpoint."""
    was, now = saved.get("dataset"), given.get("dataset")
    if was != now and was and now:
        raise UsageError(
            f"the dataset has changed: this run learned from {was['steps']:,} steps with the checksum "
            f"{was['checksum']}, and there are now {now['steps']:,} with {now['checksum']}; give the same "
            "data, or start a new run with init_from"
        )


def revised(saved: Record, given: Record, names: Collection[str], clock: int) -> Record:
    """`saved` with the values that `given` has for `names`, and a note of those that differ.

    Args:
        saved: The run's record so far.
        given: The record of the parts that carry the run on.
        names: The settings of the policy and the trainer that may change.
        clock: Where the run stands.
    """
    record = as_json(saved)
    before, after = {}, {}
    if saved.get("train") and given["train"]:
        record["train"] = given["train"]
        for name in saved["train"]["settings"] | given["train"]["settings"]:
            before[name] = saved["train"]["settings"].get(name)
            after[name] = given["train"]["settings"].get(name)
    for part, settings in given["settings"].items():
        record["settings"][part] = settings | saved["settings"][part]
        for name in settings.keys() & names if part != "buffer" else ():
            before[name] = saved["settings"][part].get(name)
            after[name] = record["settings"][part][name] = settings[name]
    changed = sorted(name for name in after if after[name] != before[name])
    if changed:
        old, new = ({name: values[name] for name in changed} for values in (before, after))
        change = {unit_of_record(saved).column: clock, "from": old, "to": new}
        record["changes"] = [*saved.get("changes", []), change]
        if record.get("train") and not given["train"]:
            record["train"]["settings"] |= new
    return record


def warn_of_differences(saved: Record, given: Record) -> None:
    """Point out other versions of the libraries, and callbacks and loggers that the run would lose."""
    changed = {name: was for name, was in saved["versions"].items() if given["versions"].get(name) != was}
    if changed:
        warnings.warn(
            f"this run began with other versions, so it may not repeat exactly: {changed}", stacklevel=2
        )
    for kind in ("callbacks", "loggers"):
        dropped: Counter[str] = Counter(saved.get(kind, ())) - Counter(given.get(kind, ()))
        if dropped:
            warnings.warn(
                f"this run goes on without the {kind} that it had: {', '.join(dropped)}; "
                f"to keep them, pass {kind}= again",
                stacklevel=2,
            )
