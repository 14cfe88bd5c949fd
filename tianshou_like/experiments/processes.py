"""A function call in a process of its own, so that however it ends it harms no other."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import connection
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import DivergenceError, UsageError

LOG = "output.log"

_to_parent: connection.Connection | None = None  # these two are set in the child
_from_parent: connection.Connection | None = None


@dataclass(frozen=True)
class Failure:
    """Why a call did not return, in one line, and whether the cause was a `DivergenceError`."""

    reason: str
    diverged: bool = False


class Child:
    """Starts `function()` in a new process.

    Args:
        function: What to call. It may call `tell_parent`.
        log: The file to which its output and its traceback are appended.
    """

    def __init__(self, function: Callable[[], object], log: Path) -> None:
        self.steps = 0
        self.ended = False
        self.failure: Failure | None = None
        self._returned = False
        self._interrupted = False
        self._method = _start_method()
        context: Any = multiprocessing.get_context(self._method)
        if self._method == "forkserver":
            context.set_forkserver_preload([f"{__package__}.jobs"])
        self.news, to_parent = context.Pipe(duplex=False)
        from_parent, self._stop = context.Pipe(duplex=False)
        self._process = context.Process(target=_main, args=(function, log, to_parent, from_parent))
        self._process.start()
        to_parent.close()
        from_parent.close()

    def poll(self) -> None:
        """Bring `steps`, `ended` and `failure` up to date."""
        alive = self._process.is_alive()
        try:
            while self.news.poll():
                kind, value = self.news.recv()
                if kind == "steps":
                    self.steps = value
                else:
                    self._returned = True
                    self.failure = value
        except (EOFError, BrokenPipeError):  # the second is how Windows says it
            self._process.join(0.1)  # it is exiting, and a closed pipe would make `wait` spin
        if not alive:
            if not self._returned:
                self.failure = Failure(cause_of_death(self._process.exitcode))
            self.ended = True
            self.news.close()

    def interrupt(self) -> None:
        """Ask it to end. A trainer writes a checkpoint first, and may be asked any number of times."""
        if self._method != "spawn":
            self._process.terminate()
        elif not self._interrupted:  # Windows has no signal that one process can send and another catch
            self._interrupted = True
            with suppress(OSError):  # it has ended
                self._stop.send(None)

    def kill(self) -> None:
        """End it now, unless it has ended."""
        self._process.kill()
        self._process.join()


def wait(children: Iterable[Child]) -> None:
    """Sleep until a child has news, and poll them all."""
    children = list(children)
    # With a timeout, as a dead child's own workers can hold its pipe open.
    connection.wait([child.news for child in children], timeout=0.2)
    for child in children:
        child.poll()


def tell_parent(steps: int) -> None:
    """In a child, report the env steps so far. End as on SIGTERM if the parent asks, or was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    assert _to_parent is not None
    assert _from_parent is not None
    with suppress(BrokenPipeError):
        if parent.is_alive() and not _from_parent.poll():
            _to_parent.send(("steps", steps))
            return
    signal.raise_signal(signal.SIGTERM)


def cause_of_death(code: int) -> str:
    """How to report a process that ended with the exit code `code` before its function returned."""
    how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
    return f"its process ended with {how}"


def in_one_line(error: Exception) -> str:
    """The first and the last line of an error."""
    text = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    lines = text.strip().splitlines() or [""]
    return " ... ".join(dict.fromkeys([lines[0], lines[-1]]))[:1000]


def _start_method() -> str:
    """Where it can be, a child is forked from a process that has imported torch, which takes seconds."""
    wanted = "fork" if sys.platform == "linux" else "forkserver"
    return wanted if hasattr(os, "fork") and wanted in multiprocessing.get_all_start_methods() else "spawn"


def _main(
    function: Callable[[], object],
    log: Path,
    to_parent: connection.Connection,
    from_parent: connection.Connection,
) -> None:
    global _to_parent, _from_parent
    _to_parent = to_parent
    _from_parent = from_parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and passes it on
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        sys.stdout = sys.stderr = log.open("a", buffering=1, encoding="utf-8", errors="replace")
        for descriptor in (1, 2):  # simulators print from C
            os.dup2(sys.stdout.fileno(), descriptor)
        function()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        to_parent.send(("end", Failure(in_one_line(error), isinstance(error, DivergenceError))))
        traceback.print_exc()
    else:
        to_parent.send(("end", None))
