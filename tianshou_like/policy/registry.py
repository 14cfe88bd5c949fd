"""The built-in algorithms by name, and building one from a file."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from tianshou_like.core.errors import FileFormatError, UsageError, check_count
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.core.spaces import space_from_json
from tianshou_like.core.state import State
from tianshou_like.learning import files
from tianshou_like.learning.base import Policy
from tianshou_like.nets.cnn import FEATURES, Image, find_image
from tianshou_like.nets.mlp import check_sizes
from tianshou_like.policy.a2c import A2CPolicy
from tianshou_like.policy.ddpg import DDPGPolicy
from tianshou_like.policy.dqn import DQNPolicy
from tianshou_like.policy.ppo import PPOPolicy
from tianshou_like.policy.sac import SACPolicy
from tianshou_like.policy.td3 import TD3Policy

ALGORITHMS: dict[str, type[Policy]] = {
    "a2c": A2CPolicy,
    "ddpg": DDPGPolicy,
    "dqn": DQNPolicy,
    "ppo": PPOPolicy,
    "sac": SACPolicy,
    "td3": TD3Policy,
}


def load_policy(
    path: PathLike,
    *,
    cls: type[Policy] | None = None,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    **settings: Any,
) -> Policy:
    """Build the policy saved at `path`. For custom modules or classes, build it and call its `load`.

    Args:
        path: A policy file, or a run directory for its last policy.
        device: Where the networks go, whatever they were trained on.
        backend: "auto", "fused" or "torch", whatever they were trained with.
    """
    path = files.locate(path)
    saved = files.read(path)
    with blaming(path):
        if cls is None:
            cls = _class_of(saved, settings)
            _check_claims(saved)
        spaces = [space_from_json(saved[name]) for name in ("observation_space", "action_space")]
        policy = cls(*spaces, **(saved["settings"] | settings | {"device": device, "backend": backend}))
        files.restore(policy, saved)
    return policy


def _class_of(saved: State, given: dict[str, Any]) -> type[Policy]:
    """The built-in class that can rebuild `saved`. No code is imported by name."""
    cls = next((cls for cls in ALGORITHMS.values() if cls.__name__ == saved["class"]), None)
    custom = {*saved["custom"], *(name for name, value in saved["settings"].items() if value == files.CUSTOM)}
    custom -= given.keys()
    if cls is None or custom:
        what = f"has a custom {' and '.join(sorted(custom))}" if cls else f"is a {saved['class']}"
        raise UsageError(
            f"the saved policy {what}, and files hold no code; "
            "build the policy yourself and call its load(path)"
        )
    return cls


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
