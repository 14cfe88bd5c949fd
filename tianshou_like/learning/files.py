"""Policy files: the class's name, the spaces, the settings and the state, as plain data in HDF5."""

from pathlib import Path
from typing import Any

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.core.imports import is_path
from tianshou_like.core.spaces import space_to_json
from tianshou_like.core.state import State, read_state, write_state
from tianshou_like.learning.likeness import check_likeness, check_ties, likeness, ties
from tianshou_like.learning.networks import WithNetworks
from tianshou_like.learning.settings import CUSTOM, as_data, declared

FORMAT_VERSION = 1
LAST, BEST = "policy.h5", "best_policy.h5"
_REGISTERED: set[type] = set()


def register(*classes: type) -> None:
    """Let files name these classes without their modules, which may then move."""
    _REGISTERED.update(classes)


def is_registered(cls: type) -> bool:
    """Whether files name `cls` without its module."""
    return cls in _REGISTERED


def describe(policy: WithNetworks) -> State:
    """All that a policy file holds."""
    cls, settings = type(policy), policy.settings
    arguments = policy._rebuilding_arguments()
    stored = {name: as_data(value) for name, value in arguments.items()}
    built_from = {*policy._custom, "activation", "norm"}
    code = [
        name
        for name, value in stored.items()
        if value == CUSTOM or (is_path(value) and (name in built_from or callable(arguments[name])))
    ]
    return {
        "class": cls.__name__ if is_registered(cls) else f"{cls.__module__}.{cls.__qualname__}",
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
        "settings": settings,
        "keywords": list(stored),  # those that build it again
        "arguments": {name: value for name, value in stored.items() if value != settings[name]},
        "code": code,
        "custom": sorted(set(policy._custom)),
        "networks": likeness(policy),
        "ties": ties(policy),
        "state": policy.get_state(),
    }


def write(saved: State, path: PathLike) -> None:
    """Write a result of `describe`."""
    with hdf5.create_file(path, "policy", FORMAT_VERSION) as file:
        write_state(file, saved)


def locate(path: PathLike) -> Path:
    """The policy file at `path`, or a run directory's last policy."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return path
    if (path / LAST).exists():
        return path / LAST
    hint = f"its run has no checkpoint yet; try {path / BEST}" if (path / BEST).exists() else ""
    raise FileFormatError(f"{path} holds no {LAST}; {hint or 'give a run directory or a policy file'}")


def read(path: PathLike) -> State:
    """The contents of a policy file."""
    with hdf5.open_file(path, "policy", FORMAT_VERSION) as file:
        return read_state(file)


def load_into(policy: WithNetworks, path: PathLike, *, weights_only: bool = False) -> None:
    """Give `policy` the state saved at `path`, or only its weights. After an error it is unchanged."""
    path = locate(path)
    saved, before = read(path), policy.get_state()
    try:
        with blaming(path):
            if weights_only:
                saved["state"] = before | {"weights": saved["state"]["weights"]}
            restore(policy, saved)
            _check_settings(policy, saved["settings"], own_keywords=not weights_only)
    except BaseException:
        policy.set_state(before)
        raise


def restore(policy: WithNetworks, saved: State) -> None:
    """Give `policy` the state in a result of `describe`, if it is the same algorithm on the same spaces."""
    for name in ("observation_space", "action_space"):
        if saved[name] != space_to_json(getattr(policy, name)):
            raise UsageError(
                f"the saved policy has another {name}: {saved[name]}, not {getattr(policy, name)}"
            )
    if saved["class"].rpartition(".")[2] not in [cls.__name__ for cls in type(policy).__mro__]:
        raise UsageError(f"the saved policy is a {saved['class']}, not a {type(policy).__name__}")
    check_ties(policy, saved.get("ties"))
    policy.set_state(saved["state"])
    check_likeness(policy, saved.get("networks", {}))


def _check_settings(policy: WithNetworks, saved: dict[str, Any], *, own_keywords: bool) -> None:
    """Refuse a setting under which the same weights may act otherwise, as any that is not declared may."""
    known = declared(type(policy))
    for name, value in policy.settings.items():
        matters = known[name].must_match if name in known else own_keywords
        was = saved.get(name, value)
        is_code = name in policy._custom or CUSTOM in (value, was)
        if matters and not is_code and not is_same(was, value):
            raise UsageError(
                f"the saved policy has {name}={was!r}, and this one {value!r}; build it with the same, "
                "or use load_policy(path, cls=...), which takes the settings from the file"
            )


def is_same(first: Any, second: Any) -> bool:
    """Whether two settings are equal, where a list may stand for a tuple."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    return bool(first == second)
