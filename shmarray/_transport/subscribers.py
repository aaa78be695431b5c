"""Which of a topic's readers are in use. Each has a lock for as long as it lives, so the kernel notices its death."""

import contextlib
import functools
import os
import weakref

from shmarray._client import Mapping
from shmarray._client.part_locks import PartLocks
from shmarray._core import core
from shmarray._errors import Error, StoreFullError
from shmarray._store.streams import RESERVED, STARTED


class Subscribers:
    """Each method is given the ring, which refers to this object and so must not be referred to by it."""

    def __init__(self, mapping: Mapping) -> None:
        self._locks = PartLocks(mapping)
        # By pid and reader: those whose end a thread waits for.
        self._watched: set[tuple[int, int]] = set()

    def add(self, ring: core.Ring) -> tuple[int, core.Handle]:
        """A reader, and the file whose locks show that it lives."""
        file = self._locks.open()
        try:
            for reader in range(core.MOST_READERS):
                if self._locks.try_to_add(file, RESERVED + reader):
                    ring.start_reader(reader)
                    core.wait_for_lock(file.fileno(), core.EXCLUSIVE, 1 + STARTED + reader)
                    return reader, file
            raise StoreFullError(f"this Topic has {core.MOST_READERS} subscribers already, which is the limit")
        except BaseException:
            file.close()
            raise

    def count(self, ring: core.Ring) -> int:
        """Of those that are sure to get the next message."""
        return sum(self._locks.is_taken(STARTED + reader) for reader, cursor in enumerate(ring.cursors()) if cursor)

    def slowest(self, ring: core.Ring) -> int | None:
        """The living subscriber with the lowest cursor, if there is any. Dead ones lose their cursors on the way."""
        while ring.is_topic and (lowest := min(filter(None, cursors := ring.cursors()), default=0)):
            if self._locks.is_taken(RESERVED + (reader := cursors.index(lowest))):
                return reader
            self._locks.if_free(RESERVED + reader, functools.partial(ring.end_reader, reader))
        return None

    def end_dead_before(self, ring: core.Ring, number: int) -> None:
        """So that what the others read is freed, even if nothing more is published. A read never fails for that."""
        if ring.is_topic and ring.passed() < number:
            with contextlib.suppress(Error, OSError):
                self.slowest(ring)

    def watch_slowest(self, ring: core.Ring, bell: core.Bell) -> None:
        """Have the bell rung when that subscriber ends, since a killed one cannot ring it."""
        if (reader := self.slowest(ring)) is None or (key := (os.getpid(), reader)) in self._watched:
            return
        watched, reference = self._watched, weakref.ref(bell)

        def ended() -> None:
            watched.discard(key)
            if (alive := reference()) is not None:
                alive.ring()

        try:
            watched.add(key)
            self._locks.when_free(RESERVED + reader, ended)
        except BaseException:
            watched.discard(key)
            raise
