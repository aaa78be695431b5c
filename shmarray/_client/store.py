"""Which store a call means, and this process's handles on it."""

import contextlib
import os
from typing import Any, Protocol

from shmarray._core import core
from shmarray._errors import FormatError
from shmarray._os import process, procfs, requirements
from shmarray._store import board as boards, holds, settings
from shmarray._store.directory import DAEMON_LOCK, Directory, ForeignStoreError


class Store:
    """Four descriptors at most, however many arrays there are."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.raw_path = os.fsencode(path)
        self.label = repr(os.path.basename(path).split("-", 2)[-1])
        # As of the last `daemon_runs`. None if the store does not exist.
        self.directory: Directory | None = None
        self.access: core.Access | None = None
        self.idle_connections: list[core.Handle] = []
        # The small segments that this process may make by itself, and until which monotonic time.
        # Each has its id, and perhaps a file in spares/.
        self.allowance: list[tuple[str, str | None]] = []
        self.allowed_until, self.maker = 0.0, ""
        self._board: core.Board | None = None
        # By name, what `ValueLock` has looked up.
        self.lock_keys: dict[str, Any] = {}
        # Whether the program has been told that it is another user's.
        self.has_warned = False

    def daemon_runs(self) -> bool:
        """If no daemon runs, this also reopens `directory`, which may be stale."""
        if (access := self.access) is not None and access.daemon_runs():
            return True
        self.check_descriptors()
        return self.reopen()

    def opened(self) -> Directory | None:
        """`directory`, which a forked child has yet to open."""
        self.check_descriptors()
        if self.directory is None:
            self.reopen()
        return self.directory

    def is_foreign(self) -> bool:
        """Whether it is another user's, as it is to a worker that has dropped the privileges of its master."""
        if self.access is None or self.access.user != os.geteuid():
            try:
                self.opened()
            except ForeignStoreError:
                return True
        return False

    def check_descriptors(self) -> None:
        """Forget them if the program has forked, closed them or become another user since they were opened."""
        if (access := self.access) is not None and not access.is_ours():
            process.notice_fork()
            self.forget()

    def usable_board(self) -> core.Board | None:
        """None if only the daemon can give it."""
        if (board := self._board) is not None and board.is_usable():
            return board
        self._board = None
        if self.was_deleted():
            self.reopen()
        with contextlib.suppress(FileNotFoundError, FormatError):
            if (directory := self.opened()) is not None and (board := boards.open_in(directory)).is_usable():
                self._board = board
        return self._board

    def adopt_board(self, file: core.Handle, memory: core.Handle) -> None:
        self._board = boards.adopt(self.path, file, memory)

    def take_idle_connection(self) -> core.Handle | None:
        self.check_descriptors()
        try:
            connection = self.idle_connections.pop()
        except IndexError:
            return None
        return connection if connection.is_ours() else None

    def reopen(self) -> bool:
        """Open the directory that has the store's path now, and say whether its daemon runs."""
        directory = lock = None
        process.notice_fork()
        with process.guard():
            try:
                directory = Directory(self.path)
                lock = directory.open(DAEMON_LOCK)
            except FileNotFoundError:
                pass
            else:
                presence = holds.presence_byte(procfs.pid_namespace(), os.getpid())
                core.try_lock(lock.fileno(), core.SHARED, presence)
            self.access = access = None if directory is None else core.Access(directory.handle, lock)
            self.directory = directory
            return access is not None and access.daemon_runs()

    def was_deleted(self) -> bool:
        """Whether `directory` is stale although its daemon has not left yet."""
        return (access := self.access) is not None and access.was_deleted()

    def forget(self) -> None:
        # They close with their last reference, since another thread may be using them.
        self.directory = self.access = self._board = None
        self.lock_keys.clear()
        self.idle_connections.clear()
        self.allowance, self.allowed_until, self.maker = [], 0.0, ""


class LateFrees(Protocol):
    """What frees memory some time after it was dropped, as that of a GPU must be."""

    def drop_finished(self) -> None:
        """Let go of what need no longer be kept. It never waits."""

    def wait(self, seconds: float | None) -> None:
        """Until what has been dropped is freed. None waits without limit."""


# An idle GPU lets go of dropped memory well within this.
PATIENCE = 0.1


class Stores(process.State):
    is_inherited = True

    def __init__(self) -> None:
        self.by_path: dict[str, Store] = {}
        self.by_settings: dict[tuple[str | None, str | None, int], Store] = {}
        self.late_frees: LateFrees | None = None
        # Bytes that this process has asked for since it last looked at how much memory is left.
        self.unmeasured = 0

    def after_fork(self) -> None:
        set_late_frees(None)
        for store in known():
            store.forget()


def at(path: str) -> Store:
    by_path = process.current[Stores].by_path
    if (store := by_path.get(path)) is None:
        requirements.check()
        # A process that goes through many stores keeps no descriptors of those that are gone.
        for other in filter(Store.was_deleted, known()):
            other.forget()
        store = by_path.setdefault(path, Store(path))
    return store


def _selected() -> Store:
    key = os.environ.get("SHMARRAY_DIR"), os.environ.get("SHMARRAY_STORE"), os.geteuid()
    if (store := (by_settings := process.current[Stores].by_settings).get(key)) is None:
        store = by_settings[key] = at(settings.store_path(*key[:2]))
    return store


# It gives the store that the environment selects now. Every call begins there.
current = core.Selector(_selected, b"SHMARRAY_DIR", b"SHMARRAY_STORE")


def set_late_frees(late_frees: LateFrees | None) -> None:
    process.current[Stores].late_frees = late_frees
    current.before = None if late_frees is None else late_frees.drop_finished


def to_look_at() -> Store:
    """`current`, for the calls that report what is in it. They should not show what this process has just dropped."""
    store = current()
    wait_for_late_frees(PATIENCE)
    return store


def wait_for_late_frees(seconds: float | None = None) -> bool:
    """Whether there may have been any. A call that has found no room, or its name in use, then tries again."""
    if (late_frees := process.current[Stores].late_frees) is not None:
        late_frees.wait(seconds)
    return late_frees is not None


def known() -> list[Store]:
    return list(process.current[Stores].by_path.values())
