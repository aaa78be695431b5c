"""`lock`."""

import time
from contextlib import AbstractContextManager

from shmarray._client import catalog, locks
from shmarray._client import store as stores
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
        return _Lock(stores.current(), "name", name_or_array, seconds)
    value = values.value_of(name_or_array)
    return _Lock(value.store, "segment", _memory_of(value.id, value.descriptor), seconds)


def _memory_of(segment: str, descriptor: Descriptor) -> str:
    """An array that was published as a view of another shares that one's lock."""
    return descriptor.refers[0] if descriptor.type == values.ARRAY and descriptor.refers else segment


class _Lock:
    def __init__(self, store: Store, kind: protocol.LockKind, name: str, seconds: float) -> None:
        self._store = store
        self._kind = kind
        self._name = name
        self._seconds = seconds
        self._files: list[File] = []

    def __enter__(self) -> None:
        until = time.monotonic() + self._seconds
        files: list[File] = []
        try:
            files.append(self._acquire(self._kind, self._name, until))
            if self._kind == "name" and (record := catalog.find_record(self._store, self._name)):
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
            what = f"the lock on {repr(self._name) if self._kind == 'name' else 'this array'}"
            if self._seconds:
                raise WaitTimeoutError(f"{what} was still taken after {self._seconds:g} s")
            raise _BusyError(f"{what} is taken; pass a `timeout` to wait for it")
        return file


def _release(files: list[File]) -> None:
    while files:
        locks.release(files.pop())
