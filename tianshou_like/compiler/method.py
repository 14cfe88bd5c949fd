"""The `compiled` decorator, and the recordings that it keeps for each object."""

import functools
import inspect
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.compiler.arguments import convert, flatten, replace_leaves
from tianshou_like.compiler.replay import Replay
from tianshou_like.compiler.trace import Trace
from tianshou_like.compiler.watch import Watch
from tianshou_like.core.errors import UsageError
from tianshou_like.core.recording import Unsupported

Function = TypeVar("Function", bound=Callable[..., Any])

_INSIDE = ContextVar("inside a compiled method", default=False)
_MAX_ROWS = 256  # of a method that works row by row
_MAX_KEYS, _MAX_VARIANTS = 64, 3
_CHURN = 24  # so many recordings in a row that each serve hardly a call
_CHECK_EVERY = 125  # times as long as the checks take, so that they take under 1% of a run


@dataclass(frozen=True, eq=False)
class Method:
    """A function under `compiled`, and the options that it was given."""

    function: Callable[..., Any]
    numpy: bool
    per_row: bool


@dataclass
class _Recording:
    watch: Watch
    replay: Replay | None  # None where the call runs in torch
    reason: str | None = None
    fingerprint: int = 0
    check_at: float = np.inf
    calls: int = 0


class Compilable(nn.Module):
    """A module that may have `compiled` methods. A subclass says where they may not be replayed."""

    def __init__(self) -> None:
        super().__init__()
        self._recordings = _Recordings()

    def _obstacle(self) -> str | None:
        """Why no method may be replayed just now, or None."""
        raise NotImplementedError

    def _vet(self, method: Method, name: str) -> None:
        """Raise `Unsupported` if `method` may not be replayed once it has read the attribute `name`."""

    def _note_fallback(self, reason: str) -> None:
        """Hear that a call is about to run in torch. It may raise instead."""

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        """An array argument as the method receives it in torch."""
        raise NotImplementedError


def compiled(function: Any = None, *, numpy: bool = False, per_row: bool = False) -> Any:
    """Record a method of a policy once, and from then on replay it on the kernels.

    Arguments are tensors or NumPy arrays, which the method receives as tensors, and plain values; also in
    tuples, lists and dicts. A float may differ at each call, and is a 0-d tensor while the method is being
    recorded. Ints, bools, strings, None and shapes select a recording. The method returns tensors, which
    the caller may keep. What cannot be replayed runs in torch, and `policy.backend_reason` says why.

    Args:
        function: The method.
        numpy: Return NumPy arrays for tensors, and floats for 0-d ones. That is the cheaper way.
        per_row: For acting. All arrays that go in and out have one row a sample, and rows do not affect
            each other, so that a few recordings serve any number of rows. It runs without gradients.
    """
    if function is None:
        return functools.partial(compiled, numpy=numpy, per_row=per_row)
    if not inspect.isfunction(function):
        raise UsageError(f"compiled goes directly on a method of a Policy, got {function!r:.80}")
    method = Method(torch.no_grad()(function) if per_row else function, numpy, per_row)

    @functools.wraps(function)
    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(owner, Compilable):
            raise UsageError(f"{function.__qualname__} is compiled, so it must be a method of a Policy")
        return owner._recordings.call(owner, method, args, kwargs)

    call.compiled = method  # type: ignore[attr-defined]
    return call


def compiled_methods(cls: type) -> dict[Method, type]:
    """The compiled methods of `cls` and of its bases, each with the class that declares it."""
    found = (
        (getattr(value, "compiled", None), base) for base in cls.__mro__ for value in vars(base).values()
    )
    return {method: base for method, base in found if isinstance(method, Method)}


class _Recordings:
    """One object's recordings. A copy of the object starts with none."""

    __slots__ = ("_bad_arguments", "_by_key", "_churn", "_given_up")  # so that no Watch looks inside

    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[_Recording]] = {}
        self._given_up: dict[Method, str] = {}
        self._churn: dict[Method, list[_Recording]] = defaultdict(list)
        self._bad_arguments: dict[Method, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def clear(self) -> None:
        """Drop all recordings."""
        self._by_key.clear()
        self._churn.clear()

    def reason(self) -> str | None:
        """Why a method that has been called runs in torch, or None."""
        kept = (recording for variants in self._by_key.values() for recording in variants)
        failed = [recording.reason for recording in kept if recording.reason and recording.watch.intact()]
        return next(iter([*self._given_up.values(), *self._bad_arguments.values(), *failed]), None)

    def call(self, owner: Compilable, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `method`, by a replay if there can be one."""
        if _INSIDE.get() or (not self._by_key and owner._obstacle()):
            return _in_torch(owner, method, args, kwargs)
        leaves: list[Any] = []
        try:
            key = (
                method,
                method.per_row or torch.is_grad_enabled(),
                *flatten((*args, kwargs) if kwargs else args, leaves),
            )
        except Unsupported as failure:
            self._bad_arguments[method] = f"{method.function.__name__}: {failure}"
            owner._note_fallback(self._bad_arguments[method])
            return _in_torch(owner, method, args, kwargs)
        for recording in self._by_key.get(key, ()):
            if recording.replay and recording.watch.intact() and time.monotonic() < recording.check_at:
                recording.calls += 1
                return recording.replay(leaves)
        if method in self._given_up or owner._obstacle():
            return _in_torch(owner, method, args, kwargs)
        if method.per_row and (rows := _rows(leaves)) != _padded(rows):
            return self._in_blocks(owner, method, args, kwargs, leaves)
        return self._call_anew(owner, method, args, kwargs, key, leaves)

    def _call_anew(
        self, owner: Compilable, method: Method, args: Any, kwargs: Any, key: Any, leaves: Any
    ) -> Any:
        """Find no recording that is ready: make one, check the one there is, or stay in torch."""
        variants = self._by_key.pop(key, [])
        self._by_key[key] = variants
        if len(self._by_key) > _MAX_KEYS:
            del self._by_key[next(iter(self._by_key))]
        recording = next((recording for recording in variants if recording.watch.intact()), None)

        def record() -> tuple[Trace, float]:
            started = time.monotonic()
            trace = Trace(owner, functools.partial(_traced, owner, method, args, kwargs), leaves, vet)
            return trace, time.monotonic() - started

        vet = functools.partial(owner._vet, method)
        if recording is None or recording.replay:
            try:
                recording = self._record(owner, method, record, recording, variants)
            except Exception as failure:
                reason = _explain(method, failure)
                if isinstance(failure, Unsupported):
                    owner._note_fallback(reason)
                result = _in_torch(
                    owner, method, args, kwargs
                )  # a mistake of the method's own is raised here
                owner._note_fallback(reason)
                variants[:] = [_Recording(Watch(owner, owner._modules, structure_only=True), None, reason)]
                return result
        if recording.replay is None:
            return _in_torch(owner, method, args, kwargs)
        return recording.replay(leaves)

    def _record(
        self,
        owner: Compilable,
        method: Method,
        record: Any,
        due: _Recording | None,
        variants: list[_Recording],
    ) -> _Recording:
        trace, seconds = record()
        fingerprint = trace.fingerprint()
        check_at = time.monotonic() + _CHECK_EVERY * seconds * sum(
            map(len, self._by_key.values()), due is None
        )
        if due and due.fingerprint == fingerprint:
            due.check_at = check_at
            return due
        if due:
            variants.remove(due)
            warnings.warn(
                f"{method.function.__qualname__} no longer computes what was recorded, so its latest replays "
                "were stale: it reads something that has changed, such as a global. Make that an argument or "
                "an attribute of the policy, or use backend='torch'",
                RuntimeWarning,
                stacklevel=5,
            )
        if (due or trace.holds_arrays()) and record()[0].fingerprint() != fingerprint:
            raise Unsupported("it computes something else at each call, from values outside torch")
        if method.per_row and trace.recorder.draws:
            raise Unsupported("it draws random numbers, whose count depends on the rows")
        watch = Watch(owner, trace.names, trace.recorder.optimizers, gradients=not method.per_row)
        recording = _Recording(watch, Replay(trace, numpy=method.numpy), None, fingerprint, check_at)
        variants[:] = [recording, *variants[: _MAX_VARIANTS - 1]]
        self._watch_churn(owner, method, recording)
        return recording

    def _watch_churn(self, owner: Compilable, method: Method, recording: _Recording) -> None:
        """Recording at nearly every call is far slower than torch."""
        latest = self._churn[method]
        latest.append(recording)
        if len(latest) < _CHURN:
            return
        if sum(recording.calls for recording in latest) < _CHURN and not method.per_row:
            reason = (
                f"{method.function.__name__} had to be recorded again at nearly every call, as a shape, an int "
                "argument or an attribute keeps changing; pass a changing number as a float argument"
            )
            owner._note_fallback(reason)
            warnings.warn(f"{reason}. It runs in torch from now on", RuntimeWarning, stacklevel=6)
            self._given_up[method] = reason
            self.clear()
        latest.clear()

    def _in_blocks(self, owner: Compilable, method: Method, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        """Call a method that works row by row on blocks of the usual sizes. Copies of a row pad the last."""
        rows, blocks = _rows(leaves), []
        for start in range(0, rows, _MAX_ROWS):
            chosen = np.arange(start, start + _padded(rows - start))
            block = [leaf.take(chosen, 0, mode="clip") if np.ndim(leaf) else leaf for leaf in leaves]
            blocks.append(self.call(owner, method, *replace_leaves((args, kwargs), block)))
        parts: list[list[Any]] = [[] for _ in blocks]
        for block, found in zip(blocks, parts):
            flatten([block], found)
        joined = [np.concatenate(column)[:rows] for column in zip(*parts)]
        return replace_leaves(blocks[0], joined if method.numpy else map(torch.from_numpy, joined))


def _rows(leaves: list[Any]) -> int:
    return next((len(leaf) for leaf in leaves if np.ndim(leaf)), 0)


def _padded(rows: int) -> int:
    """How many rows the recording for `rows` has."""
    return rows if rows <= 16 else min(1 << (rows - 1).bit_length(), _MAX_ROWS)


def _traced(owner: Compilable, method: Method, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    args, kwargs = replace_leaves((args, kwargs), tensors)
    token = _INSIDE.set(True)
    try:
        return method.function(owner, *args, **kwargs)
    finally:
        _INSIDE.reset(token)


def _in_torch(owner: Compilable, method: Method, args: Any, kwargs: Any) -> Any:
    args, kwargs = convert((args, kwargs), np.ndarray, owner._to_tensor)
    token = _INSIDE.set(True)
    try:
        result = method.function(owner, *args, **kwargs)
    finally:
        _INSIDE.reset(token)
    return convert(result, Tensor, _to_numpy) if method.numpy else result


def _to_numpy(tensor: Tensor) -> Any:
    return np.array(tensor.numpy(force=True), order="C") if tensor.ndim else tensor.item()


def _explain(method: Method, failure: Exception) -> str:
    """What went wrong, and at which line of the method or of what it calls."""
    libraries = (
        Path(torch.__file__).parent,
        Path(__file__).parent,
        Path(functools.__file__).with_name("contextlib.py"),
    )
    frames = traceback.extract_tb(failure.__traceback__)
    own = [frame for frame in frames if not any(Path(frame.filename).is_relative_to(x) for x in libraries)]
    place = f" at {Path(own[-1].filename).name}:{own[-1].lineno} ({own[-1].line})" if own else ""
    what = failure if isinstance(failure, Unsupported) else f"recording raised {failure!r:.200}"
    return f"{method.function.__name__}{place}: {what}"
