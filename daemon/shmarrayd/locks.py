"""Locks for clients: files under locks/ that the daemon locks and hands over.

The owner's open file is the lock, so its death releases it and the daemon's does not.
"""

import errno
import functools
import os
import time

from shmarray._errors import StoreFullError
from shmarray._os import File, locks
from shmarray._store import names
from shmarray._store.directory import LOCKS, Directory
from shmarrayd.loop import Loop
from shmarrayd.waiters import Waiters
from shmarrayd.watcher import SECOND_LOOKS


def entry_of(kind: str, name: str) -> str:
    """The lock's file name, which is also the topic that its waiters wait on."""
    return kind + os.fsdecode(names.encode(name))


class Locks:
    def __init__(self, loop: Loop, directory: Directory, waiters: Waiters) -> None:
        self._loop = loop
        self._directory = directory
        self._waiters = waiters
        self.entries = set(directory.entries(LOCKS))

    @property
    def contended(self) -> bool:
        return bool(self._waiters) and any(map(self._waiters.wait_on, self.entries))

    def acquire(self, entry: str) -> File | None:
        if self._is_taken(entry):
            return None
        # Those who wait go first, or an owner that unlocks and locks again would starve them.
        self._waiters.wake(entry)
        if self._is_taken(entry):
            return None
        try:
            file = self._directory.open(f"locks/{entry}", "a+")
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StoreFullError(f"cannot make a lock in {self._directory.path!r}; see `df -i`") from None
            raise
        self.entries.add(entry)
        return file if locks.try_lock(file.fileno(), locks.EXCLUSIVE) else None

    def closed(self, entry: str, attempt: int = 0) -> None:
        if self._pass_on(entry) and attempt < len(SECOND_LOOKS):
            look_again = functools.partial(self.closed, entry, attempt + 1)
            self._loop.call_at(entry, time.monotonic() + SECOND_LOOKS[attempt], look_again)

    def sweep(self) -> None:
        for entry in list(self.entries):
            self._pass_on(entry)

    def _pass_on(self, entry: str) -> bool:
        """Give a free lock to a waiter, or remove it. True if it has an owner afterwards."""
        if self._is_taken(entry):
            return True
        self._waiters.wake(entry)
        if self._is_taken(entry):
            return True
        self._directory.remove(f"locks/{entry}")
        self.entries.discard(entry)
        self._loop.cancel(entry)
        return False

    def _is_taken(self, entry: str) -> bool:
        try:
            with self._directory.open(f"locks/{entry}") as file:
                return locks.probe(file.fileno()) != locks.NONE
        except FileNotFoundError:
            return False
