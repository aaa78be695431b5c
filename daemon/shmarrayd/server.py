"""The socket: accepts this user's clients, and never blocks on any of them."""

import array
import functools
import logging
import os
import socket
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shmarray._core import core
from shmarray._errors import DaemonError, Error
from shmarray._os.files import Open
from shmarray._store import protocol
from shmarray._store.directory import SOCKET, Directory
from shmarrayd.loop import Loop
from shmarrayd.waiters import Waiters

_CREDENTIALS = struct.Struct("iII")

log = logging.getLogger(__name__)


class Answer(NamedTuple):
    reply: protocol.Reply
    files: tuple[Open, ...] = ()


class Wait(NamedTuple):
    topics: tuple[str, ...]


class Server:
    def __init__(
        self,
        loop: Loop,
        directory: Directory,
        waiters: Waiters,
        serve: Callable[[protocol.Request, Sequence[Open]], Answer | Wait],
        most_clients: Callable[[], int],
        after_request: Callable[[], object],
    ) -> None:
        self._loop = loop
        self._waiters = waiters
        self._serve = serve
        self._most_clients = most_clients
        self._after_request = after_request
        # The least recently heard comes first.
        self._clients: dict[socket.socket, None] = {}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        directory.remove(SOCKET)
        self._listener.bind(directory.short_path(SOCKET))
        self._listener.listen(4096)
        loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        uid = _CREDENTIALS.unpack(client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1]
        if uid != os.geteuid():
            log.warning("refused a client with uid %d", uid)
            client.close()
            return
        client.setblocking(False)
        self._clients[client] = None
        self._loop.add_reader(client.fileno(), functools.partial(self._read, client))
        # It has probably asked already, and should be served before another can push it out.
        self._read(client)
        self._shed_clients()

    def _shed_clients(self) -> None:
        """Hang up on the longest silent. They connect again when they have something to ask."""
        while len(self._clients) > max(self._most_clients(), len(self._waiters) + 1):
            self._drop(next(client for client in self._clients if client not in self._waiters))

    def _read(self, client: socket.socket) -> None:
        try:
            packet, fds, _, _ = socket.recv_fds(client, protocol.MAX_MESSAGE + 1, 1, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return
        except OSError:
            packet, fds = b"", []
        files = list(map(core.Handle, fds))
        if not packet or client in self._waiters:
            self._drop(client)
            return
        self._clients[client] = self._clients.pop(client)
        self._attempt(client, packet, files)
        # The client is now busy with the answer, so this costs it nothing.
        self._after_request()
        if len(self._clients) > 1:
            self._shed_clients()

    def _attempt(self, client: socket.socket, packet: bytes, files: Sequence[Open] = ()) -> None:
        try:
            outcome = self._serve(protocol.decode_request(packet), files)
            if isinstance(outcome, Wait):
                if client in self._waiters:
                    return
                outcome = self._park(client, packet, outcome)
        except (Error, ValueError) as error:
            outcome = Answer(protocol.failure_of(error))
        except Exception as error:
            log.exception("failed to serve %r", packet[:300])
            outcome = Answer(protocol.failure_of(DaemonError(f"the daemon failed: {error!r}; see its log")))
        if not isinstance(outcome.reply, protocol.Queued):
            self._waiters.remove(client)
        self._send(client, outcome)

    def _park(self, client: socket.socket, packet: bytes, wait: Wait) -> Answer:
        if len(self._waiters) + 2 >= self._most_clients():
            raise DaemonError(
                f"{len(self._waiters)} clients are waiting, and the daemon has descriptors for no more. "
                "Raise `ulimit -Hn` and restart it"
            )
        self._waiters.add(client, wait.topics, functools.partial(self._attempt, client, packet))
        return Answer(protocol.Queued())

    def _send(self, client: socket.socket, answer: Answer) -> None:
        fds = array.array("i", [file.fileno() for file in answer.files])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)] if fds else []
        try:
            client.sendmsg([protocol.encode(answer.reply)], rights, socket.MSG_NOSIGNAL)
        except OSError:
            self._drop(client)
        for file in answer.files:
            file.close()

    def _drop(self, client: socket.socket) -> None:
        self._waiters.remove(client)
        del self._clients[client]
        self._loop.remove_reader(client.fileno())
        client.close()
