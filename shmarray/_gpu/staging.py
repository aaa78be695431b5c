"""Pinned buffers for what goes to a GPU from pageable memory or a file.

The driver would copy pageable memory on one thread, at a fraction of the bus's speed, and make the caller wait.
"""

import _queue
import collections
import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shmarray._arrays import Array, layout, memories
from shmarray._errors import CudaError
from shmarray._gpu import driver, release
from shmarray._os import process

# Large enough that the Python for each costs less than its copy.
CHUNK = 8 << 20
_SMALLEST_BUFFER = 64 << 10
# Pinning takes longer than a copy, so buffers are kept for the next use.
_MOST_IDLE_BYTES = 256 << 20
# While each thread fills a buffer, so many more can be on their way.
_IN_FLIGHT = 4


class _Buffer(NamedTuple):
    size: int
    address: int
    # It frees the buffer when it is dropped.
    owner: release.Deferred


class _Loan:
    """The base of the arrays over a buffer."""


class Staging(process.State):
    def __init__(self) -> None:
        self.idle: collections.deque[_Buffer] = collections.deque()


def take(device: int, size: int) -> Array:
    """Bytes that are used again once they are dropped. If the driver refuses, they are pageable and slower."""
    rounded = max(_SMALLEST_BUFFER, 1 << (size - 1).bit_length())
    if (buffer := _find_idle(rounded)) is None:
        try:
            address = driver.allocate_pinned(device, rounded)
        except CudaError:
            return np.empty(size, np.uint8)
        buffer = _Buffer(rounded, address, release.Deferred(functools.partial(driver.free_pinned, device, address)))
    weakref.finalize(loan := _Loan(), _give_back, buffer).atexit = False
    return memories.bytes_at(buffer.address, size, loan)


def _find_idle(size: int) -> _Buffer | None:
    idle = process.current[Staging].idle
    for buffer in reversed(idle.copy()):
        try:
            if buffer.size == size:
                idle.remove(buffer)
                return buffer
        except ValueError:  # Another thread has taken it.
            pass
    return None


def _give_back(buffer: _Buffer) -> None:
    idle = process.current[Staging].idle
    idle.append(buffer)
    try:
        while sum(each.size for each in idle.copy()) > _MOST_IDLE_BYTES:
            idle.popleft()
    except IndexError:
        pass


class Upload:
    """Several threads fill buffers while the GPU copies from others. Leaving its `with` waits for the copies."""

    def __init__(self, device: int, sizes: list[int], threads: int) -> None:
        self._device, self._stream = device, driver.own_stream(device)
        self._size, self._count = max(sizes, default=0), min(len(sizes), threads + _IN_FLIGHT)
        self._events: list[driver.Event] = []
        # Oldest first, each with the event that follows its last copy.
        self._buffers: _queue.SimpleQueue[tuple[Array, driver.Event]] = _queue.SimpleQueue()

    def __enter__(self) -> "Upload":
        for _ in range(self._count):
            self._events.append(driver.Event.create(self._device))
            self._buffers.put((take(self._device, self._size), self._events[-1]))
        return self

    def send(self, target: Array, fill: Callable[[Array], object]) -> None:
        """`fill` writes the bytes of `target` into the array that it is given."""
        buffer, event = pair = self._buffers.get()
        try:
            event.wait()
            fill(buffer[: len(target)])
            with driver.using(self._device):
                addresses = layout.address_of(target), layout.address_of(buffer)
                driver.call("cuMemcpyAsync", *addresses, len(target), self._stream)
                driver.call("cuEventRecord", event.handle, self._stream)
        finally:
            self._buffers.put(pair)

    def __exit__(self, *_: object) -> None:
        driver.wait_for_stream(self._stream, self._device)
        for event in self._events:
            event.destroy()
        # A new queue, and not one `get` for each: a Ctrl-C may have lost a buffer.
        self._buffers = _queue.SimpleQueue()
