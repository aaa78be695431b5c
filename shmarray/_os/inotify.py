"""inotify, as far as the daemon needs it."""

import ctypes
import mmap
import os
import struct

from shmarray._os.libc import last_error, libc

# A read, or a change of times.
TOUCHED = 0x1 | 0x4
CLOSE_WRITE = 0x8
MOVED_FROM = 0x40
MOVED_TO = 0x80
CREATE = 0x100
DELETE = 0x200
MOVE_SELF = 0x800
OVERFLOW = 0x4000
IGNORED = 0x8000
EXCL_UNLINK = 0x04000000

_EVENT = struct.Struct("iIII")


class Inotify:
    def __init__(self) -> None:
        self.fd: int = libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK)
        if self.fd < 0:
            raise last_error()
        # Room for the kernel's default queue, so that one read empties it. Untouched pages cost nothing.
        self._buffer = mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE)

    def watch(self, path: str, mask: int) -> int:
        watch: int = libc.inotify_add_watch(self.fd, os.fsencode(path), ctypes.c_uint32(mask))
        if watch < 0:
            raise last_error()
        return watch

    def unwatch(self, watch: int) -> None:
        """It may be gone already."""
        libc.inotify_rm_watch(self.fd, watch)

    def read(self) -> list[tuple[int, int, bytes]]:
        """The pending events, as (watch, mask, file name)."""
        events: list[tuple[int, int, bytes]] = []
        try:
            size = os.readv(self.fd, [self._buffer])
        except BlockingIOError:
            return events
        data, offset = self._buffer[:size], 0
        while offset < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            events.append((watch, mask, data[offset - length : offset].rstrip(b"\0")))
        return events

    def close(self) -> None:
        os.close(self.fd)
