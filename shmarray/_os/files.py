"""Plain files. A descriptor that has a lock, or outlives a call, is a `core.Handle` instead."""

import ctypes
import errno
import io
import os

from shmarray._core import core
from shmarray._os.libc import last_error, libc

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG)

# A Python that was built against an old C library, as conda's is, has no `os.O_PATH` or `os.memfd_create`.
O_PATH = 0o10000000
_MFD_CLOEXEC = 1
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360, "s390x": 350}


class File(io.FileIO):
    """An unbuffered file that closes silently when dropped."""

    __del__ = io.FileIO.close


Open = File | core.Handle


def new_memfd(label: bytes) -> File:
    """A file in memory that has no path."""
    if hasattr(libc, "memfd_create"):  # Since glibc 2.27.
        fd = libc.memfd_create(label, _MFD_CLOEXEC)
    else:
        fd = libc.syscall(_SYS_MEMFD_CREATE.get(os.uname().machine, -1), label, _MFD_CLOEXEC)
    if fd < 0:
        raise last_error()
    return File(fd, "r+")


def fill_holes(fd: int, offset: int, size: int) -> None:
    """Allocate a range that others may be writing to, if the file system can.

    Where it cannot, glibc's `posix_fallocate` writes zeros over the zeros that it has read, and so erases their writes.
    """
    while libc.fallocate(fd, 0, ctypes.c_long(offset), ctypes.c_long(size)):
        if (error := last_error()).errno in (errno.EOPNOTSUPP, errno.ENOSYS):
            return
        if error.errno != errno.EINTR:
            raise error


def write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    """`pwrite` to the end: one call moves 2 GiB at most, and less when space runs out."""
    written = os.pwrite(fd, data, offset)
    while written < len(data):
        written += os.pwrite(fd, memoryview(data)[written:], offset + written)


def read_all(fd: int, size: int, offset: int) -> bytes:
    """`pread` until `size` bytes or the end of the file."""
    data = os.pread(fd, size, offset)
    while len(data) < size and (more := os.pread(fd, size - len(data), offset + len(data))):
        data += more
    return data
