"""The lock of a name or of a stored value."""

import io
import time

from shmarray._client import Mapping, Store, catalog, locks, mapping as mappings
from shmarray._errors import NotFoundError, WaitTimeoutError
from shmarray._store import protocol


class BusyError(WaitTimeoutError, NotFoundError):
    """For a taken lock and a timeout of 0. Other calls then raise `NotFoundError`, but users expect a timeout here."""


def _memory_of(value: Mapping | catalog.Record) -> str:
    """An array that was published as a view of another shares that one's lock."""
    descriptor = value.descriptor
    return descriptor.refers[0] if descriptor.pickle is None and descriptor.refers else value.id


def _resolve(store: Store, name: str) -> str | None:
    return None if store.directory is None else store.directory.resolve(name)


class ValueLock(io.IOBase):
    """Takes the name's lock and then the memory's, so that locking by name and by array exclude each other.

    `IOBase` gives it an `__exit__` in C, which calls `close`. So no Ctrl-C can come between the block and the release.
    """

    def __init__(self, store: Store, target: str | Mapping, seconds: float) -> None:
        self.store = store
        self.target = target
        self.seconds = seconds

    def __enter__(self) -> None:  # type: ignore[override]
        store, target = self.store, self.target
        until, held = time.monotonic() + self.seconds, locks.Held()
        value: Mapping | catalog.Record | None = None
        try:
            if isinstance(target, str):
                self._acquire(held, "name", target, until)
                if (segment := _resolve(store, target)) is not None:
                    value = mappings.find(segment, "r+")
                    value = catalog.find_record(store, target) if value is None else value
            elif (name := catalog.name_of(value := target)) is not None:
                self._acquire(held, "name", name, until)
            if value is not None:
                self._acquire(held, "segment", _memory_of(value), until)
            vars(self).update(_held=held, close=held.release)
        except BaseException:
            held.release()
            raise

    def _acquire(self, held: locks.Held, kind: protocol.LockKind, name: str, until: float) -> None:
        if not locks.acquire(held, self.store, kind, name, until):
            raise self.still_taken()

    def still_taken(self) -> WaitTimeoutError:
        what = f"the lock on {repr(self.target) if isinstance(self.target, str) else 'this array'}"
        if self.seconds:
            return WaitTimeoutError(f"{what} was still taken after {self.seconds:g} s")
        return BusyError(f"{what} is taken; pass a `timeout` to wait for it")


class TaskLock:
    """The same lock, for `async with`."""

    def __init__(self, lock: ValueLock) -> None:
        self._lock = lock

    async def __aenter__(self) -> None:
        from shmarray._client.async_connection import in_thread

        store, target = self._lock.store, self._lock.target
        until, held = time.monotonic() + self._lock.seconds, locks.Held()
        value: Mapping | catalog.Record | None = None
        try:
            if isinstance(target, str):
                await self._acquire(held, "name", target, until)
                if _resolve(store, target) is not None:
                    # In a thread, since it may ask the daemon.
                    value = await in_thread(catalog.find_record, store, target)
            elif (name := await in_thread(catalog.name_of, value := target)) is not None:
                await self._acquire(held, "name", name, until)
            if value is not None:
                await self._acquire(held, "segment", _memory_of(value), until)
            self._held = held
        except BaseException:
            held.release()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._held.release()

    async def _acquire(self, held: locks.Held, kind: protocol.LockKind, name: str, until: float) -> None:
        if not await locks.await_lock(held, self._lock.store, kind, name, until):
            raise self._lock.still_taken()
