"""Locks on numbered parts of a held segment. They need no daemon, and the kernel releases those of a killed owner."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable

from shmarray._client import Mapping
from shmarray._client.creation import left_the_store
from shmarray._client.locks import claim
from shmarray._core import core
from shmarray._os import native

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
            # The owner may be another green thread, which a wait in the kernel would stop for ever.
            if is_worth_waiting is None and not native.has_green_threads():
                core.wait_for_lock(file.fileno(), core.EXCLUSIVE, 1 + part)
            else:
                _poll(functools.partial(self.try_to_add, file, part), is_worth_waiting or (lambda: True))
            return file
        except BaseException:
            file.close()
            raise

    def is_taken(self, part: int) -> bool:
        file = core.take_idle(self.idle) or self.open()
        kind = core.probe(file.fileno(), 1 + part)
        self.idle.append(file)
        return kind == core.EXCLUSIVE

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


def _poll(try_lock: Callable[[], bool], is_worth_waiting: Callable[[], bool]) -> None:
    for _ in range(_SPINS):
        if try_lock():
            return
        os.sched_yield()
    pause = 0.0005
    while not try_lock():
        if not is_worth_waiting():
            raise Busy
        native.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
