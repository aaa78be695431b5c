"""When a hold expires."""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from shmarray._core import core
from shmarray._os import pipes, procfs
from shmarray._store import holds
from shmarray._store.directory import HOLDS
from shmarrayd.cycles import Cycles
from shmarrayd.segments import Segments
from shmarrayd.streams import Streams

# After nobody is left to send or read a ticket: time for a receiver that is still starting, or that one look missed.
TICKET_GRACE = 5.0
# In another PID namespace, a parent that never used the store cannot be seen at all.
UNSEEN_TICKET_GRACE = 60.0
_UNSEEN_SENDER_POLL = 1.0
# The kernel tells nobody but a pipe's writers that its last reader has gone.
_PIPE_POLL = 2.0


class Review(NamedTuple):
    # Segments that lost a hold.
    released: set[str]
    # Review again when one of these pids exits, or at this monotonic time.
    senders: set[int]
    due: float


class HoldExpiry:
    def __init__(self, segments: Segments, daemon_lock: int, orphaned_at: dict[str, float]) -> None:
        """`orphaned_at` remembers, between reviews, when each ticket was found with all those processes gone."""
        self._segments = segments
        self._daemon_lock = daemon_lock
        self._pid_namespace = procfs.pid_namespace() if procfs.shows_own_pids() else None
        self._orphaned_at = orphaned_at
        # By pipe: the descriptor that showed a reader at the last review.
        self._readers: dict[int, str | None] = {}
        self.streams, self.cycles = Streams(segments), Cycles(segments)

    def review(self) -> Review:
        """Remove the holds that have expired."""
        directory, now = self._segments.directory, time.monotonic()
        released: set[str] = set()
        senders: set[int] = set()
        owners: set[str] = set()
        orphaned_at: dict[str, float] = {}
        due = math.inf
        start_time, can_inspect = functools.cache(procfs.start_time), functools.cache(pipes.can_inspect)
        hints, self._readers = self._readers, {}
        for entry in directory.entries(HOLDS):
            segment, hold = holds.parse(entry)
            expires_at = math.inf
            if isinstance(hold, holds.Folder):
                if self._segments.adopt(segment):
                    owners.add(segment)
                else:
                    released.update(holds.remove_folders(directory, segment))
            elif not self._segments.adopt(segment):
                expires_at = now
            elif isinstance(hold, holds.PartOf):
                expires_at = math.inf if self._segments.adopt(hold.whole) else now
            elif isinstance(hold, holds.Linger):
                if idle_since := self._segments.judge(segment, start_clock=True).idle_since:
                    expires_at = idle_since + hold.seconds
            elif isinstance(hold, holds.Ticket):
                pids, visible = [pid for pid, _ in hold.senders], hold.pid_namespace == self._pid_namespace
                if (pipe := hold.pipe if visible else 0) and pipe not in self._readers:
                    self._readers[pipe] = pipes.find_reader(pipe, hints.get(pipe), pids)
                # If the sender's descriptors are hidden, so may those of its readers be.
                goes_by_pipe = pipe and all(map(can_inspect, pids))
                if self._readers.get(pipe):
                    due = min(due, now + _PIPE_POLL)
                elif not goes_by_pipe and (sender := self._visible_sender(hold, start_time)):
                    senders.add(sender)
                elif not goes_by_pipe and self._has_unseen_sender(hold):
                    due = min(due, now + _UNSEEN_SENDER_POLL)
                else:
                    orphaned_at[entry] = self._orphaned_at.get(entry, now)
                    expires_at = orphaned_at[entry] + (TICKET_GRACE if visible else UNSEEN_TICKET_GRACE)
            if expires_at <= now:
                directory.remove(f"holds/{entry}")
                released.add(segment)
            else:
                due = min(due, expires_at)
        self._orphaned_at.clear()
        self._orphaned_at.update(orphaned_at)
        released |= self.streams.review(owners) | self.cycles.collect(now)
        return Review(released, senders, min([due, *self.cycles.suspects.values()]))

    def _visible_sender(self, ticket: holds.Ticket, start_time: Callable[[int], int | None]) -> int | None:
        if ticket.pid_namespace == self._pid_namespace:
            for pid, started in ticket.senders:
                actual = start_time(pid)
                if actual is not None and started in (actual, 0):
                    return pid
        return None

    def _has_unseen_sender(self, ticket: holds.Ticket) -> bool:
        return any(
            core.probe(self._daemon_lock, holds.presence_byte(ticket.pid_namespace, pid)) != core.UNLOCKED
            for pid, _ in ticket.senders
        )
