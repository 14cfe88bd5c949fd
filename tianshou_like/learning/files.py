"""Policy files: the class's name, the spaces, the settings and the state, as plain data in HDF5."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn

from tianshou_like.core import hdf5
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import PathLike, blaming, running_user_code
from tianshou_like.core.hdf5 import State, read_state, write_state
from tianshou_like.core.imports import is_path
from tianshou_like.core.settings import (
    CUSTOM,
    as_data,
    declared,
    differences,
    is_data,
    is_same,
    keywords,
    with_former_values,
)
from tianshou_like.core.spaces import assemble, leaves, space_from_json, space_to_json
from tianshou_like.learning import transfer
from tianshou_like.learning.networks import FromFile
from tianshou_like.nets.gpu import check_device
from tianshou_like.nets.modules import is_stock, seeded
from tianshou_like.nets.optim import to_array

AnyPolicy: TypeAlias = Any
"""A `Policy`, whose own module imports this one."""

FORMAT_VERSION = 1
LAST, BEST = "policy.h5", "best_policy.h5"
_REGISTERED: set[type] = set()
_SAME_EDITS = "build the policy with the same edits, and call its load(path)"
_NO_EFFECT_ON_ACTING = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout, nn.Identity)


def register(*classes: type) -> None:
    """Mark these classes as built in. Files name them without their modules, which may then move."""
    _REGISTERED.update(classes)


def is_registered(cls: type) -> bool:
    """Whether `cls` is built in."""
    return cls in _REGISTERED


# Writing


def describe(policy: AnyPolicy) -> State:
    """All that a policy file holds."""
    cls, settings, custom = type(policy), policy.settings, policy._builder.custom
    own = {name: one.default for name, one in keywords(cls).items() if name not in declared(cls)}
    given = {name: default for name, default in own.items() if is_data(default)} | policy._arguments
    stored = {}
    for name, value in given.items():
        is_settled = name in declared(cls) and not is_data(value)  # as nn.Tanh is to "tanh"
        stored[name] = settings[name] if is_settled else as_data(value)
    code = [
        name
        for name, value in stored.items()
        if value == CUSTOM
        or (is_path(value) and (name in {*custom, "activation", "norm"} or callable(given[name])))
    ]
    return {
        "class": cls.__name__ if is_registered(cls) else f"{cls.__module__}.{cls.__qualname__}",
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
        "settings": settings,
        "keywords": list(stored),  # those that build it again
        "arguments": {name: value for name, value in stored.items() if value != settings[name]},
        "code": code,
        "custom": sorted(custom),
        "networks": {name: _fingerprint(policy, net) for name, net in policy.named_children()},
        "ties": _ties(policy),
        "state": policy.get_state(),
    }


def write(saved: State, path: PathLike) -> None:
    """Write a result of `describe`."""
    with hdf5.create_file(path, "policy", FORMAT_VERSION) as file:
        write_state(file, saved)


# Reading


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


def rebuild(saved: State, cls: Any, given: dict[str, Any], device: Any, backend: str) -> AnyPolicy:
    """The policy in a result of `describe`, of the class `cls`. The settings `given` override the saved ones.

    Nothing that the file names is imported.
    """
    settings = saved["settings"] if cls is None else with_former_values(cls, saved["settings"])
    code = saved.get("code", [name for name, value in settings.items() if value == CUSTOM])
    missing = sorted(name for name in code if name not in given)
    if cls is None or missing:
        raise _asking_for_code(saved["class"] if cls is None else None, missing)
    placing = {"device": check_device(device), "backend": backend}
    kept = {
        name: value for name, value in settings.items() if name not in given | placing and value != CUSTOM
    }
    arguments = {name: placing.get(name, value) for name, value in _stored_arguments(saved, cls).items()}
    weights, is_built_in = saved["state"]["weights"], is_registered(cls) and not given
    limits = (sum(array.size for array in weights.values()), len(weights)) if is_built_in else ()
    untrusted = [*kept.values(), *(value for name, value in arguments.items() if name not in given)]
    spaces = space_from_json(saved["observation_space"]), space_from_json(saved["action_space"])
    from_file = FromFile(kept, untrusted, *limits)
    with nullcontext() if is_built_in else running_user_code():
        # The first release saved no assignments.
        policy = construct(cls, spaces, arguments | given, from_file, assign="keywords" in saved)
    policy.to(placing["device"])
    if backend != "auto":
        policy.backend = backend
    restore(policy, saved)
    return policy


def construct(
    cls: Any, spaces: Sequence[Any], arguments: Mapping[str, Any], from_file: FromFile, *, assign: bool = True
) -> AnyPolicy:
    """Repeat a constructor's call, with stored settings in place of the class's defaults.

    With `assign`, any stored value that the constructor then changed is assigned again.
    """
    defaults = {name: as_data(one.default) for name, one in declared(cls).items()}
    changed = {name: value for name, (_, value) in differences(defaults, from_file.settings).items()}
    policy = cls.__new__(cls)
    vars(policy)["_from_file"] = dataclasses.replace(from_file, settings=changed)
    policy.__init__(*spaces, **arguments)
    for name, (_, value) in differences(policy.settings, from_file.settings).items() if assign else ():
        setattr(policy, name, value)
    return policy


def load_into(policy: AnyPolicy, path: PathLike, *, weights_only: bool = False) -> None:
    """Give `policy` the state saved at `path`, or only its weights. After an error it is unchanged."""
    path = locate(path)
    saved, before = read(path), policy.get_state()
    try:
        with blaming(path):
            if weights_only and not transfer.is_same_algorithm(type(policy), saved):
                _check_spaces(policy, saved)
                _check_settings(policy, transfer.starting_settings(type(policy), saved), own_keywords=False)
                transfer.take_actor(policy, saved)
                return
            if weights_only:
                saved["state"] = before | {
                    "weights": transfer.with_new_parts(policy, saved, before["weights"])
                }
            restore(policy, saved)
            _check_settings(
                policy, with_former_values(type(policy), saved["settings"]), own_keywords=not weights_only
            )
    except BaseException:
        policy.set_state(before)
        raise


def restore(policy: AnyPolicy, saved: State) -> None:
    """Give `policy` the state in a result of `describe`, if it is the same algorithm on the same spaces."""
    _check_spaces(policy, saved)
    if not transfer.is_same_algorithm(type(policy), saved):
        raise UsageError(f"the saved policy is a {saved['class']}, not a {type(policy).__name__}")
    ties = _ties(policy)
    ties = {
        name: first for name, first in ties.items() if name.partition(".")[0] in saved.get("networks", ())
    }
    for name, first in sorted(ties.items() ^ saved.get("ties", ties).items()):
        where = "this policy" if ties.get(name) == first else "the saved policy"
        raise UsageError(f"{name} and {first} are one parameter in {where} only; {_SAME_EDITS}")
    with nullcontext() if is_registered(type(policy)) else running_user_code():
        policy.set_state(saved["state"])
    for name, net in policy.named_children():
        if name in saved.get("networks", {}):
            _check_fingerprint(policy, name, net, saved["networks"][name])


def check_shapes(policy: AnyPolicy, weights: State) -> None:
    """Refuse saved weights whose names or shapes are not those of `policy`."""
    ours = {name: tuple(tensor.shape) for name, tensor in policy.state_dict().items()}
    theirs = {name: array.shape for name, array in weights.items()}
    for name in sorted(ours | theirs):
        if ours.get(name) != theirs.get(name):
            raise UsageError(
                f"the saved policy does not fit this one: {name} is {theirs.get(name, 'absent')} there "
                f"and {ours.get(name, 'absent')} here"
            )


def _check_spaces(policy: AnyPolicy, saved: State) -> None:
    for name in ("observation_space", "action_space"):
        if saved[name] != space_to_json(getattr(policy, name)):
            raise UsageError(
                f"the saved policy has another {name}: {saved[name]}, not {getattr(policy, name)}"
            )


def _stored_arguments(saved: State, cls: type) -> dict[str, Any]:
    """The keywords that the file gives the constructor."""
    settings = saved["settings"]
    if "keywords" in saved:
        return {name: saved["arguments"].get(name, settings[name]) for name in saved["keywords"]}
    # The first release lists every keyword. Those that a subclass passes on itself have their defaults.
    defaults = {name: parameter.default for name, parameter in keywords(cls).items()}
    return {name: value for name, value in settings.items() if not is_same(value, defaults.get(name, CUSTOM))}


def _asking_for_code(class_name: str | None, missing: list[str]) -> UsageError:
    facts = [f"has a custom {' and '.join(missing)}"] if missing else []
    if class_name:
        facts = [f"is a {class_name}", *facts]
        missing = ["cls", *missing]
    arguments = ", ".join(f"{name}=..." for name in missing)
    return UsageError(
        f"the saved policy {' and '.join(facts)}, and files hold no code; "
        f"call load_policy(path, {arguments}), or build the policy yourself and call its load(path)"
    )


def _check_settings(policy: AnyPolicy, saved: dict[str, Any], *, own_keywords: bool) -> None:
    """Refuse a setting under which the same weights may act otherwise, as any undeclared keyword may."""
    known = declared(type(policy))
    for name, (was, value) in differences(saved, policy.settings, ignore=policy._builder.custom).items():
        matters = known[name].must_match if name in known else own_keywords
        if matters and CUSTOM not in (was, value):
            raise UsageError(
                f"the saved policy has {name}={was!r}, and this one {value!r}; build it with the same, "
                "or use load_policy(path, cls=...), which takes the settings from the file"
            )


# What a file notes of the networks beyond their weights, so that it never loads as another function


def _ties(policy: AnyPolicy) -> dict[str, str]:
    """Each further name of a parameter that networks share, with its first."""
    first_names = {id(parameter): name for name, parameter in policy.named_parameters()}
    named = policy.named_parameters(remove_duplicate=False)
    return {name: first_names[id(p)] for name, p in named if first_names[id(p)] != name}


def _fingerprint(policy: AnyPolicy, net: nn.Module) -> State:
    """The layers of `net`. A hook may only watch or may alter it, so with hooks also a few of its outputs."""
    found: State = {"layers": _layers(net)}
    if any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in net.modules()):
        outputs = _sample_outputs(policy, net)
        if outputs is not None and np.array_equal(outputs, _sample_outputs(policy, net)):
            found["outputs"] = outputs
    return found


def _check_fingerprint(policy: AnyPolicy, name: str, net: nn.Module, saved: State) -> None:
    ours, theirs = _layers(net), saved["layers"]
    for layer in sorted(ours.keys() | theirs.keys()):
        if ours.get(layer) != theirs.get(layer):
            raise UsageError(
                f"{name}.{layer} is {theirs.get(layer, 'absent')} in the saved policy and "
                f"{ours.get(layer, 'absent')} here; give it the same activation and norm, or {_SAME_EDITS}"
            )
    if (wanted := saved.get("outputs")) is not None:
        got = _sample_outputs(policy, net)
        tolerance = (1e-3 if policy.device.type == "cpu" else 3e-2) * np.abs(wanted).max() + 1e-5
        if got is None or not np.allclose(got, wanted, rtol=0, atol=tolerance):
            raise UsageError(f"a hook or a forward of its own altered the saved {name}; {_SAME_EDITS}")


def _layers(net: nn.Module) -> dict[str, str]:
    """Each layer without children. One of torch's own comes with the options that shapes don't show."""
    names = ("alpha", "approximate", "beta", "dim", "eps", "max_val", "min_val", "negative_slope", "stride")
    layers = {}
    for name, layer in net.named_modules(remove_duplicate=False):
        if next(layer.children(), None) is None and not isinstance(layer, _NO_EFFECT_ON_ACTING):
            options = ", ".join(
                sorted(f"{key}={value}" for key, value in vars(layer).items() if key in names)
            )
            layers[name] = (
                f"{type(layer).__name__}({options})" if is_stock(type(layer)) else "a custom module"
            )
    return layers


def _sample_outputs(policy: AnyPolicy, net: nn.Module) -> Any:
    """The outputs of `net` for fixed inputs, with actions for a critic; None if it takes other inputs."""
    codec = policy.codec

    def wave(function: Any, *shape: int) -> Any:
        return function(np.arange(math.prod(shape))).reshape(shape).astype(np.float32)

    parts = codec.split(policy.tensor(wave(np.sin, 4, codec.size)))
    for place, image in codec.images.items():
        pixels = wave(np.sin, 4, *image.shape)
        parts[place] = policy.tensor(np.floor(abs(pixels) * 255) / 255 if place in codec.bytes else pixels)
    obs = assemble(codec.space, [parts[place] for place in sorted(parts)])
    act = policy.tensor(wave(np.cos, 4, sum(math.prod(x.shape) for x in leaves(policy.action_space))))
    was_training = net.training
    try:
        for inputs in ((obs,), (obs, act)):
            with suppress(Exception), torch.no_grad(), seeded(0):  # a check must not make saving fail
                return to_array(net.eval()(*inputs).float())
        return None
    finally:
        net.train(was_training)
