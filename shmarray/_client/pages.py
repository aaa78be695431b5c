"""Committing a new segment's pages, and copying data in as they come.

Every page is committed before the array is handed out, so a full store is an error here and never a
bus error later.
"""

import bisect
import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

from shmarray._client import Mapping, parallel
from shmarray._core import core
from shmarray._os import memory

# A failed request for a huge page can be slow, so we stop asking after a few.
_MOST_FAILED_COLLAPSES = 8


class Piece(NamedTuple):
    """Bytes to be copied to `offset`. `owner` keeps them alive."""

    offset: int
    address: int
    size: int
    owner: object


def commit_more(file: core.Handle, mapping: Mapping, start: int, stop: int) -> None:
    """Commit a range that nobody has touched."""
    aligned = min(memory.round_up(start, memory.HUGE_PAGE), stop)
    _write_small_pages(file, start, aligned, ())
    commit(file, mapping, aligned, stop, (), 0)


def commit(file: core.Handle, mapping: Mapping, begin: int, end: int, pieces: Sequence[Piece], warm: int) -> None:
    """Commit a range and copy in `pieces`, which are sorted and apart. The first `warm` bytes are committed already."""
    if end - begin < memory.HUGE_PAGE:
        _write_small_pages(file, begin, end, pieces)
    else:
        _commit_huge_pages(file, mapping, begin, end, pieces, warm)


def _commit_huge_pages(
    file: core.Handle, mapping: Mapping, begin: int, end: int, pieces: Sequence[Piece], warm: int
) -> None:
    huge = memory.HUGE_PAGE
    threads = parallel.thread_count(end - begin)
    ends = [piece.offset + piece.size for piece in pieces]
    warm -= warm % huge
    failures = 0

    def is_ready(start: int, stop: int) -> bool:
        """Whether the range is now committed and mapped."""
        nonlocal failures
        if start < warm:
            return memory.prefault(mapping, start, stop - start)
        if stop - start < huge or failures >= _MOST_FAILED_COLLAPSES:
            return False
        os.pwrite(file.fileno(), b"\0", start)
        collapsed = memory.collapse(mapping, start)
        failures += not collapsed
        return collapsed

    def commit_range(bounds: tuple[int, int]) -> None:
        start, stop = bounds
        first = bisect.bisect_right(ends, start)
        overlapping = pieces[first : bisect.bisect_left(ends, stop, first) + 1]
        here = [_clip(piece, start, stop) for piece in overlapping if piece.offset < stop]
        if is_ready(start, stop):
            for piece in here:
                core.copy_bytes(mapping.address + piece.offset, piece.address, piece.size)
        else:
            _write_small_pages(file, start, stop, here)

    # Fresh pages go one at a time: the kernel has just cleared each, so the copy finds it in the cache.
    warm_step = min(parallel.BYTES_PER_STEP, memory.round_up(max(warm // threads, 1), huge))
    starts = [*range(0, warm, warm_step), *range(begin + warm, end, huge), end]
    parallel.for_each(commit_range, list(itertools.pairwise(starts)), threads)


def _clip(piece: Piece, start: int, stop: int) -> Piece:
    begin, end = max(piece.offset, start), min(piece.offset + piece.size, stop)
    return Piece(begin, piece.address + begin - piece.offset, end - begin, piece.owner)


def _write_small_pages(file: core.Handle, start: int, stop: int, pieces: Sequence[Piece]) -> None:
    # Through the file, a page needs neither a fault nor clearing: twice as fast as through the mapping.
    unwritten = stop - start
    for piece in pieces:
        core.write_to_file(file.fileno(), piece.address, piece.size, piece.offset)
        unwritten -= piece.size
    if unwritten:
        os.posix_fallocate(file.fileno(), start, stop - start)
