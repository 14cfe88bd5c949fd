"""Whether a policy's compiled methods are replayed, decided again whenever its networks change."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.compiler import Executor
from tianshou_like.core.errors import UsageError, unknown
from tianshou_like.nets.optim import Optimizer


class TwoBackends(nn.Module):
    """A module whose optimisers follow its parameters, and whose compiled methods replay where they may."""

    device: torch.device
    _backend: str  # the one that was asked for
    _is_built = False

    def __init__(self) -> None:
        super().__init__()
        self.optimizers: dict[str, Optimizer] = {}
        self._optimized: dict[str, tuple[str, ...]] = {}  # the attributes that each optimiser moves
        self._custom: list[str] = []  # the settings and networks whose code was passed in
        self._replaced: dict[str, bool] = {}  # each network that was, and whether after the constructor
        self._built_types: set[type] = set()  # of the modules that the constructor built
        self._dtype = torch.get_default_dtype()
        self._unseen = None
        self.executor = Executor("auto")

    @property
    def backend(self) -> str:
        """The backend in use: "fused" or "torch"."""
        return "torch" if self.executor.reason(self) else "fused"

    @property
    def backend_reason(self) -> str | None:
        """Why the policy runs in torch; None if it is fused. What a method does shows at its first call."""
        return self.executor.reason(self)

    def _follow_networks(self) -> None:
        self.executor.refresh(self)

    def follow_networks(self) -> None:
        """Follow the networks as they now are."""
        self._note_device()
        for name, attributes in self._optimized.items():
            self._attach(name, attributes)

    def _note_device(self) -> None:
        if (first := next(self.parameters(), None)) is not None:
            vars(self)["device"] = first.device
            self._dtype = first.dtype if first.is_floating_point() else self._dtype

    def _attach(self, name: str, attributes: Sequence[str]) -> None:
        optimizer, parameters = self.optimizers[name], self._parameters_of(attributes)
        Optimizer.follow(optimizer, self._follow_networks)
        moments = (pair[0] for pair in optimizer.moments.values())
        are_same = _ids(parameters) == _ids(optimizer.parameters)
        if not (are_same and _layouts(parameters.values()) == _layouts(moments)):
            optimizer.attach(parameters)

    def _to_tensor(self, array: Any) -> Tensor:
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            array = array.copy()
        tensor = torch.as_tensor(array)
        dtype = tensor.dtype
        if dtype == torch.float32 or (dtype == torch.float64 and not _has_float64(self.device)):
            dtype = self._dtype
        is_in_place = dtype == tensor.dtype and self.device == tensor.device
        return tensor if is_in_place else tensor.to(self.device, dtype)

    def _parameters_of(self, attributes: Sequence[str]) -> dict[str, nn.Parameter]:
        prefixes = tuple(f"{attribute}." for attribute in attributes)
        named = self.named_parameters(remove_duplicate=False)
        chosen = {id(p): (name, p) for name, p in named if f"{name}.".startswith(prefixes)}
        return dict(chosen.values())  # a trunk that two networks share is moved once

    def _check_optimized(self) -> None:
        """Refuse an optimiser that would silently leave something untrained."""
        named = (*self.named_modules(remove_duplicate=False), *self.named_parameters(remove_duplicate=False))
        parts = [name for name, _ in named if name]
        for name, attributes in self._optimized.items():
            for attribute in attributes:
                if attribute not in parts and getattr(self, str(attribute), parts) is not None:
                    raise unknown(f"module or parameter for the {name} optimiser", attribute, parts)
            if not self._parameters_of(attributes):
                raise UsageError(f"the {name} optimiser has no parameters; name the attributes that it moves")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built:
            self.executor.note_edit()
        if isinstance(value, nn.Module) and "_built_types" in vars(self):
            is_new = name not in self._modules
            if not is_new and self._modules[name] is not value:
                self._custom.append(name)
                self._replaced[name] = self._is_built
            elif is_new and not self._is_built:
                self._built_types.update(map(type, value.modules()))
        super().__setattr__(name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._note_device()
        return self


def left_alone(policy: TwoBackends) -> AbstractContextManager[None]:
    """For a block that only acts and updates. Recordings are checked once, if the class allows that."""
    return policy.executor.check_staleness_once(policy)


def check_device(device: str | torch.device) -> torch.device:
    """The device, if it can be used. "auto" is CUDA where there is one, and otherwise the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, dtype=torch.float32, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(f"cannot use device {device!r}: {str(error).splitlines()[0]}") from None


@functools.cache
def _has_float64(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:  # as on Apple's MPS
        return False
    return True


def _layouts(tensors: Any) -> list[tuple[Any, ...]]:
    return [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]


def _ids(parameters: dict[str, nn.Parameter]) -> dict[str, int]:
    return {name: id(parameter) for name, parameter in parameters.items()}
