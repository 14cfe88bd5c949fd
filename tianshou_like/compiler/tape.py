"""A recording, as a tape of ATen calls over named state. It holds no address, and names no CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tianshou_like.compiler.arguments import convert, tensors_in
from tianshou_like.compiler.hooks import identity
from tianshou_like.nets.step import checking_divergence


class Name(str):
    """Stands for a tensor or a generator on a tape."""

    def __repr__(self) -> str:
        return f"<{self}>"


class Entry(NamedTuple):
    """One call: of an ATen operation, of `torch.tensor` for a constant, or of `take_step`."""

    function: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[Name]
    line: tuple[str, int] | None  # the file and line that made the call


def _perform(entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
    return entry.function(*args, **kwargs)


@dataclass
class Tape:
    """All that one call of a compiled method did in torch, with its backward passes and optimiser steps.

    Args:
        arguments: The arrays and floats in the method's arguments.
        numbers: For each live number, what computes it.
        state: What outlives the call: parameters, buffers, moments, other tensors, and generators.
        entries: The calls, in order.
        result: What the method returned, with names for tensors.
        differentiable: The names in `result` that had a gradient, if no optimiser took a step.
        draws: Whether it draws random numbers.
        floats: The names of the floats among the arguments, and of the live numbers.
        on_device: The names of the tensors that are not on the CPU.
    """

    arguments: list[Name] = field(default_factory=list)
    numbers: dict[Name, Callable[[], float]] = field(default_factory=dict)
    state: dict[Name, Any] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    result: Any = None
    differentiable: set[Name] = field(default_factory=set)
    draws: bool = False
    floats: set[Name] = field(default_factory=set)
    on_device: set[Name] = field(default_factory=set)

    def play(
        self, arguments: Sequence[Tensor], numbers: Sequence[Tensor], perform: Callable[..., Any] = _perform
    ) -> Any:
        """The method's result, without running its Python. `perform(entry, args, kwargs)` makes each call."""
        values = self.state | dict(zip([*self.arguments, *self.numbers], [*arguments, *numbers], strict=True))
        with torch.no_grad(), checking_divergence():
            for entry in self.entries:
                found = perform(entry, *convert((entry.args, entry.kwargs), Name, values.__getitem__))
                values.update(zip(entry.results, tensors_in(found), strict=True))
        return convert(self.result, Name, values.__getitem__)

    def matches(self, other: "Tape") -> bool:
        """Whether both tapes compute the same."""
        return str(self) == str(other) and all(map(_is_same, self.state.values(), other.state.values()))

    def __str__(self) -> str:
        calls = (f"{x.results} = {x.function.__name__}{x.args} {x.kwargs}" for x in self.entries)
        return "\n".join([*calls, f"return {self.result!r}"])


def _is_same(first: Any, second: Any) -> bool:
    """By value for a tensor that a method makes anew at each call, as over a NumPy array."""
    if isinstance(first, torch.Generator):
        return identity(first) == identity(second)
    return first is second or (first.shape == second.shape and bool(first.isclose(second, 0, 0, True).all()))
