"""Small tools for any torch module: copies, modes and seeding."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
from torch import nn

from tianshou_like.core.hdf5 import State
from tianshou_like.nets.gpu import default_generators

M = TypeVar("M", bound=nn.Module)


class TorchGenerators:
    """One policy's own streams of torch's random numbers, one for each kind of device.

    Layers such as dropout take no generator, so a stream is loaded into torch's default one while in use.

    Args:
        seed: Where each stream starts.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: State = {}
        self._loaded: dict[str, torch.Generator] = {}

    @property
    def are_in_use(self) -> bool:
        """Whether a block of `in_use` is running."""
        return bool(self._loaded)

    @contextmanager
    def in_use(self, device: torch.device) -> Iterator[None]:
        """Let the block draw from these streams, and then restore the caller's. Blocks may be nested."""
        if self._loaded:
            yield
            return
        defaults = default_generators(device)
        before = {kind: generator.get_state() for kind, generator in defaults.items()}
        try:
            self._loaded = defaults
            self._load()
            yield
        finally:
            self._states, self._loaded = self.get_state(), {}
            for kind, generator in defaults.items():
                generator.set_state(before[kind])

    def get_state(self) -> State:
        """Where each stream that has been used stands."""
        return self._states | {kind: source.get_state().numpy() for kind, source in self._loaded.items()}

    def set_state(self, state: State) -> None:
        """Take over a result of `get_state`. A damaged one raises, and changes nothing."""
        if "cpu" in state:
            torch.Generator().set_state(torch.from_numpy(state["cpu"]))
        self._states = dict(state)
        self._load()

    def _load(self) -> None:
        for kind, generator in self._loaded.items():
            if kind in self._states:
                generator.set_state(torch.from_numpy(self._states[kind]))
            else:
                generator.manual_seed(self._seed)

    def __getstate__(self) -> State:
        return {"_seed": self._seed, "_states": self.get_state(), "_loaded": {}}


def frozen_copy(module: M) -> M:
    """A copy of `module` that takes no gradients, as a target network."""
    return copy.deepcopy(module).requires_grad_(False)


def is_stock(cls: type) -> bool:
    """Whether `cls` is one of torch's own layers, which read no state but their attributes."""
    return getattr(nn, cls.__name__, None) is cls


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Let the block draw weights from `seed`, and leave torch's global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def make_orthogonal(weight: torch.Tensor, gain: float = 1.0) -> None:
    """Fill `weight` on one thread, as the bits of a QR decomposition depend on how many share it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        nn.init.orthogonal_(weight, gain)
    finally:
        torch.set_num_threads(threads)


def at_rest(module: nn.Module) -> None:
    """Undo any `train()` that the user called on `module` or on one of its networks."""
    if module.training or any(child.training for child in module.children()):
        module.eval()


def acting(module: nn.Module) -> torch.no_grad:
    """A context without gradients, in which `module` is in eval mode."""
    at_rest(module)
    return torch.no_grad()


@contextmanager
def training_mode(*modules: nn.Module | None) -> Iterator[None]:
    """Switch dropout and batch statistics on, except in parts whose parameters are all frozen.

    A policy's networks rest in eval mode at all other times.
    """
    present = [module for module in modules if module is not None]
    for module in present:
        module.train()
        if not all(parameter.requires_grad for parameter in module.parameters()):
            for part in filter(_is_frozen, module.modules()):
                part.eval()
    try:
        yield
    finally:
        for module in present:
            module.eval()


@contextmanager
def differentiable_cores(module: nn.Module) -> Iterator[None]:
    """cuDNN differentiates an RNN only in training mode. Without dropout, that computes the same."""
    cores = {core: (core.training, core.dropout) for core in module.modules() if isinstance(core, nn.RNNBase)}
    for core in cores:
        core.training, core.dropout = True, 0.0
    try:
        yield
    finally:
        for core, before in cores.items():
            core.training, core.dropout = before


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def dropout_on(networks: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Switch the dropout layers of `networks` on, while their batch statistics stay as they are."""
    return training_mode(
        *(layer for net in networks for layer in net.modules() if isinstance(layer, nn.Dropout))
    )
