"""Which pipe or socket a message goes to, and whether any process can still read from that."""

import _socket
import contextlib
import ctypes
import os
import select
import stat
import struct
from collections.abc import Iterable, Iterator

from shmarray._os import File, native
from shmarray._os.libc import libc

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _IS_REQUEST, _SHOW_PEER, _PEER = 4, 20, 1, 4, 2
_ANY = 0xFFFFFFFF
# Netlink's header; then the family, the states, the inode, what to show, and a cookie.
_QUESTION = struct.Struct("=IHH8x B3xIII2I")
# Netlink's header and the socket's; then the kind of the first attribute, and its value.
_ANSWER = struct.Struct("=4xH10x 16x 2xHI")


def destination(fd: int) -> int:
    """The inode from which is read what is written to `fd`. 0 unless /proc would show who has that open."""
    with contextlib.suppress(OSError, struct.error):
        if stat.S_ISSOCK((status := os.fstat(fd)).st_mode):
            return _peer_of(fd, status.st_ino)
        if os.readlink(f"/proc/self/fd/{fd}") == f"pipe:[{status.st_ino}]":
            return status.st_ino
    return 0


def _peer_of(fd: int, inode: int) -> int:
    # Not through a socket object, which might make the descriptor non-blocking.
    pid, size = ctypes.c_int(), ctypes.c_uint(ctypes.sizeof(ctypes.c_int))
    libc.getsockopt(fd, _socket.SOL_SOCKET, _socket.SO_PEERCRED, ctypes.byref(pid), ctypes.byref(size))
    # The peer is in another PID namespace, or on another machine.
    if not pid.value:
        return 0
    question = _QUESTION.size, _SOCK_DIAG_BY_FAMILY, _IS_REQUEST, _socket.AF_UNIX, _ANY, inode, _SHOW_PEER, _ANY, _ANY
    with contextlib.closing(_socket.socket(_socket.AF_NETLINK, _socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)) as kernel:
        kernel.send(_QUESTION.pack(*question))
        kind, attribute, peer = _ANSWER.unpack_from(kernel.recv(1024))
    return int(peer) if (kind, attribute) == (_SOCK_DIAG_BY_FAMILY, _PEER) else 0


def can_inspect(pid: int) -> bool:
    """False for a process that has changed user, for one, since the kernel then hides its descriptors."""
    try:
        os.readlink(f"/proc/{pid}/cwd")
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def find_reader(inode: int, hint: str | None, likely: Iterable[int]) -> str | None:
    """A descriptor under /proc which shows that somebody can read from it. `hint` is the last result."""
    if hint is not None and _shows_reader(hint, inode):
        return hint
    return next((link for link in _descriptors(likely) if _shows_reader(link, inode)), None)


def _descriptors(likely: Iterable[int]) -> Iterator[str]:
    for pids in (map(str, likely), _all_pids()):
        for pid in pids:
            with contextlib.suppress(OSError):
                yield from (f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd"))


def _all_pids() -> Iterator[str]:
    yield from filter(str.isdigit, os.listdir("/proc"))


def _shows_reader(link: str, inode: int) -> bool:
    try:
        if (target := os.readlink(link)) != f"pipe:[{inode}]":
            return target == f"socket:[{inode}]"
        if os.lstat(link).st_mode & stat.S_IRUSR:
            return True
        # The reader may be hidden from us, and a writing end is in error only if there is none.
        with File(link, "w", opener=lambda path, _: os.open(path, os.O_WRONLY | os.O_NONBLOCK)) as writer:
            return not native.poll({writer.fileno(): select.POLLERR}, 0.0)
    except OSError:
        return False
