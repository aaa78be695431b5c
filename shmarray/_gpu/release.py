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

from shmarray._client import Mapping, store as stores
from shmarray._client.mapping import Mappings
from shmarray._errors import CudaError
from shmarray._gpu import captures, driver
from shmarray._os import native, process

# Seconds between two looks for watched arrays that nobody else has.
_LOOK = 0.25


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
        with process.guard():
            stores.set_late_frees(pending)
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
                    pending.abandoned.extend(items)
                    self.failure = str(error)
                items.clear()
            for marker in markers:
                marker.unreached.release()
            if any(marker.then_stop for marker in markers):
                return

    def _next_items(self) -> list[Any]:
        items: list[Any] = []
        is_looking = self is pending.deferred and bool(pending.watched)
        with contextlib.suppress(_queue.Empty):
            items.append(self.items.get(timeout=captures.PAUSE if self._put_off else _LOOK if is_looking else None))
        if is_looking:
            look_for_drops()
        items += [*self._put_off, *(self.items.get() for _ in range(self.items.qsize()))]
        self._put_off.clear()
        return items


def _release(items: list[Any]) -> None:
    captures.wait_for_all(is_patient=False)
    for item in items:
        with contextlib.suppress(CudaError):
            item.undo()


def _wait_for_events(events: list[driver.Event]) -> None:
    for event in events:
        event.wait()
        with pending.kept_lock():
            things = pending.kept.pop(id(event), None)
        event.destroy()
        del things


class Pending(process.State):
    # Inherited, since finalizers are bound to the queues. A child may not call the driver, so it is urgent.
    is_inherited = is_urgent = True

    def __init__(self) -> None:
        # The threads are apart, so that a call which waits for one kind waits for no other.
        # For mappings whose hold on the store must last until the GPU has done with them.
        self.holds = _Worker(_release)
        # For what only the driver and this process know of.
        self.deferred = _Worker(_release)
        self.events = _Worker(_wait_for_events)
        # What each pending event keeps alive.
        self.kept: dict[int, tuple[driver.Event, object]] = {}
        self.kept_lock = native.new_guard()
        self.abandoned: list[object] = []
        # By id: arrays that NumPy would free at once, with nothing to put that off. So we have the last reference.
        self.watched: dict[int, tuple[object, Callable[[], object]]] = {}

    def drop_finished(self) -> None:
        # A thread of the parent may have had the lock.
        process.notice_fork()
        # Calls for the host go on after the GPU has failed.
        if self.kept and not self.events.failure:
            with self.kept_lock(), contextlib.suppress(CudaError):
                for key, _ in filter(lambda item: item[1][0].is_done(), list(self.kept.items())):
                    self.kept.pop(key, None)

    def wait(self, seconds: float | None) -> None:
        self.holds.catch_up(seconds)

    def after_fork(self) -> None:
        if driver.was_inherited():
            for mapping in process.current[Mappings].all():
                before_unmapping(mapping, None)
        self.kept_lock = native.new_guard()
        # In this order, since each may drop something into a later queue.
        self.kept.clear()
        self.abandoned.clear()
        self.watched.clear()
        for worker in (self.events, self.deferred, self.holds):
            worker.forget()


pending = process.current[Pending]


def _puts_itself_in(worker: _Worker) -> Any:
    """A `__del__` that runs no Python, which Ctrl-C could interrupt."""
    return property(functools.partial(functools.partial, worker.items.put))


class _KnownToTheDriver(Mapping):
    __slots__ = ()
    __del__ = _puts_itself_in(pending.holds)


class Deferred:
    """When this is dropped, `undo` is called, once the work that is then queued on any GPU has run."""

    __del__ = _puts_itself_in(pending.deferred)

    def __init__(self, undo: Callable[[], object]) -> None:
        self.undo = undo
        pending.deferred.start()


def before_unmapping(mapping: Mapping, undo: Callable[[], None] | None) -> None:
    """Have `undo` called after the last drop, once the GPU has done its work. None cancels that."""
    if undo is not None:
        pending.holds.start()
        mapping.undo = undo
    mapping.__class__ = Mapping if undo is None else _KnownToTheDriver


def before_freeing(array: object, undo: Callable[[], object] | None) -> None:
    """As `before_unmapping`, for a private array. `undo` runs while the array still has its memory."""
    if undo is None:
        pending.watched.pop(id(array), None)
    else:
        pending.deferred.start()
        pending.watched[id(array)] = array, undo
        # So that the thread begins to look.
        pending.deferred.items.put(_Marker(then_stop=False))


def _references(pair: tuple[object, object]) -> int:
    return sys.getrefcount(pair[0])


def look_for_drops() -> None:
    unshared = _references((object(), None))
    for key, pair in pending.watched.copy().items():
        if _references(pair) <= unshared and pending.watched.pop(key, None) is pair:
            Deferred(lambda pair=pair: pair[1]())  # type: ignore[misc]


def is_watched(key: int) -> bool:
    return key in pending.watched


def keep_for_all_work(things: list[Any], patience: float) -> None:
    """Empty the list once the work that is now queued on any GPU has run. Wait `patience` seconds for earlier ones."""
    if patience:
        pending.deferred.catch_up(patience)
    failure, pending.deferred.failure = pending.deferred.failure, ""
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
        pending.abandoned.append(things)
        raise
    pending.events.start()
    with pending.kept_lock():
        pending.kept[id(event)] = event, things
    pending.events.items.put(event)


def wait_for_dropped_memory() -> None:
    pending.deferred.catch_up()
    pending.holds.catch_up()
