"""Lays torch parameters out in flat vectors, so that the kernels and the modules share memory."""

import operator
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.core.tree import Array
from tianshou_like.kernels import optim
from tianshou_like.kernels.mlp import aligned_zeros, make_nets
from tianshou_like.nets import MLP, Optimizer

_KINDS = {"adam": optim.ADAM, "rmsprop": optim.RMSPROP, "rmsprop_tf": optim.RMSPROP_TF}
_is_trained = operator.attrgetter("requires_grad")


def obstacle(name: str, module: nn.Module, *, trained: bool) -> str | None:
    """Why the kernels would not compute what `module` does, or None if they would."""
    if type(module) is not MLP:
        return f"{name} is a custom module"
    kinds = [type(layer) for layer in module.layers]
    if set(kinds[::2]) != {nn.Linear} or set(kinds[1::2]) not in ({nn.ReLU}, {nn.Tanh}, set()):
        return f"{name} has layers other than Linear with ReLU or tanh"
    names = [f"layers.{i}.{part}" for i in range(0, len(kinds), 2) for part in ("weight", "bias")]
    if len(kinds) % 2 == 0 or [key for key, _ in module.named_parameters()] != names:
        return f"{name} has been restructured"
    if any(hooks for hooks in _hook_tables(module)):
        return f"{name} has hooks"
    if any(p.device.type != "cpu" or p.dtype != torch.float32 for p in module.parameters()):
        return f"{name} is not float32 on the CPU"
    if trained and not all(parameter.requires_grad for parameter in module.parameters()):
        return f"{name} has frozen parameters"
    return None


class Fused:
    """The kernels' view of a policy: `nets` and `opts` by name, and `vectors` for bare parameters."""

    def __init__(self, modules: Mapping[str, MLP], optimizers: Mapping[str, Optimizer]) -> None:
        self.opts: dict[str, optim.Opt] = {}
        self.vectors: dict[str, tuple[Array, Array]] = {}  # the values and their gradients
        self._watches: dict[str, _Watch] = {}
        bare: list[Tensor] = []
        homes: dict[int, Array] = {}  # the weights and gradients from each parameter on
        for name, optimizer in optimizers.items():
            vectors = _gather(optimizer.parameters.values(), homes)
            for key, parameter in optimizer.parameters.items():
                home, (first, second) = homes[id(parameter)], optimizer.moments[key]
                optimizer.moments[key] = _move(first, home[2]), _move(second, home[3])
                if "." not in key:
                    self.vectors[key] = home[0, : parameter.numel()], home[1, : parameter.numel()]
                    bare.append(parameter)
            kind = _KINDS[optimizer.kind]
            self.opts[name] = optim.Opt(
                vectors, optimizer.steps, kind, optimizer.eps, optimizer.max_grad_norm
            )
        layouts = {}
        for name, module in modules.items():
            parameters = list(module.parameters())
            if id(parameters[0]) not in homes:
                _gather(parameters, homes)
            weights, grads = homes[id(parameters[0])][:2, : sum(p.numel() for p in parameters)]
            sizes = np.array([parameters[0].shape[1], *(len(bias) for bias in parameters[1::2])])
            tanh = any(type(layer) is nn.Tanh for layer in module.layers)
            layouts[name] = weights, grads, sizes, tanh
            self._watches[name] = _Watch(module, bare)
        self.nets = make_nets(layouts, 64)
        self._rows, self._whole = 64, _Watch(nn.ModuleDict(modules), bare)
        self._trained = list(map(_is_trained, self._whole.parameters))

    def reserve(self, rows: int) -> None:
        """Make room for batches of `rows` rows."""
        if rows > self._rows:
            self._rows = rows
            self.nets = make_nets({name: net[:4] for name, net in self.nets.items()}, rows)

    def intact(self, name: str | None = None) -> bool:
        """Whether the module `name` still computes what the kernels do. For None: all, and what is frozen."""
        if name is not None:
            return self._watches[name].intact()
        return self._whole.intact() and list(map(_is_trained, self._whole.parameters)) == self._trained


class _Watch:
    """Notices what torch does silently: a parameter moved or replaced, a layer or hook added.

    It runs before every action, hence the loops that stay in C.
    """

    def __init__(self, module: nn.Module, bare: list[Tensor]) -> None:
        self.parameters = [*module.parameters(), *bare]
        self._addresses = list(map(Tensor.data_ptr, self.parameters))
        tables = [table for part in module.modules() for table in (part._parameters, part._modules) if table]
        self._views, self._hooks = [table.values() for table in tables], _hook_tables(module)
        self._members = list(chain.from_iterable(self._views))

    def intact(self) -> bool:
        members = list(chain.from_iterable(self._views))
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and list(map(Tensor.data_ptr, self.parameters)) == self._addresses
            and not any(self._hooks)
        )


def _hook_tables(module: nn.Module) -> list[Any]:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
    return [getattr(part, kind) for part in module.modules() for kind in kinds]


def _gather(parameters: Iterable[nn.Parameter], homes: dict[int, Array]) -> Array:
    """Move `parameters` into row 0 of a new (4, size) array, and note in `homes` where each starts."""
    parameters = list(parameters)
    size = -(-sum(parameter.numel() for parameter in parameters) // 16) * 16
    vectors, start = aligned_zeros(4 * size).reshape(4, size), 0
    for parameter in parameters:
        homes[id(parameter)] = vectors[:, start:]
        parameter.data = _move(parameter.data, vectors[0, start:])
        start += parameter.numel()
    return vectors


def _move(tensor: Tensor, flat: Array) -> Tensor:
    """A view of the start of `flat` that holds `tensor`. A matrix lies transposed, as (inputs, outputs)."""
    view = torch.from_numpy(flat[: tensor.numel()].reshape(tensor.shape[::-1]).T)
    return view.copy_(tensor)
