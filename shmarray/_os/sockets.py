"""Unix sockets that carry descriptors."""

import _socket
import errno
import os
import select
import socket
import struct
from collections.abc import Callable
from typing import Any

from shmarray._os.files import File, close_in_children, fork_guard

_CREDENTIALS = struct.Struct("iII")
_RIGHTS_SPACE = socket.CMSG_SPACE(4 * 4)
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)
_CUT_SHORT = int(socket.MSG_CTRUNC)


class Socket(_socket.socket):
    """Closes silently when dropped."""

    __del__ = _socket.socket.close
    # Waits that many milliseconds for something to read.
    poll: Callable[[float], object]


def new_socket() -> Socket:
    """A non-blocking packet socket that forked children do not inherit."""
    with fork_guard:
        connection = Socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        close_in_children(connection)
    connection.setblocking(False)
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    connection.poll = poller.poll
    return connection


def peer_uid(connection: _socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    uid: int = _CREDENTIALS.unpack(credentials)[1]
    return uid


def receive(connection: Socket, size: int) -> tuple[bytes, list[File]]:
    """One packet that is ready, and its descriptors. Empty at the end of the stream."""
    received: list[tuple[bytes, list[tuple[int, int, bytes]], int, Any]] = []
    files: list[File] = []
    with fork_guard:
        try:
            # `extend(map(...))` stores a result before Python can raise KeyboardInterrupt.
            received.extend(map(connection.recvmsg, [size], [_RIGHTS_SPACE], [_RECEIVE_FLAGS]))
            packet, ancillary, flags, _ = received[0]
            if ancillary:
                files.extend(map(File, _descriptors(ancillary)))
        except BaseException:
            if received:
                for fd in _descriptors(received[0][1])[len(files) :]:
                    os.close(fd)
            raise
        for file in files:
            close_in_children(file)
    if flags & _CUT_SHORT:
        raise OSError(errno.EMFILE, "this process has too many open files to receive another")
    return packet, files


def _descriptors(ancillary: list[tuple[int, int, bytes]]) -> list[int]:
    return memoryview(ancillary[0][2]).cast("i").tolist() if ancillary else []
