"""Choosing a policy's backend, and choosing again whenever the networks change under it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch
from torch import nn

from tianshou_like.core.errors import UsageError, check_choice
from tianshou_like.learning.fused import Fused, obstacle
from tianshou_like.nets.cnn import CNN
from tianshou_like.nets.optim import Optimizer


class TwoBackends(nn.Module):
    """A module whose networks and optimisers the kernels take over wherever they compute the same thing.

    Args:
        device: Where the networks live.
        backend: "auto", "fused" or "torch".
    """

    _fused_replaces: ClassVar[frozenset[str]] = frozenset()  # the methods that the kernels stand in for

    def __init__(self, device: str | torch.device, backend: str) -> None:
        super().__init__()
        self.device = _check_device(device)
        self.optimizers: dict[str, Optimizer] = {}
        self._optimized: dict[str, tuple[str, ...]] = {}
        self._custom: list[str] = []
        self._wanted_backend = check_choice("backend", backend, ("auto", "fused", "torch"))
        self._fused: Fused | None = None
        self._settled, self._watched = False, True

    @property
    def backend(self) -> str:
        """The backend in use: "fused" or "torch"."""
        return "fused" if self._kernels() else "torch"

    @property
    def backend_reason(self) -> str | None:
        """Why the policy runs in torch; None if it is fused."""
        return self._obstacle({name: part for name, part in self.named_children() if list(part.parameters())})

    def _kernels(self, name: str | None = None) -> Fused | None:
        """The fused view of the networks, or None on the torch backend."""
        if not self._settled or (self._watched and self._fused and not self._fused.intact(name)):
            self._settle()
        return self._fused

    @contextmanager
    def unedited(self) -> Iterator[None]:
        """Skip the check before each action, for a caller that runs nothing but `act` and `update`."""
        self._kernels()
        self._watched = any(self._is_overridden(name) for name in ("act", "update", "features"))
        try:
            yield
        finally:
            self._watched = True

    def _is_overridden(self, method: str) -> bool:
        return method in vars(self) or not getattr(type(self), method).__module__.startswith("tianshou_like.")

    def _settle(self) -> None:
        self._fused, self._settled = None, False
        self.device = next((parameter.device for parameter in self.parameters()), self.device)
        modules = {name: part for name, part in self.named_children() if list(part.parameters())}
        reason = self._obstacle(modules)
        if reason and self._wanted_backend == "fused":
            raise UsageError(f"backend='fused' cannot serve this policy: {reason}; use 'auto' or 'torch'")
        if reason and self._fused_replaces:
            for parameter in self.parameters():
                if parameter.ndim == 2:  # it may lie transposed in a flat vector
                    parameter.data = parameter.data.contiguous()
        for name, attributes in self._optimized.items():
            self.optimizers[name].attach(self._parameters_of(attributes))
        if not reason:
            self._fused = Fused(modules, self.optimizers)  # type: ignore[arg-type]
        self._settled = True

    def _obstacle(self, modules: dict[str, nn.Module]) -> str | None:
        if self._wanted_backend == "torch" or not self._fused_replaces:
            return f"{type(self).__name__} runs on torch"
        if self._custom:
            return f"{self._custom[0]} is a custom module"
        if any(isinstance(part, CNN | nn.RNNBase) for part in self.modules()):
            return "it has a CNN or a recurrent core"
        for name in sorted(self._fused_replaces):
            if self._is_overridden(name):
                return f"{name} is overridden"
        trained = {attribute for attributes in self._optimized.values() for attribute in attributes}
        reasons = [obstacle(name, module, trained=name in trained) for name, module in modules.items()]
        reasons += [
            f"{name} is frozen"
            for name, p in self._parameters.items()
            if p is not None and not p.requires_grad
        ]
        return next(filter(None, reasons), None)

    def _parameters_of(self, attributes: Sequence[str]) -> dict[str, nn.Parameter]:
        named = self.named_parameters(remove_duplicate=False)
        chosen = {id(p): (name, p) for name, p in named if name.split(".")[0] in attributes}
        return dict(chosen.values())  # a trunk that two networks share is moved once

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) in (int, float, bool) and name in self.__dict__:
            self.__dict__[name] = value  # the clock is set at every collect, and torch's way is slow
            return
        if name in self._fused_replaces or isinstance(value, nn.Module | nn.Parameter):
            if isinstance(value, nn.Module) and name in vars(self).get("_modules", ()):
                self._custom.append(name)
            self.__dict__["_settled"] = False
        super().__setattr__(name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._settled = False
        super()._apply(*args, **kwargs)
        self.device = next((parameter.device for parameter in self.parameters()), self.device)
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As in torch. With `assign=True` the optimisers and kernels follow the new parameters."""
        self._settled = False
        return super().load_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # A copy binds its own views.
        return {**super().__getstate__(), "_fused": None, "_settled": False, "_watched": True}


def _check_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(f"cannot use device {device!r}: {str(error).splitlines()[0]}") from None
