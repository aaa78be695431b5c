"""`lock`."""

import time
from contextlib import AbstractContextManager

from shmarray._client import catalog, locks
from shmarray._client import store as stores
from shmarray._client.mapping import Mapping
from shmarray._client.store import Store
from shmarray._errors import NotFoundError, WaitTimeoutError
from shmarray._objects import arguments, values
from shmarray._os.files import File
from shmarray._store import names, protocol
from shmarray._store.descriptor import Descriptor


class _BusyError(WaitTimeoutError, NotFoundError):
    """A timeout of 0 means `NotFoundError` in every other call, and a caller would guess a timeout here."""


def lock(name_or_array: object, *, timeout: float | None = None) -> AbstractContextManager[None]:
    """A context manager that locks a name or a shared array, across processes and threads.

    A name need not exist. If it does, its lock and that of its array exclude each other. A killed owner releases
    the lock, a forked child does not inherit it, and taking it twice in one thread raises `RuntimeError`.
    """
    seconds = arguments.timeout_seconds(timeout)
    if isinstance(name_or_array, str):
        names.encode(name_or_array)
        return _Lock(stores.current(), name_or_array, seconds)
    value = values.value_of(name_or_array)
    return _Lock(value.store, value, seconds)


def _memory_of(segment: str, descriptor: Descriptor) -> str:
    """An array that was published as a view of another shares that one's lock."""
    return descriptor.refers[0] if descriptor.pickle is None and descriptor.refers else segment


class _Lock:
    """Takes the name's lock and then the memory's, whichever of the two it was given, so that both exclude."""

    def __init__(self, store: Store, target: str | Mapping, seconds: float) -> None:
        self._store = store
        self._target = target
        self._seconds = seconds
        self._files: list[File] = []

    def __enter__(self) -> None:
        until = time.monotonic() + self._seconds
        files: list[File] = []
        try:
            if isinstance(self._target, str):
                files.append(self._acquire("name", self._target, until))
                record = catalog.find_record(self._store, self._target)
            elif (record := catalog.record_of(self._target)).name is not None:
                files.append(self._acquire("name", record.name, until))
            if record is not None:
                files.append(self._acquire("segment", _memory_of(record.id, record.descriptor), until))
            self._files = files
        except BaseException:
            _release(files)
            raise

    def __exit__(self, *error: object) -> None:
        files, self._files = self._files, []
        _release(files)

    def _acquire(self, kind: protocol.LockKind, name: str, until: float) -> File:
        file = locks.acquire(self._store, kind, name, until)
        if file is None:
            what = f"the lock on {repr(self._target) if isinstance(self._target, str) else 'this array'}"
            if self._seconds:
                raise WaitTimeoutError(f"{what} was still taken after {self._seconds:g} s")
            raise _BusyError(f"{what} is taken; pass a `timeout` to wait for it")
        return file


def _release(files: list[File]) -> None:
    while files:
        locks.release(files.pop())
