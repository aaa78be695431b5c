"""Queues for torch's engine that send a small message at once.

multiprocessing's own hand each message to a thread, which for small batches costs more than making them.
"""

import os
import pickle
import queue
import select
import socket
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

_LARGEST_PACKET = 64 << 10


class DirectQueues:
    """A multiprocessing context, but for its queues."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def Queue(self) -> "_Queue":
        return _Queue(self._context.Queue())


class _Pickled:
    def __init__(self, message: bytes) -> None:
        self._message = message

    def __reduce__(self) -> Any:
        return pickle.loads, (self._message,)


class _Queue:
    """For one reader. A writer whose message does not fit uses the ordinary queue from then on, to keep its order."""

    def __init__(self, ordinary: Any) -> None:
        self._ordinary = ordinary
        ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._reader, self._writer = (Connection(end.detach()) for end in ends)
        self._is_direct = True

    def put(self, obj: object) -> None:
        if self._is_direct:
            message = ForkingPickler.dumps(obj)
            try:
                if len(message) <= _LARGEST_PACKET:
                    os.write(self._writer.fileno(), message)
                    return
            except OSError:
                pass
            # Pickled only once, since pickling may issue tickets and descriptors.
            self._is_direct, obj = False, _Pickled(bytes(message))
        self._ordinary.put(obj)

    def get(self, timeout: float) -> Any:
        poller = select.poll()
        poller.register(self._reader.fileno(), select.POLLIN)
        poller.register(self._ordinary._reader.fileno(), select.POLLIN)
        if not poller.poll(1000 * min(timeout, 1e6)):
            raise queue.Empty
        try:
            message = os.read(self._reader.fileno(), _LARGEST_PACKET)
        except BlockingIOError:
            return self._ordinary.get(timeout=timeout)
        return pickle.loads(message)

    def cancel_join_thread(self) -> None:
        self._ordinary.cancel_join_thread()

    def close(self) -> None:
        self._ordinary.close()
        self._reader.close()
        self._writer.close()
