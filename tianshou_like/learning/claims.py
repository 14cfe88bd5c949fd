"""Refuses a policy file whose spaces and layers need more weights than it holds, before any is allocated."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from tianshou_like.core.errors import FileFormatError, check_count
from tianshou_like.core.state import State
from tianshou_like.nets.cnn import FEATURES, Image, find_image
from tianshou_like.nets.mlp import check_sizes


def check_claims(saved: State, settings: dict[str, Any]) -> None:
    """Compare the weights in `saved` with those of the default networks under `settings`."""
    weights = saved["state"]["weights"]
    held = sum(array.size for array in weights.values())
    frames = check_count("frame_stack", settings.get("frame_stack", 1))
    n_input = in_cnn = 0
    for array in _arrays(saved["observation_space"]):
        if image := _image(array):
            n_input += FEATURES
            in_cnn += 32 * frames * image.channels + FEATURES * image.n_convolved
        else:
            n_input += frames * _width(array)
    ahead = [n_input]
    if settings.get("recurrent"):
        ahead += [check_count("recurrent_size", settings["recurrent_size"])] * 2
    outputs = {"hidden_sizes": sum(map(_width, _arrays(saved["action_space"])))}
    if settings.get("critic_hidden_sizes") is not None:
        outputs["critic_hidden_sizes"] = 1
    for name, n_output in outputs.items():
        widths = [*ahead, *check_sizes(name, settings[name]), n_output]
        needed = in_cnn + sum(a * b for a, b in pairwise(widths))
        if min(widths) < 1 or needed > held or len(widths) > len(weights):
            raise FileFormatError(
                f"its spaces and {name} claim {len(widths) - 1:,} layers with {needed:,} weights, "
                f"but it holds {len(weights):,} arrays with {held:,}"
            )
    if "n_critics" in settings:
        _check_ensemble(settings, n_input, weights)


def _check_ensemble(settings: dict[str, Any], n_input: int, weights: State) -> None:
    n_critics = check_count("n_critics", settings["n_critics"])
    hidden = settings.get("critic_hidden_sizes")
    hidden = settings["hidden_sizes"] if hidden is None else hidden
    widths = [n_input, *hidden, check_count("n_quantiles", settings.get("n_quantiles", 1))]
    needed = n_critics * sum(a * b for a, b in pairwise(widths))
    held = sum(array.size for array in weights.values())
    if needed > held or n_critics * (len(widths) - 1) > len(weights):
        raise FileFormatError(
            f"its settings claim {n_critics:,} critics with {needed:,} weights, "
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
