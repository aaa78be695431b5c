"""Whether there is room for a new segment."""

import errno
from collections.abc import Callable

from shmarray._errors import StoreFullError
from shmarray._os.files import File
from shmarray._store import settings, sizes
from shmarrayd.segments import Segments


class Allocator:
    def __init__(self, segments: Segments, settle: Callable[[], None]) -> None:
        self._segments = segments
        self._settle = settle
        self._fixed = settings.fixed_capacity()
        self.capacity = self._measure()

    def allocate(self, size: int) -> tuple[str, File]:
        if self._segments.nbytes + size > self.capacity:
            self._settle()
            self.capacity = self._measure()
            if self._segments.nbytes + size > self.capacity:
                raise StoreFullError(
                    f"no room for {sizes.show(size)}: the store uses {sizes.show(self._segments.nbytes)} "
                    f"of {sizes.show(self.capacity)}"
                )
        try:
            return self._segments.create(size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM):
                raise StoreFullError(f"no room for {sizes.show(size)}: {error.strerror}") from None
            raise

    def _measure(self) -> int:
        return self._fixed or settings.default_capacity(self._segments.nbytes)
