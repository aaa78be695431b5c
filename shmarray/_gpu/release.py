"""Letting go of memory that a GPU may still be using.

Neither unmapping nor unpinning waits for queued work, and a finalizer must not block. So the last drop only
puts the mapping in a queue. A thread waits for the GPU, undoes what the driver knows of it, and drops it for good.
"""

import _queue
import atexit
import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shmarray._client import Mapping, mapping as mappings, store as stores
from shmarray._errors import CudaError
from shmarray._gpu import driver
from shmarray._os import fork, native

_CAPTURE_POLL = 0.01


class _Worker:
    """A thread that starts with its first use, and handles what is put in `items` in order.

    It is a real thread even under eventlet or gevent, since it blocks in the driver.
    """

    def __init__(self, handle: Callable[[Any], None]) -> None:
        self.items: _queue.SimpleQueue[Any] = _queue.SimpleQueue()
        self.thread: int | None = None
        self._handle = handle

    def start(self) -> None:
        with fork.guard:
            if settle not in stores.before_each_call:
                stores.before_each_call.append(settle)
            if self.thread is None:
                self.thread = native.start_thread(self._run)
                # It must not be inside the driver while that shuts down.
                atexit.register(self._stop)

    def catch_up(self, *, then_stop: bool = False) -> None:
        if self.thread not in (None, native.thread.get_ident()):
            reached: _queue.SimpleQueue[None] = _queue.SimpleQueue()
            self.items.put(_Marker(reached, then_stop))
            reached.get()

    def forget(self) -> None:
        self.thread = None
        while not self.items.empty():
            self.items.get_nowait()

    def _stop(self) -> None:
        self.catch_up(then_stop=True)
        self.thread = None

    def _run(self) -> None:
        with contextlib.suppress(CudaError):
            driver.ignore_other_threads_captures()
        while True:
            if isinstance(item := self.items.get(), _Marker):
                item.reached.put(None)
                if item.then_stop:
                    return
            else:
                # A broken context runs nothing more, so the memory may go.
                with contextlib.suppress(CudaError):
                    self._handle(item)
            del item


class _Marker(NamedTuple):
    reached: "_queue.SimpleQueue[None]"
    then_stop: bool


def wait_for_all_work() -> None:
    while True:
        try:
            return driver.wait_for_all()
        except driver.CapturingError:
            time.sleep(_CAPTURE_POLL)


def _release(mapping: Mapping) -> None:
    try:
        wait_for_all_work()
    finally:
        mapping.undo()


# What each pending event keeps alive.
_kept: dict[int, tuple[driver.Event, object]] = {}
_kept_lock = native.RLock()


def _wait_for_event(event: driver.Event) -> None:
    try:
        event.wait()
    finally:
        with _kept_lock:
            _kept.pop(id(event), None)
        event.destroy()


# They are two threads, so that a long copy on one stream delays no call.
_mappings = _Worker(_release)
_events = _Worker(_wait_for_event)


class _KnownToTheDriver(Mapping):
    __slots__ = ()
    # This puts the instance in the queue without running any Python, which Ctrl-C could interrupt.
    __del__ = property(functools.partial(functools.partial, _mappings.items.put))


def before_unmapping(mapping: Mapping, undo: Callable[[], None] | None) -> None:
    """Have `undo` called after the last drop, once the GPU has done its work. None cancels that."""
    if undo is not None:
        _mappings.start()
        mapping.undo = undo
    mapping.__class__ = Mapping if undo is None else _KnownToTheDriver


def keep_until_done(things: object, device: int, stream: int | None) -> None:
    """Hold `things` until the work that is now queued on `stream`, or for None on the device, has run."""
    _events.start()
    event = driver.event_after(device, stream)
    with _kept_lock:
        _kept[id(event)] = event, things
    _events.items.put(event)


def drop_finished() -> None:
    """Let go of what is kept for work that has run, without waiting for the thread to get its turn."""
    if _events.thread is not None:
        with _kept_lock:
            for key, (event, _) in list(_kept.items()):
                if not event.is_done():
                    continue
                _kept.pop(key, None)


def settle() -> None:
    """Finish releasing what this process has dropped, so that no later call finds it."""
    fork.notice()
    drop_finished()
    if _mappings.thread is not None:
        _mappings.catch_up()


def _start_child() -> None:
    """A forked child has none of the threads, and may not call the driver."""
    if driver.was_inherited():
        for reference in mappings.all_references():
            if (mapping := reference()) is not None:
                before_unmapping(mapping, None)
    # In this order, since each may drop a mapping into the queue of the last.
    _kept.clear()
    _events.forget()
    _mappings.forget()


fork.at(fork.Step.FORGET_GPU, _start_child)
