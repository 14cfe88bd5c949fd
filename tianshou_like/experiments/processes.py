"""A function call in a process of its own, so that however it ends it harms no other."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from multiprocessing import connection
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import UsageError

LOG = "output.log"

_to_parent: connection.Connection | None = None  # set in the child


class Child:
    """Starts `function()` in a new process.

    Args:
        function: What to call. It may call `tell_parent`.
        log: The file to which its output and its traceback are appended.
    """

    def __init__(self, function: Callable[[], object], log: Path) -> None:
        # Either way the child is forked from a process that has imported torch, which takes seconds.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "forkserver")
        context.set_forkserver_preload([f"{__package__}.jobs"])
        self.steps, self.ended = 0, False
        self.error: str | None = None
        self._returned = False
        self._pipe, sending = context.Pipe(duplex=False)
        self._process = context.Process(target=_main, args=(function, log, sending))
        self._process.start()
        sending.close()

    def poll(self) -> None:
        """Bring `steps`, `ended` and `error` up to date."""
        alive = self._process.is_alive()
        try:
            while self._pipe.poll():
                kind, value = self._pipe.recv()
                if kind == "steps":
                    self.steps = value
                else:
                    self._returned, self.error = True, value
        except EOFError:
            self._process.join(0.1)  # it is exiting, and a closed pipe would make `wait` spin
        if not alive:
            if not self._returned:
                self.error = cause_of_death(self._process.exitcode)
            self.ended = True
            self._pipe.close()

    def interrupt(self) -> None:
        """Ask it to end. A trainer writes a checkpoint first, and may be asked any number of times."""
        self._process.terminate()

    def kill(self) -> None:
        """End it now, unless it has ended."""
        self._process.kill()
        self._process.join()


def wait(children: Iterable[Child]) -> None:
    """Sleep until a child has news, and poll them all."""
    children = list(children)
    # With a timeout, as a dead child's own workers can hold its pipe open.
    connection.wait([child._pipe for child in children], timeout=0.2)
    for child in children:
        child.poll()


def tell_parent(steps: int) -> None:
    """In a child, report the env steps so far. If the parent was killed, end as if it had asked."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    assert _to_parent is not None
    try:
        if parent.is_alive():
            _to_parent.send(("steps", steps))
            return
    except BrokenPipeError:
        pass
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


def _main(function: Callable[[], object], log: Path, pipe: connection.Connection) -> None:
    global _to_parent
    _to_parent = pipe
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
        pipe.send(("end", in_one_line(error)))
        traceback.print_exc()
    else:
        pipe.send(("end", None))
