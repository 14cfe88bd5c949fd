"""The `compiled` decorator, and the two ways in which such a method is called: replayed, or in torch."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tianshou_like.compiler.arguments import Float, as_float, convert, evaluate_deferred, flatten
from tianshou_like.core.errors import UsageError
from tianshou_like.nets.gpu import computing_in, is_remote, on_device
from tianshou_like.nets.step import RECORDING, checking_divergence

_INSIDE = ContextVar("inside a compiled method", default=False)


@dataclass(frozen=True, eq=False)
class Method:
    """A function under `compiled`, and the options that it was given."""

    function: Callable[..., Any]
    numpy: bool
    per_row: bool
    keep_on_device: bool

    def keeps_results(self, arguments: Any) -> bool:
        """Whether the results for `arguments` stay on a GPU, whatever `numpy` says."""
        return self.keep_on_device and any(map(on_device, flatten(arguments)))

    def run(self, owner: Any, args: Any, kwargs: Any) -> Any:
        """Call the function itself. Any compiled method that it calls becomes part of it."""
        token = _INSIDE.set(True)
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.per_row):
                args, kwargs = evaluate_deferred(owner, args), kwargs and evaluate_deferred(owner, kwargs)
                result = self.function(owner, *args, **kwargs)
                return convert(result, Tensor, _widened) if owner.precision == "bfloat16" else result
        finally:
            _INSIDE.reset(token)

    def in_torch(self, owner: Any, args: Any, kwargs: Any) -> Any:
        """Call it with tensors for arrays and floats, and return what a replay would."""

        def as_tensor(leaf: Any) -> Tensor:
            return owner.tensor(leaf) if isinstance(leaf, np.ndarray) else as_float(float(leaf))

        is_nested, is_on_gpu = _INSIDE.get(), is_remote(owner.device)
        are_kept = is_on_gpu and self.keeps_results((args, kwargs))
        args, kwargs = (x and convert(x, (np.ndarray, float, np.floating), as_tensor) for x in (args, kwargs))
        with (
            computing_in(owner.precision, owner.device) if is_on_gpu and not is_nested else nullcontext(),
            nullcontext() if is_nested or self.per_row else checking_divergence(),
        ):
            result = self.run(owner, args, kwargs)
        if are_kept:
            return convert(result, Tensor, lambda x: x.as_subclass(Tensor).detach().clone())
        if self.numpy:
            return convert(result, Tensor, _to_numpy)
        return result if is_nested else convert(result, Float, lambda x: x.as_subclass(Tensor))


def compiled(
    function: Any = None, *, numpy: bool = False, per_row: bool = False, keep_on_device: bool = False
) -> Any:
    """Record a method of a policy once, and from then on replay it: on the kernels, or as a CUDA graph.

    Arguments are tensors or NumPy arrays, which the method receives as tensors, and plain values; also in
    tuples, lists and dicts. A float may differ at each call, and arrives as a 0-d tensor on every
    backend. Ints, bools, strings, None and shapes select a recording. The method returns tensors, which
    the caller may keep. What cannot be replayed runs in torch, and `policy.backend_reason` says why.

    Args:
        function: The method.
        numpy: Return NumPy arrays for tensors, and floats for 0-d ones. That is the cheaper way.
        per_row: For acting. All arrays that go in and out have one row a sample, and rows do not affect
            each other, so that a few recordings serve any number of rows. It runs without gradients.
        keep_on_device: If an argument is a tensor on a GPU, return tensors there in spite of `numpy`. A graph
            then does not wait, so a step that diverged raises only at the end of `update`.
    """
    if function is None:
        return functools.partial(compiled, numpy=numpy, per_row=per_row, keep_on_device=keep_on_device)
    if not inspect.isfunction(function):
        raise UsageError(f"compiled goes directly on a method of a Policy, got {function!r:.80}")
    method = Method(function, numpy, per_row, keep_on_device)

    @functools.wraps(function)
    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            executor = owner.executor
        except AttributeError:
            raise UsageError(
                f"{function.__qualname__} is compiled, so it must be a method of a Policy"
            ) from None
        if _INSIDE.get():
            return method.in_torch(owner, args, kwargs)
        return executor.call(owner, method, args, kwargs)

    call.compiled = method  # type: ignore[attr-defined]
    return call


def live_number(compute: Callable[[], float]) -> Any:
    """What `compute` returns. In a compiled method it is a 0-d tensor, computed afresh at each call."""
    if not _INSIDE.get():
        return compute()
    recording = RECORDING.get()
    return recording.number(compute) if recording else as_float(Context().run(compute))


def compiled_methods(cls: type) -> dict[Method, type]:
    """The compiled methods of `cls` and of its bases, each with the class that declares it."""
    members = ((value, base) for base in cls.__mro__ for value in vars(base).values())
    found = ((getattr(value, "compiled", None), base) for value, base in members)
    return {method: base for method, base in found if isinstance(method, Method)}


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _to_numpy(tensor: Tensor) -> Any:
    return tensor.numpy(force=True).copy() if tensor.ndim else tensor.item()
