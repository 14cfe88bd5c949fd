"""From what a user gives for a network (a module, a factory or an import path) to a module."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from tianshou_like.core.errors import UsageError
from tianshou_like.core.imports import Imported, import_path, is_path
from tianshou_like.nets.modules import seeded

_FROM_A_FILE: ContextVar[Sequence[Any]] = ContextVar("settings from a file", default=())


@contextmanager
def not_importing(values: Sequence[Any]) -> Iterator[None]:
    """Refuse within the block to import what any of `values` names."""
    token = _FROM_A_FILE.set(values)
    try:
        yield
    finally:
        _FROM_A_FILE.reset(token)


def imported(name: str, value: Any) -> Any:
    """What `value` names if it is an import path, and otherwise `value`."""
    if not is_path(value):
        return value
    if any(value is other for other in _FROM_A_FILE.get()):
        raise UsageError(
            f"the saved {name} is {value!r:.80}, and a policy file imports nothing; pass {name}="
        )
    return import_path(value, f"a torch module's class or factory, for {name}")


def build_module(name: str, source: Any, seed: int, *arguments: Any, **offered: Any) -> nn.Module:
    """The user's module, built from its class, factory or import path if `source` is one of those.

    Args:
        name: What errors call it.
        source: What the user gave.
        seed: Seeds the weights that a factory draws from torch.
        *arguments: What a factory is called with.
        **offered: Keywords that it gets if it has parameters of these names.
    """
    factory = imported(name, source)
    if isinstance(factory, nn.Module):
        return factory
    if not callable(factory):
        raise UsageError(
            f"{name} must be a torch.nn.Module, a factory of one or its path, got {source!r:.80}"
        )
    target, fixed = (factory.target, factory.kwargs) if isinstance(factory, Imported) else (factory, {})
    signature = inspect.signature(target)
    keywords = {key: value for key, value in offered.items() if key in signature.parameters} | fixed
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        takes = "the observation space" if arguments else f"any of {', '.join(offered)}"
        raise UsageError(f"cannot build {name} from {source!r:.80}: {error}; it may take {takes}") from None
    with seeded(seed):
        module = target(*arguments, **keywords)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{name} must be a torch.nn.Module, but {source!r:.80} gave {module!r:.80}")
    return module
