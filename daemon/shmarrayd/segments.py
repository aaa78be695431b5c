"""The store's segments: making them, judging them by the rules in `refcount`, and removing the dead."""

import math
import os
import time
from typing import NamedTuple

from shmarray._os.files import File
from shmarray._store import holds, refcount, trailer
from shmarray._store.directory import SEGMENTS, Directory, name_path
from shmarray._store.refcount import Verdict
from shmarrayd.pool import Pool


class Judgement(NamedTuple):
    verdict: Verdict
    # When the keep of a KEPT segment runs out.
    expiry: float = math.inf
    # Of a segment with no holder, if the clock runs.
    idle_since: float = 0.0
    # The segments that a DEAD one let go of.
    parts: tuple[str, ...] = ()


_HELD = Judgement(Verdict.HELD)


class Segments:
    def __init__(self, directory: Directory, pool: Pool) -> None:
        self.directory = directory
        self.sizes: dict[str, int] = {}
        self.nbytes = 0
        self._pool = pool
        for segment in directory.entries(SEGMENTS):
            self._count(segment, os.stat(f"segments/{segment}", dir_fd=directory.fd).st_size)

    def create(self, size: int, reusable: int) -> tuple[str, File, int]:
        """A new segment, already held through the returned file. Past its warm bytes, the client commits it."""
        segment = os.urandom(16).hex()
        warm = self._pool.take(segment, reusable)
        file = self.directory.open(f"segments/{segment}", "r+" if warm else "x+")
        try:
            refcount.become_holder(self.directory, segment, file.fileno())
            if warm:
                # Cuts off the old trailer.
                os.ftruncate(file.fileno(), warm)
            os.ftruncate(file.fileno(), size)
        except OSError:
            self.directory.remove(f"segments/{segment}")
            raise
        self._count(segment, size)
        return segment, file, warm

    def hold(self, segment: str) -> File:
        """A held file of a segment that was just judged live."""
        file = self.open_body(segment, "r+")
        refcount.become_holder(self.directory, segment, file.fileno())
        return file

    def open_body(self, segment: str, mode: str = "r") -> File:
        """The file with the segment's data and trailer."""
        return self.directory.open(f"segments/{segment}", mode)

    def footer(self, segment: str) -> trailer.Footer | None:
        with self.open_body(segment) as body:
            return trailer.read_footer(body.fileno(), self.sizes[segment])

    def write_name(self, segment: str, name: str, keep: float) -> None:
        with self.open_body(segment, "r+") as body:
            trailer.write_name(body.fileno(), self.sizes[segment], name, keep)

    def judge(self, segment: str, *, start_clock: bool = False) -> Judgement:
        """Find what keeps the segment, and remove it if nothing does."""
        if segment not in self.sizes:
            return Judgement(Verdict.DEAD)
        try:
            # Read-only first: closing a writable file is the very event that brings us here.
            with self.directory.open(f"segments/{segment}") as entry:
                if refcount.has_holder(entry.fileno()):
                    return _HELD
                judgement, clock_due = self._survey(segment, entry, start_clock)
            if judgement.verdict is not Verdict.DEAD and not clock_due:
                return judgement
            entry = self.directory.open(f"segments/{segment}", "r+")
        except FileNotFoundError:
            self._uncount(segment)
            return Judgement(Verdict.DEAD)
        if not refcount.shut_out_holders(entry.fileno()):
            entry.close()
            return _HELD
        judgement, clock_due = self._survey(segment, entry, start_clock)
        if judgement.verdict is Verdict.DEAD:
            return self._remove(segment, entry)
        with entry:
            if clock_due:
                trailer.write_idle_since(entry.fileno(), self.sizes[segment], time.monotonic())
            return self._survey(segment, entry, start_clock)[0]

    def _survey(self, segment: str, entry: File, start_clock: bool) -> tuple[Judgement, bool]:
        footer = trailer.read_footer(entry.fileno(), self.sizes[segment])
        verdict = refcount.survey(self.directory, segment, entry.fileno(), footer)
        if footer is None or verdict is Verdict.DEAD:
            return Judgement(verdict), False
        keep = refcount.keep_of(self.directory, segment, footer)
        clock_due = not footer.idle_since and (start_clock or 0 < keep < trailer.FOREVER)
        return Judgement(verdict, refcount.expiry(footer, keep), footer.idle_since), clock_due

    def _remove(self, segment: str, entry: File) -> Judgement:
        size = self.sizes[segment]
        footer = trailer.read_footer(entry.fileno(), size)
        parts = trailer.read_refers(entry.fileno(), size, footer) if footer else ()
        if footer and footer.name and self.directory.resolve(footer.name) == segment:
            self.directory.remove(name_path(footer.name))
        # The footer is written last, so with it the data is known to be committed.
        self._pool.retire(segment, entry, trailer.data_size(size, footer) if footer else 0)
        self._uncount(segment)
        parts = tuple(part for part in parts if part in self.sizes)
        for part in parts:
            self.directory.remove(f"holds/{holds.PartOf(segment).entry(part)}")
        return Judgement(Verdict.DEAD, parts=parts)

    def _count(self, segment: str, size: int) -> None:
        self.sizes[segment] = size
        self.nbytes += size

    def _uncount(self, segment: str) -> None:
        self.nbytes -= self.sizes.pop(segment)
