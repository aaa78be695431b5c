"""Committing a new segment's pages, and copying data in as they come.

Every page is committed before the array is handed out, so a full store is an error here and never a
bus error later.
"""

import bisect
import ctypes
import os
from collections.abc import Sequence
from typing import NamedTuple

from shmarray._client import parallel
from shmarray._client.mapping import Mapping
from shmarray._os import memory
from shmarray._os.files import File

# Each failure may have cost a compaction, so a machine that has no huge page left is not asked for long.
_MOST_FAILED_COLLAPSES = 8


class Piece(NamedTuple):
    """Bytes to be copied to `offset`. `owner` keeps them alive."""

    offset: int
    address: int
    size: int
    owner: object


def commit(file: File, mapping: Mapping, pieces: Sequence[Piece]) -> None:
    """Commit all of the data. `pieces` are in order and do not overlap; the rest reads as zero."""
    size, step = mapping.descriptor.size, memory.HUGE_PAGE
    if size < step:
        _write_small_pages(file, 0, size, pieces)
        return
    ends = [piece.offset + piece.size for piece in pieces]
    failures = 0

    # One huge page at a time: the kernel has just cleared it, so the copy finds it in the cache.
    def commit_step(start: int) -> None:
        nonlocal failures
        stop = min(start + step, size)
        first = bisect.bisect_right(ends, start)
        overlapping = pieces[first : bisect.bisect_left(ends, stop, first) + 1]
        here = [_clip(piece, start, stop) for piece in overlapping if piece.offset < stop]
        if stop - start == step and failures < _MOST_FAILED_COLLAPSES:
            os.pwrite(file.fileno(), b"\0", start)
            if memory.collapse(mapping.address + start, step):
                for piece in here:
                    ctypes.memmove(mapping.address + piece.offset, piece.address, piece.size)
                return
            failures += 1
        _write_small_pages(file, start, stop, here)

    parallel.for_each(commit_step, range(0, size, step), parallel.thread_count(size))


def _clip(piece: Piece, start: int, stop: int) -> Piece:
    begin, end = max(piece.offset, start), min(piece.offset + piece.size, stop)
    return Piece(begin, piece.address + begin - piece.offset, end - begin, piece.owner)


def _write_small_pages(file: File, start: int, stop: int, pieces: Sequence[Piece]) -> None:
    # Through the file, a page needs neither a fault nor clearing: twice as fast as through the mapping.
    unwritten = stop - start
    for piece in pieces:
        memory.write_to_file(file.fileno(), piece.address, piece.size, piece.offset)
        unwritten -= piece.size
    if unwritten:
        os.posix_fallocate(file.fileno(), start, stop - start)
