"""Letting go of memory that a GPU may still be using.

Neither unmapping nor unpinning waits for queued work, and a finalizer must not block. So the last drop only puts an
object in a queue. A thread waits for the GPU, undoes what the driver knows of the memory, and drops that object.

While a graph is being captured that wait is put off. If it fails otherwise, nobody knows whether the work has run.
The memory is then kept until the process exits.
"""

import _queue
import atexit
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from shmarray._client import Mapping, mapping as mappings, store as stores
from shmarray._errors import CudaError
from shmarray._gpu import captures, driver
from shmarray._os import fork, native


class _Marker:
    """A place in a thread's queue."""

    def __init__(self, then_stop: bool) -> None:
        self.then_stop = then_stop
        self.unreached = native.thread.allocate_lock()
        self.unreached.acquire()


class _Worker:
    """A thread that starts with its first use, and gives `handle` all that is in `items` at once.

    It is a real thread even under eventlet or gevent, since it blocks in the driver.
    """

    def __init__(self, handle: Callable[[list[Any]], None]) -> None:
        self.items: _queue.SimpleQueue[Any] = _queue.SimpleQueue()
        self.thread: int | None = None
        self.failure = ""
        self._handle = handle
        self._put_off: list[Any] = []
        self._given_up_on: _Marker | None = None

    def start(self) -> None:
        captures.watch()
        with fork.guard:
            if drop_finished not in stores.before_each_call:
                stores.before_each_call.append(drop_finished)
                stores.late_frees.append(_holds.catch_up)
            if self.thread is None:
                self.thread = native.start_thread(self._run)
                # It must not be inside the driver while that shuts down.
                atexit.register(self._stop)

    def catch_up(self, seconds: float | None = None, *, then_stop: bool = False) -> None:
        """Wait until what is in the queue has been handled or put off. A limited wait is not repeated for one delay."""
        is_still_late = self._given_up_on is not None and self._given_up_on.unreached.locked()
        if self.thread not in (None, native.thread.get_ident()) and (seconds is None or not is_still_late):
            self.items.put(marker := _Marker(then_stop))
            if not marker.unreached.acquire(timeout=-1 if seconds is None else seconds):
                self._given_up_on = marker

    def forget(self) -> None:
        self.thread = self._given_up_on = None
        self._put_off.clear()
        while not self.items.empty():
            self.items.get_nowait()

    def _stop(self) -> None:
        self.catch_up(then_stop=True)
        self.thread = None

    def _run(self) -> None:
        while True:
            items = self._next_items()
            markers = [item for item in items if isinstance(item, _Marker)]
            if items := [item for item in items if not isinstance(item, _Marker)]:
                try:
                    self._handle(items)
                except driver.CapturingError:
                    self._put_off.extend(items)
                except CudaError as error:
                    _abandoned.extend(items)
                    self.failure = str(error)
                items.clear()
            for marker in markers:
                marker.unreached.release()
            if any(marker.then_stop for marker in markers):
                return

    def _next_items(self) -> list[Any]:
        items: list[Any] = []
        is_looking = self is _deferred and bool(_watched)
        with contextlib.suppress(_queue.Empty):
            items.append(self.items.get(timeout=captures.PAUSE if self._put_off else _LOOK if is_looking else None))
        if is_looking:
            look_for_drops()
        items += [*self._put_off, *(self.items.get() for _ in range(self.items.qsize()))]
        self._put_off.clear()
        return items


_abandoned: list[object] = []


def _release(items: list[Any]) -> None:
    captures.wait_for_all(is_patient=False)
    for item in items:
        with contextlib.suppress(CudaError):
            item.undo()


# What each pending event keeps alive.
_kept: dict[int, tuple[driver.Event, object]] = {}
_kept_lock = native.RLock()


def _wait_for_events(events: list[driver.Event]) -> None:
    for event in events:
        event.wait()
        with _kept_lock:
            things = _kept.pop(id(event), None)
        event.destroy()
        del things


# They are apart, so that a call which waits for one kind waits for no other.
# Mappings whose hold on the store must last until the GPU has done with them.
_holds = _Worker(_release)
# What only the driver and this process know of.
_deferred = _Worker(_release)
_events = _Worker(_wait_for_events)


def _puts_itself_in(worker: _Worker) -> Any:
    """A `__del__` that runs no Python, which Ctrl-C could interrupt."""
    return property(functools.partial(functools.partial, worker.items.put))


class _KnownToTheDriver(Mapping):
    __slots__ = ()
    __del__ = _puts_itself_in(_holds)


class Deferred:
    """When this is dropped, `undo` is called, once the work that is then queued on any GPU has run."""

    __del__ = _puts_itself_in(_deferred)

    def __init__(self, undo: Callable[[], object]) -> None:
        self.undo = undo
        _deferred.start()


def before_unmapping(mapping: Mapping, undo: Callable[[], None] | None) -> None:
    """Have `undo` called after the last drop, once the GPU has done its work. None cancels that."""
    if undo is not None:
        _holds.start()
        mapping.undo = undo
    mapping.__class__ = Mapping if undo is None else _KnownToTheDriver


# By id: arrays that NumPy would free at their last drop, with nothing to put that off. So we have the last reference.
_watched: dict[int, tuple[object, Callable[[], object]]] = {}
# Seconds between two looks for those that nobody else has.
_LOOK = 0.25


def before_freeing(array: object, undo: Callable[[], object] | None) -> None:
    """As `before_unmapping`, for a private array. `undo` runs while the array still has its memory."""
    if undo is None:
        _watched.pop(id(array), None)
    else:
        _deferred.start()
        _watched[id(array)] = array, undo
        # So that the thread begins to look.
        _deferred.items.put(_Marker(then_stop=False))


def _references(pair: tuple[object, object]) -> int:
    return sys.getrefcount(pair[0])


def look_for_drops() -> None:
    unshared = _references((object(), None))
    for key, pair in _watched.copy().items():
        if _references(pair) <= unshared and _watched.pop(key, None) is pair:
            Deferred(lambda pair=pair: pair[1]())  # type: ignore[misc]


def is_watched(key: int) -> bool:
    return key in _watched


def keep_for_all_work(things: list[Any], patience: float) -> None:
    """Empty the list once the work that is now queued on any GPU has run. Wait `patience` seconds for earlier ones."""
    if patience:
        _deferred.catch_up(patience)
    failure, _deferred.failure = _deferred.failure, ""
    Deferred(things.clear)
    if failure:
        raise CudaError(failure)


def keep_until_done(things: object, device: int, stream: int) -> None:
    """Hold `things` until the work that is now queued on `stream` has run. What a graph captures has no such end."""
    try:
        if driver.is_capturing(stream, device):
            return
        event = driver.event_after(device, stream)
    except CudaError:
        _abandoned.append(things)
        raise
    _events.start()
    with _kept_lock:
        _kept[id(event)] = event, things
    _events.items.put(event)


def drop_finished() -> None:
    """Let go of what is kept for work that has run, without waiting for the thread to get its turn."""
    fork.notice()
    # Calls for the host go on after the GPU has failed.
    if _kept and not _events.failure:
        with _kept_lock, contextlib.suppress(CudaError):
            for key, _ in filter(lambda item: item[1][0].is_done(), list(_kept.items())):
                _kept.pop(key, None)


def wait_for_dropped_memory() -> None:
    _deferred.catch_up()
    _holds.catch_up()


def _start_child() -> None:
    """A forked child has none of the threads, and may not call the driver."""
    global _kept_lock
    if driver.was_inherited():
        for reference in mappings.all_references():
            if (mapping := reference()) is not None:
                before_unmapping(mapping, None)
    _kept_lock = native.RLock()
    # In this order, since each may drop something into a later queue.
    _kept.clear()
    _abandoned.clear()
    _watched.clear()
    for worker in (_events, _deferred, _holds):
        worker.forget()


fork.at(fork.Step.FORGET_GPU, _start_child)
