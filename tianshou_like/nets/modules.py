"""Small tools for any torch module."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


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


def acting(module: nn.Module) -> torch.no_grad:
    """A context without gradients. It also undoes a `train()` that the user called on the policy."""
    if module.training:
        module.eval()
    return torch.no_grad()


@contextmanager
def training_mode(*modules: nn.Module | None) -> Iterator[None]:
    """Switch dropout and batch statistics on. A policy's networks rest in eval mode at all other times."""
    present = [module for module in modules if module is not None]
    for module in present:
        module.train()
    try:
        yield
    finally:
        for module in present:
            module.eval()
