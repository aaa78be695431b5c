"""Callbacks for readable descriptors and for keyed timers. With neither due, it sleeps for ever."""

import heapq
import itertools
import select
import time
from collections.abc import Callable, Hashable

Callback = Callable[[], object]

# epoll counts milliseconds in an int.
_LONGEST_SLEEP = 2_000_000.0


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callback] = {}
        self._timers: dict[Hashable, tuple[int, Callback]] = {}
        self._heap: list[tuple[float, int, Hashable]] = []
        self._serials = itertools.count()

    def add_reader(self, fd: int, callback: Callback) -> None:
        """The callback must bear being called when there is nothing to read."""
        self._epoll.register(fd, select.EPOLLIN)
        self._readers[fd] = callback

    def remove_reader(self, fd: int) -> None:
        self._epoll.unregister(fd)
        del self._readers[fd]

    def call_at(self, key: Hashable, when: float, callback: Callback) -> None:
        """Set the timer called `key` to a monotonic time, replacing what it was set to."""
        serial = next(self._serials)
        self._timers[key] = serial, callback
        heapq.heappush(self._heap, (when, serial, key))
        if len(self._heap) > 2 * len(self._timers) + 64:
            self._heap = sorted(filter(self._is_current, self._heap))

    def call_within(self, key: Hashable, delay: float, callback: Callback) -> None:
        """Set the timer unless it is set."""
        if key not in self._timers:
            self.call_at(key, time.monotonic() + delay, callback)

    def cancel(self, key: Hashable) -> None:
        self._timers.pop(key, None)

    def run_once(self) -> None:
        while self._heap and not self._is_current(self._heap[0]):
            heapq.heappop(self._heap)
        sleep = min(max(self._heap[0][0] - time.monotonic(), 0.0), _LONGEST_SLEEP) if self._heap else -1
        for fd, _ in self._epoll.poll(sleep, 64):
            if reader := self._readers.get(fd):
                reader()
        now = time.monotonic()
        while self._heap and self._heap[0][0] <= now:
            entry = heapq.heappop(self._heap)
            if self._is_current(entry):
                self._timers.pop(entry[2])[1]()

    def _is_current(self, entry: tuple[float, int, Hashable]) -> bool:
        timer = self._timers.get(entry[2])
        return timer is not None and timer[0] == entry[1]
