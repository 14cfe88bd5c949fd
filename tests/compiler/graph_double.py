"""Lets the CPU pass for a GPU that replays graphs, by a double of `nets.gpu.Cuda`."""

import collections
import contextlib
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tianshou_like.compiler import executor, graph
from tianshou_like.compiler.arguments import convert, tensors_in
from tianshou_like.compiler.hooks import OperationHook
from tianshou_like.envs.tensors import to_host
from tianshou_like.learning import rollout
from tianshou_like.nets import gpu

COUNTS = collections.Counter()
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "lift_fresh"}


class Double:
    """A replay repeats the ATen calls of the capture on the same memory, and runs none of its Python."""

    def __init__(self, device):
        self._device = device

    def pinned(self, size):
        block = torch.full((size,), 255, dtype=torch.uint8)
        block.is_block = True
        return block

    def wait(self):
        COUNTS["waits"] += 1

    def capture(self, body):
        self._calls = []
        with OperationHook(self._note):  # it has effects, as the trial runs on a GPU do
            outputs = body()
        return self._replay, outputs

    def _note(self, operation):
        if operation.op is torch.ops.aten._assert_async.default:  # only a step on the CPU makes this one
            return None
        is_masked = "index" in operation.name and any(x.dtype == torch.bool for x in operation.tensors[1:])
        is_foreign = any(x.device != self._device for x in operation.tensors)
        if operation.name in _READS or operation.name == "_assert_async" or is_masked or is_foreign:
            raise RuntimeError(f"called a synchronizing operation, {operation.op}")
        found = operation.run()
        if not operation.is_view:
            results = [] if operation.in_place else found
            # Views of their own, as a later call may change a tensor's shape in place.
            noted = convert((operation.args, operation.kwargs, results), Tensor, Tensor.detach)
            self._calls.append((operation.op, *noted))
        return found

    def _replay(self):
        COUNTS["replays"] += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch._C.DisableTorchFunction():
            for op, args, kwargs, results in self._calls:
                found = op(*args, **kwargs)
                for result, value in zip(tensors_in(results), tensors_in(found)):
                    result.copy_(value)


def _with_places(tape, *args):
    """Label all as the device's but floats, constants, bare draws, and what comes from those alone."""
    tape.on_device |= {name for name, value in tape.state.items() if isinstance(value, Tensor)}
    tape.on_device |= set(tape.arguments) - tape.floats
    for entry in tape.entries:
        names, label = graph._names(entry), entry.function.__name__
        is_bare = entry.function is torch.tensor or label.startswith("rand")
        if tape.on_device.intersection(names) or label.startswith("_to_copy") or not (names or is_bare):
            tape.on_device.update(entry.results)
    return graph.Graph(tape, *args)


@contextlib.contextmanager
def graphs_on_the_cpu():
    with (
        mock.patch.dict(gpu.DRIVERS, cpu=Double),
        mock.patch.object(executor, "Graph", _with_places),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # its LSTM needs gradients switched on
        yield


class _Traffic(TorchFunctionMode):
    """Counts what would cross to or from a real GPU. Only with `force` does `numpy` read from one."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "copy_" and any(hasattr(x, "is_block") for x in args):
            COUNTS["down" if hasattr(args[0], "is_block") else "up"] += 1
        elif name in ("item", "tolist", "__bool__", "__float__", "__int__", "cpu") or kwargs.get("force"):
            COUNTS.update(["down", "waits"])
        elif name == "as_tensor" and isinstance(args[0], np.ndarray):
            COUNTS.update(["up", "waits"])
        return function(*args, **kwargs)


def _counting_to_host(tree):
    if tensors_in(tree):
        COUNTS.update(["down", "waits"])
    return to_host(tree)


def traffic(work):
    """The least that `work` costs in six calls. The others may record, or compare a recording."""
    found = []
    for _ in range(6):
        COUNTS.clear()
        with _Traffic(), mock.patch.object(rollout, "to_host", _counting_to_host):
            work()
        found.append({name: COUNTS[name] for name in ("up", "down", "waits", "replays")})
    return min(found, key=lambda counts: sum(counts.values()))
