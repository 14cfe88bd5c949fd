"""Runs each job in a process of its own, here or on a Dask worker, so that a crash harms no other job.

Dask's scheduler and workers import this module, so it imports no torch.
"""

import hashlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import connection
from pathlib import Path
from typing import Any

from tianshou_like.core.errors import DivergenceError, UsageError, check_count

LOG = "output.log"

Tell = Callable[[int], None]
"""Called in a child with its steps so far. It also ends the child if the parent has asked, or was killed."""
Outcome = tuple[str | None, dict[str, bytes]]
"""Why a run on a Dask worker failed, or None; and its files by name."""


@dataclass(frozen=True)
class Failure:
    """Why a call did not return, in one line, and whether the cause was a `DivergenceError`."""

    reason: str
    diverged: bool = False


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
        self._returned = False
        self._interrupted = False
        self._method = "spawn" if fresh else _start_method()
        context: Any = multiprocessing.get_context(self._method)
        if self._method == "forkserver":
            context.set_forkserver_preload([f"{__package__}.jobs"])
        self.messages, to_parent = context.Pipe(duplex=False)
        from_parent, self._stop = context.Pipe(duplex=False)
        self._process = context.Process(target=_main, args=(function, log, to_parent, from_parent))
        self._process.start()
        to_parent.close()
        from_parent.close()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def poll(self) -> None:
        """Bring `steps`, `exit_code` and `failure` up to date."""
        code = self._process.exitcode
        try:
            while self.messages.poll():
                message = self.messages.recv()
                if isinstance(message, Failure | None):
                    self._returned = True
                    self.failure = message
                else:
                    self.steps = message
        except (EOFError, BrokenPipeError):  # Windows raises the second
            self._process.join(0.1)  # it is exiting, and a closed pipe would make `wait` spin
        if code is not None:
            if not self._returned:
                how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
                self.failure = Failure(f"its process ended with {how}")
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
        call = partial(_run_job, job, run_dir, self._keep_checkpoints)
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


def run_on_worker(
    job: bytes, files: Mapping[str, bytes], *, digest: str, keep_checkpoint: bool, topic: str
) -> Outcome:
    """On a Dask worker, bring a run to its end in a scratch folder.

    Args:
        job: The pickled Job.
        files: What the run's directory holds so far.
        digest: The `source_digest` of the submitting machine.
        keep_checkpoint: Whether a finished run's checkpoint is sent back.
        topic: Where the task's key is published: with None as it begins, and then with its steps.
    """
    from distributed import get_worker

    worker = get_worker()
    key = worker.get_current_task()
    if digest != source_digest():
        return f"the worker {worker.address} has other tianshou_like code; install the same everywhere", {}
    worker.log_event(topic, (key, None))

    def is_wanted() -> bool:
        worker.log_event(topic, (key, child.steps))
        # Dask cannot stop a task that has begun. It marks it when the sweep has ended or was killed.
        return worker.state.tasks[key].state != "cancelled" and not worker.status.name.startswith("clos")

    # Dask starts its workers as daemons, which multiprocessing allows no children.
    multiprocessing.current_process().daemon = False
    with tempfile.TemporaryDirectory(dir=worker.local_directory) as scratch:
        run_dir = Path(scratch)
        for name, data in files.items():
            (run_dir / name).parent.mkdir(parents=True, exist_ok=True)
            (run_dir / name).write_bytes(data)
        # A worker has threads, so it is not safe to fork.
        with Child(partial(_run_job, job, run_dir, keep_checkpoint), run_dir / LOG, fresh=True) as child:
            child.wait_while(is_wanted)
        if child.exit_code in (None, -signal.SIGTERM, 128 + signal.SIGTERM):
            # As at a batch system's time limit, where the worker is about to end too. Dask tries again.
            raise InterruptedError(f"it was stopped on the worker {worker.address}")
        return None if child.failure is None else child.failure.reason, read_files(run_dir)


def source_digest() -> str:
    """A hash of the library's source, which tells two commits of one version apart."""
    package = Path(__file__).resolve().parents[1]
    paths = sorted((*package.rglob("*.py"), *package.rglob("*.toml")), key=Path.as_posix)
    # As text, since git on Windows may check the same commit out with other line ends.
    return hashlib.sha256("".join(path.read_text("utf-8") for path in paths).encode()).hexdigest()


def read_files(folder: Path) -> dict[str, bytes]:
    """The files in and below `folder` by their relative paths, except links and hidden ones."""
    files = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if path.is_file() and not (is_hidden or path.is_symlink()):
            files[name.as_posix()] = path.read_bytes()
    return files


def in_one_line(error: Exception) -> str:
    """The first and the last line of an error."""
    text = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    lines = text.strip().splitlines() or [""]
    return " ... ".join(dict.fromkeys([lines[0], lines[-1]]))[:1000]


def _run_job(job: bytes, run_dir: Path, keep_checkpoint: bool, tell: Tell) -> None:
    from tianshou_like.studies.jobs import run_job

    sys.path.append(os.getcwd())  # "module:Name" may name a module in a Dask worker's folder
    run_job(pickle.loads(job), run_dir, keep_checkpoint=keep_checkpoint, tell=tell)


def _start_method() -> str:
    """Where it can be, a child is forked from a process that has imported torch, which takes seconds."""
    wanted = "fork" if sys.platform == "linux" else "forkserver"
    return wanted if hasattr(os, "fork") and wanted in multiprocessing.get_all_start_methods() else "spawn"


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
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        sys.stdout = sys.stderr = log.open("a", buffering=1, encoding="utf-8", errors="replace")
        for descriptor in (1, 2):  # simulators print from C
            os.dup2(sys.stdout.fileno(), descriptor)
        function(tell)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        to_parent.send(Failure(in_one_line(error), isinstance(error, DivergenceError)))
        traceback.print_exc()
    else:
        to_parent.send(None)
