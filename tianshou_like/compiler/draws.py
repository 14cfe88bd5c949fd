"""Random draws. Torch itself makes them before each replay, so that both backends get the same numbers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from tianshou_like.compiler.hooks import Operation, identity
from tianshou_like.core.recording import Unsupported

_NEW = {"rand", "randn", "randint", "randperm", "normal"}
_LIKE = {"rand_like", "randn_like", "randint_like"}
_INTO = {"normal", "uniform", "bernoulli", "exponential", "random", "cauchy", "geometric", "log_normal"}


def is_plain_draw(operation: Operation) -> bool:
    """Whether it is a draw that depends on no tensor's values."""
    if operation.name in _LIKE or (operation.in_place and operation.name in _INTO):
        return len(operation.tensors) == 1
    return operation.name in _NEW and not operation.tensors


def first_draw(operation: Operation) -> tuple[Tensor, Callable[[], object]]:
    """A tensor with the numbers of a plain draw, and a function that fills it with the next ones."""
    if operation.tensors:  # which numbers go where depends on its layout
        model, *others = operation.args
        stand_in = torch.empty_strided(model.shape, model.stride(), dtype=model.dtype)
        operation = replace(operation, args=[stand_in, *others])
    drawn = operation.run()
    return drawn, operation.run if operation.in_place else lambda: drawn.copy_(operation.run())


class Generators:
    """The generators of one recording. It puts them back, and notices code that seeds or rewinds one."""

    def __init__(self) -> None:
        self._first: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._latest: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._note(torch.default_generator)

    @contextmanager
    def drawing(self, generator: torch.Generator) -> Iterator[None]:
        """The block draws from `generator`."""
        self.check()
        self._note(generator)
        yield
        self._note(generator)

    def check(self) -> None:
        """Refuse the recording if a generator has changed other than by a draw."""
        if not all(generator.get_state().equal(state) for generator, state in self._latest.values()):
            raise Unsupported("it sets the state of a generator, which a replay would not")

    def rewind(self) -> None:
        """Put each back to where it started."""
        for generator, state in self._first.values():
            generator.set_state(state)

    def _note(self, generator: torch.Generator) -> None:
        self._latest[identity(generator)] = generator, generator.get_state()
        self._first = self._latest | self._first
