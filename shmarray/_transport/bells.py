"""Waiting on a bell, for threads, green threads and tasks. Each repeats an *attempt*, which itself never waits."""

import _socket
import contextlib
import functools
import math
import os
import select
import time
from collections.abc import Callable
from typing import TypeVar

from shmarray._core import core
from shmarray._os import native, process

T = TypeVar("T")


class Bell(core.Bell):
    def __init__(self, mapping: core.Mapping, offset: int) -> None:
        # An event loop cannot wait on a futex, so a thread does that. For each callback, the count that it has seen.
        self._listeners: dict[Callable[[], object], int] = {}
        # The process in which that thread runs, if it does.
        self._listening_in = 0

    def wait_for(self, attempt: Callable[[], T], until: float, longest_sleep: float = math.inf) -> T:
        """Its first true result, or its last at the monotonic time `until`."""
        while not (result := attempt()) and (seconds := min(until - time.monotonic(), longest_sleep)) > 0:
            seen = self.listen()
            if result := attempt():
                break
            self._sleep_green(seen, seconds) if native.has_green_threads() else self.sleep(seen, seconds)
        return result

    async def await_for(self, attempt: Callable[[], T], longest_sleep: float = math.inf) -> T:
        """Nothing is awaited after the attempt that works, so a cancelled call has had no effect."""
        import asyncio

        from shmarray._client.turns import finish

        loop = asyncio.get_running_loop()
        # Other tasks run even if there is never anything to wait for.
        await asyncio.sleep(0)
        while not (result := attempt()):
            seen = self.listen()
            if result := attempt():
                break
            notify = functools.partial(loop.call_soon_threadsafe, finish, rung := loop.create_future(), True)
            timer = None if longest_sleep == math.inf else loop.call_later(longest_sleep, finish, rung, False)
            try:
                self._add_listener(notify, seen)
                await rung
            finally:
                if timer is not None:
                    timer.cancel()
                self._remove_listener(notify)
        return result

    def _sleep_green(self, seen: int, seconds: float) -> None:
        ours, theirs = (core.Handle(end.detach()) for end in _socket.socketpair())
        notify = functools.partial(theirs.send, b"!")
        try:
            self._add_listener(notify, seen)
            native.poll({ours.fileno(): select.POLLIN}, time.monotonic() + seconds)
        finally:
            self._remove_listener(notify)

    def _add_listener(self, notify: Callable[[], object], seen: int) -> None:
        with process.guard():
            if self.count != seen:
                notify()
            elif self._listening_in == os.getpid():
                self._listeners[notify] = seen
            else:
                self._listeners = {notify: seen}
                native.start_thread(self._relay)
                self._listening_in = os.getpid()

    def _remove_listener(self, notify: Callable[[], object]) -> None:
        with process.guard():
            if self._listeners.pop(notify, None) is not None and not self._listeners:
                # So that the thread ends, and lets go of the memory.
                self.ring()

    def _relay(self) -> None:
        while True:
            with process.guard():
                count = self.count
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
            self.sleep(count)
