"""Freeing segments that only hold each other, as a queue does that lies in one of its own messages.

From a segment that has only holds, it follows them back. If it finds no holder, keep or ticket on the way, nobody can
reach any of those segments again, and it removes the holds between them.
"""

import collections
import math

from shmarray._core import core
from shmarray._store import holds, refcount
from shmarrayd.segments import Segments


class Cycles:
    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        # Segments that were found to have holds and no holder. Each with the monotonic time at which to look again.
        self.suspects = dict.fromkeys(segments.sizes, 0.0)

    def collect(self, now: float) -> set[str]:
        """Returns the segments that have lost a hold."""
        due = [segment for segment, when in self.suspects.items() if when <= now]
        # By segment: each hold that another segment has on it, as that other one and the entry.
        self._wholes: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
        can_be_cyclic = False
        for entry, segment, hold in holds.listed(self._segments.directory, (holds.BRANCHES,)) if due else ():
            if isinstance(hold, holds.PartOf):
                self._wholes[segment].append((hold.whole, entry))
                can_be_cyclic |= bool(hold.nonce)
        self._kept_until: dict[str, float] = {}
        released: set[str] = set()
        for segment in due:
            del self.suspects[segment]
            if can_be_cyclic and segment in self._wholes and segment not in released:
                group, until = self._reaching(segment)
                if until <= now:
                    released |= self._cut(group, now)
                elif until < math.inf:
                    self.suspects[segment] = until
        self._wholes.clear()
        return released

    def _reaching(self, start: str) -> tuple[set[str], float]:
        """The segments from which it can be reached, and until when one of those is kept."""
        group, pending, until = {start}, [start], 0.0
        while pending and until < math.inf:
            if (segment := pending.pop()) not in self._kept_until:
                self._kept_until[segment] = self._kept_by_itself(segment)
            until = max(until, self._kept_until[segment])
            wholes = {whole for whole, _ in self._wholes.get(segment, ())} - group
            group |= wholes
            pending += wholes
        return group, until

    def _kept_by_itself(self, segment: str) -> float:
        directory = self._segments.directory
        try:
            with self._segments.open(segment) as file:
                if refcount.has_holder(file.fileno()):
                    return math.inf
            if refcount.count_holds(directory, segment) != len(self._wholes.get(segment, ())):
                return math.inf
            footer = self._segments.footer(segment)
        except (FileNotFoundError, KeyError):
            return math.inf
        keep = refcount.keep_of(directory, segment, footer)
        return refcount.expiry(footer, keep) if footer and keep else 0.0

    def _cut(self, group: set[str], now: float) -> set[str]:
        """A client may have gone from one to the next while we looked, so we look again with all of them locked."""
        directory, locks = self._segments.directory, []
        for segment in group:
            with self._segments.open(segment, "r+") as file:
                if not refcount.shut_out_holders(file.fileno()):
                    return set()
                # It keeps the lock, and needs no descriptor.
                locks.append(core.Mapping(file.fileno(), 1, "r+"))
        entries = [entry for segment in group for _, entry in self._wholes.get(segment, ())]
        is_unchanged = all(directory.has(f"holds/{entry}") for entry in entries)
        if not is_unchanged or max(map(self._kept_by_itself, group)) > now:
            return set()
        for entry in entries:
            directory.remove(f"holds/{entry}")
        return group
