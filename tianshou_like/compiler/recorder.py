"""Records one call of a method on a tape. The call really runs, and all of its effects are then undone."""

import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tianshou_like.compiler.arguments import (
    FLOATS,
    PLAIN,
    Unsupported,
    as_float,
    convert,
    flatten,
    tensors_in,
    with_floats,
)
from tianshou_like.compiler.hooks import FunctionHook, Operation, OperationHook, identity, without_functions
from tianshou_like.compiler.reads import Reads
from tianshou_like.compiler.rewrites import rewrite
from tianshou_like.compiler.tape import Entry, Name, Tape
from tianshou_like.nets.gpu import default_generators
from tianshou_like.nets.step import RECORDING, Step, take_step

ONE_AT_A_TIME = threading.RLock()
"""Held while recording, which changes classes, modules and generators for a moment."""
_INTO_PYTHON = {"_local_scalar_dense", "equal", "allclose"}


def record(owner: Any, call: Callable[..., Any], leaves: list[Any], reads: Reads | None) -> Tape:
    """The tape of one call.

    Args:
        owner: The module whose method it is.
        call: Calls the method with a tensor for each of `leaves`.
        leaves: The arrays and floats in its arguments.
        reads: Notes what it reads in Python. Without that, its effects in Python are not undone.
    """
    recorder = Recorder(owner, reads)
    arguments = list(map(recorder.argument, as_tensors(leaves, owner.device), leaves))
    with recorder.active():
        result = call(arguments)
    return recorder.finish(result)


def as_tensors(leaves: list[Any], device: torch.device | str = "cpu") -> list[Tensor]:
    """A copy of each array on `device`, one of each tensor where it is, and a float64 for each float."""

    def copy(leaf: Any) -> Tensor:
        if isinstance(leaf, np.ndarray):
            return torch.from_numpy(leaf.copy()).to(device)
        if isinstance(leaf, Tensor):
            return leaf.clone(memory_format=torch.contiguous_format)
        return torch.from_numpy(np.array(float(leaf)))

    return list(map(copy, leaves))


class Recorder:
    """Gives each tensor of a call a name, and writes each ATen operation on the tape."""

    def __init__(self, owner: Any, reads: Reads | None) -> None:
        self._tape = Tape()
        self._reads = reads
        self._names: dict[int, Name] = {}  # by the tensor's id
        self._named: list[Tensor] = []  # kept, so that no id is used again
        self._made: dict[Any, Name] = {}  # a tensor in each storage that the call made or was given
        named = (*owner.named_parameters(), *owner.named_buffers())
        self._state_names = {_place(tensor): Name(name) for name, tensor in named}
        self._state_storages: set[Any] = set()
        self._borrowed: set[Any] = set()  # the storages of NumPy arrays
        self._overwritten: list[tuple[Tensor, Tensor]] = []  # state that was written, and its values before
        self._device = owner.device
        self._generators = Generators(owner.device)
        self._failure: Unsupported | None = None
        self._is_muted = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """Record the torch code in the block."""
        token = RECORDING.set(self)
        tracing = self._reads.tracing(self._generators.note) if self._reads else nullcontext()
        try:
            with (
                torch.autograd.set_multithreading_enabled(
                    False
                ),  # a GPU's backward pass stays in this thread
                FunctionHook(self._function),
                OperationHook(self._operation),
                tracing,
            ):
                yield
            self._generators.check()
        finally:
            RECORDING.reset(token)
            self._generators.rewind()
            for tensor, before in reversed(self._overwritten):
                tensor.data.copy_(before)
        if self._failure:  # the method has caught it
            raise self._failure

    def argument(self, tensor: Tensor, leaf: Any) -> Tensor:
        """`tensor` as the method receives it for the array or float `leaf`."""
        self._tape.arguments.append(self._new_name(tensor))
        return self._float(tensor) if isinstance(leaf, FLOATS) else tensor

    def number(self, compute: Callable[[], float]) -> Tensor:
        """A 0-d tensor that holds what `compute` returns, afresh at each replay."""
        with self._muted():
            tensor = torch.tensor(contextvars.Context().run(compute), dtype=torch.float64)
            self._tape.numbers[self._new_name(tensor)] = compute
            return self._float(tensor)

    def step(self, step: Step, names: list[str]) -> Tensor:
        """Record a step of the parameters `names`, without taking it. The result stands for the norm."""
        with self._muted():
            labels = [f"{which} moment of {name}" for which in ("first", "second") for name in names]
            for label, tensor in zip(
                ["steps", *labels], [step.counter, *step.first_moments, *step.second_moments]
            ):
                self._state_names[_place(tensor)] = Name(f"{step.name}: {label}")
            return self._append(
                take_step, (step,), {}, lambda: step.counter.new_zeros((), dtype=torch.float32)
            )

    def finish(self, result: Any) -> Tape:
        """The tape, once the method has returned `result`."""
        tape = self._tape
        with without_functions():
            tape.result = convert(result, Tensor, self._name)
            if not any(entry.function is take_step for entry in tape.entries):
                tape.differentiable = {self._name(x) for x in tensors_in(result) if x.requires_grad}
        for other in flatten(tape.result):
            if not isinstance(other, (*FLOATS, *PLAIN)):
                what = "NumPy array" if isinstance(other, np.ndarray) else type(other).__name__
                raise Unsupported(f"it returns a {what}, which is no tensor or plain value")
        return tape

    def _float(self, tensor: Tensor) -> Tensor:
        self._tape.floats.add(self._names[id(tensor)])
        return as_float(tensor)

    @contextmanager
    def _muted(self) -> Iterator[None]:
        """The block is the recorder's own work, and no part of the method."""
        self._is_muted = True
        try:
            with self._reads.paused() if self._reads else nullcontext(), without_functions():
                yield
        except Unsupported as failure:
            raise self._remember(failure) from None
        finally:
            self._is_muted = False

    def _line(self) -> tuple[str, int] | None:
        return self._reads.line() if self._reads else None

    def _remember(self, failure: Unsupported) -> Unsupported:
        failure.line = failure.line or self._line()
        self._failure = failure
        return failure

    def _function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return with_floats(function, args, kwargs, rewrite)
        except Unsupported as failure:
            raise self._remember(failure) from None

    def _operation(self, operation: Operation) -> Any:
        if self._is_muted:
            return operation.run()
        with self._muted():
            if operation.name == "lift_fresh":
                return self._lift(operation.args[0])
            if operation.name == "_efficientzerotensor":  # autograd would compute with it on the meta device
                operation = Operation(torch.ops.aten.zeros.default, operation.args, operation.kwargs)
            if operation.name in _INTO_PYTHON:
                raise Unsupported("a tensor's value is needed in Python")
            for tensor in operation.written:
                self._prepare_write(operation, tensor)
            kwargs = {key: x for key, x in operation.kwargs.items() if key != "device" or str(x) != "cpu"}
            if operation.name == "_assert_async" and not operation.args[0].is_cpu:  # the replay checks it
                return self._append(operation.op, operation.args, kwargs, lambda: None)
            with self._drawing(operation.generator) if operation.draws else nullcontext():
                return self._append(operation.op, operation.args, kwargs, operation.run)

    def _append(self, function: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        args, kwargs = convert((args, kwargs), (Tensor, torch.Generator), self._name)
        found = run()
        results = list(map(self._new_name, tensors_in(found)))
        self._tape.entries.append(Entry(function, args, kwargs, results, self._line()))
        return found

    def _lift(self, tensor: Tensor) -> Tensor:
        """A tensor from `torch.tensor`, which each replay starts afresh, or one over a NumPy array."""
        if not tensor.is_cpu:
            source = self._lift(tensor.cpu().clone())
            return self._append(
                torch.ops.aten._to_copy.default, (source,), {"device": tensor.device}, lambda: tensor
            )
        if tensor.untyped_storage().resizable():
            return self._append(torch.tensor, (tensor.tolist(),), {"dtype": tensor.dtype}, lambda: tensor)
        self._borrowed.add(tensor.untyped_storage())
        return tensor

    def _prepare_write(self, operation: Operation, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage in self._borrowed:
            raise Unsupported("a write into a NumPy array")
        is_state = storage not in self._made
        if operation.is_view:
            is_given = is_state or self._made[storage] in self._tape.arguments
            if is_given or operation.name.startswith(("resize", "set")):
                raise Unsupported(f"{operation.op} changes a tensor's shape or memory in place")
        elif is_state:
            self._overwritten.append((tensor, tensor.clone()))

    @contextmanager
    def _drawing(self, generator: torch.Generator) -> Iterator[None]:
        if self._reads and generator not in self._generators:
            raise Unsupported("it draws from a generator that it makes at each call")
        self._tape.draws = True
        self._generators.check()
        self._generators.note(generator)
        yield
        for one in (generator, *default_generators(self._device).values()):
            self._generators.note(one)

    def _new_name(self, tensor: Tensor) -> Name:
        """A name for an argument, or for the result of an operation."""
        name = self._names[id(tensor)] = self._locate(Name(len(self._named)), tensor)
        self._named.append(tensor)
        if (storage := tensor.untyped_storage()) not in self._state_storages:
            self._made.setdefault(storage, name)
        return name

    def _name(self, value: Tensor | torch.Generator) -> Name:
        if isinstance(value, torch.Generator):
            return self._state_name(identity(value), value)
        if id(value) in self._names:
            return self._names[id(value)]
        storage = value.untyped_storage()
        if storage in self._made:  # a view that no operation made, such as `.data`
            layout = (self._made[storage], list(value.shape), value.stride(), value.storage_offset())
            self._append(torch.ops.aten.as_strided.default, layout, {}, lambda: value)
            return self._names[id(value)]
        if not storage.resizable() and any(_lies_in(storage, made) for made in self._made):
            raise Unsupported("a tensor's memory is passed around torch")
        self._state_storages.add(storage)
        self._named.append(value)
        return self._names.setdefault(id(value), self._locate(self._state_name(_place(value), value), value))

    def _locate(self, name: Name, tensor: Tensor) -> Name:
        if not (tensor.is_cpu or tensor.device == self._device) or tensor.layout != torch.strided:
            raise Unsupported(f"a tensor on {tensor.device} with the layout {tensor.layout}")
        if not tensor.is_cpu:
            self._tape.on_device.add(name)
        return name

    def _state_name(self, place: Any, value: Any) -> Name:
        name = self._state_names.setdefault(place, Name(f"state {len(self._tape.state)}"))
        self._tape.state.setdefault(name, value)
        return name


class Generators:
    """Torch's generators during a call. It puts them back, and notices code that seeds or rewinds one.

    It starts with the default ones for `device`, and any among `others`.
    """

    def __init__(self, device: torch.device, others: Iterable[Any] = ()) -> None:
        self._first: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._latest: dict[int, tuple[torch.Generator, Tensor]] = {}
        for generator in (*default_generators(device).values(), *others):
            if isinstance(generator, torch.Generator):
                self.note(generator)

    def __contains__(self, generator: torch.Generator) -> bool:
        return identity(generator) in self._first

    def note(self, generator: torch.Generator) -> None:
        """Note where `generator` stands."""
        self._latest[identity(generator)] = generator, generator.get_state()
        self._first = self._latest | self._first

    def check(self) -> None:
        """Refuse the recording if a generator has changed since it was last noted."""
        if not all(generator.get_state().equal(state) for generator, state in self._latest.values()):
            raise Unsupported("it sets the state of a generator, which a replay would not")

    def rewind(self) -> None:
        """Put each back to where it was first noted."""
        for generator, state in self._first.values():
            generator.set_state(state)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for a parameter and its `.data`."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _lies_in(storage: Any, other: Any) -> bool:
    return 0 <= storage.data_ptr() - other.data_ptr() < other.nbytes()
