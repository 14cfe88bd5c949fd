"""An object's recordings: when one is made, used, checked again, or given up for torch."""

import contextlib
import functools
import inspect
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.compiler.arguments import flatten, replace_leaves
from tianshou_like.compiler.method import Method, compiled_methods
from tianshou_like.compiler.replay import Replay
from tianshou_like.compiler.trace import Trace
from tianshou_like.compiler.watch import Watch
from tianshou_like.core.errors import UsageError
from tianshou_like.core.recording import RECORDING, Unsupported

_MAX_ROWS = 256  # in a recording of a method that works row by row
_NOT_COMPILED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)
_MAX_KEYS = 64
_MAX_VARIANTS = 3  # for one key, as an attribute may switch back and forth
_CHURN = 24  # so many recordings in a row that each serve hardly a call
_CHECK_EVERY = 125  # times as long as recording takes, so that checks take under 1% of a run
_LONGEST_USE = 0.005  # seconds; of a longer pause between two calls, the rest counts as no part of the run


@dataclass(slots=True)
class _Tally:
    """Of one method, lately."""

    recordings: int = 0
    replays: int = 0


@dataclass(slots=True)
class _Recording:
    watch: Watch
    replay: Replay | None  # None where the call runs in torch
    reason: str | None = None
    fingerprint: int = 0
    until_check: float = 0.0  # the seconds of use left before it is recorded again and compared
    last_used: float = 0.0
    tally: _Tally = field(default_factory=_Tally)


class Executor:
    """Runs the compiled methods of one module, its owner. A copy starts with no recordings.

    The owner holds it as `executor`, and has the methods `tensor(array)` and `follow_networks()`.

    Args:
        backend: "auto", "fused" or "torch".
    """

    __slots__ = (
        *("_bad_arguments", "_by_key", "_given_up", "_intact", "_obstacle", "_structure", "_tallies"),
        "backend",
    )

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._by_key: dict[Hashable, list[_Recording]] = {}
        self._tallies: dict[Method, _Tally] = defaultdict(_Tally)
        self._given_up: dict[Method, str] = {}
        self._bad_arguments: dict[Method, str] = {}
        self._intact: set[Watch] | None = None  # those that need not be checked again
        self._structure: Watch | None = None
        self._obstacle: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.backend,)

    def set_backend(self, owner: Any, backend: str) -> None:
        """Ask for another backend. If it cannot serve, this raises and nothing changes."""
        if backend == "fused" and (obstacle := next(_obstacles(owner), None)):
            raise _refusal(obstacle)
        self.backend = backend
        self._structure = None
        self._given_up.clear()
        self._bad_arguments.clear()
        self.clear()

    def refresh(self, owner: Any) -> None:
        """Call `owner.follow_networks()` if its modules or parameters have changed since the last time."""
        if RECORDING.get() or (self._structure and self.holds(self._structure)):
            return
        self._structure = None
        self.clear()
        owner.follow_networks()
        is_asked = self.backend == "torch"
        self._obstacle = "backend='torch' was asked for" if is_asked else next(_obstacles(owner), None)
        self._structure = Watch(owner, [*owner._modules, *owner._parameters], structure_only=True)

    def _static_reason(self, owner: Any) -> str | None:
        self.refresh(owner)
        if self._obstacle:
            self._note_fallback(self._obstacle)
        return self._obstacle

    def _note_fallback(self, reason: str) -> None:
        if self.backend == "fused":
            raise _refusal(reason)

    def clear(self) -> None:
        """Drop all recordings."""
        self._by_key.clear()

    @contextlib.contextmanager
    def check_staleness_once(self, owner: Any) -> Iterator[None]:
        """For a block that only acts and updates. Recordings are checked once, if the class allows that."""
        self.refresh(owner)
        is_promised = vars(type(owner)).get("edits_itself") is False
        is_patched = any(inspect.isroutine(value) for value in vars(owner).values())
        self._intact = set() if is_promised and not is_patched else None
        try:
            yield
        finally:
            self._intact = None

    def note_edit(self) -> None:
        """Ask each watch again."""
        if self._intact:
            self._intact.clear()

    def holds(self, watch: Watch) -> bool:
        """Whether `watch` is intact."""
        known = self._intact
        if known and watch in known:
            return True
        is_intact = watch.intact()
        if is_intact and known is not None:
            known.add(watch)
        return is_intact

    def reason(self, owner: Any) -> str | None:
        """Why the owner runs in torch, or None. What a method does shows only once it has been called."""
        if obstacle := self._static_reason(owner):
            return obstacle
        kept = (recording for variants in self._by_key.values() for recording in variants)
        failed = [recording.reason for recording in kept if recording.reason and recording.watch.intact()]
        return next(iter([*self._given_up.values(), *self._bad_arguments.values(), *failed]), None)

    def call(self, owner: Any, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `method`, by a replay if there can be one."""
        if not self._by_key and self._static_reason(owner):
            return method.in_torch(owner, args, kwargs)
        leaves: list[Any] = []
        parts: list[Hashable] = [method, method.per_row or torch.is_grad_enabled()]
        try:
            flatten((*args, kwargs) if kwargs else args, leaves, parts)
        except Unsupported as failure:
            reason = f"{method.function.__name__}: {failure}"
            self._note_fallback(reason)
            self._bad_arguments[method] = reason
            return method.in_torch(owner, args, kwargs)
        key = tuple(parts)
        for recording in self._by_key.get(key, ()):
            if recording.replay and recording.until_check > 0 and self.holds(recording.watch):
                now = time.monotonic()
                pause = now - recording.last_used
                recording.until_check -= pause if pause < _LONGEST_USE else _LONGEST_USE
                recording.last_used = now
                recording.tally.replays += 1
                return recording.replay.run(leaves)
        if method in self._given_up or self._static_reason(owner):
            return method.in_torch(owner, args, kwargs)
        if method.per_row and (rows := _rows(leaves)) != _padded(rows):
            return self._call_in_blocks(owner, method, (args, kwargs), leaves)
        return self._call_anew(owner, method, (args, kwargs), leaves, self._variants(key))

    def _variants(self, key: Hashable) -> list[_Recording]:
        if key not in self._by_key and len(self._by_key) == _MAX_KEYS:
            del self._by_key[next(iter(self._by_key))]
        return self._by_key.setdefault(key, [])

    def _call_anew(
        self, owner: Any, method: Method, arguments: Any, leaves: list[Any], variants: list[_Recording]
    ) -> Any:
        """No recording is ready. Make one, check the one that is due, or stay in torch."""
        known = next((recording for recording in variants if recording.watch.intact()), None)
        if known and not known.replay:
            return method.in_torch(owner, *arguments)
        try:
            recording = self._record(owner, method, arguments, leaves, known)
        except Exception as failure:
            reason, is_unsupported = _explain(method, failure), isinstance(failure, Unsupported)
        else:
            if recording is not known:
                variants[:] = [recording, *(other for other in variants if other is not known)][
                    :_MAX_VARIANTS
                ]
                self._watch_for_churn(owner, method, recording)
            return recording.replay.run(leaves)  # type: ignore[union-attr]
        if is_unsupported:
            self._note_fallback(reason)
        result = method.in_torch(owner, *arguments)  # a mistake of the method's own is raised here
        self._note_fallback(reason)
        variants[:] = [_Recording(Watch(owner, owner._modules, structure_only=True), None, reason)]
        return result

    def _record(
        self, owner: Any, method: Method, arguments: Any, leaves: list[Any], due: _Recording | None
    ) -> _Recording:
        """A new recording; or `due`, if that is what the method still computes."""

        def call(tensors: list[Tensor]) -> Any:
            return method.run(owner, *replace_leaves(arguments, tensors))

        record = functools.partial(Trace, owner, call, leaves)
        started = time.monotonic()
        trace = record()
        fingerprint = trace.fingerprint()
        until_check = _CHECK_EVERY * (time.monotonic() - started) * max(1, self._count_in_use())
        if due and due.fingerprint == fingerprint:
            due.until_check = until_check
            return due
        if due:
            warnings.warn(
                f"{method.function.__qualname__} no longer computes what was recorded, so its latest replays "
                "were stale: it reads something that has changed, such as a global. Make that an argument or "
                "an attribute of the policy, or use backend='torch'",
                RuntimeWarning,
                stacklevel=5,
            )
        if (due or trace.holds_arrays()) and record().fingerprint() != fingerprint:
            raise Unsupported("it computes something else at each call, from values outside torch")
        if method.per_row and trace.recorder.draws:
            raise Unsupported("it draws random numbers, whose count depends on the rows")
        watch = Watch(owner, trace.names, trace.recorder.optimizers, gradients=not method.per_row)
        return _Recording(
            watch, Replay(trace, list(owner.parameters()), numpy=method.numpy), None, fingerprint, until_check
        )

    def _count_in_use(self) -> int:
        return sum(bool(variants) for variants in self._by_key.values())

    def _watch_for_churn(self, owner: Any, method: Method, recording: _Recording) -> None:
        """Recording at nearly every call is far slower than torch."""
        tally = recording.tally = self._tallies[method]
        tally.recordings += 1
        if tally.recordings < _CHURN:
            return
        is_churning = tally.replays < _CHURN
        tally.recordings = tally.replays = 0
        if is_churning:
            reason = (
                f"{method.function.__name__} had to be recorded again at nearly every call, as a shape, an "
                "int argument or an attribute keeps changing; pass a changing number as a float argument"
            )
            self._note_fallback(reason)
            warnings.warn(f"{reason}. It runs in torch from now on", RuntimeWarning, stacklevel=6)
            self._given_up[method] = reason
            self.clear()

    def _call_in_blocks(self, owner: Any, method: Method, arguments: Any, leaves: list[Any]) -> Any:
        """Call a method that works row by row on blocks of the usual sizes. Copies of a row pad the last."""
        rows = _rows(leaves)
        results: list[list[Any]] = []
        for start in range(0, rows, _MAX_ROWS):
            chosen = np.arange(start, start + _padded(rows - start))
            block = [leaf.take(chosen, 0, mode="clip") if np.ndim(leaf) else leaf for leaf in leaves]
            result = self.call(owner, method, *replace_leaves(arguments, block))
            results.append([])
            flatten([result], results[-1], [])
        joined = [np.concatenate(parts)[:rows] for parts in zip(*results)]
        return replace_leaves(result, joined if method.numpy else map(torch.from_numpy, joined))


def _obstacles(owner: nn.Module) -> Iterator[str]:
    """Why none of the owner's methods can be replayed."""
    cls = type(owner)
    base = next(base for base in cls.__mro__ if nn.Module in base.__bases__)
    if cls is not base and all(author is base for author in compiled_methods(cls).values()):
        yield f"{cls.__name__} has no compiled method"
    for name, tensor in owner.named_parameters():
        if not tensor.is_cpu:
            yield f"{name} is on {tensor.device}, and the kernels run on the CPU"
        if tensor.dtype != torch.float32:
            yield f"{name} is {tensor.dtype}, and the kernels take float32"
    if any(isinstance(part, _NOT_COMPILED) for part in owner.modules()):
        yield "it has a CNN or a recurrent core"


def _refusal(reason: str) -> UsageError:
    return UsageError(f"backend='fused' cannot serve this policy: {reason}; use 'auto' or 'torch'")


def _rows(leaves: list[Any]) -> int:
    return next((len(leaf) for leaf in leaves if np.ndim(leaf)), 0)


def _padded(rows: int) -> int:
    """How many rows the recording for `rows` has."""
    return rows if rows <= 16 else min(1 << (rows - 1).bit_length(), _MAX_ROWS)


def _explain(method: Method, failure: Exception) -> str:
    """What went wrong, and at which line of the method or of what it calls."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parent, Path(contextlib.__file__))
    frames = traceback.extract_tb(failure.__traceback__)
    own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, libraries))]
    place = f" at {Path(own[-1].filename).name}:{own[-1].lineno} ({own[-1].line})" if own else ""
    what = failure if isinstance(failure, Unsupported) else f"recording raised {failure!r:.200}"
    return f"{method.function.__name__}{place}: {what}"
