"""Whether there is room for a new segment."""

import errno

from shmarray._errors import StoreFullError
from shmarray._os.files import File
from shmarray._store import settings, sizes, trailer
from shmarrayd.pool import SMALLEST, Pool
from shmarrayd.reaper import Reaper
from shmarrayd.segments import Segments


class Allocator:
    def __init__(self, segments: Segments, pool: Pool, reaper: Reaper) -> None:
        self._segments = segments
        self._pool = pool
        self._reaper = reaper
        self._fixed = settings.fixed_capacity()
        self._measure()

    def allocate(self, size: int, reusable: int) -> tuple[str, File, int]:
        if reusable >= SMALLEST:
            # What this client dropped a moment ago may be just what it needs.
            self._reaper.catch_up()
        if self._segments.nbytes + self._pool.nbytes + size > self.capacity:
            self._reaper.settle()
            self._pool.give_up()
            self._measure()
            if self._segments.nbytes + size > self.capacity:
                raise StoreFullError(
                    f"no room for {sizes.show(size)}: the store uses {sizes.show(self._segments.nbytes)} "
                    f"of {sizes.show(self.capacity)}"
                )
        try:
            return self._segments.create(size, min(reusable, size - trailer.SMALLEST))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM):
                raise StoreFullError(f"no room for {sizes.show(size)}: {error.strerror}") from None
            raise

    def _measure(self) -> None:
        self.capacity = self._fixed or settings.default_capacity(self._segments.nbytes)
        self._pool.limit = self.capacity // 4
