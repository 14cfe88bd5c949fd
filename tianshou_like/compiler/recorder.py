"""Watches one call of torch code, and notes its instructions. All use of torch's unstable hooks is here.

The call really runs, but for its writes to tensors that outlive it, and it leaves the generators as they were.
"""

import contextvars
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tianshou_like.compiler.code import F32, F64, Buffer, Instruction, View, constant
from tianshou_like.compiler.decompositions import DECOMPOSITIONS, FROM_TORCH
from tianshou_like.compiler.emitter import Emitter, flat
from tianshou_like.compiler.lowering import ELEMENTWISE, RULES
from tianshou_like.compiler.rewrites import rewrite
from tianshou_like.core.recording import RECORDING, Unsupported
from tianshou_like.kernels import encoding, optim
from tianshou_like.kernels.formulas import FORMULAS, SCALAR_FORMULAS
from tianshou_like.nets.optim import Optimizer, divergence

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in encoding.DTYPES}
_ARITY = {name: len(inspect.signature(f).parameters) for name, f in (FORMULAS | SCALAR_FORMULAS).items()}
_FROM_SHAPES_ALONE = {"arange", "linspace", "eye"}
_DRAWS = {"rand", "randn", "randint", "randperm", "normal", "uniform", "bernoulli", "exponential", "random"}
_DRAWS |= {"rand_like", "randn_like", "randint_like"}
_LOWERED = {*RULES, *ELEMENTWISE, *_DRAWS, *_FROM_SHAPES_ALONE}


class Recorder:
    """What one call did: its instructions, the draws and numbers that they need, and what else it touched."""

    def __init__(self) -> None:
        self.emit = Emitter()
        self.draws: list[Callable[[], object]] = []
        self.drawn: dict[Buffer, str] = {}  # where each draw lands, and what is drawn
        self.numbers: list[tuple[View, Callable[[], float]]] = []
        self.optimizers: list[Optimizer] = []
        self.borrowed: list[Buffer] = []  # NumPy's memory, of arrays that may have been made in the call
        self.lifted_arrays = False
        self.failure: Unsupported | None = None
        self._buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()
        self._is_muted = False
        self._dispatch = _Dispatch(self)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Record the torch code in the block."""
        token = RECORDING.set(self)
        try:
            with _Functions(self), self._dispatch:
                yield
        finally:
            RECORDING.reset(token)
        if self.failure:  # the code may have caught it
            raise self.failure

    @contextmanager
    def _muted(self) -> Iterator[None]:
        """Run the block's torch code unrecorded."""
        before, self._is_muted = self._is_muted, True
        try:
            yield
        except Unsupported as failure:
            self.failure = failure
            raise
        finally:
            self._is_muted = before

    def new(self, tensor: Tensor) -> View:
        """Give the memory of `tensor`, which the call made or was given, a place in scratch memory."""
        storage = tensor.untyped_storage()
        dtype = F32 if tensor.dtype == torch.bool else _dtype(tensor)
        self._buffers[storage] = Buffer(storage.nbytes() // tensor.itemsize, dtype)
        return self.view(tensor)

    def view(self, tensor: Tensor) -> View:
        """Where a replay finds `tensor`. One that the call did not make is used where it lies."""
        storage, dtype = tensor.untyped_storage(), _dtype(tensor)
        buffer = self._buffers.get(storage)
        if buffer is None:
            buffer = Buffer(storage.nbytes() // tensor.itemsize, dtype, storage.data_ptr(), storage)
            self._buffers[storage] = buffer
        if buffer.dtype != dtype and tensor.dtype != torch.bool:
            raise Unsupported("a view of a tensor's memory as another dtype")
        return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def number(self, compute: Callable[[], float]) -> Tensor:
        """A 0-d tensor that holds what `compute` returns, afresh at each replay."""
        with self._muted():
            # In an empty context nothing is being recorded, so what `compute` reads is not watched.
            tensor = torch.tensor(contextvars.Context().run(compute), dtype=torch.float32)
            self.numbers.append((self.new(tensor), compute))
        return tensor

    def step(self, optimizer: Optimizer, grads: dict[str, Tensor], loss: Any, lr: Any, unless: Any) -> Tensor:
        """Record an optimiser's step, and return the gradient's norm as a 0-d tensor."""
        with self._muted():
            self.optimizers.append(optimizer)
            moved = [optimizer.parameters[name] for name in grads]
            moved += [optimizer.moments[name][which] for which in (0, 1) for name in grads]
            if not all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in moved):
                raise Unsupported(f"a parameter of the {optimizer.name} optimiser is not contiguous float32")
            norm = torch.zeros((), dtype=torch.float32)
            steps = torch.from_numpy(contextvars.Context().run(lambda: optimizer.steps))
            outputs = [self.new(norm), self.view(steps), *map(self.view, moved)]
            options = (optimizer.eps, optimizer.max_grad_norm, *optimizer.betas, optimizer.weight_decay)
            given = [self._operand(x) for x in (loss, lr, unless, *grads.values())]
            inputs = [self.emit.contiguous(x) if isinstance(x, View) else constant(x) for x in given]
            inputs.insert(3, constant(options, F64))
            outputs, inputs = list(map(flat, outputs)), list(map(flat, inputs))
            kind, error = optim.KINDS[optimizer.kind], functools.partial(divergence, optimizer.name)
            self.emit.code.append(Instruction(encoding.STEP, outputs, inputs, kind, (len(grads),), error))
        return norm

    def function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a function of torch's Python API."""
        if self._is_muted:
            return function(*args, **kwargs)
        try:
            return rewrite(function, args, kwargs)
        except Unsupported as failure:
            self.failure = failure
            raise

    def operation(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an ATen operation, and note what it does."""
        if self._is_muted:
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__.removesuffix("_")
        arguments = _in_order(op, args, kwargs)
        if op.is_view or name in ("_unsafe_view", "result_type") or torch.Tag.inplace_view in op.tags:
            with self._muted():
                return self._lift(args[0]) if name == "lift_fresh" else op(*args, **kwargs)
        in_place = op.overloadpacket.__name__.endswith("_")
        if "out" not in kwargs:
            with self._dispatch:
                result = self._decompose(op, name, args, kwargs, in_place)
            if result is not NotImplemented:
                return result
        with self._muted():
            if "out" in kwargs or name not in _LOWERED:
                escapes = name in ("_local_scalar_dense", "is_nonzero", "equal")
                raise Unsupported(
                    "a tensor's value is needed in Python" if escapes else f"the operation {op}"
                )
            if name in _DRAWS:
                return self._draw(op, args, kwargs, in_place)
            outlives_call = in_place and self.view(args[0]).buffer.address is not None
            result = op(args[0].clone(), *args[1:], **kwargs) if outlives_call else op(*args, **kwargs)
            return self._lower(name, args[0] if in_place else result, arguments, in_place)

    def _decompose(self, op: Any, name: str, args: Any, kwargs: Any, in_place: bool) -> Any:
        arguments = _in_order(op, args, kwargs)
        if name.startswith("_foreach_") and hasattr(torch.ops.aten, single := op.overloadpacket.__name__[9:]):
            names = [argument.name for argument in op._schema.arguments if argument.kwarg_only]
            rows = zip(*(x if isinstance(x, list) else [x] * len(arguments[0]) for x in arguments))
            split = len(arguments) - len(names)
            results = [
                getattr(torch.ops.aten, single)(*row[:split], **dict(zip(names, row[split:]))) for row in rows
            ]
            return None if in_place else results
        if name not in DECOMPOSITIONS and name not in _LOWERED and name not in FROM_TORCH:
            return op.decompose(
                *args, **kwargs
            )  # one that torch defines by others, called by a decomposition
        if name in FROM_TORCH and not in_place:
            return inspect.unwrap(torch._decomp.decomposition_table[op])(*arguments)
        result = DECOMPOSITIONS[name](*arguments) if name in DECOMPOSITIONS else NotImplemented
        return arguments[0].copy_(result) if in_place and result is not NotImplemented else result

    def _lower(self, name: str, result: Any, arguments: list[Any], in_place: bool) -> Any:
        inputs = self._operand(arguments)
        if isinstance(result, tuple):
            RULES[name](self.emit, [None if x is None else self.new(x) for x in result], *inputs)
            return result
        out = None if result is None else self.view(result) if in_place else self.new(result)
        if out is None:
            RULES[name](self.emit, None, *inputs)
            return None
        if out.buffer in self.borrowed:
            raise Unsupported("a write into a NumPy array")
        is_bool = result.dtype == torch.bool
        values = [x for x in arguments if isinstance(x, Tensor | int | float)]
        if name in _FROM_SHAPES_ALONE:
            self.emit.map("copy", out, constant(result.numpy(), out.buffer.dtype))
        elif name in ELEMENTWISE:
            count = _ARITY[ELEMENTWISE[name]]
            exact = torch.result_type(*values[:2]) if is_bool and count == 2 else result.dtype
            self.emit.map(
                ELEMENTWISE[name], out, *inputs[:count], wide=exact not in (torch.float32, torch.bool)
            )
            if is_bool and name in ("add", "sub"):
                self.emit.map("ne", out, out, 0)
        else:
            RULES[name](self.emit, out, *inputs)
            if is_bool and name in ("_to_copy", "copy", "fill", "full", "full_like", "sum", "scatter_add"):
                self.emit.map("ne", out, out, 0)
        return result

    def _operand(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._operand(item) for item in argument]
        return self.view(argument) if isinstance(argument, Tensor) else argument

    def _lift(self, tensor: Tensor) -> Tensor:
        """A tensor from `torch.tensor`, which each replay starts afresh, or one over a NumPy array."""
        if tensor.untyped_storage().resizable():
            self.lifted_arrays |= tensor.numel() > 1
            out = self.new(tensor)
            self.emit.map("copy", out, constant(tensor.numpy(), out.buffer.dtype))
        else:
            self.borrowed.append(self.view(tensor).buffer)
        return tensor

    def _draw(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], in_place: bool) -> Tensor:
        """Torch itself draws before each replay, so that both backends get the same numbers."""
        own = [torch.empty_like(args[0]) if isinstance(args[0], Tensor) else args[0], *args[1:]]
        if any(isinstance(x, Tensor) for x in own[1:]):
            raise Unsupported(f"the operation {op} with a tensor for an argument")
        generator = kwargs.get("generator") or torch.default_generator
        state = generator.get_state()
        drawn = op(*own, **kwargs)
        generator.set_state(state)
        self.draws.append(lambda: op(*own, **kwargs) if in_place else drawn.copy_(op(*own, **kwargs)))
        source = self.view(drawn)
        self.drawn[source.buffer] = f"{op} {[x for x in own if not isinstance(x, Tensor)]}"
        result = args[0] if in_place else drawn.clone()
        self.emit.map("copy", self.view(result) if in_place else self.new(result), source)
        if in_place and self.view(result).buffer.address is None:
            result.copy_(drawn)
        return result


class _Dispatch(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call imports Dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.recorder.operation(op, args, kwargs or {})


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.recorder.function(function, args, kwargs or {})


def _in_order(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """All arguments of `op`, with the defaults filled in."""
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _dtype(tensor: Tensor) -> np.dtype[Any]:
    dtype = _DTYPES.get(torch.uint8 if tensor.dtype == torch.bool else tensor.dtype)
    if dtype is None or not tensor.is_cpu or tensor.layout != torch.strided:
        raise Unsupported(f"a tensor of {tensor.dtype} on {tensor.device}")
    return dtype
