"""Turns a tape into instructions for the CPU's kernels.

The tape is played in torch, which gives each result's shape and layout, but without its writes to state.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tianshou_like.compiler.arguments import Unsupported, tensors_in
from tianshou_like.compiler.code import F32, F64, Buffer, Instruction, View, constant, scratch
from tianshou_like.compiler.decompositions import DECOMPOSED, decompose
from tianshou_like.compiler.emitter import Emitter, flat
from tianshou_like.compiler.hooks import Operation, OperationHook
from tianshou_like.compiler.recorder import Generators, as_tensors
from tianshou_like.compiler.rules import COMPARISONS, ELEMENTWISE, RULES, elementwise
from tianshou_like.compiler.tape import Entry, Tape
from tianshou_like.kernels import encoding, optim
from tianshou_like.kernels.lines import EXACT_BELOW
from tianshou_like.nets.step import Step, divergence, take_step

_FROM_NUMBERS_ALONE = {"arange", "linspace", "eye"}
_COVERED = {*DECOMPOSED, *RULES, *ELEMENTWISE, *_FROM_NUMBERS_ALONE}
_DTYPES = {getattr(torch, dtype.name): dtype for dtype in encoding.DTYPES} | {torch.bool: np.dtype("uint8")}
_DRAWS = {"rand", "randn", "randint", "randperm", "normal"}
_DRAWS_LIKE = {"rand_like", "randn_like", "randint_like"}
_DRAWS_INTO = {"normal", "uniform", "bernoulli", "exponential", "random", "cauchy", "geometric", "log_normal"}


class Lowering:
    """The instructions of a tape, and the places of its arguments, live numbers and results.

    Args:
        tape: The tape.
        leaves: Arrays and floats that it could be played on.
    """

    def __init__(self, tape: Tape, leaves: list[Any]) -> None:
        self.emit = Emitter()
        self.draws: list[Callable[[], object]] = []  # torch makes them, so both backends get the same numbers
        self._storages = _Storages()
        self._operations = OperationHook(self._operation)
        arguments = as_tensors(leaves)
        numbers = as_tensors([compute() for compute in tape.numbers.values()])
        self.arguments = list(map(self._storages.new, arguments))
        self.numbers = list(map(self._storages.new, numbers))
        generators = Generators(torch.device("cpu"), tape.state.values())
        try:
            result = tape.play(arguments, numbers, self._perform)
        finally:
            generators.rewind()
        self.results = list(map(self._result, tensors_in(result)))

    def _result(self, tensor: Tensor) -> tuple[View, np.dtype[Any]]:
        view = self._storages.view(tensor)
        if view.buffer.address is not None:
            view, source = scratch(view.shape, view.buffer.dtype), view
            self.emit.map("copy", view, source)
        return view, np.dtype(str(tensor.dtype).removeprefix("torch."))

    def _perform(self, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            if entry.function is take_step:
                return self._step(*args)
            with self._operations:
                return entry.function(*args, **kwargs)
        except Unsupported as failure:
            failure.line = entry.line
            raise

    def _step(self, step: Step) -> Tensor:
        moved = [*step.weights, *step.first_moments, *step.second_moments]
        if not all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in moved):
            raise Unsupported(f"a parameter of the {step.name} optimiser is not contiguous float32")
        norm = torch.zeros((), dtype=torch.float32)
        outputs = [self._storages.new(norm), *self._storages.views([step.counter, *moved])]
        given = self._storages.views([step.loss, step.lr, step.unless, *step.grads])
        inputs = [self.emit.contiguous(x) if isinstance(x, View) else constant(x) for x in given]
        inputs.insert(3, constant(step.options, F64))
        outputs, inputs = list(map(flat, outputs)), list(map(flat, inputs))
        kind, error = optim.KINDS[step.kind], functools.partial(divergence, step.name)
        self.emit.code.append(Instruction(encoding.STEP, outputs, inputs, kind, (len(step.grads),), error))
        return norm

    def _operation(self, operation: Operation) -> Any:
        """Run an ATen operation and lower it. Torch code here is lowered only within `_operations`."""
        if operation.name == "lift_fresh":
            self._fill(self._storages.new(operation.args[0]), operation.args[0])
            return operation.args[0]
        if operation.is_view:
            return operation.run()
        self._vet(operation)
        return self._draw(operation) if _is_plain_draw(operation) else self._compute(operation)

    def _vet(self, operation: Operation) -> None:
        if operation.has_out or not (operation.name in _COVERED or _is_plain_draw(operation)):
            raise Unsupported(f"the operation {operation.op}")
        given = {view.buffer for view in self.arguments}
        _refuse_large_integers([x for x in operation.tensors if self._storages.view(x).buffer in given])
        if operation.in_place:
            target, *sources = operation.tensors
            if any(self._storages.overlap(target, source) for source in sources):
                raise Unsupported(f"{operation.op} writes over what it reads, which torch leaves undefined")

    def _fill(self, out: View, values: Tensor) -> None:
        _refuse_large_integers([values])
        self.emit.map("copy", out, constant(values.numpy(), out.buffer.dtype))

    def _draw(self, operation: Operation) -> Tensor:
        again = operation
        if operation.tensors:  # which numbers go where depends on its layout
            model, *others = operation.args
            stand_in = torch.empty_strided(model.shape, model.stride(), dtype=model.dtype)
            again = replace(operation, args=[stand_in, *others])
        drawn = again.run()
        _refuse_large_integers([drawn])
        self.draws.append(again.run if again.in_place else lambda: drawn.copy_(again.run()))
        with self._operations:
            return operation.args[0].copy_(drawn) if operation.in_place else drawn.clone()

    def _compute(self, operation: Operation) -> Any:
        """Torch's own result comes first, for its errors, and for the layout that a replay must give it."""
        expected = operation.try_out()
        results = list(expected) if isinstance(expected, tuple) else [expected]
        if "empty" not in operation.name:
            _refuse_large_integers(results)
        if all(x is not None and not x.numel() for x in results):
            self._place(operation, results)
        elif (found := self._decompose(operation, expected)) is not NotImplemented:
            return found
        else:
            self._lower(operation, self._place(operation, results), expected)
        if not operation.in_place:
            return expected
        target = operation.args[0]
        return target if self._storages.outlives_call(target) else target.copy_(expected)

    def _place(self, operation: Operation, results: list[Any]) -> list[Any]:
        if operation.in_place:
            return [self._storages.view(operation.args[0])]
        return [None if x is None else self._storages.new(x) for x in results]

    def _decompose(self, operation: Operation, expected: Any) -> Any:
        with self._operations:
            found = decompose(operation.name, operation.arguments, expected)
            if found is NotImplemented:
                return found
            if operation.in_place:
                return operation.args[0].copy_(found)
            if isinstance(expected, tuple):
                return tuple(self._conform(operation, *pair) for pair in zip(found, expected))
            return self._conform(operation, found, expected)

    def _conform(self, operation: Operation, found: Tensor, expected: Tensor | None) -> Tensor | None:
        """`found` as torch would return it: in new memory, with the dtype and strides of `expected`."""
        if expected is None:
            return None
        if not expected.numel():
            return torch.empty_like(expected)
        if found.shape != expected.shape:
            raise Unsupported(f"the operation {operation.op} with these arguments")
        view = self._storages.view(found)
        is_new = all(self._storages.view(x).buffer is not view.buffer for x in operation.tensors)
        if is_new and found.dtype == expected.dtype and _strides(found) == _strides(expected):
            return found.as_strided(expected.shape, expected.stride())
        return torch.empty_strided(expected.shape, expected.stride(), dtype=expected.dtype).copy_(found)

    def _lower(self, operation: Operation, outs: list[Any], expected: Any) -> None:
        name, arguments = operation.name, self._storages.views(operation.arguments)
        _refuse_large_integers(arguments)
        if name in ELEMENTWISE:
            dtype = torch.result_type(*operation.args[:2]) if name in COMPARISONS else expected.dtype
            elementwise(self.emit, name, outs[0], arguments, _scratch_dtype(dtype))
        elif name in RULES:
            RULES[name](self.emit, outs if isinstance(expected, tuple) else outs[0], *arguments)
        elif name in _FROM_NUMBERS_ALONE and not operation.tensors:
            self._fill(outs[0], expected)
        else:
            raise Unsupported(f"the operation {operation.op} with these arguments")


class _Storages:
    """One buffer for each storage, so that tensors that share memory in torch share it in a replay."""

    def __init__(self) -> None:
        self._buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()

    def new(self, tensor: Tensor) -> View:
        """Give the memory of `tensor`, which the call made or was given, a place in scratch memory."""
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.itemsize
        self._buffers[storage] = Buffer(
            size, _scratch_dtype(tensor.dtype), is_bool=tensor.dtype == torch.bool
        )
        return self.view(tensor)

    def view(self, tensor: Tensor) -> View:
        """Where `tensor` is. One that the call did not make is used where it lies."""
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise Unsupported(f"a tensor on {tensor.device} with the layout {tensor.layout}")
        storage, is_bool = tensor.untyped_storage(), tensor.dtype == torch.bool
        dtype = _stored_dtype(tensor.dtype)
        if storage not in self._buffers:
            size = storage.nbytes() // tensor.itemsize
            self._buffers[storage] = Buffer(size, dtype, storage.data_ptr(), storage, is_bool)
        buffer = self._buffers[storage]
        if buffer.is_bool != is_bool or not (is_bool or buffer.dtype == dtype):
            raise Unsupported("a view of a tensor's memory as another dtype")
        return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def views(self, argument: Any) -> Any:
        """`argument` with views in place of its tensors."""
        if isinstance(argument, list | tuple):
            return [self.views(item) for item in argument]
        return self.view(argument) if isinstance(argument, Tensor) else argument

    def outlives_call(self, tensor: Tensor) -> bool:
        """Whether `tensor` was there before the call, and is no argument."""
        return self.view(tensor).buffer.address is not None

    def overlap(self, a: Tensor, b: Tensor) -> bool:
        """Whether two tensors have an element in common, other than by being the same."""
        first, second = self.view(a), self.view(b)
        if first.buffer is not second.buffer or _layout(first) == _layout(second):
            return False
        return np.shares_memory(a.numpy(force=True), b.numpy(force=True))


def _layout(view: View) -> tuple[Any, ...]:
    return view.offset, [(n, stride) for n, stride in zip(view.shape, view.strides) if n != 1]


def _scratch_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """How scratch memory stores the values of a tensor."""
    return F32 if dtype == torch.bool else _stored_dtype(dtype)


def _stored_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype not in _DTYPES:
        raise Unsupported(f"a tensor of {dtype}")
    return _DTYPES[dtype]


def _is_plain_draw(operation: Operation) -> bool:
    """Whether it is a draw that depends on no tensor's values."""
    if operation.name in _DRAWS_LIKE or (operation.in_place and operation.name in _DRAWS_INTO):
        return len(operation.tensors) == 1
    return operation.name in _DRAWS and not operation.tensors


def _strides(tensor: Tensor) -> list[int]:
    """Its offset, and the strides that matter."""
    return [int(tensor.storage_offset()), *(step for n, step in zip(tensor.shape, tensor.stride()) if n > 1)]


def _refuse_large_integers(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, Tensor) and value.dtype == torch.int64 and value.numel():
            value = max(-int(value.min()), int(value.max()))
        if isinstance(value, int) and abs(value) >= EXACT_BELOW:
            raise Unsupported("an integer beyond 2**53, which the kernels would round")
