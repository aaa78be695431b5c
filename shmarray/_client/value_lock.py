"""The lock of a name or of a stored value."""

import io
import time

from shmarray._client import Mapping, Store, catalog, locks
from shmarray._errors import NotFoundError, WaitTimeoutError
from shmarray._store import protocol
from shmarray._store.descriptor import Descriptor


class BusyError(WaitTimeoutError, NotFoundError):
    """For a taken lock and a timeout of 0. Other calls then raise `NotFoundError`, but users expect a timeout here."""

    # The path that pickles name.
    __module__, __qualname__ = "shmarray._objects.locking", "_BusyError"


def _memory_of(segment: str, descriptor: Descriptor) -> str:
    """An array that was published as a view of another shares that one's lock."""
    return descriptor.refers[0] if descriptor.pickle is None and descriptor.refers else segment


class ValueLock(io.IOBase):
    """Takes the name's lock and then the memory's, so that locking by name and by array exclude each other.

    `IOBase` gives it an `__exit__` in C, which calls `close`. So no Ctrl-C can come between the block and the release.
    """

    def __init__(self, store: Store, target: str | Mapping, seconds: float) -> None:
        self._store = store
        self._target = target
        self._seconds = seconds

    def __enter__(self) -> None:  # type: ignore[override]
        until, held = time.monotonic() + self._seconds, locks.Held()
        try:
            if isinstance(self._target, str):
                self._acquire(held, "name", self._target, until)
                record = catalog.find_record(self._store, self._target)
            elif (record := catalog.record_of(self._target)).name is not None:
                self._acquire(held, "name", record.name, until)
            if record is not None:
                self._acquire(held, "segment", _memory_of(record.id, record.descriptor), until)
            vars(self).update(_held=held, close=held.release)
        except BaseException:
            held.release()
            raise

    def _acquire(self, held: locks.Held, kind: protocol.LockKind, name: str, until: float) -> None:
        if not locks.acquire(held, self._store, kind, name, until):
            what = f"the lock on {repr(self._target) if isinstance(self._target, str) else 'this array'}"
            if self._seconds:
                raise WaitTimeoutError(f"{what} was still taken after {self._seconds:g} s")
            raise BusyError(f"{what} is taken; pass a `timeout` to wait for it")
