"""Decides for each call of a compiled method whether it is replayed, recorded, or run in torch."""

import contextlib
import inspect
import linecache
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.compiler.arguments import Unsupported, leaves_of, replace_leaves
from tianshou_like.compiler.graph import Graph, check_replays
from tianshou_like.compiler.hooks import MODES, without_autocast
from tianshou_like.compiler.method import Method, compiled_methods
from tianshou_like.compiler.program import Program
from tianshou_like.compiler.reads import Reads
from tianshou_like.compiler.recorder import ONE_AT_A_TIME, record
from tianshou_like.compiler.signature import Signature
from tianshou_like.compiler.tape import Tape
from tianshou_like.compiler.watch import Watch, structure_of
from tianshou_like.core.errors import UsageError
from tianshou_like.core.interrupts import postponed
from tianshou_like.nets.gpu import DRIVERS, computing_in
from tianshou_like.nets.step import RECORDING

_NOT_COMPILED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)
_BLOCK, _LARGE_BLOCK = 256, 1024  # rows, in a recording of a method that works row by row
_MAX_SIGNATURES = 64  # for one method
_MAX_VARIANTS = 3  # for one signature, as an attribute may switch back and forth
_PAYS_OFF = 32  # replays that save about the time of one recording
_MAX_DEBT = 24  # recordings that replays have not paid for


@dataclass(slots=True)
class _Account:
    """Whether recording one method pays off."""

    debt: float = 0.0
    replays: int = 0  # since the latest recording


@dataclass(slots=True)
class _Recording:
    tape: Tape
    run: Callable[[list[Any]], Any]  # the method's result for the arrays and floats in its arguments
    watch: Watch
    ran_user_code: bool
    account: _Account
    calls: int = 1


@dataclass(slots=True, eq=False)
class _Case:
    """The calls of one method that have one signature."""

    signature: Signature
    recordings: list[_Recording] = field(default_factory=list)  # the latest first


class Executor:
    """Runs the compiled methods of one module, its owner. A copy starts with no recordings.

    The owner holds it as `executor`, and has a `device`, a `precision`, and the methods `tensor(array)` and
    `follow_networks()`.

    Args:
        backend: "auto", "fused" or "torch".
    """

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._cases: dict[Method, list[_Case]] = {}  # the latest first
        self._refusals: dict[_Case | Method, str] = {}  # why calls run in torch, until the networks change
        self._given_up: dict[Method, str] = {}  # why a method runs in torch for good
        self._accounts: dict[Method, _Account] = defaultdict(_Account)
        self._structure: Watch | None = None
        self._obstacle: str | None = None  # why nothing is replayed, for that structure
        self._checks_once = False  # within `check_staleness_once`
        self._checked: set[Watch] = set()  # what needs no further check in that block
        self._replays_graphs = False  # for that structure
        self._unchecked: list[Any] = []  # the flags of graphs that did not wait

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.backend,)

    def set_backend(self, owner: Any, backend: str) -> None:
        """Ask for another backend. If it cannot serve, this raises and nothing changes."""
        if backend == "fused" != self.backend and (obstacle := next(_obstacles(owner, backend), None)):
            raise _cannot_serve(obstacle)
        self.backend = backend
        self._structure = None
        self._cases.clear()
        self._given_up.clear()
        self._accounts.clear()

    def reason(self, owner: Any) -> str | None:
        """Why the owner runs in torch, or None. What a method does shows only once it has been called."""
        return self._obstacle_of(owner) or next(
            iter([*self._refusals.values(), *self._given_up.values()]), None
        )

    def refresh(self, owner: Any) -> None:
        """Call `owner.follow_networks()` if its layers, parameters or hooks have changed."""
        if RECORDING.get() or (self._structure and self._is_intact(self._structure)):
            return
        self._structure = None
        self._cases.clear()
        self._refusals.clear()
        owner.follow_networks()
        self._obstacle = next(_obstacles(owner, self.backend), None)
        self._replays_graphs = owner.device.type in DRIVERS
        self._structure = Watch(structure_of(owner))

    @contextlib.contextmanager
    def check_staleness_once(self, owner: Any) -> Iterator[None]:
        """For a block that only acts and updates, and calls `note_edit` for any assignment to the owner.

        If the owner's class has `edits_itself = False`, a recording of this package's code is checked once.
        """
        self.refresh(owner)
        is_promised = vars(type(owner)).get("edits_itself") is False
        is_patched = any(inspect.isroutine(value) for value in vars(owner).values())
        self._checks_once = is_promised and not is_patched
        try:
            yield
        finally:
            self._checks_once = False
            self._checked.clear()

    def note_edit(self) -> None:
        """Check each recording again."""
        self._checked.clear()

    def check_replays(self) -> None:
        """Raise if a step has diverged in a graph that did not wait."""
        if self._unchecked:
            check_replays(self._unchecked)

    def call(self, owner: Any, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `method`, by a replay if there can be one."""
        for case in self._cases.get(method, ()):
            leaves = case.signature.match(args, kwargs)
            if leaves is None:
                continue
            for recording in case.recordings:
                watch = recording.watch
                if watch in self._checked or self._is_intact(watch, recording.ran_user_code):
                    calls = recording.calls = recording.calls + 1
                    recording.account.replays += 1
                    if not calls & (calls - 1):  # the 2nd, the 4th, the 8th and so on
                        self._compare(owner, method, (args, kwargs), leaves, recording)
                    return recording.run(leaves)
        return self._call_anew(owner, method, (args, kwargs))

    def _call_anew(self, owner: Any, method: Method, arguments: Any) -> Any:
        """Make a call that no recording serves."""
        if self._obstacle_of(owner) or method in self._given_up:
            return method.in_torch(owner, *arguments)
        try:
            leaves = leaves_of(arguments, keep_tensors=self._replays_graphs)
            is_one_block = not method.per_row or self._block(_rows(leaves)) == _rows(leaves)
            case = self._case_of(method, arguments) if is_one_block else None
        except Unsupported as failure:
            return self._fall_back(owner, method, arguments, method, failure)
        if case is None:
            return self._call_in_blocks(owner, method, arguments, leaves)
        if case in self._refusals or not self._is_worth_recording(method, case):
            return method.in_torch(owner, *arguments)
        try:
            recording = self._record(owner, method, arguments, leaves, case.signature)
        except Exception as failure:
            return self._fall_back(owner, method, arguments, case, failure)
        case.recordings = [recording, *case.recordings][:_MAX_VARIANTS]
        return recording.run(leaves)

    def _case_of(self, method: Method, arguments: Any) -> _Case:
        cases = self._cases.setdefault(method, [])
        for case in cases:
            if case.signature.match(*arguments) is not None:
                return case
        switches = MODES if method.per_row else [*MODES, torch.is_grad_enabled]
        args, kwargs = arguments
        cases.insert(0, _Case(Signature(args, kwargs, switches, keep_tensors=self._replays_graphs)))
        del cases[_MAX_SIGNATURES:]
        return cases[0]

    def _is_intact(self, watch: Watch, ran_user_code: bool = False) -> bool:
        is_intact = watch in self._checked or watch.intact()
        if is_intact and self._checks_once and not ran_user_code:
            self._checked.add(watch)
        return is_intact

    def _obstacle_of(self, owner: Any) -> str | None:
        self.refresh(owner)
        if self._obstacle and self.backend == "fused":
            raise _cannot_serve(self._obstacle)
        return self._obstacle

    def _allow_torch(self, reason: str) -> None:
        """On a GPU only "fused" replays anything, so there it lets single methods run in torch."""
        if self.backend == "fused" and not self._replays_graphs:
            raise _cannot_serve(reason) from None

    def _fall_back(
        self, owner: Any, method: Method, arguments: Any, key: _Case | Method, failure: Exception
    ) -> Any:
        reason = _explain(method, failure)
        if isinstance(failure, Unsupported):
            self._allow_torch(reason)
        try:
            result = method.in_torch(owner, *arguments)
        except Exception as mistake:  # the method's own, so the failed recording is of no interest
            raise mistake from mistake.__cause__
        self._allow_torch(reason)
        self._refusals[key] = reason
        return result

    def _give_up(self, method: Method, reason: str) -> None:
        self._cases.clear()
        self._allow_torch(reason)
        self._given_up[method] = reason

    def _is_worth_recording(self, method: Method, case: _Case) -> bool:
        """Recording again and again is far slower than torch, so such a method is given up."""
        account, stale = self._accounts[method], case.recordings
        is_full = len(self._cases[method]) == _MAX_SIGNATURES  # so this one displaces another
        is_waste = (stale or is_full) if self._replays_graphs else stale and self.backend == "auto"
        pays_off = _PAYS_OFF if is_waste else 1
        account.debt = max(0, account.debt - account.replays / pays_off) + 1
        account.replays = 0
        if account.debt <= _MAX_DEBT:
            return True
        account.debt = 0
        what = stale[0].watch.change() if stale else "a shape or an int argument"
        advice = "pass a changing number as a float argument"
        self._give_up(method, f"{method.function.__name__} depends on {what}, which keeps changing; {advice}")
        return False

    @postponed()  # an interrupt would leave torch's hooks in place, or the call's effects
    def _record(
        self, owner: Any, method: Method, arguments: Any, leaves: list[Any], signature: Signature
    ) -> _Recording:
        reads = Reads(
            [owner, method.function, *signature.constants.values()], vouched=self.backend == "fused"
        )
        with ONE_AT_A_TIME:
            try:
                tape = _tape_of(owner, method, arguments, leaves, reads)
            finally:
                modes = reads.places.modes()
                changed = sorted(reads.places.undo(), key="training".__eq__)
            if len(changed) > len(modes):
                raise Unsupported(f"it changes {changed[0]} in Python, which a replay would not")
            if method.per_row and tape.draws:
                raise Unsupported("it draws random numbers, whose count depends on the rows")
            watch = Watch(reads.places)
            run = self._prepare(tape, leaves, owner, method)
        run = partial(_switch_and_run, modes, run) if modes else run
        return _Recording(tape, run, watch, reads.ran_user_code, self._accounts[method])

    def _prepare(self, tape: Tape, leaves: list[Any], owner: Any, method: Method) -> Callable[..., Any]:
        """What replays `tape`. Only this step knows the device."""
        if self._replays_graphs:
            with computing_in(owner.precision, owner.device), without_autocast():  # the tape has the casts
                return Graph(tape, leaves, owner, method, self._unchecked).run
        return Program(tape, leaves, list(owner.parameters()), numpy=method.numpy).run

    def _compare(
        self, owner: Any, method: Method, arguments: Any, leaves: list[Any], old: _Recording
    ) -> None:
        """The last guard: record again, and raise if the method computes something else by now."""
        try:
            with postponed(), ONE_AT_A_TIME:
                if _tape_of(owner, method, arguments, leaves, None).matches(old.tape):
                    return
        except Unsupported:
            pass
        except (RuntimeError, IndexError, ValueError):
            return  # torch refuses these values, and so will the replay
        name = method.function.__qualname__
        reason = f"{name} no longer computes what was recorded, as it reads something that cannot be watched"
        self._cases.clear()
        if self.backend == "auto" or self._replays_graphs:
            self._given_up[method] = reason
        raise UsageError(f"{reason}; its latest replays may be stale. Pass that in, or use backend='torch'")

    def _call_in_blocks(self, owner: Any, method: Method, arguments: Any, leaves: list[Any]) -> Any:
        """Call a method that works row by row on blocks of the usual sizes. Copies of a row pad the last."""
        rows, start, results = _rows(leaves), 0, []
        while start < rows:
            size = self._block(rows - start)
            block = [_padded(leaf[start : start + size], size) if np.ndim(leaf) else leaf for leaf in leaves]
            result = self.call(owner, method, *replace_leaves(arguments, block))
            results.append(leaves_of(result, keep_tensors=True))
            start += size
        return replace_leaves(result, [_joined(parts)[:rows] for parts in zip(*results)])

    def _block(self, rows: int) -> int:
        """The rows of the recording that takes the first of so many `rows`. A graph takes all at once."""
        rounded = rows if rows <= 16 else 1 << (rows - 1).bit_length()
        if self._replays_graphs:
            return rounded
        return _LARGE_BLOCK if rows > _LARGE_BLOCK - _BLOCK else min(rounded, _BLOCK)


def _switch_and_run(modes: list[tuple[dict[str, Any], bool]], run: Callable[..., Any], leaves: Any) -> Any:
    """Switching modules between train and eval is the only effect in Python that a replay repeats."""
    for attributes, mode in modes:
        attributes["training"] = mode
    return run(leaves)


def _tape_of(owner: Any, method: Method, arguments: Any, leaves: list[Any], reads: Reads | None) -> Tape:
    with computing_in(owner.precision, owner.device):
        return record(
            owner, lambda given: method.run(owner, *replace_leaves(arguments, given)), leaves, reads
        )


def _obstacles(owner: Any, backend: str) -> Iterator[str]:
    """Why none of the owner's methods can be replayed."""
    if backend == "torch":
        yield "backend='torch' was asked for"
    cls, has_graphs = type(owner), owner.device.type in DRIVERS
    base = next(base for base in cls.__mro__ if nn.Module in base.__bases__)
    if cls is not base and all(author is base for author in compiled_methods(cls).values()):
        yield f"{cls.__name__} has no compiled method"
    if has_graphs and backend == "auto":
        yield "on a GPU, only backend='fused' replays CUDA graphs"
    for name, tensor in owner.named_parameters():
        if not (tensor.device == owner.device if has_graphs else tensor.is_cpu):
            yield f"{name} is on {tensor.device}, and a replay runs on the CPU or on one CUDA device"
        if tensor.dtype != torch.float32:
            yield f"{name} is {tensor.dtype}, and a replay takes float32"
    if not has_graphs and any(isinstance(part, _NOT_COMPILED) for part in owner.modules()):
        yield "it has a CNN or a recurrent core"


def _cannot_serve(reason: str) -> UsageError:
    return UsageError(f"backend='fused' cannot serve this policy: {reason}; use 'auto' or 'torch'")


def _rows(leaves: list[Any]) -> int:
    return next((len(leaf) for leaf in leaves if np.ndim(leaf)), 0)


def _padded(leaf: Any, rows: int) -> Any:
    if len(leaf) == rows:
        return leaf
    if isinstance(leaf, Tensor):
        return torch.cat([leaf, leaf[-1:].expand(rows - len(leaf), *leaf.shape[1:])])
    return np.concatenate([leaf, leaf[-1:].repeat(rows - len(leaf), 0)])


def _joined(parts: Any) -> Any:
    return torch.cat(parts).detach() if isinstance(parts[0], Tensor) else np.concatenate(parts)


def _explain(method: Method, failure: Exception) -> str:
    """What went wrong, and at which line of the method or of what it calls."""
    name = method.function.__name__
    if not isinstance(failure, Unsupported):
        return f"{name}: recording raised {failure!r:.200}"
    if not failure.line:
        return f"{name}: {failure}"
    file, number = failure.line
    return f"{name} at {Path(file).name}:{number} ({linecache.getline(file, number).strip()}): {failure}"
