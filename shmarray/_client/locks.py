"""Owning a lock that the daemon has granted."""

import threading
import time
import weakref

from shmarray._client.connection import ask
from shmarray._client.creation import left_the_store
from shmarray._client.mapping import Mapping
from shmarray._client.store import Store
from shmarray._errors import Error
from shmarray._os import locks
from shmarray._os.files import File, close_in_children, fork_guard
from shmarray._store import protocol


class DeadlockError(Error, RuntimeError):
    """A thread asked for a lock that it already owns."""


class _Owned(threading.local):
    def __init__(self) -> None:
        self.files: dict[tuple[str, str, str], weakref.ref[File]] = {}


_owned = _Owned()


def refuse_if_owned(store: Store, kind: str, name: str, complaint: str) -> None:
    # A forked child finds its parent's files closed, and so owns nothing.
    _owned.files = {key: ref for key, ref in _owned.files.items() if (file := ref()) and not file.closed}
    if (store.path, kind, name) in _owned.files:
        raise DeadlockError(f"{complaint}; waiting for it would never end")


def own(store: Store, kind: str, name: str, file: File) -> File:
    _owned.files[store.path, kind, name] = weakref.ref(file)
    return file


def acquire(store: Store, kind: protocol.LockKind, name: str, until: float) -> File | None:
    """The open file that is the lock, or None if it is still taken at `until`.

    It stays open, not mapped as a segment is: on overlayfs a mapping does not keep a file's lock.
    """
    refuse_if_owned(store, kind, name, "this thread already holds that lock")
    reply, files = ask(store, protocol.Lock(kind, name, wait=until > time.monotonic()), until=until)
    return own(store, kind, name, files[0]) if isinstance(reply, protocol.Granted) else None


def lock_part(mapping: Mapping, part: int) -> File:
    """Lock a numbered part of a held segment until the file is closed. It needs no daemon, and has no timeout."""
    directory = mapping.store.opened()
    with fork_guard:
        try:
            if directory is None:
                raise FileNotFoundError
            file = directory.open(f"segments/{mapping.id}", "r+")
        except FileNotFoundError:
            raise left_the_store(mapping.store) from None
        close_in_children(file)
    # Byte 0 is the holders'.
    locks.wait_for_lock(file.fileno(), locks.EXCLUSIVE, 1 + part)
    return file


def release(file: File) -> None:
    if not file.closed:
        with file:
            # Unlocked first, so that the daemon finds it free when it hears of the close.
            locks.try_lock(file.fileno(), locks.NONE)
