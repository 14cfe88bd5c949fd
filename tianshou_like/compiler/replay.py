"""Runs a recording in place of a call."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tianshou_like.compiler.plan import Plan, tidy
from tianshou_like.compiler.scheduling import could_share
from tianshou_like.compiler.trace import Result, Trace
from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array


class Replay:
    """Runs a trace on other arguments.

    Args:
        trace: What to run. Its instructions are taken over.
        parameters: What its results may depend on.
        numpy: Return arrays, and floats for 0-d ones, in place of tensors.
    """

    def __init__(self, trace: Trace, parameters: Sequence[Tensor], *, numpy: bool) -> None:
        recorder = trace.recorder
        written = {view.buffer for instruction in recorder.emit.code for view in instruction.outputs}
        changed = [index for index, view in enumerate(trace.inputs) if view.buffer in written]
        inputs = [*trace.inputs, *(view for view, _ in recorder.numbers)]
        results = [*(view for view, _, _ in trace.results), *(trace.inputs[index] for index in changed)]
        code = tidy(recorder.emit.code, inputs, results)
        self._new_plan = partial(Plan, code, inputs, results)
        self._could_share = could_share(code)
        self._input_views = trace.inputs
        self._number_views = recorder.numbers
        self._result_views = [
            (view, dtype, parameters if needs_gradient and not recorder.optimizers else ())
            for view, dtype, needs_gradient in trace.results
        ]
        self._outline = trace.outline
        self._numpy = numpy
        self._draws = recorder.draws
        self._changed = changed
        self._modes = trace.modes
        self._lock = threading.Lock()
        self._lay_out(torch.get_num_threads() if self._could_share else 1)

    def _lay_out(self, threads: int) -> None:
        """Make a plan for `threads` threads, and find the arguments and results in its memory."""
        self._threads = 0  # so that the next run starts over if this is interrupted
        self._plan = plan = self._new_plan(threads=threads)
        self._inputs = [_writable(plan.array(view)) for view in self._input_views]
        self._numbers = [(_writable(plan.array(view)), compute) for view, compute in self._number_views]
        readers = [
            _reader(plan.array(view), dtype, self._numpy, parameters)
            for view, dtype, parameters in self._result_views
        ]
        self._read = _assembler(self._outline, readers)
        self._threads = threads

    def run(self, leaves: Sequence[Any]) -> Any:
        """The method's result for these arrays and floats. It uses at most as many threads as torch may."""
        for index in self._changed:
            if sum(np.shares_memory(leaves[index], leaf) for leaf in leaves) > 1:
                raise UsageError("a compiled method writes to an argument that overlaps another; pass a copy")
        with self._lock:
            if self._could_share and self._threads != torch.get_num_threads():
                self._lay_out(torch.get_num_threads())
            for place, leaf in zip(self._inputs, leaves):
                place[...] = leaf
            for place, compute in self._numbers:
                place[...] = compute()
            for draw in self._draws:
                draw()
            self._plan.run()
            for index in self._changed:
                leaves[index][...] = self._inputs[index]
            for module in self._modes:
                module.training = self._modes[module]
            return self._read()


def _writable(array: Array) -> Any:
    """`array`, or for a single float64 its memory, which takes a float faster."""
    return array.data if array.shape == () and array.dtype == np.float64 else array


def _assembler(outline: Any, readers: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    """A function that builds the method's result, faster than a walk over `outline` would."""
    if isinstance(outline, Result):
        return readers[outline]
    if isinstance(outline, dict):
        pairs = [(name, _assembler(item, readers)) for name, item in outline.items()]
        return lambda: {name: read() for name, read in pairs}
    if isinstance(outline, tuple | list):
        parts, make = (
            [_assembler(item, readers) for item in outline],
            getattr(outline, "_make", type(outline)),
        )
        return lambda: make([read() for read in parts])
    return lambda: outline


def _reader(
    array: Array, dtype: np.dtype[Any], numpy: bool, parameters: Sequence[Tensor]
) -> Callable[[], Any]:
    """A function that copies one result out of scratch memory."""
    copy = array.copy if array.dtype == dtype else lambda: array.astype(dtype, order="C")
    if numpy:
        if array.ndim:
            return copy
        return (
            array.item if array.dtype == dtype else lambda: bool(array.item())
        )  # only a bool lies as another
    if parameters:
        return lambda: _NoGraph.apply(torch.from_numpy(copy()), *parameters)
    return lambda: torch.from_numpy(copy())


class _NoGraph(torch.autograd.Function):
    """A replay keeps no graph. Without this, a loss built on its result would silently lack a gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *parameters: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        raise UsageError("a compiled method's result cannot be differentiated; call minimize inside it")
