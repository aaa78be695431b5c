"""The file of a cache that has a `directory`. docs/format.md describes it.

Nothing in it is synced after it is made, so a power cut may lose any part. A row of its index therefore has the
checksum of its record, and counts only once that has been checked. Writers append, which the kernel keeps apart, so
they need no lock.

The file is read and not mapped, because `cp` may shorten it or put another in its place at any moment.
"""

import collections
import contextlib
import errno
import hashlib
import os
import re
import struct
import weakref
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from shmarray._arrays import Array
from shmarray._core import core
from shmarray._errors import FormatError, MismatchError
from shmarray._os import File, drafts, memory
from shmarray._os.files import NO_ROOM, Open, write_all
from shmarray._pickling import records
from shmarray._pickling.packing import ALIGNMENT

_MAGIC = b"SHMCACHE"
_FORMAT = 1
# The magic, the format, the number of samples, a digest of the version, and an id that no other such file has.
_HEADER = struct.Struct("<8sQQ16s16s8x")
# Where a record starts and stops, its checksum, and the first bytes of the id that its writer knew the file by.
_ROW = struct.Struct("<QQI4s")
_NO_MARK = bytes(4)
_LARGEST_WRITE = (2 << 30) - (1 << 20)
# The file may have been deleted, or be on a disk that we cannot write to.
_UNUSABLE = errno.ENOENT, errno.ESTALE, errno.EACCES, errno.EROFS
# A cache leaves free a tenth of its disk, or this if it is less.
_LARGEST_RESERVE = 10 << 30


def prepare(directory: str, name: str, version: str, length: int) -> tuple[str, bytes]:
    """The path and the id of the cache's file, which is made anew unless it has that version."""
    os.makedirs(directory, exist_ok=True)
    path = os.path.join(directory, f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:100]}-{_digest(name).hex()[:16]}.samples")
    while True:
        try:
            with File(path) as file:
                header, size = file.read(_HEADER.size).ljust(_HEADER.size, b"\0"), os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            header, size = bytes(_HEADER.size), -1
        magic, format, count, digest, identity = _HEADER.unpack(header)
        if magic == _MAGIC and format > _FORMAT:
            raise FormatError(f"{path!r} is a cache of a later format, {format}; upgrade shmarray, or delete the file")
        if (magic, format, digest) == (_MAGIC, _FORMAT, _digest(version)):
            if count == length and size >= _records_start(length):
                return path, identity
            if count != length and size >= _records_start(count) and any(identity):
                raise MismatchError(f"{path!r} caches {count} samples, not {length}; give this one another `version`")
        try:
            _create(path, version, length)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            if size < 0:
                raise OSError(error.errno, f"{error.strerror} for the index of a cache", path) from None
            # The outdated file may be what has filled the disk.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def _create(path: str, version: str, length: int) -> None:
    with contextlib.suppress(FileExistsError), drafts.draft_of(path, replace=os.path.lexists(path)) as draft:
        os.posix_fallocate(draft.fileno(), 0, _records_start(length))
        write_all(draft.fileno(), _HEADER.pack(_MAGIC, _FORMAT, length, _digest(version), os.urandom(16)), 0)
        os.fsync(draft.fileno())


def _digest(text: str) -> bytes:
    return hashlib.blake2b(ascii(text).encode(), digest_size=16).digest()


def _records_start(length: int) -> int:
    return memory.round_up(_HEADER.size + length * _ROW.size, 4096)


class SampleFile:
    """It is opened for each use, since a forked worker would share an open file's position."""

    def __init__(self, path: str, identity: bytes, checked: Array) -> None:
        self._path, self._identity, self._start = path, identity, _records_start(len(checked))
        self._marks = identity[: len(_NO_MARK)], _NO_MARK
        # For each sample, a hash of the row whose record this job has checked. One word cannot be torn.
        self._checked = checked.data
        self._spare: collections.deque[tuple[bytearray, Callable[[], object]]] = collections.deque(maxlen=1)

    def read_one(self, index: int) -> Array | None:
        """A private copy of its record, unless that is absent or damaged."""
        found = self._read([index], lambda size: np.empty(size, np.uint8))
        return None if found is None else found[0]

    def read_batch(self, indices: Sequence[int]) -> records.Found | None:
        if (found := self._read(indices, self._scratch)) is None:
            return None
        data, starts, stops = found
        return records.Found([data], np.zeros(len(starts), np.intp), np.array(starts), np.array(stops))

    def _read(
        self, indices: Sequence[int], allocate: Callable[[int], Array]
    ) -> tuple[Array, list[int], list[int]] | None:
        try:
            file = core.open_handle(os.fsencode(self._path), os.O_RDONLY)
        except OSError as error:
            if error.errno not in _UNUSABLE:
                raise
            return None
        try:
            fd, rows, starts, stops, size = file.fileno(), [], [], [], 0
            end = os.lseek(fd, 0, os.SEEK_END)
            for index in indices:
                if len(row := os.pread(fd, _ROW.size, _HEADER.size + index * _ROW.size)) < _ROW.size:
                    return None
                start, stop, checksum, mark = _ROW.unpack(row)
                if not self._start <= start < stop <= end or stop - start > _LARGEST_WRITE or mark not in self._marks:
                    return None
                rows.append((start, stop, checksum))
                starts.append(size)
                stops.append(size := size + stop - start)
                size += -size % ALIGNMENT
            view = (data := allocate(size)).data
            for index, found, at, until in zip(indices, rows, starts, stops, strict=True):
                if os.preadv(fd, [record := view[at:until]], found[0]) != until - at:
                    return None
                if self._checked[index] == (word := hash(found) | 1):
                    continue
                if _checksum(record, index) != found[2]:
                    return None
                self._checked[index] = word
            # Afterwards, since whatever overwrites a file begins with its header.
            return (data, starts, stops) if self._is_ours(file) else None
        finally:
            file.close()

    def _scratch(self, size: int) -> Array:
        """The last batch's memory, if no view of it is left. New pages cost several times as much as the read."""
        try:
            buffer, last_use = self._spare.pop()
        except IndexError:
            buffer, last_use = bytearray(), lambda: None
        if len(buffer) < size or last_use() is not None:
            buffer = bytearray(size + size // 8)
        self._spare.append((buffer, weakref.ref(data := np.frombuffer(buffer, np.uint8, size))))
        return data

    def add(self, index: int, record: records.Record, most: int | None) -> Array | None:
        """Returns a private copy of the record, or None if there is no room."""
        if record.size > _LARGEST_WRITE or (file := self._open("a+")) is None:
            return None
        record.write(data := np.zeros(memory.round_up(record.size, ALIGNMENT), np.uint8))
        try:
            with file:
                if most is not None and os.fstat(file.fileno()).st_size - self._start + record.size > most:
                    return None
                if not (self._is_ours(file) and _leaves_reserve(file, record.size)):
                    return None
                if (start := _append(file, data)) is None or (rows := self._open("r+")) is None:
                    return None
            with rows:
                if not self._is_ours(rows):
                    return None
                row = _ROW.pack(start, start + record.size, _checksum(data.data[: record.size], index), self._marks[0])
                write_all(rows.fileno(), row, _HEADER.size + index * _ROW.size)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            return None
        return data

    def _open(self, mode: str) -> File | None:
        try:
            return File(self._path, mode, opener=lambda path, flags: os.open(path, flags & ~os.O_CREAT))
        except OSError as error:
            if error.errno not in _UNUSABLE:
                raise
            return None

    def _is_ours(self, file: Open) -> bool:
        header = os.pread(file.fileno(), _HEADER.size, 0).ljust(_HEADER.size, b"\0")
        return bool(_HEADER.unpack(header)[-1] == self._identity)


def _leaves_reserve(file: File, size: int) -> bool:
    disk = os.fstatvfs(file.fileno())
    reserve = min(disk.f_blocks * disk.f_frsize // 10, _LARGEST_RESERVE)
    # Some FUSE file systems report no size.
    return not disk.f_blocks or disk.f_bavail * disk.f_frsize - memory.round_up(size, disk.f_frsize) >= reserve


def _append(file: File, data: Array) -> int | None:
    """Where it begins. A killed writer may have left the end of the file unaligned."""
    for _ in range(4):
        if gap := -os.fstat(file.fileno()).st_size % ALIGNMENT:
            file.write(bytes(gap))
        if file.write(data.data) != len(data):
            return None
        if (start := file.tell() - len(data)) % ALIGNMENT == 0:
            return start
    return None


def _checksum(data: memoryview, index: int) -> int:
    # With the index, so that a row which has outlived its record does not pass for another sample's.
    return zlib.crc32(data, zlib.crc32(index.to_bytes(8, "little")))
