"""Whether there is room for a new segment, and where: in the pool, in /dev/shm, or in a memfd."""

import functools
import heapq
import os
import time
from collections.abc import Callable

from shmarray._core import core
from shmarray._errors import StoreFullError
from shmarray._os import limits, memory, procfs
from shmarray._os.files import NO_ROOM, Open
from shmarray._store import protocol, settings, sizes, trailer
from shmarrayd.loop import Callback
from shmarrayd.pool import SMALLEST, Pool, Spare
from shmarrayd.reaper import Reaper
from shmarrayd.segments import Segments

# Left free in /dev/shm for other programs. Small segments may go further: a memfd costs a descriptor.
_RESERVE = 8 << 20
_RESERVE_FROM_SMALL = 1 << 20
_WORTH_WAITING_FOR = 32 << 20
_ALLOWANCE = protocol.ALLOWANCE * core.LARGEST_DIRECT
_LEFT_BY_ALLOWANCES, _SHM_FOR_ALLOWANCES = 16 << 20, 16 << 20


class Allocator:
    def __init__(
        self, segments: Segments, pool: Pool, reaper: Reaper, can_overflow: Callable[[], bool], revoke: Callback
    ) -> None:
        """`revoke` stops clients from making segments by themselves, for as long as `is_revoking`."""
        self._revoke, self._revoking_until = revoke, 0.0
        self._allowed_until: dict[str, float] = {}
        self._segments = segments
        self._pool = pool
        self._reaper = reaper
        self._can_overflow = can_overflow
        self._in_memory = limits.is_tmpfs(segments.directory.short_path("."))
        self._fixed = settings.fixed_capacity()
        self._measure()

    def allocate(self, request: protocol.Create) -> tuple[str, Open, int]:
        """The id, a held file, and how many bytes at its start are warm."""
        charge = memory.round_up(request.charge or request.size, memory.PAGE)
        reusable = min(request.reusable, request.size - trailer.SMALLEST)
        if reusable >= _WORTH_WAITING_FOR:
            # What this client dropped a moment ago may be just what it needs. Smaller ones take turns with a second.
            self._reaper.catch_up()
        self._admit(charge, request.room)
        if request.charge is not None:
            # It cannot move later, so it stays in /dev/shm only if that has room for a large one.
            request.overflow = request.overflow or not self._fits(min(request.size, self.capacity) // 4)
        spare = self._pool.take(reusable, functools.partial(self._suits, request)) if reusable >= SMALLEST else None
        overflow = self._must_overflow(request) if spare is None else spare.memory is not None
        warm = 0 if spare is None else min(spare.committed, reusable)
        # The end may keep its small pages only if no huge one is to take their place.
        warm -= warm % (memory.HUGE_PAGE if warm // memory.HUGE_PAGE < reusable // memory.HUGE_PAGE else memory.PAGE)
        try:
            segment, file = self._segments.create(request.size, overflow, spare, warm)
        except OSError as error:
            if error.errno in NO_ROOM:
                path = self._segments.directory.path
                raise StoreFullError(f"cannot make a segment in {path!r}: {error.strerror}; see `df -i`") from None
            raise
        self._segments.charge(segment, charge)
        self._segments.cgroups[segment] = request.cgroup
        return segment, file, warm

    def allow(self, maker: str) -> bool:
        """Its segments are counted only when we hear of them. Until it runs out, room is set aside for the most."""
        taken = self._segments.nbytes + self._pool.nbytes + self.set_aside() + _ALLOWANCE
        if self.is_revoking() or taken + _LEFT_BY_ALLOWANCES > self.capacity or not self._fits(_SHM_FOR_ALLOWANCES):
            return False
        self._allowed_until[maker] = time.monotonic() + 2 * protocol.ALLOWANCE_SECONDS
        return True

    def set_aside(self) -> int:
        now = time.monotonic()
        self._allowed_until = {maker: until for maker, until in self._allowed_until.items() if until > now}
        return _ALLOWANCE * len(self._allowed_until)

    def is_revoking(self) -> bool:
        return time.monotonic() < self._revoking_until

    def grow(self, request: protocol.Grow) -> None:
        if (more := request.charge - self._segments.charges[request.id]) > 0:
            self._admit(more, request.room)
        self._segments.charge(request.id, request.charge)

    def _admit(self, size: int, room: int | None) -> None:
        if self._segments.nbytes + self._pool.nbytes + self.set_aside() + size > self.capacity:
            self._revoking_until = max(self._allowed_until.values(), default=self._revoking_until)
            self._allowed_until.clear()
            self._revoke()
            self.make_room()
            self._measure()
        allowed = self.capacity
        if room is not None and self._fixed is None:
            allowed = min(allowed, self._segments.nbytes + room)
        if self._segments.nbytes + size > allowed:
            raise self._full(size, allowed)

    def make_room(self) -> None:
        self._reaper.settle()
        self._pool.give_up()

    def _suits(self, request: protocol.Create, spare: Spare) -> bool:
        if spare.cgroup != request.cgroup:
            return False
        # A name in /dev/shm outlives the daemon, so a warm memfd is no reason to overflow.
        if spare.memory is not None:
            return request.overflow or not self._fits(request.size)
        return not request.overflow and (request.size <= spare.committed or self._fits(request.size - spare.committed))

    def _must_overflow(self, request: protocol.Create) -> bool:
        if not request.overflow:
            if self._fits(request.charge or request.size):
                return False
            self._reaper.settle()
            self._pool.finish_freeing()
            if self._fits(request.size, freed=self._pool.nbytes_in_directory):
                self._pool.give_up()
                return False
        if not self._can_overflow():
            self.make_room()
        if not self._can_overflow():
            raise StoreFullError(
                f"{self._segments.directory.path!r} has no room, and the daemon has no descriptor left for more "
                f"than its {len(self._segments.memfds)} overflow arrays. Enlarge /dev/shm, raise `ulimit -Hn`, "
                "or share many arrays as one object"
            )
        return True

    def _fits(self, size: int, freed: int = 0) -> bool:
        if not self._in_memory:
            return False
        space = os.fstatvfs(self._segments.directory.fd)
        reserve = _RESERVE if size >= SMALLEST else _RESERVE_FROM_SMALL
        # A tmpfs without a limit reports no blocks.
        return not space.f_blocks or size + reserve <= space.f_bavail * space.f_frsize + freed

    def _measure(self) -> None:
        self.capacity = self._fixed or settings.default_capacity(self._committed())
        self._pool.limit = self.capacity // 4

    def _committed(self) -> int:
        """What a client has yet to commit is still counted as available, and must not count twice."""
        total = self._segments.nbytes
        for segment, size in self._segments.charges.items():
            if size >= memory.HUGE_PAGE:
                with self._segments.open(segment) as file:
                    status = os.fstat(file.fileno())
                committed = 512 * status.st_blocks
                # gVisor reports every file as full. One with no trailer is not, whatever it says.
                if committed >= status.st_size and self._segments.footer(segment) is None:
                    committed = 0
                total -= max(0, size - committed)
        return total

    def _full(self, asked: int, allowed: int) -> StoreFullError:
        used = self._segments.nbytes
        limit = "SHMARRAY_CAPACITY, read when the daemon started" if self._fixed else "the memory that is available"
        return StoreFullError(
            f"no room in the store: {_show(asked)} asked, {_show(used)} used, {_show(allowed)} allowed by {limit}. "
            + (f"Largest: {self._largest()}. Drop or unlink something" if used else "Share less at a time")
            + (", or raise the capacity" if self._fixed else ", or give the job more memory")
        )

    def _largest(self) -> str:
        segments = self._segments
        files = {}
        for segment in heapq.nlargest(3, segments.charges, key=segments.charges.__getitem__):
            with segments.open(segment) as file:
                files[segment] = procfs.file_identity(file.fileno())
        holders = procfs.mappers(files.values())
        described = []
        for segment, identity in files.items():
            footer, pids = segments.footer(segment), holders[identity]
            named = footer and footer.name and segments.directory.resolve(footer.name) == segment
            why = f"held by pid {', '.join(map(str, pids[:4]))}{', ...' * (len(pids) > 4)}"
            if not pids:
                why = "kept" if named and footer and footer.keep else "in transit or held out of sight"
            label = repr(footer.name) if named and footer else "unnamed"
            described.append(f"{label}, {sizes.show(segments.charges[segment])}, {why}")
        return "; ".join(described)


def _show(nbytes: int) -> str:
    return f"{nbytes} bytes ({sizes.show(nbytes)})"
