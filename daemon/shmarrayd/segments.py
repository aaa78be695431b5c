"""The store's segments: making them, judging them by the rules in `refcount`, and removing the dead."""

import contextlib
import logging
import math
import os
import re
import stat
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from shmarray._core import core
from shmarray._errors import NotFoundError
from shmarray._os.files import Open
from shmarray._os.memory import PAGE, round_up
from shmarray._store import holds, posix, refcount, trailer
from shmarray._store.directory import DRAFT_LINK, SEGMENTS, Directory, name_path
from shmarray._store.refcount import Verdict
from shmarrayd import overflow_memory
from shmarrayd.keeping import Kept
from shmarrayd.pool import Pool, Spare

_FLAGS = {"r": os.O_RDONLY, "r+": os.O_RDWR, "x+": os.O_RDWR | os.O_CREAT | os.O_EXCL}

_is_id = re.compile("[0-9a-f]{32}").fullmatch

log = logging.getLogger(__name__)


class Judgement(NamedTuple):
    verdict: Verdict
    # When the keep of a segment with no holder runs out.
    expiry: float = math.inf
    # Since when it has had no holder, if that clock runs.
    idle_since: float = 0.0
    # The segments that a DEAD one let go of.
    parts: tuple[str, ...] = ()
    # Whether a DEAD one may have had further holds outside its folders, as 0.1 made them. A review finds those.
    adopted: bool = False


_HELD = Judgement(Verdict.HELD)
_DEAD = Judgement(Verdict.DEAD)


class Segments:
    def __init__(
        self,
        directory: Directory,
        pool: Pool,
        removed: Callable[[str], None] = lambda _: None,
        inherited: Mapping[str, Kept] = {},
        end_takeovers: Callable[[], None] = lambda: None,
    ) -> None:
        self.directory = directory
        self.sizes: dict[str, int] = {}
        # The memory that each counts for, and their sum.
        self.charges: dict[str, int] = {}
        self.nbytes = 0
        self.memfds: dict[str, Open] = {segment: kept.memory for segment, kept in inherited.items()}
        # Of those that this daemon made. The others' pages are not reused, since nobody knows who pays for them.
        self.cgroups: dict[str, str | None] = {}
        self._never_closed: set[str] = set()
        self._pool = pool
        self._removed, self.end_takeovers = removed, end_takeovers
        if lost := overflow_memory.forget(directory, inherited):
            log.warning("%d overflow segments in %r went with the last daemon and its keeper", lost, directory.path)
        for segment in directory.entries(SEGMENTS):
            # A client takes back a segment that it has made by itself if it finds no daemon.
            with contextlib.suppress(FileNotFoundError), self.open(segment) as file:
                self.sizes[segment] = os.fstat(file.fileno()).st_size
                is_on_gpu = segment in inherited and inherited[segment].gpu is not None
                self.charge(segment, PAGE if is_on_gpu else trailer.charge(file.fileno()))

    def create(self, size: int, overflow: bool, spare: Spare | None, warm: int) -> tuple[str, Open]:
        """A new segment, already held through the returned file. It keeps `warm` bytes of the spare."""
        segment = os.urandom(16).hex()
        entry = f"segments/{segment}"
        try:
            if overflow:
                # Not by opening it: the close would be an event.
                os.mknod(entry, 0o600, dir_fd=self.directory.fd)
                self.memfds[segment] = spare.memory if spare and spare.memory else overflow_memory.new_memory()
            elif spare is not None:
                self.directory.move(spare.entry, entry)
            file = self.open(segment, "r+" if overflow or spare else "x+")
            refcount.hold_for_client(file.fileno())
            if spare is not None:
                # Cuts off the old trailer.
                os.ftruncate(file.fileno(), warm)
            os.ftruncate(file.fileno(), size)
        except (OSError, OverflowError):
            self.directory.remove(entry)
            self.memfds.pop(segment, None)
            raise
        self.sizes[segment] = size
        self._never_closed.add(segment)
        return segment, file

    def adopt(self, segment: str) -> bool:
        """Count a segment that a client has made by itself. False if there is no such segment."""
        if segment not in self.sizes:
            # The id may be from any text in the directory.
            if not _is_id(segment):
                return False
            try:
                status = os.stat(f"segments/{segment}", dir_fd=self.directory.fd)
            except FileNotFoundError:
                return False
            if not stat.S_ISREG(status.st_mode):
                return False
            size = status.st_size
            self.sizes[segment] = size
            self.charge(segment, round_up(size, PAGE))
            self._never_closed.add(segment)
        return True

    def hold(self, segment: str) -> Open:
        """A held file of a segment that was just judged live."""
        file = self.open(segment, "r+")
        if not refcount.hold_for_client(file.fileno()):
            raise NotFoundError(f"the value {segment} is gone")
        return file

    def open(self, segment: str, mode: str = "r") -> Open:
        """The file that has the segment's data, trailer and locks."""
        if segment in self.memfds:
            return overflow_memory.reopen(self.memfds[segment], _FLAGS[mode])
        return self.directory.open(f"segments/{segment}", _FLAGS[mode])

    def footer(self, segment: str) -> trailer.Footer | None:
        with self.open(segment) as file:
            return trailer.read_footer(file.fileno(), self.sizes[segment])

    def write_name(self, segment: str, name: str, keep: float) -> None:
        with self.open(segment, "r+") as file:
            trailer.write_name(file.fileno(), self.sizes[segment], name, keep)

    def judge(self, segment: str, *, start_clock: bool = False, just_closed: bool = False) -> Judgement:
        """Find what keeps the segment, and remove it if nothing does."""
        # Most of those that clients make by themselves have died before we hear of them.
        if just_closed and segment not in self.sizes and self._pool.retire_small(segment):
            return _DEAD
        if not self.adopt(segment):
            return _DEAD
        try:
            # Most segments die at their first close.
            if just_closed and segment in self._never_closed:
                self._never_closed.remove(segment)
            else:
                # Read-only first: closing a writable file is the very event that brings us here.
                with self.open(segment) as file:
                    if refcount.has_holder(file.fileno()):
                        return _HELD
                    footer = trailer.read_footer(file.fileno(), self.sizes[segment])
                judgement, clock_due = self._survey(segment, footer, start_clock)
                if judgement is not _DEAD and not clock_due:
                    return judgement
            file = self.open(segment, "r+")
        except FileNotFoundError:
            self._uncount(segment)
            return _DEAD
        if not refcount.shut_out_holders(file.fileno()):
            if core.probe(file.fileno()) != core.EXCLUSIVE:
                file.close()
                return _HELD
            # A client is taking over its name, and so shuts out holders for us. It may be stopped.
            self.end_takeovers()
        footer = trailer.read_footer(file.fileno(), self.sizes[segment])
        judgement, clock_due = self._survey(segment, footer, start_clock)
        if judgement is _DEAD:
            return self._remove(segment, file, footer)
        with file:
            if not clock_due:
                return judgement
            now = time.monotonic()
            trailer.write_idle_since(file.fileno(), self.sizes[segment], now)
            return judgement._replace(idle_since=now)

    def _survey(self, segment: str, footer: trailer.Footer | None, start_clock: bool) -> tuple[Judgement, bool]:
        verdict = refcount.survey(self.directory, segment, footer)
        if verdict is Verdict.DEAD:
            return _DEAD, False
        if footer is None:
            return Judgement(verdict), False
        keep = refcount.keep_of(self.directory, segment, footer)
        clock_due = not footer.idle_since and (start_clock or 0 < keep < trailer.FOREVER)
        return Judgement(verdict, refcount.expiry(footer, keep), footer.idle_since), clock_due

    def _remove(self, segment: str, file: Open, footer: trailer.Footer | None) -> Judgement:
        size, overflow = self.sizes[segment], segment in self.memfds
        parts = trailer.read_refers(file.fileno(), size, footer) if footer and footer.refers_to_others else ()
        if footer and footer.name and self.directory.resolve(footer.name) == segment:
            self.directory.remove(name_path(footer.name))
        elif footer and footer.name:
            self.directory.remove(f"pool/{DRAFT_LINK}{segment}")
        # The footer is written last, so with it the data is known to be committed, unless it has holes by design.
        is_dense = footer is not None and not footer.grows and self.charges[segment] >= size
        committed = trailer.data_size(size, footer) if footer and is_dense and segment in self.cgroups else 0
        if posix.was_named(os.fstat(file.fileno())):
            posix.remove(segment)
            committed = 0
        cgroup = self.cgroups.get(segment)
        self._uncount(segment)
        self._pool.retire(segment, file, committed, overflow, cgroup)
        released = list(filter(self.adopt, parts))
        for part in released:
            self.directory.remove(f"holds/{holds.PartOf(segment).entry(part)}")
        if adopted := footer is not None and footer.adopts:
            released += set(holds.remove_folders(self.directory, segment))
        return Judgement(Verdict.DEAD, parts=tuple(released), adopted=adopted) if released or adopted else _DEAD

    def charge(self, segment: str, nbytes: int) -> None:
        self.nbytes += nbytes - self.charges.get(segment, 0)
        self.charges[segment] = nbytes

    def _uncount(self, segment: str) -> None:
        del self.sizes[segment]
        self.nbytes -= self.charges.pop(segment)
        self._never_closed.discard(segment)
        self.cgroups.pop(segment, None)
        self._removed(segment)
        self.memfds.pop(segment, None)
