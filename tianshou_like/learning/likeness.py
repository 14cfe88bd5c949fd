"""What a policy file notes of its networks beyond their weights, so that it loads as no other function."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from tianshou_like.core.errors import UsageError
from tianshou_like.core.state import State
from tianshou_like.learning.codecs import ImageFeatures
from tianshou_like.learning.networks import WithNetworks
from tianshou_like.nets.modules import is_stock, seeded
from tianshou_like.nets.optim import to_array

_ADVICE = "build the policy with the same edits, and call its load(path)"
_NO_EFFECT_ON_ACTING = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout, nn.Identity)


def likeness(policy: WithNetworks) -> State:
    """Each network's layers; and where hooks or a `forward` of its own may alter it, a few of its outputs."""
    found: State = {}
    for name, net in policy.named_children():
        found[name] = {"layers": _layers(net)}
        if any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in net.modules()):
            outputs = _probe(policy, net)
            if outputs is not None and np.array_equal(outputs, _probe(policy, net)):
                found[name]["outputs"] = outputs
    return found


def check_likeness(policy: WithNetworks, saved: State) -> None:
    """Refuse a policy whose networks, with the saved weights in them, are not those that were saved."""
    for name, net in policy.named_children():
        ours = _layers(net)
        theirs = saved.get(name, {}).get("layers", ours)
        for layer in sorted(ours.keys() | theirs.keys()):
            if ours.get(layer) != theirs.get(layer):
                raise UsageError(
                    f"{name}.{layer} is {theirs.get(layer, 'absent')} in the saved policy and "
                    f"{ours.get(layer, 'absent')} here; give it the same activation and norm, or {_ADVICE}"
                )
        wanted = saved.get(name, {}).get("outputs")
        if wanted is not None:
            got = _probe(policy, net)
            tolerance = (1e-3 if policy.device.type == "cpu" else 3e-2) * np.abs(wanted).max() + 1e-5
            if got is None or not np.allclose(got, wanted, rtol=0, atol=tolerance):
                raise UsageError(f"a hook or a forward of its own altered the saved {name}; {_ADVICE}")


def ties(policy: WithNetworks) -> dict[str, str]:
    """Each further name of a parameter that networks share, with its first."""
    first_names = {id(parameter): name for name, parameter in policy.named_parameters()}
    named = policy.named_parameters(remove_duplicate=False)
    return {name: first_names[id(p)] for name, p in named if first_names[id(p)] != name}


def check_ties(policy: WithNetworks, saved: dict[str, str] | None) -> None:
    """Refuse a policy that shares other parameters than the saved one, if its file says which."""
    ours = ties(policy)
    for name, first in [] if saved is None else sorted(ours.items() ^ saved.items()):
        where = "this policy" if ours.get(name) == first else "the saved policy"
        raise UsageError(f"{name} and {first} are one parameter in {where} only; {_ADVICE}")


def _layers(net: nn.Module) -> dict[str, str]:
    """Each layer without children. One of torch's own is given with its options, and a user's without."""
    layers = {}
    for name, layer in net.named_modules(remove_duplicate=False):
        if next(layer.children(), None) is None and not isinstance(layer, _NO_EFFECT_ON_ACTING):
            layers[name] = _describe(layer) if is_stock(type(layer)) else "a custom module"
    return layers


def _describe(layer: nn.Module) -> str:
    """Its class, and the numbers that shape its function, which its weights' shapes do not tell."""
    names = ("alpha", "approximate", "beta", "dim", "eps", "max_val", "min_val", "negative_slope", "stride")
    options = [f"{name}={value}" for name, value in vars(layer).items() if name in names]
    return f"{type(layer).__name__}({', '.join(sorted(options))})"


def _probe(policy: WithNetworks, net: nn.Module) -> Any:
    """The outputs of `net` for fixed observations, (a critic: and actions); None if it takes no such."""
    features = policy.codec.zeros(4)
    for array in [*features.images, features.flat] if isinstance(features, ImageFeatures) else [features]:
        waves = np.sin(np.arange(array.size)).reshape(array.shape)
        array[...] = np.abs(waves) * 255 if array.dtype == np.uint8 else waves
    act = np.cos(np.arange(4 * np.prod(policy.action_space.shape or (), dtype=int)), dtype=np.float32)
    was_training = net.training
    try:
        for extra in ((), (policy.tensor(act.reshape(4, -1)),)):
            with suppress(Exception), torch.no_grad(), seeded(0):  # saving must not fail for a probe's sake
                return to_array(net.eval()(policy.inputs(features), *extra).float())
        return None
    finally:
        net.train(was_training)
