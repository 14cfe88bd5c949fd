"""Policy files: the class's name, the spaces, the settings and the state, as plain data in HDF5."""

from pathlib import Path
from typing import TYPE_CHECKING

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.core.spaces import space_to_json
from tianshou_like.core.state import State, read_state, write_state

if TYPE_CHECKING:
    from tianshou_like.learning.base import Policy

FORMAT_VERSION = 1
CUSTOM = "<custom>"
LAST, BEST = "policy.h5", "best_policy.h5"


def describe(policy: "Policy") -> State:
    """All that a policy file holds."""
    cls = type(policy)
    built_in = cls.__module__.startswith("tianshou_like.")
    return {
        "class": cls.__name__ if built_in else f"{cls.__module__}.{cls.__qualname__}",
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
        "settings": policy.settings,
        "custom": sorted(set(policy._custom)),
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


def save(policy: "Policy", path: PathLike) -> None:
    """Write `policy` to `path`."""
    write(describe(policy), path)


def load_into(policy: "Policy", path: PathLike) -> None:
    """Give `policy` the state saved at `path`. After an error it is unchanged."""
    path = locate(path)
    saved, before = read(path), policy.get_state()
    try:
        with blaming(path):
            restore(policy, saved)
    except UsageError:
        policy.set_state(before)
        raise


def restore(policy: "Policy", saved: State) -> None:
    """Give `policy` the state in a result of `describe`, if it is the same algorithm on the same spaces."""
    for name in ("observation_space", "action_space"):
        if saved[name] != space_to_json(getattr(policy, name)):
            raise UsageError(
                f"the saved policy has another {name}: {saved[name]}, not {getattr(policy, name)}"
            )
    if saved["class"].rpartition(".")[2] not in [cls.__name__ for cls in type(policy).__mro__]:
        raise UsageError(f"the saved policy is a {saved['class']}, not a {type(policy).__name__}")
    policy.set_state(saved["state"])
