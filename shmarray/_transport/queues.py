"""The queues and the event that torch's engine talks to its workers with.

multiprocessing's own hand each message to a thread, which for small batches costs more than making them. They also
need semaphores, which cannot be made while /dev/shm is full.
"""

import _socket
import collections
import os
import pickle
import posix
import queue
import select
import struct
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from shmarray._interop.multiprocessing import REDUCERS
from shmarray._os import native
from shmarray._pickling import packing

_LARGEST_PART = 64 << 10
# Each packet begins with its writer's pid, and whether it is the last part of a message.
_HEADER = struct.Struct("<I?")
# How long a thread that waits for room takes to notice that the queue has been closed.
_CLOSING_SECONDS = 0.1


class DirectQueues:
    """A multiprocessing context that differs from the given one only in its queues and events."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def Queue(self) -> "_Queue":
        return _Queue(*_socket_pair())

    def Event(self) -> "_Event":
        return _Event(*_socket_pair())


def _socket_pair() -> tuple[Connection, Connection]:
    # As connections, which multiprocessing can pass to a worker that is not forked.
    one, other = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET | _socket.SOCK_NONBLOCK)
    return Connection(one.detach()), Connection(other.detach())


class _Event:
    """It is set while a byte lies unread in its socket."""

    def __init__(self, reader: Connection, writer: Connection) -> None:
        self._reader, self._writer = reader, writer
        self._poller = native.select.poll()
        self._poller.register(reader, select.POLLIN)

    def __reduce__(self) -> Any:
        return _Event, (self._reader, self._writer)

    def is_set(self) -> bool:
        return bool(self._poller.poll(0))

    def set(self) -> None:
        if not self.is_set():
            posix.write(self._writer.fileno(), b"\1")


class _Queue:
    """For one reader. `put` never waits: what finds no room in the socket is left to a thread."""

    def __init__(self, reader: Connection, writer: Connection) -> None:
        self._reader, self._writer = reader, writer
        self._lock = native.new_guard()
        self._unsent: collections.deque[bytes] = collections.deque()
        self._has_thread = False
        # By writer, the first parts of a long message.
        self._parts: dict[int, list[bytes]] = {}

    def __reduce__(self) -> Any:
        return _Queue, (self._reader, self._writer)

    def put(self, obj: object) -> None:
        message, pid = packing.dumps_if_plain(obj, REDUCERS) or ForkingPickler.dumps(obj), os.getpid()
        packets = [
            _HEADER.pack(pid, start + _LARGEST_PART >= len(message)) + message[start : start + _LARGEST_PART]
            for start in range(0, len(message), _LARGEST_PART)
        ]
        with self._lock():
            self._unsent.extend(packets)
            if not self._has_thread and not self._send_all():
                native.start_thread(self._send_when_there_is_room, self._writer.fileno())
                self._has_thread = True

    def _send_all(self) -> bool:
        try:
            while self._unsent:
                # Not `os.write` and `os.read`: eventlet's wait where these raise BlockingIOError.
                posix.write(self._writer.fileno(), self._unsent[0])
                self._unsent.popleft()
        except BlockingIOError:
            return False
        return True

    def _send_when_there_is_room(self, writer: int) -> None:
        poller = native.select.poll()
        poller.register(writer, select.POLLOUT)
        while True:
            poller.poll(1000 * _CLOSING_SECONDS)
            with self._lock():
                if self._send_all():
                    self._has_thread = False
                    return

    def get(self, timeout: float) -> Any:
        reader, deadline = self._reader.fileno(), time.monotonic() + timeout
        while True:
            try:
                packet = posix.read(reader, _HEADER.size + _LARGEST_PART)
            except BlockingIOError:
                packet = b""
            if not packet:
                if not native.poll({reader: select.POLLIN}, deadline):
                    raise queue.Empty
                continue
            pid, is_last = _HEADER.unpack_from(packet)
            self._parts.setdefault(pid, []).append(packet[_HEADER.size :])
            if is_last:
                return pickle.loads(b"".join(self._parts.pop(pid)))

    def cancel_join_thread(self) -> None:
        """Nothing ever waits for the thread."""

    def close(self) -> None:
        with self._lock():
            self._unsent.clear()
            self._reader.close()
            self._writer.close()
