"""Locks on numbered parts of a held segment. They need no daemon, and the kernel releases those of a killed owner."""

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from shmarray._client import Mapping
from shmarray._client.creation import left_the_store
from shmarray._client.locks import DeadlockError, claim
from shmarray._os import File, fork, locks, native, tracking

T = TypeVar("T")

# As `until`: give up almost at once, because the caller is an event loop.
BRIEFLY = -1.0
# A lock is held for microseconds, so even a caller that asked not to wait gives its owner this long.
_PATIENCE = 1.0
_SPINS = 20
_LONGEST_PAUSE = 0.02


class Busy(Exception):
    """The lock's owner is stopped, or very slow."""


class PartLocks:
    """Part `n` is byte `1 + n` of the segment's file, since byte 0 is the holders'."""

    def __init__(self, mapping: Mapping) -> None:
        self._store, self._segment = mapping.store, mapping.id
        # Each call takes a file to itself, because a lock does not exclude the threads that share its file.
        self._idle: list[File] = []
        # By thread and part: the file through which it has the lock, or waits for it.
        self._in_use: dict[tuple[int, int], File] = {}

    def call(self, part: int, until: float, action: Callable[..., T], *arguments: Any) -> T:
        """Run `action` with the lock. Raises `Busy` if that is still taken at the monotonic time `until`."""
        file, key = self._take(), (threading.get_ident(), part)
        if (outer := self._in_use.get(key)) is not None and not outer.closed:
            raise DeadlockError("this thread is already in the middle of that call; waiting for it would never end")
        try:
            self._in_use[key] = file
            if not locks.try_lock(fd := file.fileno(), locks.EXCLUSIVE, 1 + part):
                _wait_for_lock(fd, 1 + part, until)
            result = action(*arguments)
            locks.try_lock(fd, locks.NONE, 1 + part)
            del self._in_use[key]
        except BaseException:
            # This releases the lock, and is a C function, which Ctrl-C cannot keep from starting.
            file.close()
            raise
        self._idle.append(file)
        return result

    def hold(self, part: int) -> File:
        """Wait for the lock with no timeout, and return a file that has it until it is closed, as a `with` does."""
        file = self.open()
        try:
            claim((self._segment, part), file, "this thread is already in the middle of writing there")
            _wait_for_lock(file.fileno(), 1 + part, math.inf)
            return file
        except BaseException:
            file.close()
            raise

    def is_taken(self, part: int) -> bool:
        kind = locks.probe((file := self._take()).fileno(), 1 + part)
        self._idle.append(file)
        return kind == locks.EXCLUSIVE

    def wait_until_free(self, part: int, until: float) -> None:
        """Without taking it, so that this process holds up nobody if it is stopped."""
        _poll(lambda: not self.is_taken(part), until)

    def try_to_hold(self, part: int) -> File | None:
        """As `hold`, but None if the lock is taken."""
        file = self.open()
        try:
            return file if locks.try_lock(file.fileno(), locks.EXCLUSIVE, 1 + part) else None
        except BaseException:
            file.close()
            raise

    def if_free(self, part: int, action: Callable[[], object]) -> bool:
        """Run `action` while nobody can take the lock. That does not make `is_taken` true."""
        with self.open() as file:
            if is_free := locks.try_lock(file.fileno(), locks.SHARED, 1 + part):
                action()
            return is_free

    def when_free(self, part: int, action: Callable[[], object]) -> None:
        """Have a thread run `action` once the owner has closed its file, or has died."""

        def watch(file: File) -> None:
            locks.wait_for_lock(file.fileno(), locks.SHARED, 1 + part)
            tracking.close(file)
            action()

        native.thread.start_new_thread(watch, (self.open(),))

    def open(self) -> File:
        directory = self._store.opened()
        with fork.guard:
            try:
                if directory is None:
                    raise FileNotFoundError
                tracking.track(file := directory.open(f"segments/{self._segment}", "r+"))
            except FileNotFoundError:
                raise left_the_store(self._store) from None
        return file

    def _take(self) -> File:
        fork.notice()
        try:
            while not tracking.is_ours(file := self._idle.pop()):
                tracking.close(file)
        except IndexError:
            return self.open()
        return file


def _wait_for_lock(fd: int, byte: int, until: float) -> None:
    # The owner may be another green thread, which a wait in the kernel would stop for ever.
    if until == math.inf and not native.has_green_threads():
        locks.wait_for_lock(fd, locks.EXCLUSIVE, byte)
    else:
        _poll(lambda: locks.try_lock(fd, locks.EXCLUSIVE, byte), until)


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
