"""Replays a tape on a GPU, as one graph. A call is at most one copy each way, and one wait.

What the method computes on the CPU, from floats, constants and the CPU's generator, is played there before
each replay. All that the device needs of it goes up in one block, together with the arrays.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tianshou_like.compiler.arguments import Unsupported, convert, flatten, tensors_in
from tianshou_like.compiler.method import Method
from tianshou_like.compiler.program import NoGraph
from tianshou_like.compiler.recorder import Generators
from tianshou_like.compiler.tape import Entry, Name, Tape
from tianshou_like.core.spaces import Array
from tianshou_like.nets.gpu import DRIVERS, on_device
from tianshou_like.nets.step import TAKEN, divergence, take_step

_ALIGNMENT = 16  # bytes


class Graph:
    """Runs a tape on other arguments. Building it leaves no trace in the tape's state or in a generator.

    Args:
        tape: What to run.
        leaves: Arrays, tensors and floats that it could be run on.
        owner: The module whose method it is.
        method: That method.
        unchecked: Where a replay that does not wait leaves its flags, for `check_replays`.
    """

    def __init__(
        self, tape: Tape, leaves: list[Any], owner: Any, method: Method, unchecked: list[Any]
    ) -> None:
        self._tape, self._unchecked = tape, unchecked
        self._driver = DRIVERS[owner.device.type](owner.device)
        self._parameters = list(owner.parameters())
        self._is_lazy = method.keeps_results(leaves)
        self._is_numpy = method.numpy and not self._is_lazy
        self._lock = threading.Lock()
        self._steps = [entry.args[0] for entry in tape.entries if entry.function is take_step]
        self._host, self._entries, self._results = _split(tape)
        self._inputs = {  # where a tensor that is on the device already is copied to, by its place
            place: leaf.new_empty(leaf.shape) for place, leaf in enumerate(leaves) if on_device(leaf)
        }
        self._sent = [
            name for place, name in enumerate(tape.arguments) if not isinstance(leaves[place], Tensor)
        ]
        self._sent += [*tape.numbers, *self._host.result]
        state = [(x, x.detach().clone()) for x in tape.state.values() if isinstance(x, Tensor)]
        generators = Generators(owner.device, tape.state.values())
        try:
            examples = self._from_host(convert(leaves, Tensor, Tensor.clone))
            self._up = _Block([torch.from_numpy(np.array(x, order="C")) for x in examples], _ALIGNMENT)
            self._block = torch.empty(self._up.size, dtype=torch.uint8, device=owner.device)
            self._upload(examples, leaves)
            versions = {place: tensor._version for place, tensor in self._inputs.items()}
            self._replay, (self._outputs, self._packed) = self._driver.capture(self._play)
            self._written = [place for place, x in self._inputs.items() if x._version != versions[place]]
        finally:
            generators.rewind()
            for tensor, before in state:
                tensor.data.copy_(before)
        self._received = self._driver.pinned(self._down.size)

    def run(self, leaves: Sequence[Any]) -> Any:
        """The method's result for these arrays, tensors and floats."""
        with self._lock:
            self._upload(self._from_host(leaves), leaves)
            for step in self._steps:
                step.known.count = None
            self._replay()
            for place in self._written:
                leaves[place].copy_(self._inputs[place])
            results: list[Any] = list(map(self._copy_of, self._results, self._outputs))
            if self._packed is not None and self._is_lazy:
                self._unchecked.append((self, self._packed.clone()))
            elif self._packed is not None:
                self._received.copy_(self._packed, non_blocking=True)
                self._driver.wait()
                results += [x.copy() if x.ndim else x.item() for x in self._check(self._received.numpy())]
        remaining = iter(results)
        return convert(self._tape.result, Name, lambda _: next(remaining))

    def _from_host(self, leaves: Sequence[Any]) -> list[Any]:
        """What the block takes for a call, in the order of `_sent`."""
        numbers = [compute() for compute in self._tape.numbers.values()]
        values = [x if isinstance(x, np.ndarray) else float(x) for x in leaves if not isinstance(x, Tensor)]
        values += map(float, numbers)
        if not self._host.entries:
            return values
        computed = self._host.play(list(map(_on_host, leaves)), list(map(_on_host, numbers)))
        return values + [tensor.numpy() for tensor in computed]

    def _upload(self, values: list[Any], leaves: Sequence[Any]) -> None:
        if values:
            pinned = self._driver.pinned(self._up.size)  # the last call's may still be on its way
            for place, value in zip(self._up.arrays(pinned.numpy()), values):
                place[...] = value
            self._block.copy_(pinned, non_blocking=True)
        if self._inputs:
            torch._foreach_copy_(list(self._inputs.values()), [leaves[place] for place in self._inputs])

    @torch.no_grad()
    def _play(self) -> tuple[list[Tensor], Tensor | None]:
        """All that the graph holds. It returns the results that stay, and the bytes for the host."""
        values = self._tape.state | {self._tape.arguments[place]: x for place, x in self._inputs.items()}
        for name, tensor in zip(self._sent, self._up.tensors(self._block)):
            values[name] = tensor.clone() if tensor.ndim else tensor  # the tape counts offsets from 0
        taken: list[tuple[str, Any, Tensor]] = []
        token = TAKEN.set(taken)
        try:
            for entry, expiring in zip(self._entries, _expiring(self._entries, self._results)):
                args, kwargs = convert((entry.args, entry.kwargs), Name, values.__getitem__)
                found = _perform(entry, args, kwargs, taken)
                values.update(zip(entry.results, tensors_in(found), strict=True))
                for name in expiring:
                    del values[name]
        finally:
            TAKEN.reset(token)
        results = [values[name] for name in self._results]
        self._checks = [(name, loss is not None) for name, loss, _ in taken]
        wanted = [x for _, loss, failed in taken for x in (failed, failed if loss is None else loss.float())]
        wanted += [self._tape.state[step.counter] for step in self._steps]
        wanted += results if self._is_numpy else []
        self._down = _Block(wanted, 1)
        packed = torch.cat(list(map(_bytes, wanted))) if wanted else None
        return [] if self._is_numpy else results, packed

    def _copy_of(self, name: Name, output: Tensor) -> Tensor:
        """The next replay overwrites `output`."""
        if name in self._tape.differentiable and not self._is_lazy:
            return NoGraph.apply(output, *self._parameters)
        return output.detach().clone()

    def _check(self, packed: Array) -> list[Array]:
        """Raise if a step or an assertion of a replay has failed. Returns the results among its bytes."""
        values = iter(self._down.arrays(packed))
        for (name, is_step), failed, loss in zip(self._checks, values, values):
            if failed:
                raise divergence(name, float(loss)) if is_step else ValueError(name)
        for step, count in zip(self._steps, values):
            step.known.count = None if self._is_lazy else int(count)
        return list(values)


def check_replays(unchecked: list[tuple[Graph, Tensor]]) -> None:
    """Raise what the replays that did not wait would have raised, with one wait for all. Empties the list."""
    graphs, flags = zip(*unchecked)
    unchecked.clear()
    parts = np.split(torch.cat(flags).numpy(force=True), np.cumsum(list(map(len, flags)))[:-1])
    for graph, part in zip(graphs, parts):
        graph._check(part)


class _Block:
    """Where tensors like `examples` lie in a row of bytes, each at a multiple of `alignment`."""

    def __init__(self, examples: list[Tensor], alignment: int) -> None:
        self.size = 0
        self._places = []
        for x in examples:
            numpy_dtype = np.dtype(str(x.dtype).removeprefix("torch."))
            self._places.append((self.size, x.nbytes, tuple(x.shape), x.dtype, numpy_dtype))
            self.size += -(-x.nbytes // alignment) * alignment

    def arrays(self, memory: Array) -> list[Array]:
        return [np.ndarray(shape, dtype, memory, start) for start, _, shape, _, dtype in self._places]

    def tensors(self, memory: Tensor) -> list[Tensor]:
        return [memory[at : at + n].view(dtype).view(shape) for at, n, shape, dtype, _ in self._places]


def _perform(entry: Entry, args: Any, kwargs: dict[str, Any], taken: list[Any]) -> Any:
    if entry.function is torch.ops.aten._assert_async.msg:  # it would leave CUDA unusable, so it is a flag
        return taken.append((args[1], None, ~args[0] | (taken[-1][2] if taken else False)))
    try:
        return entry.function(*args, **kwargs)
    except RuntimeError as error:
        raise Unsupported(
            f"no graph can hold {entry.function.__name__}: {error!s:.200}", entry.line
        ) from error


def _split(tape: Tape) -> tuple[Tape, list[Entry], list[Name]]:
    """The CPU's part of `tape`, which returns what it sends; and the device's entries and results."""
    host, entries = replace(tape, entries=[], result=[]), []

    def send(name: Name) -> Name:
        if name in tape.on_device or name in tape.floats:
            return name
        if isinstance(tape.state.get(name), torch.Generator):
            raise Unsupported("it draws on the GPU from a generator of its own")
        host.result.append(Name(f"sent {len(host.result)}"))  # a copy, as a later entry may change it
        layout = {"memory_format": torch.contiguous_format}
        host.entries.append(Entry(torch.clone, (name,), layout, host.result[-1:], None))
        return host.result[-1]

    for entry in tape.entries:
        if tape.on_device.isdisjoint([*_names(entry), *entry.results]):
            host.entries.append(entry)
        elif tape.on_device.issuperset(entry.results):
            args, kwargs = convert((entry.args, entry.kwargs), Name, send)
            entries.append(entry._replace(args=args, kwargs=kwargs))
        else:
            raise Unsupported("a tensor goes from the GPU to the CPU", entry.line)
    return host, entries, [send(name) for name in flatten(tape.result) if isinstance(name, Name)]


def _names(entry: Entry) -> list[Name]:
    return [x for x in flatten((entry.args, entry.kwargs)) if isinstance(x, Name)]


def _expiring(entries: list[Entry], results: list[Name]) -> list[list[Name]]:
    """For each entry, the tensors that nothing needs after it, so that the graph can reuse their memory."""
    last = {name: index for index, entry in enumerate(entries) for name in (*_names(entry), *entry.results)}
    expiring: list[list[Name]] = [[] for _ in entries]
    for name, index in last.items():
        if name not in results:
            expiring[index].append(name)
    return expiring


def _on_host(leaf: Any) -> Any:
    """What the CPU's part of a tape gets for a leaf. It reads none of the arrays."""
    return leaf if isinstance(leaf, np.ndarray | Tensor) else torch.from_numpy(np.array(float(leaf)))


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    return (flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)
