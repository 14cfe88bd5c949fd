"""Decides for each call of a compiled method whether it is replayed, recorded, or run in torch."""

import contextlib
import inspect
import linecache
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.compiler.arguments import Unsupported, flatten, replace_leaves
from tianshou_like.compiler.hooks import torch_modes
from tianshou_like.compiler.method import Method, compiled_methods
from tianshou_like.compiler.program import Program
from tianshou_like.compiler.reads import Reads
from tianshou_like.compiler.recorder import ONE_AT_A_TIME, record
from tianshou_like.compiler.tape import Tape
from tianshou_like.compiler.watch import Watch, structure_of
from tianshou_like.core.errors import UsageError
from tianshou_like.core.interrupts import postponed
from tianshou_like.nets.step import RECORDING

_NOT_COMPILED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)
_MAX_ROWS = 256  # in a recording of a method that works row by row
_MAX_KEYS = 64
_MAX_VARIANTS = 3  # for one key, as an attribute may switch back and forth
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
    modes: list[tuple[dict[str, Any], bool]]  # the only effect in Python that a replay repeats
    ran_user_code: bool
    account: _Account
    calls: int = 1


class Executor:
    """Runs the compiled methods of one module, its owner. A copy starts with no recordings.

    The owner holds it as `executor`, and has the methods `tensor(array)` and `follow_networks()`.

    Args:
        backend: "auto", "fused" or "torch".
    """

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._recordings: dict[Hashable, list[_Recording]] = {}  # by method and kind of arguments
        self._refusals: dict[Hashable, str] = {}  # why such calls run in torch, until the networks change
        self._given_up: dict[Method, str] = {}  # why a method runs in torch for good
        self._accounts: dict[Method, _Account] = defaultdict(_Account)
        self._structure: Watch | None = None
        self._obstacle: str | None = None  # why nothing is replayed, for that structure
        self._checked: set[Watch] | None = None  # within `check_staleness_once`

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.backend,)

    def set_backend(self, owner: Any, backend: str) -> None:
        """Ask for another backend. If it cannot serve, this raises and nothing changes."""
        if backend == "fused" and (obstacle := next(_obstacles(owner), None)):
            raise _cannot_serve(obstacle)
        self.backend = backend
        self._structure = None
        self._recordings.clear()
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
        self._recordings.clear()
        self._refusals.clear()
        owner.follow_networks()
        is_asked = self.backend == "torch"
        self._obstacle = "backend='torch' was asked for" if is_asked else next(_obstacles(owner), None)
        self._structure = Watch(structure_of(owner))

    @contextlib.contextmanager
    def check_staleness_once(self, owner: Any) -> Iterator[None]:
        """For a block that only acts and updates, and calls `note_edit` for any assignment to the owner.

        If the owner's class has `edits_itself = False`, a recording of this package's code is checked once.
        """
        self.refresh(owner)
        is_promised = vars(type(owner)).get("edits_itself") is False
        is_patched = any(inspect.isroutine(value) for value in vars(owner).values())
        self._checked = set() if is_promised and not is_patched else None
        try:
            yield
        finally:
            self._checked = None

    def note_edit(self) -> None:
        """Check each recording again."""
        if self._checked:
            self._checked.clear()

    def call(self, owner: Any, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `method`, by a replay if there can be one."""
        if not self._recordings and self._obstacle_of(owner):
            return method.in_torch(owner, args, kwargs)
        leaves: list[Any] = []
        parts: list[Hashable] = [method, method.per_row or torch.is_grad_enabled(), torch_modes()]
        try:
            flatten((*args, kwargs) if kwargs else args, leaves, parts)
        except Unsupported as failure:
            return self._fall_back(owner, method, (args, kwargs), method, failure)
        key = tuple(parts)
        for recording in self._recordings.get(key, ()):
            watch = recording.watch
            if watch.intact() if recording.ran_user_code else self._is_intact(watch):
                calls = recording.calls = recording.calls + 1
                recording.account.replays += 1
                if not calls & (calls - 1):  # the 2nd, the 4th, the 8th and so on
                    self._compare(owner, method, (args, kwargs), leaves, recording)
                break
        else:
            if self._obstacle_of(owner) or method in self._given_up or key in self._refusals:
                return method.in_torch(owner, args, kwargs)
            if method.per_row and (rows := _rows(leaves)) != _padded(rows):
                return self._call_in_blocks(owner, method, (args, kwargs), leaves)
            if not self._is_worth_recording(method, key):
                return method.in_torch(owner, args, kwargs)
            try:
                recording = self._record(owner, method, (args, kwargs), leaves, key)
            except Exception as failure:
                return self._fall_back(owner, method, (args, kwargs), key, failure)
        for attributes, mode in recording.modes:
            attributes["training"] = mode
        return recording.run(leaves)

    def _is_intact(self, watch: Watch) -> bool:
        checked = self._checked
        if checked and watch in checked:
            return True
        is_intact = watch.intact()
        if is_intact and checked is not None:
            checked.add(watch)
        return is_intact

    def _obstacle_of(self, owner: Any) -> str | None:
        self.refresh(owner)
        if self._obstacle:
            self._allow_torch(self._obstacle)
        return self._obstacle

    def _allow_torch(self, reason: str) -> None:
        if self.backend == "fused":
            raise _cannot_serve(reason) from None

    def _fall_back(
        self, owner: Any, method: Method, arguments: Any, key: Hashable, failure: Exception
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
        self._recordings.clear()
        self._allow_torch(reason)
        self._given_up[method] = reason

    def _is_worth_recording(self, method: Method, key: Hashable) -> bool:
        """Recording again and again is far slower than torch, so such a method is given up."""
        account, stale = self._accounts[method], self._recordings.get(key)
        pays_off = _PAYS_OFF if stale and self.backend == "auto" else 1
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
    def _record(self, owner: Any, method: Method, arguments: Any, leaves: list[Any], key: Any) -> _Recording:
        reads = Reads([owner, method.function, *key], vouched=self.backend == "fused")
        with ONE_AT_A_TIME:
            try:
                tape = record(owner, _caller(owner, method, arguments), leaves, reads)
            finally:
                modes = reads.places.modes()
                changed = sorted(reads.places.undo(), key="training".__eq__)
            if len(changed) > len(modes):
                raise Unsupported(f"it changes {changed[0]} in Python, which a replay would not")
            if method.per_row and tape.draws:
                raise Unsupported("it draws random numbers, whose count depends on the rows")
            watch = Watch(reads.places)
            run = self._prepare(tape, leaves, owner, method)
        recording = _Recording(tape, run, watch, modes, reads.ran_user_code, self._accounts[method])
        self._recordings[key] = [recording, *self._recordings.get(key, ())][:_MAX_VARIANTS]
        if len(self._recordings) > _MAX_KEYS:
            del self._recordings[next(iter(self._recordings))]
        return recording

    def _prepare(self, tape: Tape, leaves: list[Any], owner: Any, method: Method) -> Callable[..., Any]:
        """What replays `tape`. Only this step knows the device."""
        return Program(tape, leaves, list(owner.parameters()), numpy=method.numpy).run

    def _compare(
        self, owner: Any, method: Method, arguments: Any, leaves: list[Any], old: _Recording
    ) -> None:
        """The last guard: record again, and raise if the method computes something else by now."""
        try:
            with postponed(), ONE_AT_A_TIME:
                if record(owner, _caller(owner, method, arguments), leaves, None).matches(old.tape):
                    return
        except Unsupported:
            pass
        except (RuntimeError, IndexError, ValueError):
            return  # torch refuses these values, and so will the replay
        name = method.function.__qualname__
        reason = f"{name} no longer computes what was recorded, as it reads something that cannot be watched"
        self._recordings.clear()
        if self.backend == "auto":
            self._given_up[method] = reason
        raise UsageError(f"{reason}; its latest replays may be stale. Pass that in, or use backend='torch'")

    def _call_in_blocks(self, owner: Any, method: Method, arguments: Any, leaves: list[Any]) -> Any:
        """Call a method that works row by row on blocks of the usual sizes. Copies of a row pad the last."""
        rows = _rows(leaves)
        results: list[list[Any]] = []
        for start in range(0, rows, _MAX_ROWS):
            chosen = np.arange(start, start + _padded(rows - start)).clip(max=rows - 1)
            block = [leaf[chosen] if np.ndim(leaf) else leaf for leaf in leaves]
            result = self.call(owner, method, *replace_leaves(arguments, block))
            results.append([])
            flatten([result], results[-1], [])
        joined = [np.concatenate(parts)[:rows] for parts in zip(*results)]
        return replace_leaves(result, joined if method.numpy else map(torch.from_numpy, joined))


def _caller(owner: Any, method: Method, arguments: Any) -> Callable[[list[Tensor]], Any]:
    return lambda tensors: method.run(owner, *replace_leaves(arguments, tensors))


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


def _cannot_serve(reason: str) -> UsageError:
    return UsageError(f"backend='fused' cannot serve this policy: {reason}; use 'auto' or 'torch'")


def _rows(leaves: list[Any]) -> int:
    return next((len(leaf) for leaf in leaves if np.ndim(leaf)), 0)


def _padded(rows: int) -> int:
    """How many rows the recording for `rows` has."""
    return rows if rows <= 16 else min(1 << (rows - 1).bit_length(), _MAX_ROWS)


def _explain(method: Method, failure: Exception) -> str:
    """What went wrong, and at which line of the method or of what it calls."""
    name = method.function.__name__
    if not isinstance(failure, Unsupported):
        return f"{name}: recording raised {failure!r:.200}"
    if not failure.line:
        return f"{name}: {failure}"
    file, number = failure.line
    return f"{name} at {Path(file).name}:{number} ({linecache.getline(file, number).strip()}): {failure}"
