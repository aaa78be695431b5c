"""Dead segments, kept for a moment so that steady creation pays for no fresh pages.

The kernel must clear a fresh page, and that costs more than the copy into it.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from shmarray._core import core
from shmarray._os import limits
from shmarray._os.files import Open
from shmarray._store import protocol
from shmarray._store.directory import DRAFT, POOL, SPARES, Directory
from shmarrayd.loop import Loop

SMALLEST = protocol.SMALLEST_REUSED

_SECONDS = 0.9
_MOST_SEGMENTS, _MOST_SMALL = 32, 1024
# From here on, the machine is asked whether it can spare the memory.
_LARGE = 32 << 20
# The last close frees a file's pages, which for this many small ones would stall every client.
_SLOW_TO_FREE = 1 << 29


class Spare(NamedTuple):
    # It is either that file in the directory, or this memfd.
    entry: str
    memory: Open | None
    committed: int
    expiry: float
    # The one that its pages are charged to.
    cgroup: str | None


class Pool:
    def __init__(self, loop: Loop, directory: Directory) -> None:
        self._loop = loop
        self._directory = directory
        self._spares: list[Spare] = []
        # The files in spares/ that have yet to be offered: their sizes, and by their maker their names.
        self._small: dict[str, int] = {}
        self._on_offer: dict[str, list[str]] = {}
        self._freeing: list[threading.Thread] = []
        self.limit = self.nbytes = 0
        for entry in directory.entries(POOL):
            directory.remove(f"pool/{entry}")
        self._discard_small()

    @property
    def nbytes_in_directory(self) -> int:
        return sum(spare.committed for spare in self._spares if spare.memory is None) + sum(self._small.values())

    @property
    def descriptors(self) -> int:
        return sum(spare.memory is not None for spare in self._spares) + len(self._freeing)

    def retire(self, segment: str, file: Open, committed: int, overflow: bool, cgroup: str | None) -> None:
        """Take a dead segment out of segments/, and take over `file`, the daemon's locked one."""
        if 0 < committed < SMALLEST:
            self._directory.remove(f"segments/{segment}")
            file.close()
            return
        spare = Spare(f"pool/{segment}", file if overflow else None, committed, time.monotonic() + _SECONDS, cgroup)
        wanted = self._has_room_for(committed)
        # It leaves segments/ first, so that nobody opens it after the proof.
        if wanted and not overflow:
            self._directory.move(f"segments/{segment}", spare.entry)
        else:
            self._directory.remove(f"segments/{segment}")
        if wanted and core.is_open_only_here(file.fileno()):
            core.try_lock(file.fileno(), core.UNLOCKED)
            if not overflow:
                file.close()
            self._spares.append(spare)
            self.nbytes += committed
            self._trim()
            return
        if wanted:
            self._directory.remove(spare.entry)
        self._free(file)

    def retire_small(self, segment: str) -> bool:
        """As `retire`, for one that a client has made by itself. False unless it has plainly died."""
        if not (size := core.retire_if_dead(self._directory.fd, segment)):
            return size is not None
        if len(self._small) >= _MOST_SMALL or self.nbytes >= self.limit:
            self._directory.remove(f"{SPARES}/{segment}")
            return True
        self._small[segment] = size
        self.nbytes += size
        self._on_offer.setdefault(segment[: protocol.MAKER_DIGITS], []).append(segment)
        self._loop.call_within("small pool", _SECONDS, self._discard_small)
        return True

    def offer(self, maker: str) -> list[str]:
        """Making a file costs more than all the rest. Only its maker gets it again, whose cgroup pays for its pages."""
        spares = self._on_offer.get(maker, [])
        offered, spares[: protocol.ALLOWANCE] = spares[: protocol.ALLOWANCE], []
        self.nbytes -= sum(map(self._small.pop, offered))
        return offered

    def _discard_small(self) -> None:
        """Also those that were offered and not used."""
        for entry in self._directory.entries(SPARES):
            self._directory.remove(f"{SPARES}/{entry}")
        self.nbytes -= sum(self._small.values())
        self._small.clear()
        self._on_offer.clear()

    def closed(self, entry: str) -> None:
        """A client's draft that is closed while it is still here will never be a segment."""
        if entry.startswith(DRAFT):
            self._directory.remove(f"pool/{entry}")

    def take(self, wanted: int, suits: Callable[[Spare], bool]) -> Spare | None:
        fitting = [spare for spare in self._spares if wanted // 2 <= spare.committed <= 2 * wanted]
        # Of equals, the newest is likeliest to be in the cache.
        for spare in sorted(fitting, key=lambda spare: (abs(spare.committed - wanted), -spare.expiry)):
            if suits(spare):
                self._spares.remove(spare)
                self.nbytes -= spare.committed
                return spare
        return None

    def give_up(self) -> None:
        """Return all of it to the kernel, and wait until the memory is back."""
        while self._spares:
            self._discard_oldest()
        self._discard_small()
        self.finish_freeing()

    def finish_freeing(self) -> None:
        while self._freeing:
            self._freeing.pop().join()

    def _free(self, file: Open) -> None:
        """Close an unlinked file."""
        if 512 * os.fstat(file.fileno()).st_blocks >= _SLOW_TO_FREE:
            thread = threading.Thread(target=file.close)
            try:
                thread.start()
            except RuntimeError:
                pass
            else:
                self._freeing = [*filter(threading.Thread.is_alive, self._freeing), thread]
                return
        file.close()

    def _has_room_for(self, size: int) -> bool:
        if not SMALLEST <= size <= self.limit:
            return False
        # A program that drops an array may want as much private memory next.
        return size < _LARGE or limits.available_memory() >= 2 * size

    def _trim(self) -> None:
        now = time.monotonic()
        while self._spares and (
            self._spares[0].expiry <= now or len(self._spares) > _MOST_SEGMENTS or self.nbytes > self.limit
        ):
            self._discard_oldest()
        if self._spares:
            self._loop.call_within("pool", self._spares[0].expiry - now, self._trim)

    def _discard_oldest(self) -> None:
        spare = self._spares.pop(0)
        self.nbytes -= spare.committed
        try:
            file = spare.memory or self._directory.open(spare.entry)
        except FileNotFoundError:
            return
        self._directory.remove(spare.entry)
        self._free(file)
