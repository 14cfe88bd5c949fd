"""Runs each job in a process of its own, so that a crash harms no other job. It imports no torch."""

import errno
import glob
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import connection
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import DivergenceError, UsageError, check_count
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.processes import start_process
from tianshou_like.studies.identity import ChangedInputError

LOG = "output.log"

Tell = Callable[[int], None]
"""Called in a child with its steps so far. It also ends the child if the parent has asked, or was killed."""

_STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM)  # exit codes
_OUT_OF_RESOURCES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.ENFILE)
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Failure:
    """Why a call did not return.

    Args:
        reason: One line.
        diverged: Whether the cause was a `DivergenceError`.
        temporary: Whether the machine was at fault, as with a full disk, and not the job.
    """

    reason: str
    diverged: bool = False
    temporary: bool = False


@dataclass(frozen=True)
class _Returned:
    value: Any


class Child:
    """Starts `function(tell)` in a new process, which is killed at the end of a `with` block.

    Args:
        function: What to call.
        log: The file to which its output and its traceback are appended.
        fresh: Start a new interpreter even where this one could be forked.
    """

    def __init__(self, function: Callable[[Tell], object], log: Path, *, fresh: bool = False) -> None:
        self.steps = 0
        self.exit_code: int | None = None
        self.failure: Failure | None = None
        self.result: Any = None
        self._began = self._returned = False
        self._interrupted = False
        self._method = "spawn" if fresh else _start_method()
        context: Any = multiprocessing.get_context(self._method)
        if self._method == "forkserver":
            context.set_forkserver_preload([f"{__package__}.jobs"])
        self.messages, to_parent = context.Pipe(duplex=False)
        from_parent, self._stop = context.Pipe(duplex=False)
        self._process = context.Process(target=_main, args=(function, log, to_parent, from_parent))
        start_process(self._process)
        to_parent.close()
        from_parent.close()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def poll(self) -> None:
        """Bring `steps`, `exit_code`, `result` and `failure` up to date."""
        code = self._process.exitcode
        try:
            while self.messages.poll():
                message = self.messages.recv()
                self._began = True
                if isinstance(message, Failure):
                    self.failure = message
                elif isinstance(message, _Returned):
                    self._returned, self.result = True, message.value
                else:
                    self.steps = message
        except (EOFError, BrokenPipeError):  # Windows raises the second
            self._process.join(0.1)  # it is exiting, and a closed pipe would make `wait` spin
        if code is not None:
            if not (self._returned or self.failure):
                how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
                if code > 0 and not self._began:
                    how += '. It imports your script, so start sweeps under `if __name__ == "__main__":`'
                self.failure = Failure(f"its process ended with {how}", temporary=code in _STOPPED)
            self.exit_code = code
            self.messages.close()

    def wait_while(self, condition: Callable[[], object] = lambda: True) -> None:
        """Wait until it has ended, or `condition` no longer holds."""
        while self.exit_code is None and condition():
            wait([self])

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
    """Sleep until a child has a message, and poll them all."""
    children = list(children)
    # With a timeout, as a dead child's own workers can hold its pipe open.
    connection.wait([child.messages for child in children], timeout=0.2)
    for child in children:
        child.poll()


class LocalWorkers:
    """Runs up to `size` jobs at a time on this machine. A job is known by its run directory."""

    def __init__(self, size: int, keep_checkpoints: bool) -> None:
        self._size = size
        self._keep_checkpoints = keep_checkpoints
        self._children: dict[Path, Child] = {}

    @property
    def has_room(self) -> bool:
        """Whether another job may start."""
        return len(self._children) < self._size

    @property
    def steps(self) -> dict[Path, int]:
        """The steps so far of each job that has yet to end."""
        return {run_dir: child.steps for run_dir, child in self._children.items()}

    def start(self, job: bytes, run_dir: Path) -> None:
        """Start or resume a pickled Job."""
        call = partial(run_pickled_job, job, run_dir, self._keep_checkpoints)
        self._children[run_dir] = Child(call, run_dir / LOG)

    def ended(self) -> Iterator[tuple[Path, Failure | None]]:
        """Wait briefly, and yield each job that has ended, with why it failed or None."""
        wait(self._children.values())
        for run_dir, child in list(self._children.items()):
            if child.exit_code is not None:
                del self._children[run_dir]
                yield run_dir, child.failure

    def interrupt(self) -> None:
        """Ask every job to write its checkpoint and end."""
        for child in self._children.values():
            child.interrupt()

    def kill(self, run_dir: Path) -> None:
        """End one job now. `ended` will not yield it."""
        self._children.pop(run_dir).kill()

    def close(self) -> None:
        """End every job now."""
        for run_dir in list(self._children):
            self.kill(run_dir)


def check_workers(workers: int | None) -> int:
    """How many jobs run at a time: `workers`, or one for each core that this process may use."""
    if workers is not None:
        return check_count("workers", workers)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_one_line(error: Exception) -> str:
    """The first and the last line of an error, with secrets masked."""
    text = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    lines = mask_secrets(text).strip().splitlines() or [""]
    return " ... ".join(dict.fromkeys([lines[0], lines[-1]]))[:1000]


def run_pickled_job(job: bytes, run_dir: Path, keep_checkpoint: bool, tell: Tell) -> None:
    """`run_job`, for a caller that has not imported torch."""
    from tianshou_like.studies.jobs import run_job

    sys.path.append(os.getcwd())  # "module:Name" may name a module in a Dask worker's folder
    run_job(pickle.loads(job), run_dir, keep_checkpoint=keep_checkpoint, tell=tell)


def _start_method() -> str:
    """Where it can be, a child is forked from a process that has imported torch, which takes seconds."""
    wanted = "fork" if sys.platform == "linux" and not _has_used_a_gpu() else "forkserver"
    return wanted if hasattr(os, "fork") and wanted in multiprocessing.get_all_start_methods() else "spawn"


def _has_used_a_gpu() -> bool:
    """Whether a GPU's driver is open, as after `torch.cuda.is_available()`. It does not survive a fork."""
    return any(os.path.realpath(link).startswith(_GPU_DEVICES) for link in glob.glob("/proc/self/fd/*"))


def _failure_of(error: Exception) -> Failure:
    causes = (error, error.__cause__, error.__context__)
    temporary = any(isinstance(cause, OSError) and cause.errno in _OUT_OF_RESOURCES for cause in causes)
    temporary |= isinstance(error, ChangedInputError)
    return Failure(in_one_line(error), isinstance(error, DivergenceError), temporary)


def _main(function: Callable[[Tell], object], log: Path, to_parent: Any, from_parent: Any) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def tell(steps: int) -> None:
        with suppress(BrokenPipeError):
            if parent.is_alive() and not from_parent.poll():
                to_parent.send(steps)
                return
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and passes it on
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    to_parent.send(0)
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        sys.stdout = sys.stderr = log.open("a", buffering=1, encoding="utf-8", errors="replace")
        for descriptor in (1, 2):  # simulators print from C
            os.dup2(sys.stdout.fileno(), descriptor)
        result = function(tell)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        to_parent.send(_failure_of(error))
        traceback.print_exc()
    else:
        to_parent.send(_Returned(result))
