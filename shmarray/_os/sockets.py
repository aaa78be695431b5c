"""Unix sockets that carry descriptors."""

import _socket
import errno
import posix
import struct
from typing import Any

from shmarray._os import File, process, tracking

_CREDENTIALS = struct.Struct("iII")
_RIGHTS_SPACE = _socket.CMSG_SPACE(4 * 4)
_RECEIVE_FLAGS = _socket.MSG_CMSG_CLOEXEC | _socket.MSG_DONTWAIT
_LAST_STANDARD_STREAM = 2


class Socket(_socket.socket):
    """Closes silently when dropped. Unlike `socket.socket`, no green-thread library changes it."""

    __del__ = _socket.socket.close

    @property
    def closed(self) -> bool:
        return self.fileno() < 0


def new_socket() -> Socket:
    """A non-blocking packet socket that forked children do not inherit."""
    with process.guard:
        made = [Socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)]
        # In a program that has closed its standard output, `print` would otherwise write to this socket.
        while made[-1].fileno() <= _LAST_STANDARD_STREAM:
            made.append(Socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET))
        tracking.track(connection := made.pop())
        made.clear()
    connection.setblocking(False)
    return connection


def peer_uid(connection: _socket.socket) -> int:
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
    uid: int = _CREDENTIALS.unpack(credentials)[1]
    return uid


def receive(connection: Socket, size: int, files: list[File]) -> bytes:
    """One packet that is ready, which is empty at the end of the stream. Its descriptors are added to `files`."""
    received: list[tuple[bytes, list[tuple[int, int, bytes]], int, Any]] = []
    first = len(files)
    with process.guard:
        try:
            # `extend(map(...))` stores a result before Python can raise KeyboardInterrupt.
            received.extend(map(connection.recvmsg, [size], [_RIGHTS_SPACE], [_RECEIVE_FLAGS]))
            packet, ancillary, flags, _ = received[0]
            if ancillary:
                files.extend(map(File, _descriptors(ancillary)))
                for file in files[first:]:
                    tracking.track(file)
            if flags & _socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, "this process has too many open files to receive another")
            return packet
        except BaseException:
            for fd in _descriptors(received[0][1])[len(files) - first :] if received else ():
                posix.close(fd)
            for file in files[first:]:
                file.close()
            raise


def _descriptors(ancillary: list[tuple[int, int, bytes]]) -> list[int]:
    return memoryview(ancillary[0][2]).cast("i").tolist() if ancillary else []
