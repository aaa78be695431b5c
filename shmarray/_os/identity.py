"""Telling a file from a later one that has got its inode number, as happens at once on ext4."""

import ctypes
import fcntl
import os
import struct

from shmarray._os.libc import libc

_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800
# The mask of what is known, and the time of birth.
_STATX = struct.Struct("=I76xqI164x")
_FS_IOC_GETVERSION = 0x80087601


def is_at(path: str | bytes, status: os.stat_result) -> bool:
    """For a file that the caller has open, so that no other can have its inode."""
    try:
        return os.path.samestat(os.stat(path), status)
    except OSError:
        return False


def has_birth(incarnation: str) -> bool:
    return not incarnation.startswith("/")


def incarnation(fd: int) -> str:
    """Its time of birth and its inode's generation. A file system may know either, both or neither."""
    born, generation, found = "", bytearray(8), ctypes.create_string_buffer(_STATX.size)
    if hasattr(libc, "statx") and not libc.statx(fd, b"", _AT_EMPTY_PATH, _STATX_BTIME, found):
        known, seconds, nanoseconds = _STATX.unpack(found)
        born = f"{seconds}.{nanoseconds:09}" if known & _STATX_BTIME else ""
    try:
        fcntl.ioctl(fd, _FS_IOC_GETVERSION, generation)
    except OSError:
        pass
    return f"{born}/{generation.hex()}"
