"""One worker process: its main loop, and the handle by which the pool starts, asks and ends it."""

import contextlib
import mmap
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import IO, Any

import cloudpickle

from tianshou_like.core.errors import EnvError, UsageError
from tianshou_like.envs.board import Board
from tianshou_like.envs.group import EnvGroup, Factory, blame

__all__ = ["Worker", "name_envs", "shared_file"]

_SIGNALS = {signal.SIGINT, signal.SIGTERM}

# Each side learns of the other's death when a pipe closes, so no forked process may keep a copy of one.
_PRIVATE: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _close_private() -> None:
    for connection in list(_PRIVATE):
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_private)


def shared_file() -> IO[bytes]:
    """A file to map as shared memory. It has no name, so it goes with its last user, however that ends."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("tianshou_like"), "r+b")
    return tempfile.TemporaryFile()


def name_envs(ids: list[int]) -> str:
    """How to spell some envs in a message."""
    return ", ".join(f"env {i}" for i in ids)


class Worker:
    """A process that builds some envs, and answers jobs in the order in which they were sent.

    Args:
        factories: What builds each env, by its index in the pool.
        start_method: "fork", "spawn" or "forkserver".
        report_spaces: Whether the answer to its first job, "construction", holds the envs' spaces.
    """

    def __init__(self, factories: Mapping[int, Factory], start_method: str, report_spaces: bool) -> None:
        self.ids = list(factories)
        self.jobs: deque[tuple[str, list[int]]] = deque([("construction", self.ids)])
        self.waited = 0.0  # seconds spent on the first of `jobs`
        payload: Any = factories
        if start_method != "fork":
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
        self.process = context.Process(target=_main, args=(their_end, their_lifeline, payload, report_spaces))
        # Blocked signals stay blocked in the child until it has its handlers. A fork server would pass
        # the block on to processes that are not ours.
        with their_end, their_lifeline, _blocked(set() if start_method == "forkserver" else _SIGNALS):
            self.process.start()

    @property
    def ended(self) -> bool:
        """Whether it has been told to end."""
        return self.connection.closed

    def send(self, kind: str, argument: Any) -> None:
        """Ask for a "step" or a "reset" of the envs in `argument`."""
        self.jobs.append((kind, list(argument)))
        try:  # noqa: SIM105 (suppress costs a microsecond)
            self.connection.send_bytes(pickle.dumps((kind, argument)))
        except ConnectionError:
            pass  # it is dead, which `receive` reports

    def attach(self, board: Board, file: IO[bytes]) -> None:
        """Have it write on `board`, which lies in `file`."""
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(cloudpickle.dumps(("attach", board.layout)))
            with _as_socket(self.connection) as channel:
                socket.send_fds(channel, [b"."], [file.fileno()])

    def receive(self) -> tuple[str, list[int], Any]:
        """The oldest job's kind, envs and result, which may be an error. Raises if the process died."""
        try:
            result = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            self.end(1.0)
            raise EnvError(self._obituary()) from None
        self.waited = 0.0
        return *self.jobs.popleft(), result

    def end(self, grace: float) -> None:
        """Give it `grace` seconds to close its envs, and then kill it."""
        self.connection.close()
        self.process.join(max(grace, 0.0))
        self.process.kill()
        self._lifeline.close()
        self.process.join(1.0)

    def _obituary(self) -> str:
        code = self.process.exitcode
        cause = f" ({signal.strsignal(-code)})" if code and code < 0 else ""
        when = f" in {self.jobs[0][0]}" if self.jobs else ""
        return f"the worker of {name_envs(self.ids)} died{when} with exit code {code}{cause}"


@contextlib.contextmanager
def _blocked(signals: set[signal.Signals]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _as_socket(connection: Connection) -> socket.socket:
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.setblocking(True)  # whatever socket.setdefaulttimeout says
    return channel


def _main(connection: Connection, lifeline: Connection, factories: Any, report_spaces: bool) -> None:
    # These signals often go to the whole process group, and the parent needs its envs to reach a checkpoint.
    # SIGTERM gets a handler rather than SIG_IGN, which a simulator that an env starts would inherit.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    _die_with_parent(lifeline)
    if sys.platform == "linux":
        # Woken under this policy, a worker does not take the core from the parent, which has others to wake.
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.set_inheritable(connection.fileno(), False)
    _PRIVATE.add(connection)
    with contextlib.suppress(EOFError, ConnectionError):  # the pool was closed
        try:
            group = EnvGroup(pickle.loads(factories) if isinstance(factories, bytes) else factories)
        except Exception as error:
            ours = isinstance(error, EnvError | UsageError)
            connection.send(error if ours else blame("loading the factory", "a worker", error))
            return
        with contextlib.closing(group):
            connection.send_bytes(cloudpickle.dumps(group.spaces if report_spaces else None))
            _serve(connection, group)


def _serve(connection: Connection, group: EnvGroup) -> None:
    while True:
        kind, argument = pickle.loads(connection.recv_bytes())
        if kind == "attach":
            with _as_socket(connection) as channel:
                _, (descriptor,), *_ = socket.recv_fds(channel, 1, 1)
            with open(descriptor, "r+b") as file:
                observation_space, action_space, num_envs, info = argument
                memory = mmap.mmap(file.fileno(), 0)
            group.attach(Board(observation_space, action_space, num_envs, info, lambda _: memory))  # noqa: B023
            continue
        result: Any
        try:
            result = group.step(argument) if kind == "step" else group.reset(argument)
        except (EnvError, UsageError) as error:
            result = error
        connection.send_bytes(pickle.dumps(result))


def _die_with_parent(lifeline: Connection) -> None:
    """End this process once the parent's end of `lifeline`, on which nothing is ever sent, closes."""
    if sys.platform == "linux":
        import fcntl

        # The kernel sends the signal, so it also reaches an env that is stuck holding the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)

    def watch() -> None:
        lifeline.poll(None)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
