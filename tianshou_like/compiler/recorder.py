"""Watches one call of torch code, and notes its instructions.

The call really runs, but for its writes to tensors that outlive it. The generators are put back afterwards.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tianshou_like.compiler.code import F64, Buffer, Instruction, View, constant
from tianshou_like.compiler.decompositions import DECOMPOSED, decompose
from tianshou_like.compiler.draws import Generators, first_draw, is_plain_draw
from tianshou_like.compiler.emitter import Emitter, flat
from tianshou_like.compiler.floats import Floats
from tianshou_like.compiler.hooks import FunctionHook, Operation, OperationHook, identity
from tianshou_like.compiler.lowering import COMPARISONS, ELEMENTWISE, RULES, elementwise
from tianshou_like.compiler.memory import Memory, scratch_dtype
from tianshou_like.core.recording import RECORDING, Unsupported
from tianshou_like.kernels import encoding, optim
from tianshou_like.kernels.lines import EXACT_BELOW
from tianshou_like.nets.optim import Optimizer, divergence

_FROM_NUMBERS_ALONE = {"arange", "linspace", "eye"}
_COVERED = {*DECOMPOSED, *RULES, *ELEMENTWISE, *_FROM_NUMBERS_ALONE}
_INTO_PYTHON = {"_local_scalar_dense", "equal", "allclose"}


class Recorder:
    """What one call did: its instructions, the draws and numbers that they need, and what else it touched."""

    def __init__(self) -> None:
        self.emit = Emitter()
        self.draws: list[Callable[[], object]] = []
        self.drawn: dict[Buffer, str] = {}  # where each draw lands, and what is drawn
        self.numbers: list[tuple[View, Callable[[], float]]] = []
        self.optimizers: list[Optimizer] = []
        self.borrowed: list[Buffer] = []  # NumPy's memory, of arrays that may have been made in the call
        self.lifted_arrays = False  # whether it took in an array or a generator, which may be new as well
        self._memory = Memory()
        self._arguments: set[Buffer] = set()
        self._floats = Floats()
        self._generators = Generators()
        self._operations = OperationHook(self._operation)
        self._failure: Unsupported | None = None
        self._is_muted = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """Record the torch code in the block."""
        token = RECORDING.set(self)
        try:
            with FunctionHook(self._function), self._operations:
                yield
            self._generators.check()
        finally:
            RECORDING.reset(token)
            self._generators.rewind()
        if self._failure:  # the code has caught it
            raise self._failure

    def new(self, argument: Tensor, *, is_float: bool) -> View:
        """Give an argument of the call a place in scratch memory."""
        view = self._memory.new(argument)
        self._arguments.add(view.buffer)
        if is_float:
            self._floats.add(argument)
        return view

    def view(self, tensor: Tensor) -> View:
        """Where a replay finds `tensor`."""
        return self._memory.view(tensor)

    def number(self, compute: Callable[[], float]) -> Tensor:
        """A 0-d tensor that holds what `compute` returns, afresh at each replay."""
        with self._handling(muted=True):
            # In an empty context nothing is being recorded, so what `compute` reads is not watched.
            tensor = torch.tensor(contextvars.Context().run(compute), dtype=torch.float64)
            self._floats.add(tensor)
            self.numbers.append((self._memory.new(tensor), compute))
        return tensor

    def step(self, optimizer: Optimizer, grads: dict[str, Tensor], loss: Any, lr: Any, unless: Any) -> Tensor:
        """Record an optimiser's step, and return the gradient's norm as a 0-d tensor."""
        with self._handling(muted=True):
            self.optimizers.append(optimizer)
            moved: list[Tensor] = [optimizer.parameters[name] for name in grads]
            moved += [optimizer.moments[name][which] for which in (0, 1) for name in grads]
            if not all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in moved):
                raise Unsupported(f"a parameter of the {optimizer.name} optimiser is not contiguous float32")
            norm = torch.zeros((), dtype=torch.float32)
            self._floats.add(norm)
            steps = torch.frombuffer(optimizer._steps, dtype=torch.int64)
            outputs = [self._memory.new(norm), self.view(steps), *map(self.view, moved)]
            options = (optimizer.eps, optimizer.max_grad_norm, *optimizer.betas, optimizer.weight_decay)
            given = self._memory.views([loss, lr, unless, *grads.values()])
            inputs = [self.emit.contiguous(x) if isinstance(x, View) else constant(x) for x in given]
            inputs.insert(3, constant(options, F64))
            outputs, inputs = list(map(flat, outputs)), list(map(flat, inputs))
            kind, error = optim.KINDS[optimizer.kind], functools.partial(divergence, optimizer.name)
            self.emit.code.append(Instruction(encoding.STEP, outputs, inputs, kind, (len(grads),), error))
        return norm

    @contextmanager
    def _handling(self, *, muted: bool) -> Iterator[None]:
        """Remember a refusal in the block. If `muted`, its torch code runs unrecorded."""
        before, self._is_muted = self._is_muted, muted
        try:
            yield
        except Unsupported as failure:
            self._failure = failure
            raise
        finally:
            self._is_muted = before

    def _function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_muted:
            return function(*args, **kwargs)
        with self._handling(muted=False):
            return self._floats.call(function, args, kwargs)

    def _operation(self, operation: Operation) -> Any:
        """Run an ATen operation and note what it does. Torch code here is recorded only where it says so."""
        if self._is_muted:
            return operation.run()
        with self._handling(muted=False):
            if operation.is_composite:
                with self._operations:
                    return operation.run_in_parts()
            if operation.name == "lift_fresh":
                return self._lift(operation.args[0])
            if operation.is_view:
                return self._take_view(operation)
            self._vet(operation)
            if is_plain_draw(operation):
                return self._draw(operation)
            return self._compute(operation)

    def _vet(self, operation: Operation) -> None:
        if operation.name in _INTO_PYTHON:
            raise Unsupported("a tensor's value is needed in Python")
        if operation.has_out or not (operation.name in _COVERED or is_plain_draw(operation)):
            raise Unsupported(f"the operation {operation.op}")
        _refuse_large_integers([x for x in operation.tensors if self.view(x).buffer in self._arguments])
        if operation.in_place:
            target, *sources = operation.tensors
            if self.view(target).buffer in self.borrowed:
                raise Unsupported("a write into a NumPy array")
            if any(self._memory.overlap(target, source) for source in sources):
                raise Unsupported(f"{operation.op} writes over what it reads, which torch leaves undefined")

    def _take_view(self, operation: Operation) -> Any:
        if operation.in_place:
            buffer = self.view(operation.args[0]).buffer
            if operation.name.startswith(("resize", "set")) or buffer.address or buffer in self._arguments:
                raise Unsupported(f"{operation.op} changes a tensor's shape or memory in place")
        return operation.run()

    def _lift(self, tensor: Tensor) -> Tensor:
        """A tensor from `torch.tensor`, which each replay starts afresh, or one over a NumPy array."""
        if tensor.untyped_storage().resizable():
            self.lifted_arrays |= tensor.numel() > 1
            self._fill(self._memory.new(tensor), tensor)
        else:
            self.borrowed.append(self.view(tensor).buffer)
        return tensor

    def _fill(self, out: View, values: Tensor) -> None:
        _refuse_large_integers([values])
        self.emit.map("copy", out, constant(values.numpy(), out.buffer.dtype))

    def _draw(self, operation: Operation) -> Tensor:
        with self._generators.drawing(operation.generator):
            drawn, draw_again = first_draw(operation)
        _refuse_large_integers([drawn])
        source = self.view(drawn)
        self.draws.append(draw_again)
        numbers = [x for x in operation.arguments if not isinstance(x, Tensor | torch.Generator)]
        self.drawn[source.buffer] = f"{operation.op} {numbers} {identity(operation.generator)}"
        self.lifted_arrays |= operation.generator is not torch.default_generator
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
        return target if self._memory.outlives_call(target) else target.copy_(expected)

    def _place(self, operation: Operation, results: list[Any]) -> list[Any]:
        if operation.in_place:
            return [self.view(operation.args[0])]
        return [None if x is None else self._memory.new(x) for x in results]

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
        view = self.view(found)
        is_new = all(self.view(x).buffer is not view.buffer for x in operation.tensors)
        if is_new and found.dtype == expected.dtype and _strides(found) == _strides(expected):
            return found.as_strided(expected.shape, expected.stride())
        return torch.empty_strided(expected.shape, expected.stride(), dtype=expected.dtype).copy_(found)

    def _lower(self, operation: Operation, outs: list[Any], expected: Any) -> None:
        name, arguments = operation.name, self._memory.views(operation.arguments)
        _refuse_large_integers(arguments)
        if name in ELEMENTWISE:
            dtype = torch.result_type(*operation.args[:2]) if name in COMPARISONS else expected.dtype
            elementwise(self.emit, name, outs[0], arguments, scratch_dtype(dtype))
        elif name in RULES:
            RULES[name](self.emit, outs if isinstance(expected, tuple) else outs[0], *arguments)
        elif name in _FROM_NUMBERS_ALONE and not operation.tensors:
            self._fill(outs[0], expected)
        else:
            raise Unsupported(f"the operation {operation.op} with these arguments")


def _strides(tensor: Tensor) -> list[int]:
    """Its offset, and the strides that matter."""
    return [int(tensor.storage_offset()), *(step for n, step in zip(tensor.shape, tensor.stride()) if n > 1)]


def _refuse_large_integers(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, Tensor) and value.dtype == torch.int64 and value.numel():
            value = max(-int(value.min()), int(value.max()))
        if isinstance(value, int) and abs(value) >= EXACT_BELOW:
            raise Unsupported("an integer beyond 2**53, which the kernels would round")
