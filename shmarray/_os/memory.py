"""Pages."""

import functools
import mmap

from shmarray._core import core
from shmarray._os import File

PAGE = mmap.PAGESIZE
# The only size that we use. With 64 KiB pages, aarch64's have 512 MiB, which is too coarse a step for an array.
HUGE_PAGE = 2 << 20

_MAP_NORESERVE = 0x4000
_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25

COPY_ON_WRITE = mmap.MAP_PRIVATE | _MAP_NORESERVE


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def collapse(mapping: core.Mapping, offset: int) -> bool:
    """Turn an aligned range into a huge page. It must already have one small page."""
    # The kernel reports success for a range that is smaller than its huge page, and commits nothing.
    return huge_page_size() == HUGE_PAGE and mapping.advise(offset, HUGE_PAGE, _MADV_COLLAPSE)


@functools.cache
def huge_page_size() -> int:
    try:
        with File("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") as file:
            return int(file.readall())
    except OSError:
        # What one page of 8-byte table entries covers.
        return PAGE * (PAGE // 8)


def prefault(mapping: core.Mapping, offset: int, size: int) -> bool:
    """Map committed pages in one call instead of a fault each. False before Linux 5.14."""
    return mapping.advise(offset, size, _MADV_POPULATE_READ)
