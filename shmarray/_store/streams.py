"""Which of a stream's holds are no longer needed. The daemon asks that too, when a process has left a stream."""

import itertools

from shmarray._core import core
from shmarray._store import holds
from shmarray._store.directory import Directory

# Locked parts, one of each for every subscriber. The first reserves its cursor, and the second says that it has one.
RESERVED, STARTED = 0, core.MOST_READERS


def key_of(entry: str) -> int:
    return int(entry.rpartition(".")[2], 16)


def chunks(directory: Directory, ring: str, current: int) -> dict[int, str]:
    """Their entries by key, in order. A later one than `current` is not in use yet."""
    found = sorted((key_of(entry), entry) for entry in holds.inside(directory, ring, (holds.CHUNKS,)))
    return {key: entry for key, entry in found if key <= current}


def spent(listed: dict[int, str], passed: int) -> list[str]:
    """The chunks that have no record from that number on."""
    return [listed[key] for key, following in itertools.pairwise(listed) if following >> core.KEY_SHIFT <= passed]


def passed_by_the_living(ring: core.Ring, fd: int) -> int:
    tail = ring.tail
    living = [
        cursor
        for reader, cursor in enumerate(ring.cursors())
        if cursor and (not ring.is_topic or core.probe(fd, 1 + RESERVED + reader) == core.EXCLUSIVE)
    ]
    return max(min([tail, *living]), ring.passed())


def unneeded(directory: Directory, ring: str, current: int, passed: int) -> list[str]:
    of_messages = holds.inside(directory, ring, (holds.LEAVES, holds.BRANCHES))
    behind = [entry for entry in of_messages if key_of(entry) >> core.KEY_SHIFT < passed]
    return behind + spent(chunks(directory, ring, current), passed)
