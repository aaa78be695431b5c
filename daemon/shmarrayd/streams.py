"""Freeing the messages that nobody will read: a departed subscriber's, and the one that a killed reader had taken."""

from shmarray._core import core
from shmarray._errors import FormatError
from shmarray._store import holds, streams
from shmarrayd.segments import Segments


class Streams:
    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        # For each segment that has a folder of holds: how far it had been read when it was last looked at.
        self._passed: dict[str, int] = {}
        self._closed: set[str] = set()

    def note_close(self, segment: str) -> bool:
        """Whether a review is due."""
        if segment in self._passed:
            self._closed.add(segment)
        return segment in self._passed

    def review(self, owners: set[str]) -> set[str]:
        """Returns the segments that have lost a hold."""
        due, self._closed = owners & self._closed | owners - self._passed.keys(), set()
        self._passed = {owner: self._passed.get(owner, 0) for owner in owners}
        entries = [entry for owner in due for entry in self._unneeded(owner)]
        for entry in entries:
            self._segments.directory.remove(f"holds/{entry}")
        return set(map(holds.segment_of, entries))

    def _unneeded(self, owner: str) -> list[str]:
        directory = self._segments.directory
        try:
            # Only for reading, since closing a writable file would bring us here again.
            with self._segments.open(owner) as memory, directory.open(f"segments/{owner}") as locks:
                if self._segments.sizes[owner] < core.RING_SIZE:
                    return []
                ring = core.Ring(core.Mapping(memory.fileno(), core.RING_SIZE, "r"), owner)
                passed = streams.passed_by_the_living(ring, locks.fileno())
            before, self._passed[owner] = self._passed[owner], passed
            return [] if passed == before else streams.unneeded(directory, owner, ring.current, passed)
        except (FormatError, FileNotFoundError, KeyError, ValueError):  # It is no stream, or has gone.
            return []
