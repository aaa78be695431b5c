"""The queues and the event that torch's engine talks to its workers with.

multiprocessing's own hand each message to a thread, which for small batches costs more than making them. They also
need semaphores, which cannot be made while /dev/shm is full.
"""

import time
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from shmarray._interop.multiprocessing import REDUCERS
from shmarray._pickling import packing
from shmarray._transport import channel


class DirectQueues:
    """A multiprocessing context that differs from the given one only in its queues and events."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._made: list[weakref.ref[_Shared]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def Queue(self) -> "_Queue":
        return _Queue(self._made)

    def Event(self) -> "_Event":
        return _Event(self._made)


class _Shared:
    def __init__(self, siblings: list["weakref.ref[_Shared]"]) -> None:
        self.channel: channel.Channel | None = channel.create()
        self._siblings = siblings
        siblings.append(weakref.ref(self))

    def __getstate__(self) -> dict[str, Any]:
        return {"channel": self.channel, "_siblings": []}


class _Event(_Shared):
    def is_set(self) -> bool:
        return self.channel is None or self.channel.ring.is_shut

    def set(self) -> None:
        if self.channel is not None:
            self.channel.ring.shut_down()


class _Queue(_Shared):
    def _open(self) -> channel.Channel:
        if self.channel is None:
            raise ValueError("the loader's queue is closed")
        return self.channel

    def put(self, obj: object) -> None:
        pickled = packing.dumps_if_plain(obj, REDUCERS) or bytes(ForkingPickler.dumps(obj))
        self._open().send_pickle(pickled)

    def get(self, timeout: float) -> Any:
        return self._open().receiver.receive(time.monotonic() + timeout)

    def cancel_join_thread(self) -> None:
        """There is no thread."""

    def close(self) -> None:
        """Once its event is set, the engine closes only some of them, and its user may keep it."""
        siblings = [each for reference in self._siblings if (each := reference()) is not None]
        has_ended = any(isinstance(each, _Event) and each.is_set() for each in siblings)
        for each in siblings if has_ended else [self]:
            each.channel = None
