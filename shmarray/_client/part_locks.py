"""Locks on numbered parts of a held segment. They need no daemon, and the kernel releases those of a killed owner."""

import collections
import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from shmarray._client import Mapping
from shmarray._client.creation import left_the_store
from shmarray._client.locks import DeadlockError, claim
from shmarray._core import core
from shmarray._os import native

# As `until`: give up almost at once, because the caller is an event loop.
BRIEFLY = -1.0
# A lock is held for microseconds, so even a caller that asked not to wait gives its owner this long.
_PATIENCE = 1.0
_SPINS = 20
_MOST_IDLE = 2
_LONGEST_PAUSE = 0.02


class Busy(Exception):
    """The lock's owner is stopped, or very slow."""


class PartLocks:
    """Part `n` is byte `1 + n` of the segment's file, since byte 0 is the holders'."""

    def __init__(self, mapping: Mapping) -> None:
        self._store, self._segment = mapping.store, mapping.id
        # Each call takes a file to itself, because a lock does not exclude the threads that share its file.
        self.idle: collections.deque[core.Handle] = collections.deque(maxlen=_MOST_IDLE)

    def hold(self, part: int, is_worth_waiting: Callable[[], bool] | None = None) -> core.Handle:
        """Wait for the lock, and return a file that has it until it is closed, as a `with` does.

        Raises `Busy` once `is_worth_waiting` is false.
        """
        file = self.open()
        try:
            claim((self._segment, part), file, "this thread is already in the middle of writing there")
            if is_worth_waiting is None:
                _wait_for_lock(file.fileno(), 1 + part, math.inf)
            else:
                try_lock = functools.partial(core.try_lock, file.fileno(), core.EXCLUSIVE, 1 + part)
                _poll(lambda: try_lock() or (not is_worth_waiting() and _give_up()), math.inf)
            return file
        except BaseException:
            file.close()
            raise

    def is_taken(self, part: int) -> bool:
        file = core.take_idle(self.idle) or self.open()
        kind = core.probe(file.fileno(), 1 + part)
        self.idle.append(file)
        return kind == core.EXCLUSIVE

    def wait_until_free(self, part: int, until: float) -> None:
        """Without taking it, so that this process holds up nobody if it is stopped."""
        _poll(lambda: not self.is_taken(part), until)

    def try_to_hold(self, part: int) -> core.Handle | None:
        """As `hold`, but None if the lock is taken."""
        file = self.open()
        try:
            return file if core.try_lock(file.fileno(), core.EXCLUSIVE, 1 + part) else None
        except BaseException:
            file.close()
            raise

    def try_to_add(self, file: core.Handle, part: int) -> bool:
        """Take the lock if it is free, with a file from `open`. One file can hold any number."""
        return core.try_lock(file.fileno(), core.EXCLUSIVE, 1 + part)

    def if_free(self, part: int, action: Callable[[], object]) -> bool:
        """Run `action` while nobody can take the lock. That does not make `is_taken` true."""
        with self.open() as file:
            if is_free := core.try_lock(file.fileno(), core.SHARED, 1 + part):
                action()
            return is_free

    def when_free(self, part: int, action: Callable[[], object]) -> None:
        """Have a thread run `action` once the owner has closed its file, or has died."""

        def watch(file: core.Handle) -> None:
            core.wait_for_lock(file.fileno(), core.SHARED, 1 + part)
            file.close()
            action()

        native.start_thread(watch, self.open())

    def open(self) -> core.Handle:
        if (directory := self._store.opened()) is not None:
            with contextlib.suppress(FileNotFoundError):
                return directory.open(f"segments/{self._segment}", os.O_RDWR)
        raise left_the_store(self._store)


class ShortLock(core.ShortLock):
    """One of those locks, for work that takes microseconds and is done very often.

    `call` runs an action with the lock, and raises `Busy` if that is still taken at the monotonic time `until`.
    """

    def __init__(self, files: PartLocks, part: int) -> None:
        super().__init__(files.idle, 1 + part)
        self.open = files.open

    def wait(self, file: core.Handle, until: float) -> None:
        for other, thread in self.users.copy().items():
            if other is not file and not other.closed and thread == threading.get_ident():
                raise DeadlockError("this thread is already in the middle of that call; waiting would never end")
        _wait_for_lock(file.fileno(), self.byte, until)


def _give_up() -> NoReturn:
    raise Busy


def _wait_for_lock(fd: int, byte: int, until: float) -> None:
    # The owner may be another green thread, which a wait in the kernel would stop for ever.
    if until == math.inf and not native.has_green_threads():
        core.wait_for_lock(fd, core.EXCLUSIVE, byte)
    else:
        _poll(lambda: core.try_lock(fd, core.EXCLUSIVE, byte), until)


def _poll(succeeds: Callable[[], bool], until: float) -> None:
    for _ in range(_SPINS):
        if succeeds():
            return
        os.sched_yield()
    if until == BRIEFLY:
        raise Busy
    pause, until = 0.0005, max(until, time.monotonic() + _PATIENCE)
    while not succeeds():
        if time.monotonic() > until:
            raise Busy
        native.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
