"""A bell: a counter in shared memory that any process may ring, and that threads and tasks wait on.

A waiter reads `count`, looks for what it wants, and then waits for the count to change. So it cannot miss a ring.
Every ring wakes every waiter, so none depends on another that may be killed.
"""

import _socket
import contextlib
import functools
import os
import select
import time
from collections.abc import Callable

from shmarray._client import Mapping
from shmarray._core import core
from shmarray._os import native, process


class Bell:
    def __init__(self, mapping: Mapping, offset: int) -> None:
        self.count = memoryview(mapping)[offset : offset + 4].cast("i")
        self.ring, self._sleep = functools.partial(mapping.ring, offset), functools.partial(mapping.wait, offset)
        # An event loop cannot wait on a futex, so a thread does that. For each callback, the count that it has seen.
        self._listeners: dict[Callable[[], object], int] = {}
        # The process in which that thread runs, if it does.
        self._listening_in = 0

    def wait(self, seen: int, until: float) -> None:
        """Until the count has changed, or the monotonic time `until`. It may return earlier."""
        if not native.has_green_threads():
            return self._sleep(seen, until - time.monotonic())
        ours, theirs = (core.Handle(end.detach()) for end in _socket.socketpair())
        notify = functools.partial(theirs.send, b"!")
        try:
            self._listen(notify, seen)
            native.poll({ours.fileno(): select.POLLIN}, until)
        finally:
            self._stop_listening(notify)

    async def await_ring(self, seen: int) -> None:
        """As `wait`, for asyncio."""
        import asyncio

        from shmarray._client.turns import finish

        loop = asyncio.get_running_loop()
        rung = loop.create_future()
        notify = functools.partial(loop.call_soon_threadsafe, finish, rung, True)
        try:
            self._listen(notify, seen)
            await rung
        finally:
            self._stop_listening(notify)

    def _listen(self, notify: Callable[[], object], seen: int) -> None:
        with process.guard():
            if self.count[0] != seen:
                notify()
            elif self._listening_in == os.getpid():
                self._listeners[notify] = seen
            else:
                self._listeners = {notify: seen}
                native.start_thread(self._relay)
                self._listening_in = os.getpid()

    def _stop_listening(self, notify: Callable[[], object]) -> None:
        with process.guard():
            if self._listeners.pop(notify, None) is not None and not self._listeners:
                # So that the thread ends, and lets go of the memory.
                self.ring()

    def _relay(self) -> None:
        while True:
            with process.guard():
                count = self.count[0]
                for notify, seen in list(self._listeners.items()):
                    if seen == count:
                        continue
                    del self._listeners[notify]
                    # Its loop or its socket may be closed by now.
                    with contextlib.suppress(RuntimeError, OSError):
                        notify()
                if not self._listeners:
                    self._listening_in = 0
                    return
            self._sleep(count)
