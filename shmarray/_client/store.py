"""Which store a call means, and this process's handles on it."""

import os

from shmarray._client import releaser
from shmarray._os import locks, procfs
from shmarray._os.files import File, close_in_children, fork_guard
from shmarray._os.sockets import Socket
from shmarray._store import holds, settings
from shmarray._store.directory import DAEMON_LOCK, Directory


class Store:
    """Three descriptors at most, however many arrays there are."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.raw_path = os.fsencode(path)
        self.label = repr(os.path.basename(path).split("-", 2)[-1])
        # As of the last `daemon_runs`. None if the store does not exist.
        self.directory: Directory | None = None
        self.idle_connections: list[Socket] = []
        self._daemon_lock: File | None = None

    def daemon_runs(self) -> bool:
        """Also renews `directory`, which only a living daemon vouches for."""
        lock = self._daemon_lock
        return (lock is not None and locks.probe(lock.fileno()) != locks.NONE) or self.reopen()

    def opened(self) -> Directory | None:
        """`directory`, which a forked child has yet to open."""
        if self.directory is None:
            self.reopen()
        return self.directory

    def reopen(self) -> bool:
        """Open the directory that has the store's path now, and say whether its daemon runs."""
        directory = lock = None
        with fork_guard:
            try:
                directory = Directory(self.path)
                lock = directory.open(DAEMON_LOCK)
            except FileNotFoundError:
                pass
            else:
                close_in_children(lock)
                presence = holds.presence_byte(procfs.pid_namespace(), os.getpid())
                locks.try_lock(lock.fileno(), locks.SHARED, presence)
            self.directory, self._daemon_lock = directory, lock
            return lock is not None and locks.probe(lock.fileno()) != locks.NONE

    def was_deleted(self) -> bool:
        """Whether `directory` is stale although its daemon has not left yet."""
        lock = self._daemon_lock
        return lock is not None and not lock.closed and not os.fstat(lock.fileno()).st_nlink

    def close(self) -> None:
        self.directory = self._daemon_lock = None
        self.idle_connections.clear()


_by_path: dict[str, Store] = {}
_by_settings: dict[tuple[bytes | None, bytes | None, int], Store] = {}
# The dict behind `os.environ`, whose own `get` would take a tenth of an attach.
_setting = vars(os.environ)["_data"].get


def at(path: str) -> Store:
    store = _by_path.get(path)
    if store is None:
        # A process that goes through many stores keeps no descriptors of those that are gone.
        for other in list(_by_path.values()):
            if other.was_deleted():
                other.close()
        store = _by_path.setdefault(path, Store(path))
    return store


def current() -> Store:
    """The store that the environment selects now. Every call begins here."""
    if releaser.is_in_use:
        releaser.settle()
    key = _setting(b"SHMARRAY_DIR"), _setting(b"SHMARRAY_STORE"), os.geteuid()
    store = _by_settings.get(key)
    if store is None:
        store = _by_settings[key] = at(settings.store_path(os.getenv("SHMARRAY_DIR"), os.getenv("SHMARRAY_STORE")))
    return store


def _close_all() -> None:
    # A child may go on to close every descriptor, so it must not trust the numbers it inherited.
    for store in _by_path.values():
        store.close()


os.register_at_fork(after_in_child=_close_all)
