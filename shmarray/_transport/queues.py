"""Queues for torch's engine that send a small message at once.

multiprocessing's own hand each message to a thread, which for small batches costs more than making them.
"""

import _socket
import pickle
import posix
import queue
import select
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from shmarray._interop.multiprocessing import reader_of
from shmarray._os import native

_LARGEST_PACKET = 64 << 10


class DirectQueues:
    """A multiprocessing context that differs from the given one only in its queues."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def Queue(self) -> Any:
        return ordinary if reader_of(ordinary := self._context.Queue()) is None else _Queue(ordinary)


class _Pickled:
    def __init__(self, message: bytes) -> None:
        self._message = message

    def __reduce__(self) -> Any:
        return pickle.loads, (self._message,)


class _Queue:
    """For one reader. A writer whose message does not fit uses the ordinary queue from then on, to keep its order."""

    def __init__(self, ordinary: Any) -> None:
        self._ordinary = ordinary
        ends = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET | _socket.SOCK_NONBLOCK)
        self._reader, self._writer = (Connection(end.detach()) for end in ends)
        self._is_direct = True

    def put(self, obj: object) -> None:
        if self._is_direct:
            message = ForkingPickler.dumps(obj)
            try:
                if len(message) <= _LARGEST_PACKET:
                    # Not `os.write` and `os.read`: eventlet's wait where these raise BlockingIOError.
                    posix.write(self._writer.fileno(), message)
                    return
            except OSError:
                pass
            # Pickled only once, since pickling may issue tickets and descriptors.
            self._is_direct, obj = False, _Pickled(bytes(message))
        self._ordinary.put(obj)

    def get(self, timeout: float) -> Any:
        readers = self._reader.fileno(), reader_of(self._ordinary).fileno()
        if not native.poll(dict.fromkeys(readers, select.POLLIN), time.monotonic() + timeout):
            raise queue.Empty
        try:
            message = posix.read(self._reader.fileno(), _LARGEST_PACKET)
        except BlockingIOError:
            return self._ordinary.get(timeout=timeout)
        return pickle.loads(message)

    def cancel_join_thread(self) -> None:
        self._ordinary.cancel_join_thread()

    def close(self) -> None:
        self._ordinary.close()
        self._reader.close()
        self._writer.close()
