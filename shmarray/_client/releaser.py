"""Letting go of memory that a GPU may still be using.

Neither unmapping nor unpinning waits for queued work, and a finalizer must not block. So the last drop only
puts the mapping in a queue. A thread waits for the GPU, undoes what the driver knows of it, and drops it for good.
"""

import atexit
import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from shmarray._errors import CudaError
from shmarray._os import cuda_driver
from shmarray._os.files import fork_guard

_CAPTURE_POLL = 0.01

is_in_use = False


class _Worker:
    """A thread that starts with its first use, and handles what is put in `items` in order."""

    def __init__(self, name: str, handle: Callable[[Any], None]) -> None:
        self.items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread: threading.Thread | None = None
        self._name, self._handle = name, handle

    def start(self) -> None:
        global is_in_use
        is_in_use = True
        with fork_guard:
            if self.thread is None:
                thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                thread.start()
                self.thread = thread
                # It must not be inside the driver while that shuts down.
                atexit.register(self._stop)

    def catch_up(self) -> None:
        if self.thread is not None and self.thread is not threading.current_thread():
            self.items.put(reached := threading.Event())
            reached.wait()

    def forget(self) -> None:
        self.thread = None
        while not self.items.empty():
            self.items.get_nowait()

    def _stop(self) -> None:
        thread, self.thread = self.thread, None
        if thread is not None:
            self.items.put(None)
            thread.join()

    def _run(self) -> None:
        with contextlib.suppress(CudaError):
            cuda_driver.ignore_other_threads_captures()
        while (item := self.items.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
            else:
                # A broken context runs nothing more, so the memory may go.
                with contextlib.suppress(CudaError):
                    self._handle(item)
            del item


def wait_for_all_work() -> None:
    while True:
        try:
            return cuda_driver.wait_for_all()
        except cuda_driver.CapturingError:
            time.sleep(_CAPTURE_POLL)


def _release(mapping: Any) -> None:
    try:
        wait_for_all_work()
    finally:
        mapping.undo()


# What each pending event keeps alive.
_kept: dict[int, tuple[cuda_driver.Event, object]] = {}
_kept_lock = threading.RLock()


def _outwait(event: cuda_driver.Event) -> None:
    try:
        event.wait()
    finally:
        with _kept_lock:
            _kept.pop(id(event), None)
        event.destroy()


# Apart, so that a long copy on one stream delays no call.
_mappings = _Worker("shmarray-release", _release)
_events = _Worker("shmarray-streams", _outwait)

start = _mappings.start
# As a class's `__del__`, this queues the instance without running any Python, which Ctrl-C could interrupt.
QUEUE_WHEN_DROPPED = property(functools.partial(functools.partial, _mappings.items.put))


def keep_until_done(things: object, device: int, stream: int | None) -> None:
    """Hold `things` until the work that is now queued on `stream`, or for None on the device, has run."""
    _events.start()
    event = cuda_driver.event_after(device, stream)
    with _kept_lock:
        _kept[id(event)] = event, things
    _events.items.put(event)


def drop_finished() -> None:
    """Let go of what is kept for work that has run, without waiting for the thread to get its turn."""
    if _events.thread is not None:
        with _kept_lock:
            for key in [key for key, (event, _) in _kept.items() if event.is_done()]:
                del _kept[key]


def settle() -> None:
    """Finish releasing what this process has dropped, so that no later call finds it."""
    drop_finished()
    if _mappings.thread is not None:
        _mappings.catch_up()


def _start_child() -> None:
    # In this order, since each may drop a mapping into the queue of the last.
    _kept.clear()
    _events.forget()
    _mappings.forget()


os.register_at_fork(after_in_child=_start_child)
