"""Which of a topic's readers are in use. Each has a lock for as long as it lives, so the kernel notices its death."""

import functools
import os
import weakref
from collections.abc import Callable

from shmarray._arrays.growing import Growing
from shmarray._core import core
from shmarray._errors import StoreFullError
from shmarray._transport.bells import Bell
from shmarray._transport.slots import MOST_READERS

# Locked parts, one of each for every reader. The first reserves it, and the second is taken once it has its cursor.
_RESERVED, _STARTED = 1 + MOST_READERS, 1 + 2 * MOST_READERS


class Subscribers:
    def __init__(self, growing: Growing, marks: int, cursors: memoryview, room_bell: Bell) -> None:
        """At the offset `marks` is a byte for each reader, which is 1 once that has been used."""
        self._mapping, self._locks, self._marks = growing.mapping, growing.locks, growing.start + marks
        self._cursors, self._room_bell = cursors, room_bell
        # By pid and reader: those whose end a thread waits for.
        self._watched: set[tuple[int, int]] = set()

    def add(self, start: Callable[[int], None]) -> tuple[int, core.Handle]:
        """A reader, whose cursor `start` sets, and the file whose locks show that it lives."""
        for reader in range(MOST_READERS):
            if (file := self._locks.try_to_hold(_RESERVED + reader)) is not None:
                break
        else:
            raise StoreFullError(f"this Topic has {MOST_READERS} subscribers already, which is the limit")
        try:
            self._mapping.write(self._marks, b"\1" * (reader + 1))
            start(reader)
            core.wait_for_lock(file.fileno(), core.EXCLUSIVE, 1 + _STARTED + reader)
            return reader, file
        except BaseException:
            file.close()
            raise
        finally:
            # A writer may be waiting for the dead subscriber that had this cursor.
            self._room_bell.ring()

    def count(self) -> int:
        """Of those that are sure to get the next message."""
        return sum(self._locks.is_taken(_STARTED + reader) for reader, cursor in enumerate(self._used()) if cursor)

    def lowest_cursor(self, default: int) -> int:
        """Its subscriber may have died."""
        return min(filter(None, self._used()), default=default)

    def slowest(self) -> int | None:
        """The living reader with the lowest cursor, if there is any. Dead ones lose their cursors on the way."""
        while lowest := min(filter(None, cursors := self._used()), default=0):
            if self._locks.is_taken(_RESERVED + (reader := cursors.index(lowest))):
                return reader
            self._locks.if_free(_RESERVED + reader, functools.partial(self._cursors.__setitem__, reader, 0))
        return None

    def watch(self, reader: int) -> None:
        """Have the room bell rung when this subscriber ends, since a killed one cannot ring it."""
        if (key := (os.getpid(), reader)) in self._watched:
            return
        reference = weakref.ref(self)

        def ended() -> None:
            if (subscribers := reference()) is not None:
                subscribers._watched.discard(key)
                subscribers._room_bell.ring()

        try:
            self._watched.add(key)
            self._locks.when_free(_RESERVED + reader, ended)
        except BaseException:
            self._watched.discard(key)
            raise

    def _used(self) -> list[int]:
        count = self._mapping.read(self._marks, MOST_READERS).find(0)
        return self._cursors[: count if count >= 0 else MOST_READERS].tolist()
