"""Open-file-description locks on single bytes. Such a lock lasts until its open file is closed and unmapped."""

import fcntl
import functools
import os
import struct

SHARED = fcntl.F_RDLCK
EXCLUSIVE = fcntl.F_WRLCK
NONE = fcntl.F_UNLCK

# Pythons built against old headers lack these names.
_F_OFD_GETLK = 36
_F_OFD_SETLK = 37
_F_OFD_SETLKW = 38
_FLOCK = struct.Struct("hhqqi0q")
_KIND = struct.Struct("h").unpack_from


@functools.lru_cache(maxsize=64)
def _request(kind: int, byte: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0)


def setter(kind: int, byte: int) -> tuple[int, bytes]:
    """The arguments of `fcntl`, after the descriptor, that do what `try_lock` does. For a caller that counts calls."""
    return _F_OFD_SETLK, _request(kind, byte)


def try_lock(fd: int, kind: int, byte: int = 0) -> bool:
    """Take the lock unless another open file's lock is in the way."""
    try:
        fcntl.fcntl(fd, _F_OFD_SETLK, _request(kind, byte))
    except (BlockingIOError, PermissionError):
        return False
    return True


def wait_for_lock(fd: int, kind: int, byte: int) -> None:
    fcntl.fcntl(fd, _F_OFD_SETLKW, _request(kind, byte))


def probe(fd: int, byte: int = 0) -> int:
    """The kind of lock that other open files have on the byte, without taking one."""
    return _KIND(fcntl.fcntl(fd, _F_OFD_GETLK, _request(EXCLUSIVE, byte)))[0]  # type: ignore[no-any-return]
