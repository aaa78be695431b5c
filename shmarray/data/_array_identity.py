"""Telling arrays apart: by all their bytes, or by the file that they are mapped from, which need not be read."""

import bisect
import contextlib
import errno
import functools
import hashlib
import os
import stat
import time
from typing import NamedTuple

import numpy as np

from shmarray._arrays import Array, layout, places
from shmarray._os import File, limits, procfs

_CHUNK = 1 << 20
# A Python that was built against an old glibc lacks the name.
_SEEK_DATA = 3
# How long a file system's clock may stand still: a tick of the kernel's, or FAT's two seconds.
_TICK, _COARSE_TICK = 0.02, 2.02


class _Mapped(NamedTuple):
    start: int
    stop: int
    offset: int
    inode: int
    path: bytes
    is_private: bool


class Arrays:
    """It remembers the process's mappings and their files, so it is for one look at one data set."""

    def __init__(self) -> None:
        self._file = functools.cache(_file_identity)
        self._was_written = functools.cache(procfs.has_private_pages)

    def identify(self, array: Array) -> object:
        distinct = layout.unexpanded(array)
        place = places.locate(array)
        if array.size and (place is None or place.memory.descriptor.file is not None):
            found = self.in_file(*layout.byte_range(array))
            if found is not None:
                return array.shape, array.strides, found
        return array.shape, distinct.shape, layout.is_fortran(array), _digest(distinct)

    def in_file(self, start: int, stop: int) -> object:
        """The file and the offset that have these bytes. None if no file has."""
        index = bisect.bisect_left(self._mappings, (start + 1,))
        if not index or stop > (mapped := self._mappings[index - 1]).stop:
            return None
        is_written = mapped.is_private and self._was_written(mapped.start, mapped.stop - mapped.start)
        if (is_written and self._was_written(start, stop - start)) or not (
            file := self._file(mapped.path, mapped.inode)
        ):
            return None
        return file, mapped.offset + start - mapped.start

    @functools.cached_property
    def _mappings(self) -> list[_Mapped]:
        found: list[_Mapped] = []
        with File("/proc/self/maps") as maps:
            lines = [line.split(None, 5) for line in maps.readall().splitlines()]
        for addresses, access, offset, _, inode, path in (line for line in lines if line[-1].startswith(b"/")):
            start, stop = (int(address, 16) for address in addresses.split(b"-"))
            mapped = _Mapped(start, stop, int(offset, 16), int(inode), path, access.endswith(b"p"))
            # Advice or a lock on a part splits a mapping.
            last = found[-1] if found else mapped
            if (last.stop, last.offset + last.stop - last.start, *last[3:]) == (start, *mapped[2:]):
                mapped = found.pop()._replace(stop=stop)
            found.append(mapped)
        return found


def _digest(array: Array) -> bytes:
    digest = hashlib.sha256()
    if array.dtype.names and array.dtype.isalignedstruct:
        # NumPy does not clear the padding between fields.
        for name in array.dtype.names:
            digest.update(_digest(array[name]))
    elif array.nbytes:
        elements = array.view(f"V{array.itemsize}")
        if array.flags.forc:
            digest.update(elements.ravel("A").view(np.uint8).data)
        else:
            for part in np.nditer(elements, ["external_loop", "buffered"], order="C", buffersize=1 << 16):
                digest.update(np.asarray(part).tobytes())
    return digest.digest()


def _file_identity(path: bytes, inode: int) -> object:
    """Something that any later write to the file changes. None if the path no longer leads to it."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        with File(path) as file:
            if (found := os.fstat(file.fileno())).st_ino != inode:
                return None
            # There a write through a mapping does not change the file's times.
            if limits.is_tmpfs(os.fsdecode(path)):
                return _sparse_digest(file.fileno())
            tick = _TICK if found.st_ctime_ns % 10**9 else _COARSE_TICK
            time.sleep(min(max(found.st_ctime + tick - time.time(), 0), tick))
            # Elsewhere it does, but only if the page has been written out since the last one.
            with contextlib.suppress(OSError):
                os.fdatasync(file.fileno())
            found = os.fstat(file.fileno())
    except OSError:
        return None
    return path, inode, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _sparse_digest(fd: int) -> bytes:
    digest, offset, zeros = hashlib.sha256(), 0, bytes(_CHUNK)
    while True:
        try:
            offset = os.lseek(fd, offset, _SEEK_DATA) // _CHUNK * _CHUNK
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return digest.digest()
        # Reading a hole through a mapping fills it, so zeros count as one.
        if not zeros.startswith(data := os.pread(fd, _CHUNK, offset)):
            digest.update(offset.to_bytes(8, "little") + data)
        offset += _CHUNK
