"""What the parent and its workers need of the operating system, with or without POSIX."""

import mmap
import multiprocessing
import multiprocessing.connection
import os
import select
import socket
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import IO, Generic, TypeVar

from tianshou_like.core.errors import UsageError

__all__ = ["Listener", "SharedFile", "choose_start_method", "receive_memory"]

T = TypeVar("T")


def choose_start_method(wanted: str | None) -> str:
    """`wanted` if this system has it. For None, fork on Linux and spawn elsewhere."""
    available = multiprocessing.get_all_start_methods() if hasattr(os, "fork") else ["spawn"]
    if wanted is None:
        return "fork" if sys.platform == "linux" and "fork" in available else "spawn"
    if wanted not in available:
        raise UsageError(f"this system has no start_method {wanted!r}; use 'spawn'")
    return wanted


class SharedFile:
    """A file to map as shared memory, which goes with its last user.

    Where a descriptor can be sent to a worker it has no name. Windows deletes it when all have closed it.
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


class Listener(Generic[T]):
    """Waits for any of several connections to have a message, or to close.

    Args:
        senders: What to report for each connection.
    """

    def __init__(self, senders: Mapping[Connection, T]) -> None:
        self._senders = dict(senders)
        self._by_descriptor = {connection.fileno(): sender for connection, sender in senders.items()}
        # The portable wait sets up its selector at each call, which takes as long as a round trip.
        self._poller = select.poll() if hasattr(select, "poll") else None
        if self._poller is not None:
            for descriptor in self._by_descriptor:
                self._poller.register(descriptor, select.POLLIN)

    def wait(self, milliseconds: int | None) -> list[T]:
        """The senders that are ready within this time; None waits until one is."""
        if self._poller is not None:
            return [self._by_descriptor[descriptor] for descriptor, _ in self._poller.poll(milliseconds)]
        seconds = None if milliseconds is None else milliseconds / 1000
        ready = multiprocessing.connection.wait(list(self._senders), seconds)
        return [sender for connection, sender in self._senders.items() if connection in ready]


def _as_socket(connection: Connection) -> socket.socket:
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.setblocking(True)  # whatever socket.setdefaulttimeout says
    return channel
