"""Callbacks, which the training loop calls, and building them and loggers from import paths."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tianshou_like.collect import CollectResult
from tianshou_like.core.errors import UsageError
from tianshou_like.core.hdf5 import State, from_outline, to_outline
from tianshou_like.core.imports import Imported, import_path
from tianshou_like.data import Batch
from tianshou_like.training.results import EvalRecord
from tianshou_like.training.trackers import Logger


class Callback:
    """A callback with more hooks than a plain function has. Each is optional, and receives the `Trainer`.

    On a dataset nothing is collected: `on_collect` is never called, and `__call__` follows each update.
    """

    def on_start(self, trainer: Any) -> None:
        """Called as a run begins, once a resumed run has been restored."""

    def on_collect(self, trainer: Any, result: CollectResult) -> None:
        """Called after each collect, before its updates.

        Args:
            trainer: The trainer.
            result: What was collected.
        """

    def on_rollout(self, trainer: Any, batch: Batch) -> None:
        """On-policy, called just before each update.

        Args:
            trainer: The trainer.
            batch: The rollout, ordered by env and then time. The update learns from any edit to it.
        """

    def before_evaluation(self, trainer: Any) -> None:
        """Called just before each evaluation."""

    def on_evaluation(self, trainer: Any, record: EvalRecord) -> None:
        """Called after each evaluation, the last too. What it records joins that evaluation's row.

        Args:
            trainer: The trainer.
            record: The evaluation's result.
        """

    def __call__(self, trainer: Any) -> None:
        """Called after each collect and its updates, as a plain function is."""

    def on_end(self, trainer: Any) -> None:
        """Called after the last evaluation, unless a signal or an error ended the run."""

    def get_state(self) -> State | None:
        """What a checkpoint keeps of this callback, as plain data, arrays and tensors; None for nothing."""
        return None

    def set_state(self, state: State) -> None:
        """Take over a result of `get_state`, as a run is resumed."""


def build_callbacks(entries: Any) -> list[Callable[[Any], object]]:
    """`entries` as a list of callbacks. An import path, or a subclass of Callback, is built."""
    entries = as_list(entries)
    if isinstance(entries, list):
        built = [_import_callback(one) if isinstance(one, str | Mapping) else one for one in entries]
        if all(map(callable, built)):
            return [one() if isinstance(one, type) and issubclass(one, Callback) else one for one in built]
    raise UsageError(f"callbacks must be a list of functions that take the trainer, got {entries!r}")


def build_loggers(entries: Any) -> list[Logger]:
    """`entries` as a list of loggers. An import path is built."""
    entries = as_list(entries)
    if not isinstance(entries, list):
        raise UsageError(f"loggers must be a list of Logger objects, got {entries!r:.80}")
    return [_build_logger(entry) for entry in entries]


def as_list(entries: Any) -> Any:
    """A setting that takes a list, as one. A single import path stands for a list of one."""
    if entries is None:
        return []
    if isinstance(entries, str | Mapping):
        return [entries]
    return list(entries) if isinstance(entries, Sequence) else entries


def hooked(callbacks: Sequence[object]) -> list[Callback]:
    """Those of `callbacks` that have hooks."""
    return [callback for callback in callbacks if isinstance(callback, Callback)]


def check_called(callbacks: Sequence[object], unused: set[str], run: str) -> None:
    """Refuse a callback that has only hooks that are `unused` in the `run` that is described."""
    hooks = {"__call__", *(name for name in vars(Callback) if name.startswith(("on_", "before_")))}
    for callback in hooked(callbacks):
        owners = [callback, *(cls for cls in type(callback).__mro__ if cls not in Callback.__mro__)]
        own = {name for owner in owners for name in hooks & vars(owner).keys()}
        if own and own <= unused:
            raise UsageError(
                f"{type(callback).__name__} has only {' and '.join(sorted(own))}, which {run} never calls; "
                "define __call__(self, trainer), which follows each collect and its updates"
            )


def get_states(callbacks: Sequence[object]) -> State:
    """The state of each callback that has one, as a checkpoint holds it."""
    states = {}
    for key, callback in _keyed(callbacks):
        if (state := callback.get_state()) is not None:
            try:
                states[key] = _packed(state)
            except UsageError as error:
                raise UsageError(f"{type(callback).__name__}.get_state: {error}") from None
    return states


def set_states(callbacks: Sequence[object], states: State) -> None:
    """Hand a result of `get_states` back to the callbacks that it came from."""
    for key, callback in _keyed(callbacks):
        if key in states:
            callback.set_state(_unpacked(states[key]))


def unclaimed_states(callbacks: Sequence[object], states: State) -> list[str]:
    """The class of each callback in `states` that is not among `callbacks`."""
    return [key.rpartition(" ")[0] for key in states.keys() - dict(_keyed(callbacks)).keys()]


def _packed(node: Any) -> Any:
    """`node` with tensors, and the dicts with integer keys that torch's optimisers give, as plain data."""
    if isinstance(node, torch.Tensor):
        data = node.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return {"$tensor": (data, str(node.dtype).removeprefix("torch."), tuple(node.shape))}
    if isinstance(node, Mapping):
        if all(isinstance(key, str) for key in node):
            return {key: _packed(value) for key, value in node.items()}
        return {"$items": _packed(list(node.items()))}
    if isinstance(node, list | tuple):
        return list(map(_packed, node)) if isinstance(node, list) else tuple(map(_packed, node))
    if isinstance(node, np.ndarray) and node.dtype.kind in "biuf":
        return node
    return from_outline(to_outline(node))  # raises if no file can hold it


def _unpacked(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(map(_unpacked, node))
    if not isinstance(node, dict):
        return node
    if "$tensor" in node:
        data, dtype, shape = node["$tensor"]
        tensor = torch.empty(shape, dtype=vars(torch)[dtype])
        tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
        return tensor
    if "$items" in node:
        return dict(_unpacked(node["$items"]))
    return {key: _unpacked(value) for key, value in node.items()}


def _keyed(callbacks: Sequence[object]) -> Iterator[tuple[str, Callback]]:
    """Each Callback under its class's name and its place among those of that class."""
    seen: Counter[str] = Counter()
    for callback in hooked(callbacks):
        name = type(callback).__qualname__
        yield f"{name} {seen[name]}", callback
        seen[name] += 1


def _import_callback(entry: str | Mapping[str, Any]) -> Any:
    """A function that takes the trainer is a callback. A class, or any other function, builds one."""
    imported = import_path(entry, "a callback")
    if not isinstance(imported.target, type) and _needs_argument(imported):
        _check_arguments(imported, "a callback, which takes the trainer alone", None)
        return partial(imported.target, **imported.kwargs)
    _check_arguments(imported, "a callback")
    callback = imported()
    if not callable(callback):
        raise UsageError(
            f"{imported.path!r} should be a callback: a function that takes the trainer, or a subclass of "
            f"tl.Callback; it gave {callback!r:.60}"
        )
    return callback


def _build_logger(entry: Any) -> Logger:
    logger, context = entry, ""
    if isinstance(entry, str | Mapping):
        imported = import_path(entry, "a logger")
        _check_arguments(imported, "a logger")
        logger, context = imported(), f"{imported.path!r} should be a logger, but "
    if isinstance(logger, type) or not isinstance(logger, Logger):
        raise UsageError(f"{context}a logger is an object of a subclass of tl.Logger; got {logger!r:.80}")
    return logger


def _needs_argument(imported: Imported) -> bool:
    for name, parameter in inspect.signature(imported.target).parameters.items():
        is_positional = parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        if is_positional and parameter.default is parameter.empty and name not in imported.kwargs:
            return True
    return False


def _check_arguments(imported: Imported, expected: str, *args: Any) -> None:
    try:
        inspect.signature(imported.target).bind(*args, **imported.kwargs)
    except TypeError as error:
        raise UsageError(
            f"{imported.path!r} should be {expected}, but it cannot be called with the kwargs "
            f"{imported.kwargs}: {error}"
        ) from None
    except ValueError:  # a built-in type has no signature, and its result is checked anyway
        return
