"""A run's identity: all that made it, apart from its seed.

Sweeps, searches, the benchmark and reports skip, merge and compare runs only by `changes` between identities.
"""

import os
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeAlias

from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.settings import CUSTOM, declared, differences
from tianshou_like.studies.text import label, show
from tianshou_like.training.logs import unit_of_record

Identity: TypeAlias = dict[str, Any]
"""The settings of `train` with `algorithm` and `env`, and these where they apply.

- `dataset`: its file's name and its checksum.
- `NAME_digest`: a digest of the user's own code, or of the file, that the setting NAME stands for.
- `before_resume`: the settings and digests that the run had until it was resumed with others.
"""

UNNAMED = "unnamed env"
_DIGEST = "_digest"
_FILE_DIGESTS = ("dataset_digest", "init_from_digest", "warm_start_digest")
_BUFFER_NAMES = {"size": "buffer_size", "alpha": "priority_alpha"}


class ChangedInputError(UsageError):
    """A job's code or data are not those that it was planned with."""


def identity_of(record: Mapping[str, Any], *, same_code: bool = False) -> Identity:
    """The identity in a run's settings.json. With `same_code`, it says nothing of the user's own code."""
    parts, recipe, unit = record["settings"], record.get("train"), unit_of_record(record)
    found: Identity = {"algorithm": algorithm_name(record), "env": None}
    if recipe:
        found |= recipe["settings"] | {name: recipe[name] for name in ("algorithm", "env") if name in recipe}
    else:  # composed by hand
        found |= {_BUFFER_NAMES.get(name, name): value for name, value in parts["buffer"].items()}
        found |= parts["trainer"] | parts["policy"]
    found |= record.get("task", {})
    env = found["env"] or found.get("test_env")
    found["env"] = UNNAMED if env == CUSTOM or not (env or recipe) else show(env)
    if "dataset" in record:  # its folder does not matter, and its contents do
        name = os.path.basename(found.get("dataset", CUSTOM)).replace(CUSTOM, "buffer")
        found["dataset"] = f"{name}@{record['dataset']['checksum'][:8]}"
    found[unit.budget] = check_count(unit.budget, record[unit.budget], 0)
    found |= record.get("digests", {})

    def without(names: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in values.items() if k not in names and not (same_code and is_code_digest(k))}

    earlier = []
    for change in record.get("changes", ()):
        if change[unit.column] and (old := without({"dataset"}, decisive(change["from"], filled=False))):
            earlier.append(f"{label('', old)} until {change[unit.column]}")
    return without({"seed"}, found) | ({"before_resume": earlier} if earlier else {})


def algorithm_name(record: Mapping[str, Any]) -> str:
    """What a report calls the algorithm of the run that `record` describes."""
    return str(record["settings"]["policy"]["class"].removesuffix("Policy").lower() or "policy")


def is_code_digest(name: str) -> bool:
    """Whether this entry of an identity stands for the user's own code."""
    return name.endswith(_DIGEST) and name not in _FILE_DIGESTS


def digests_of(identity: Identity) -> dict[str, str]:
    """What must be the same on whichever machine, and at whichever time, its run is made."""
    data = {"dataset_digest": identity["dataset"].rpartition("@")[2]} if identity.get("dataset") else {}
    return data | {name: value for name, value in identity.items() if name.endswith(_DIGEST)}


def evaluated_task(identity: Identity) -> dict[str, Any]:
    """What sets the env that scores a run apart from the plain env of that name."""
    test_env = None if identity.get("test_env") == identity.get("env") else identity.get("test_env")
    kwargs, opponents = identity.get("test_env_kwargs"), identity.get("test_opponents")
    if kwargs is None and test_env is None:
        kwargs = identity.get("env_kwargs")
    return {
        "test_env": test_env,
        "env_kwargs": kwargs or None,
        "max_episode_steps": identity.get("max_episode_steps"),
        "opponents": (identity.get("opponents") if opponents is None else opponents) or None,
    }


def decisive(identity: Identity, *, measuring: bool = False, filled: bool = True) -> Identity:
    """What affects learning, or also `measuring`. If `filled`, an option that an older run lacks is off."""
    affects, options = _kinds_of_settings()
    counted = ("learning", "measuring") if measuring else ("learning",)
    identity = identity | {name: identity.get(name) or off for name, off in options.items() if filled}
    return {name: value for name, value in identity.items() if affects.get(name, "learning") in counted}


def changes(old: Identity, new: Identity, *, measuring: bool = False) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of whatever is known to differ between two runs, as `decisive` counts."""
    return {} if old == new else differences(*(decisive(one, measuring=measuring) for one in (old, new)))


def check_unchanged(old: Identity, new: Identity, subject: object, advice: str) -> None:
    """Refuse to take `subject`, which was run as `old`, for a run of `new`."""
    for name, values in changes(old, new, measuring=True).items():
        was, now = (show(mask_secrets({name: value})[name]) for value in values)
        if name.endswith(_DIGEST):
            kind = "code" if is_code_digest(name) else "contents"
            what = f"other {kind} of its {name.removesuffix(_DIGEST)} (digest {was}, now {now})"
        else:
            what = f"{name}={was}, which is now {now}"
        raise UsageError(f"{subject} was run with {what}; {advice}")


@cache
def _kinds_of_settings() -> tuple[dict[str, str], dict[str, Any]]:
    """What each setting affects; and for each option, the value for "off" that a run without it had."""
    # These import torch, which a report on runs that differ only in their seeds does without.
    from tianshou_like.experiments.settings import RunSettings, declarations
    from tianshou_like.policy import ALGORITHMS

    options = dict.fromkeys(["before_resume", "callbacks", "encoder", "weight_decay", "wrappers"])
    options |= {name: one.default for name, one in declared(RunSettings).items() if not one.default}
    for cls in ALGORITHMS.values():
        options |= {name: one.formerly for name, one in declarations(cls).items() if not one.formerly}
    return {name: one.affects for name, one in declarations(*ALGORITHMS.values()).items()}, options
