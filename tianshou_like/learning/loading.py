"""Building a policy from its file, without importing anything that the file names."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from tianshou_like.core.errors import FileFormatError, UsageError, check_count
from tianshou_like.core.spaces import space_from_json
from tianshou_like.core.state import State
from tianshou_like.learning import files
from tianshou_like.learning.base import Policy
from tianshou_like.learning.plugins import not_importing
from tianshou_like.learning.settings import CUSTOM, adjustable, keywords
from tianshou_like.nets.cnn import FEATURES, Image, find_image
from tianshou_like.nets.mlp import check_sizes


def rebuild(saved: State, cls: type[Policy] | None, given: dict[str, Any]) -> Policy:
    """The policy in a result of `files.describe`, of the class `cls`, with the settings `given` overriding."""
    missing = _missing(saved, given)
    if cls is None or missing:
        has = [f"is a {saved['class']}"] * (cls is None) + [f"has a custom {' and '.join(missing)}"] * bool(
            missing
        )
        arguments = ", ".join(f"{name}=..." for name in ["cls"] * (cls is None) + missing)
        raise UsageError(
            f"the saved policy {' and '.join(has)}, and files hold no code; "
            f"call load_policy(path, {arguments}), or build the policy yourself and call its load(path)"
        )
    if files.is_registered(cls) and not saved["custom"] and CUSTOM not in saved["settings"].values():
        _check_claims(saved)
    known = keywords(cls)
    stored = {name: value for name, value in saved["settings"].items() if name not in given}
    # What a subclass set for itself, it sets again, and may not take as an argument.
    passed = (
        stored
        if files.is_registered(cls)
        else {
            name: value
            for name, value in stored.items()
            if name in saved.get("given", stored) or name == "seed"
        }
    )
    placing = {name: given[name] for name in given if name in known or name not in ("device", "backend")}
    spaces = [space_from_json(saved[name]) for name in ("observation_space", "action_space")]
    with not_importing(list(passed.values())):
        policy = cls(*spaces, **passed, **placing)
    policy.to(given["device"] if given["device"] != "auto" else policy.device)
    if "backend" not in known:
        policy.backend = given["backend"]
    for name, value in policy.settings.items():
        if name in stored and stored[name] != value and (name in adjustable(cls) or name in vars(policy)):
            setattr(policy, name, stored[name])  # it was assigned before the policy was saved
    files.restore(policy, saved)
    return policy


def _missing(saved: State, given: dict[str, Any]) -> list[str]:
    """The settings that are code, and were not given."""
    settings = saved["settings"]
    names = {name for name in saved["custom"] if name in settings and settings[name] is not None}
    names |= {name for name, value in settings.items() if value == CUSTOM}
    return sorted(names - given.keys())


def _check_claims(saved: State) -> None:
    """Refuse spaces and layers that need more weights than the file holds, before any is allocated."""
    weights, settings = saved["state"]["weights"], saved["settings"]
    frames = check_count("frame_stack", settings.get("frame_stack", 1))
    arrays = _arrays(saved["observation_space"])
    found = [_image(array) for array in arrays]
    n_input = sum(FEATURES if image else frames * _width(array) for array, image in zip(arrays, found))
    in_cnn = sum(32 * frames * image.channels + FEATURES * image.n_convolved for image in found if image)
    n_action = sum(map(_width, _arrays(saved["action_space"])))
    core = (
        [check_count("recurrent_size", settings["recurrent_size"])] * 2 if settings.get("recurrent") else []
    )
    for name, n_output in (("hidden_sizes", n_action), ("critic_hidden_sizes", 1)):
        if name != "hidden_sizes" and settings.get(name) is None:
            continue
        widths = [n_input, *core, *check_sizes(name, settings[name]), n_output]
        needed = in_cnn + sum(a * b for a, b in pairwise(widths))
        held = sum(w.size for w in weights.values())
        if min(widths) < 1 or needed > held or len(widths) > len(weights):
            raise FileFormatError(
                f"its spaces and {name} claim {len(widths) - 1:,} layers with {needed:,} weights, "
                f"but it holds {len(weights):,} arrays with {held:,}"
            )


def _arrays(space: dict[str, Any]) -> list[dict[str, Any]]:
    """The leaves of a space in the form of `space_to_json`, without building it."""
    if "spaces" not in space:
        return [space]
    children = [item[1] if space["type"] == "Dict" else item for item in space["spaces"]]
    return [array for child in children for array in _arrays(child)]


def _image(space: dict[str, Any]) -> Image | None:
    if space["type"] != "Box":
        return None
    return find_image(tuple(map(int, space["shape"])), space["dtype"], space["low"], space["high"])


def _width(space: dict[str, Any]) -> int:
    if space["type"] == "MultiDiscrete":
        return sum(abs(int(n)) for n in np.ravel(space["nvec"]))
    return abs(math.prod(map(int, np.ravel(space["shape" if space["type"] == "Box" else "n"]))))
