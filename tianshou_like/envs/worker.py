"""One worker process: its main loop, its shared memory, and the pool's handle on it."""

import contextlib
import glob
import mmap
import multiprocessing
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import IO, Any

import cloudpickle

from tianshou_like.core.errors import EnvError, UsageError
from tianshou_like.core.processes import start_process
from tianshou_like.core.seeding import derive_seed
from tianshou_like.envs.board import Board
from tianshou_like.envs.changes import Outcome, Requests
from tianshou_like.envs.episodes import Origin, Start
from tianshou_like.envs.faults import blame
from tianshou_like.envs.generators import seed_process
from tianshou_like.envs.local import EnvGroup, Factory

_SIGNALS = {signal.SIGINT, signal.SIGTERM}

# Each side learns of the other's death when a pipe closes, so no forked process may keep a copy of one.
_PRIVATE: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _close_private() -> None:
    for connection in list(_PRIVATE):
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_private)


def pack(kind: str, argument: Any) -> bytes:
    """A job as a message. Any but a step may hold the user's objects, and so needs cloudpickle."""
    if kind == "step":
        return pickle.dumps((kind, argument))
    try:
        return cloudpickle.dumps((kind, argument))
    except Exception as error:
        raise UsageError(f"the arguments of a {kind} cannot be sent to a worker: {error}") from error


def name_envs(ids: list[int]) -> str:
    """How to spell some envs in a message."""
    return ", ".join(f"env {i}" for i in ids)


class SharedFile:
    """A file to map as shared memory, which is deleted when the last process closes it.

    It has no name where a descriptor can be sent to a worker, that is, everywhere but on Windows.
    """

    def __init__(self) -> None:
        self._path: str | None = None
        self._file: IO[bytes]
        if not (hasattr(socket, "AF_UNIX") and hasattr(socket, "send_fds")):
            self._file = tempfile.NamedTemporaryFile(prefix="tianshou_like")  # noqa: SIM115
            self._path = self._file.name
        elif hasattr(os, "memfd_create"):
            self._file = open(os.memfd_create("tianshou_like"), "r+b")  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def allocate(self, size: int) -> mmap.mmap:
        """Make it `size` zero bytes long, and map it."""
        self._file.truncate(size)
        return mmap.mmap(self._file.fileno(), size)

    def send(self, connection: Connection) -> None:
        """Hand it to the `receive_memory` at the other end."""
        connection.send(self._path)
        if self._path is None:
            with _as_socket(connection) as channel:
                socket.send_fds(channel, [b"."], [self._file.fileno()])

    def close(self) -> None:
        """Close the file. What was mapped stays."""
        self._file.close()


def receive_memory(connection: Connection) -> mmap.mmap | None:
    """Map the file that `SharedFile.send` sent; None if the parent has closed it in favour of another."""
    path = connection.recv()
    if path is None:
        with _as_socket(connection) as channel:
            _, (descriptor,), *_ = socket.recv_fds(channel, 1, 1)
    else:
        try:
            descriptor = os.open(path, os.O_RDWR | getattr(os, "O_TEMPORARY", 0))
        except FileNotFoundError:
            return None
    with open(descriptor, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


class Worker:
    """A process that builds some envs, and answers jobs in the order in which they were sent.

    Args:
        factories: What builds each env, by its index in the pool.
        start_method: "fork", "spawn" or "forkserver".
        seed: The pool's seed.
        report_spaces: Whether the answer to its first job, "construction", holds the envs' spaces.
    """

    def __init__(
        self, factories: Mapping[int, Factory], start_method: str, seed: int, report_spaces: bool
    ) -> None:
        self.ids = list(factories)
        self.jobs: deque[tuple[str, list[int]]] = deque([("construction", self.ids)])
        self.since = time.monotonic()  # when the first of `jobs` began
        self.waited = 0.0  # the seconds since then that the pool has spent waiting for it
        self._is_forked = start_method == "fork"
        if not self._is_forked:
            try:
                payload = cloudpickle.dumps(factories)
            except Exception as error:
                raise UsageError(
                    f"the factory of {name_envs(self.ids)} cannot be sent to a {start_method} worker: {error}"
                ) from error
        context: Any = multiprocessing.get_context(start_method)
        self.connection, their_end = context.Pipe()
        their_lifeline, self._lifeline = context.Pipe(duplex=False)
        _PRIVATE.update((self.connection, self._lifeline))
        # Not a daemon, which could not start a simulator's processes.
        inherited = factories if self._is_forked else None
        self.process = context.Process(
            target=_main, args=(their_end, their_lifeline, inherited, seed, report_spaces)
        )
        # Blocked signals stay blocked in the child until it has its handlers. A fork server would pass
        # the block on to processes that are not ours.
        with their_end, their_lifeline, _blocked(set() if start_method == "forkserver" else _SIGNALS):
            start_process(self.process)
        if not self._is_forked:
            # As an argument, a large payload would block `start` for good if the process died on its way up.
            with contextlib.suppress(ConnectionError):
                self.connection.send_bytes(payload)

    @property
    def ended(self) -> bool:
        """Whether it has been told to end."""
        return self.connection.closed

    def send(self, kind: str, argument: Any) -> None:
        """Ask for a "step", "reset", "call" or "repeat" in the envs of `argument`."""
        message = pack(kind, argument)
        self.jobs.append((kind, list(argument)))
        try:  # noqa: SIM105 (suppress costs a microsecond)
            self.connection.send_bytes(message)
        except ConnectionError:
            pass  # it is dead, which `receive` reports

    def attach(self, board: Board, file: SharedFile) -> None:
        """Have it write on `board`, which lies in `file`."""
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(pack("attach", board.layout))
            file.send(self.connection)

    def receive(self) -> tuple[str, list[int], Any]:
        """The oldest job's kind, envs and result, which may be an error. Raises if the process died."""
        try:
            message = self.connection.recv_bytes()
        except (EOFError, OSError):
            self.end(1.0)
            raise EnvError(self._describe_death()) from None
        self.since, self.waited = time.monotonic(), 0.0
        return *self.jobs.popleft(), pickle.loads(message)

    def end(self, grace: float) -> None:
        """Give it `grace` seconds to close its envs, and then kill it."""
        self.connection.close()
        self.process.join(max(grace, 0.0))
        self.process.kill()
        self._lifeline.close()
        self.process.join(1.0)

    def _describe_death(self) -> str:
        code = self.process.exitcode
        cause = f" ({signal.strsignal(-code)})" if code and code < 0 else ""
        when = f" in {self.jobs[0][0]}" if self.jobs else ""
        if when == " in construction" and not self._is_forked:
            cause += (
                "; a worker that is not forked imports your script first, so put the script's work under "
                '`if __name__ == "__main__":`'
            )
        return f"the worker of {name_envs(self.ids)} died{when} with exit code {code}{cause}"


def _separate_from_parent() -> None:
    """After a fork, compute on one thread, and give up the file locks that came with the parent's files."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    for entry in glob.glob("/proc/self/fdinfo/*"):
        with contextlib.suppress(OSError):
            fields = dict(line.partition(":")[::2] for line in Path(entry).read_text().splitlines())
            if "lock" in fields:  # such as HDF5's. Opened again, the file stays usable without the lock.
                descriptor = int(Path(entry).name)
                unlocked = os.open(f"/proc/self/fd/{descriptor}", int(fields["flags"], 8) & ~os.O_NOFOLLOW)
                os.lseek(unlocked, int(fields["pos"]), os.SEEK_SET)
                os.dup2(unlocked, descriptor, inheritable=False)
                os.close(unlocked)


@contextlib.contextmanager
def _blocked(signals: set[signal.Signals]) -> Iterator[None]:
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _main(
    connection: Connection, lifeline: Connection, factories: Any, seed: int, report_spaces: bool
) -> None:
    # These signals often go to the whole process group, and the parent needs its envs to reach a checkpoint.
    # SIGTERM gets a handler rather than SIG_IGN, which a simulator that an env starts would inherit.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    _die_with_parent(lifeline)
    if factories is not None:
        _separate_from_parent()
    if hasattr(os, "SCHED_BATCH"):
        # Woken under this policy, a worker does not take the core from the parent, which has others to wake.
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if os.name == "posix":
        os.set_inheritable(connection.fileno(), False)
    _PRIVATE.add(connection)
    with contextlib.suppress(EOFError, ConnectionError):  # the pool was closed
        payload = b"" if factories else connection.recv_bytes()
        try:
            group = EnvGroup(factories or pickle.loads(payload), seed)
        except Exception as error:
            ours = isinstance(error, EnvError | UsageError)
            connection.send(error if ours else blame("loading the factory", "a worker", error))
            return
        # A forked worker has a copy of its parent's generators, and so has every other.
        seed_process(derive_seed(seed, "worker", min(group.envs)))
        with contextlib.closing(group):
            connection.send_bytes(cloudpickle.dumps(group.spaces if report_spaces else None))
            _serve(connection, group)


def _serve(connection: Connection, group: EnvGroup) -> None:
    while True:
        kind, argument = pickle.loads(connection.recv_bytes())
        if kind == "attach":
            if (memory := receive_memory(connection)) is not None:
                group.attach(Board(*argument, memory=memory))  # type: ignore[misc]
        elif kind in ("call", "repeat"):
            connection.send_bytes(_perform(group, argument, keep_values=kind == "call"))
        else:
            result: Any
            try:
                result = group.step(argument) if kind == "step" else _reset(group, argument)
            except (EnvError, UsageError) as error:
                result = error
            connection.send_bytes(pickle.dumps(result))


def _reset(group: EnvGroup, origins: Mapping[int, Origin]) -> dict[int, Start]:
    seed = origins[min(origins)].seed
    if seed is not None:  # for draws that are too rare for the group to have noticed
        seed_process(derive_seed(seed, "worker"))
    return group.reset(origins)


def _perform(group: EnvGroup, requests: Requests, *, keep_values: bool) -> bytes:
    """The outcomes as a message."""
    outcomes = group.perform(requests)
    failure = None
    if keep_values:
        try:
            return cloudpickle.dumps(outcomes)
        except Exception as error:
            failure = UsageError(
                f"the result for {name_envs(list(requests))} cannot leave its worker: {error}"
            )
    return pickle.dumps(
        {i: [Outcome(None, one.changed, one.error or failure) for one in own] for i, own in outcomes.items()}
    )


def _die_with_parent(lifeline: Connection) -> None:
    """End this process once the parent's end of `lifeline`, on which nothing is ever sent, closes."""
    with contextlib.suppress(ImportError, AttributeError):  # only Linux has all of this
        import fcntl

        # The kernel sends the signal, so it also reaches an env that is stuck holding the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)

    def watch() -> None:
        wait([lifeline])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def choose_start_method(wanted: str | None) -> str:
    """`wanted` if this system has it. For None, fork on Linux and spawn elsewhere."""
    available = multiprocessing.get_all_start_methods() if hasattr(os, "fork") else ["spawn"]
    if wanted is None:
        return "fork" if sys.platform == "linux" and "fork" in available else "spawn"
    if wanted not in available:
        raise UsageError(f"this system has no start_method {wanted!r}; use 'spawn'")
    return wanted


class Listener:
    """Waits for any of `workers` to answer, or to die."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = {worker.connection.fileno(): worker for worker in workers if not worker.ended}
        # The portable wait sets up its selector at each call, which takes as long as a round trip.
        self._poller = select.poll() if hasattr(select, "poll") else None
        if self._poller is not None:
            for descriptor in self._workers:
                self._poller.register(descriptor, select.POLLIN)

    def wait(self, milliseconds: int | None) -> list[Worker]:
        """The workers that are ready within this time; None waits until one is."""
        if self._poller is not None:
            return [self._workers[descriptor] for descriptor, _ in self._poller.poll(milliseconds)]
        seconds = None if milliseconds is None else milliseconds / 1000
        ready = wait([worker.connection for worker in self._workers.values()], seconds)
        return [worker for worker in self._workers.values() if worker.connection in ready]


def _as_socket(connection: Connection) -> socket.socket:
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.setblocking(True)  # whatever socket.setdefaulttimeout says
    return channel
