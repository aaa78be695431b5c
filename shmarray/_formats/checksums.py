"""The checksums that end a .shmarray file: a mark, and an XXH3 for each piece of each block.

They come last because a file is written in one pass, perhaps to a pipe.
"""

import dataclasses
import functools
import os
import struct
from collections.abc import Iterator

import xxhash

from shmarray._errors import FormatError
from shmarray._formats.sources import Source, Unread
from shmarray._formats.targets import Target

# Small enough to be still in the processor's cache after it has been read. Every read begins at a multiple of it.
_PIECE = 256 << 10
_MARK = b"XXH3SUMS"
_CLEARED = bytes(len(_MARK))
_SUM = struct.Struct("<Q")


def size_of(blocks: list[int]) -> int:
    """For blocks of these sizes."""
    return len(_MARK) + _SUM.size * sum(-(-size // _PIECE) for size in blocks)


class Writer:
    def __init__(self, target: Target) -> None:
        self._target, self._sums, self._scratch = target, bytearray(_MARK), memoryview(bytearray(_PIECE))

    def write(self, data: memoryview) -> None:
        """A block, or a part of one that is a whole number of pieces or ends it."""
        for _, piece in _pieces(data):
            # Another process may write to a shared array between its checksum and the file.
            (copy := self._scratch[: len(piece)])[:] = piece
            self._sums += _SUM.pack(xxhash.xxh3_64_intdigest(copy))
            self._target.write(copy)

    def finish(self) -> None:
        self._target.write(self._sums)


def _pieces(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    return ((start, data[start : start + _PIECE]) for start in range(0, len(data), _PIECE))


def checked(source: Source, offset: int, blocks: list[Unread]) -> list[Unread]:
    """The blocks, whose `read` now checks what it reads. `offset` is that of the mark."""

    def read(number: int, first_sum: int, start: int, target: memoryview) -> None:
        sums = source.read(first_sum + _SUM.size * (start // _PIECE), size_of([len(target)]) - len(_MARK))
        for (at, piece), (expected,) in zip(_pieces(target), _SUM.iter_unpack(sums), strict=True):
            blocks[number].read(start + at, piece)
            # The mark is read only now, since somebody may map the file for writing at any time.
            if xxhash.xxh3_64_intdigest(piece) != expected and source.read(offset, len(_MARK)) != _CLEARED:
                raise FormatError(f"its data is damaged: the checksum of its array {number} is wrong")

    found, position = [], offset + len(_MARK)
    for number, block in enumerate(blocks):
        found.append(dataclasses.replace(block, read=functools.partial(read, number, position)))
        position += size_of([block.nbytes]) - len(_MARK)
    return found


def clear(source: Source, offset: int) -> None:
    """Before the file is mapped for writing, which would make them wrong."""
    if source.read(offset, len(_MARK)) != _CLEARED:
        with source.reopen_for_writing() as file:
            os.pwrite(file.fileno(), _CLEARED, source.start + offset)
            os.fdatasync(file.fileno())
