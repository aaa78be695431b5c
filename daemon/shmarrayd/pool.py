"""Dead segments, kept for a moment so that steady creation pays for no fresh pages.

The kernel must clear a fresh page, and that costs more than the copy into it.
"""

import fcntl
import os
import threading
import time
from typing import NamedTuple

from shmarray._os import limits, memory
from shmarray._os.files import File
from shmarray._store.directory import POOL, Directory
from shmarrayd.loop import Loop

SMALLEST = 64 << 10

_SECONDS = 0.9
_MOST_SEGMENTS = 32
# From here on, the machine is asked whether it can spare the memory.
_LARGE = 32 << 20
# The last close frees a file's pages, which for this many small ones would stall every client.
_SLOW_TO_FREE = 1 << 29


class _Spare(NamedTuple):
    entry: str
    committed: int
    expiry: float


class Pool:
    def __init__(self, loop: Loop, directory: Directory) -> None:
        self._loop = loop
        self._directory = directory
        self._spares: list[_Spare] = []
        self._freeing: list[threading.Thread] = []
        self.limit = 0
        for entry in directory.entries(POOL):
            directory.remove(f"pool/{entry}")

    @property
    def nbytes(self) -> int:
        return sum(spare.committed for spare in self._spares)

    def retire(self, segment: str, file: File, committed: int) -> None:
        """Take a condemned segment out of segments/, and close `file`, the daemon's locked one."""
        if not self._has_room_for(committed):
            self._directory.remove(f"segments/{segment}")
            self.free(file)
            return
        # Moved first, so that nobody opens it after the proof.
        self._move(f"segments/{segment}", f"pool/{segment}")
        if not _is_open_only_here(file):
            self._directory.remove(f"pool/{segment}")
            self.free(file)
            return
        file.close()
        self._spares.append(_Spare(segment, committed, time.monotonic() + _SECONDS))
        self._trim()

    def take(self, segment: str, wanted: int) -> int:
        """Move a spare to segments/ under a new id. Returns how many of its bytes are of use, or 0."""
        fitting = [spare for spare in self._spares if wanted // 2 <= spare.committed <= 2 * wanted]
        if not fitting:
            return 0
        # Of equals, the newest is likeliest to be in the cache.
        spare = min(reversed(fitting), key=lambda spare: abs(spare.committed - wanted))
        self._spares.remove(spare)
        self._move(f"pool/{spare.entry}", f"segments/{segment}")
        usable = min(spare.committed, wanted)
        return usable - usable % (memory.HUGE_PAGE if usable >= memory.HUGE_PAGE else memory.PAGE)

    def give_up(self) -> None:
        """Return all of it to the kernel, and wait until the memory is back."""
        while self._spares:
            self._discard_oldest()
        self.finish_freeing()

    def finish_freeing(self) -> None:
        while self._freeing:
            self._freeing.pop().join()

    def free(self, file: File) -> None:
        """Close an unlinked file."""
        if os.fstat(file.fileno()).st_size >= _SLOW_TO_FREE:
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
        entry = f"pool/{self._spares.pop(0).entry}"
        try:
            file = self._directory.open(entry)
        except FileNotFoundError:
            return
        self._directory.remove(entry)
        self.free(file)

    def _move(self, source: str, target: str) -> None:
        os.rename(source, target, src_dir_fd=self._directory.fd, dst_dir_fd=self._directory.fd)


def _is_open_only_here(file: File) -> bool:
    """The kernel grants a write lease only if nobody else has the file open or mapped."""
    try:
        fcntl.fcntl(file.fileno(), fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError:
        return False
    fcntl.fcntl(file.fileno(), fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return True
