"""The daemon's side of the keeper: starting it, telling it what to keep, and taking over what it has kept.

The keeper is a fork of the daemon, so it has every descriptor from its first instant. One that is sent to it later is
safe at once, since the socket holds it. So the daemon seldom waits for the keeper.

The keeper has a memfd as a path descriptor, which does not count as an open file, and so does not keep the pool from
using the memory again.
"""

import contextlib
import functools
import gc
import json
import logging
import os
import select
import signal
import socket
import time
import traceback
from typing import NamedTuple, NoReturn

from shmarray._core import core
from shmarray._errors import DaemonError, Error
from shmarray._os import File
from shmarray._os.files import O_PATH, Open, new_memfd, write_all
from shmarray._store import launch, protocol
from shmarray._store.directory import APPEND, BOARD, KEEPER_SOCKET, LOG, Directory
from shmarray._store.protocol import FILE_SUFFIX
from shmarrayd import forking, keeper, overflow_memory
from shmarrayd.loop import Loop

# So that a program which makes and drops one array at a time does not start a keeper for each.
_IDLE_SECONDS = 1.0
_RETRY_SECONDS = 0.05
_RESTART_SECONDS = 1.0
_PATIENCE = 1.0
_LONGEST_HANDOVER = 5.0

log = logging.getLogger(__name__)


class Kept(NamedTuple):
    memory: Open
    # For GPU memory: what a holder is told, and its descriptor.
    gpu: tuple[protocol.Held, File] | None = None


def connect(directory: Directory) -> socket.socket | None:
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    if channel.connect_ex(directory.short_path(KEEPER_SOCKET)):
        channel.close()
        return None
    return channel


class Keeping:
    def __init__(self, loop: Loop, directory: Directory, *, is_restarted: bool) -> None:
        """With `is_restarted`, the keeper starts another daemon if this one is killed."""
        self.kept: dict[str, Kept] = {}
        self._loop, self._directory, self._is_restarted = loop, directory, is_restarted
        # The segments of which the keeper has yet to be told, in order.
        self._untold: dict[str, None] = {}
        self._pid: int | None = None
        self._channel: socket.socket | None = None
        self._failed_at, self._is_stuck, self._is_introduced, self._is_starting = -_RESTART_SECONDS, False, False, True
        # If the keeper dies meanwhile, its standby answers the next call.
        while self._channel is None and (channel := connect(directory)) is not None:
            self._take_over(channel)
        if self._channel is None:
            directory.remove(KEEPER_SOCKET)
        # The keeper has a standby until our first order, which therefore waits until the loop watches the keeper.
        if self.kept:
            self._untold[next(iter(self.kept))] = None
        if self.kept or self._channel is not None:
            loop.call_within("tell the keeper", 0, self._tell)

    def keep(self, segment: str, kept: Kept) -> None:
        self.kept[segment], self._untold[segment] = kept, None
        self._tell()

    def forget(self, segment: str) -> None:
        if self.kept.pop(segment, None) is not None:
            self._untold[segment] = None
            if not self._is_starting:
                self._tell()

    def unsafe(self) -> list[str]:
        """The segments that would go with this daemon, since no keeper has them yet."""
        self._tell()
        return [segment for segment in self.memories() if segment in self._untold]

    def memories(self) -> dict[str, Kept]:
        return {key: kept for key, kept in self.kept.items() if key != BOARD and not key.endswith(FILE_SUFFIX)}

    def leave(self) -> None:
        self._read()
        self._tell()
        if not self.kept:
            self._dismiss()
        elif self._channel is not None:
            with contextlib.suppress(OSError):
                self._channel.send(protocol.encode(protocol.Stop()), socket.MSG_NOSIGNAL)

    def _take_over(self, channel: socket.socket) -> None:
        channel.settimeout(_LONGEST_HANDOVER)
        try:
            while (received := socket.recv_fds(channel, protocol.MAX_MESSAGE, 2))[0]:
                if not isinstance(message := protocol.decode_for_keeping(received[0]), protocol.Preserve):
                    self._listen_to(channel)
                    return self._introduce()
                self._adopt(message, received[1])
        except TimeoutError:
            # To go on would lose all that it has.
            raise DaemonError(
                "the keeper of its overflow and GPU memory does not answer. If it is stopped, continue it, or kill it "
                "so that its standby takes over (`pgrep -af shmarrayd.keeper`)"
            ) from None
        except ConnectionError:
            pass
        if self._channel is None:
            channel.close()

    def _listen_to(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        self._loop.add_reader(channel.fileno(), self._read)
        self._channel = channel

    def _adopt(self, message: protocol.Preserve, fds: list[int]) -> None:
        path, *rest = fds
        gpu = (message.gpu, File(rest[0])) if message.gpu is not None else None
        if not self._directory.has(
            BOARD if message.id == BOARD else f"segments/{message.id.removesuffix(FILE_SUFFIX)}"
        ):
            self._untold[message.id] = None
        elif message.id.endswith(FILE_SUFFIX):
            self.kept[message.id] = Kept(core.Handle(os.dup(path)))
        else:
            self.kept[message.id] = Kept(File(f"/proc/self/fd/{path}", "r+"), gpu)
        os.close(path)

    def _tell(self) -> None:
        self._is_starting = False
        if not self.kept:
            self._loop.call_at(self, time.monotonic() + _IDLE_SECONDS, self._dismiss)
        try:
            if self._channel is None and not (self.kept and self._start_keeper()):
                return
            if not self._is_introduced:
                self._introduce()
            while self._untold:
                self._send_patiently(segment := next(iter(self._untold)))
                del self._untold[segment]
        except ConnectionError:
            self._lose_keeper()
        except OSError:  # The keeper is stopped or very slow.
            self._loop.call_within("tell the keeper", _RETRY_SECONDS, self._tell)

    def _introduce(self) -> None:
        """A keeper that we took over would otherwise restart an earlier daemon's release, with its settings."""
        assert self._channel is not None
        with new_memfd(b"restart") as file:
            write_all(file.fileno(), json.dumps(self._restart).encode(), 0)
            socket.send_fds(self._channel, [protocol.encode(protocol.Restart())], [file.fileno()])
        self._is_introduced = True

    @functools.cached_property
    def _restart(self) -> keeper.Restart:
        command: list[str] = []
        with contextlib.suppress(Error):
            command = launch.command(self._directory.path) if self._is_restarted else []
        return command, dict(os.environ)

    def _send_patiently(self, segment: str) -> None:
        """A full socket is waited for once, since a keeper that is only behind soon makes room."""
        assert self._channel is not None
        try:
            self._send(segment)
        except BlockingIOError:
            has_waited, self._is_stuck = self._is_stuck, True
            if has_waited or not _comes_soon(self._channel, select.POLLOUT):
                raise
            self._send(segment)
        self._is_stuck = False

    def _send(self, segment: str) -> None:
        assert self._channel is not None
        if (kept := self.kept.get(segment)) is None:
            self._channel.send(protocol.encode(protocol.Free(segment)), socket.MSG_NOSIGNAL)
            return
        message, fds = _order(segment, kept, path := path_descriptor(kept))
        try:
            socket.send_fds(self._channel, [protocol.encode(message)], fds)
        finally:
            os.close(path)

    def _start_keeper(self) -> bool:
        directory = self._directory
        if (pause := self._failed_at + _RESTART_SECONDS - time.monotonic()) > 0:
            self._loop.call_within("tell the keeper", pause, self._tell)
            return False
        try:
            with contextlib.ExitStack() as stack:
                directory.remove(KEEPER_SOCKET)
                listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                listener.bind(directory.short_path(KEEPER_SOCKET))
                listener.listen()
                stack.callback(os.close, entry := os.open(KEEPER_SOCKET, O_PATH, dir_fd=directory.fd))
                errors = stack.enter_context(directory.open(LOG, APPEND))
                # Before the fork, so that there is never a keeper that we cannot reach.
                ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                stack.enter_context(theirs)
                if not (pid := os.fork()):
                    self._become_keeper(listener, entry, theirs, errors)
        except OSError as error:
            log.warning("cannot start the keeper, so overflow and GPU memory would go with this daemon: %s", error)
            self._failed_at = time.monotonic()
            self._loop.call_within("tell the keeper", _RESTART_SECONDS, self._tell)
            return False
        self._pid, self._untold, self._is_stuck, self._is_introduced = pid, {}, False, True
        self._listen_to(ours)
        # Until it says so, it shares our open files, and with them the locks that we are about to hand out or drop.
        _comes_soon(ours, select.POLLIN)
        return True

    def _become_keeper(self, listener: socket.socket, entry: int, daemon: socket.socket, errors: Open) -> NoReturn:
        try:
            gc.freeze()
            os.setsid()
            signal.set_wakeup_fd(-1)
            for number in filter(lambda number: callable(signal.getsignal(number)), signal.valid_signals()):
                signal.signal(number, signal.SIG_DFL)
            forking.set_title("shmarrayd.keeper", self._directory.path)
            for standard in range(3):
                os.dup2(errors.fileno(), standard)
            kept = {segment: _order(segment, each, each.memory.fileno()) for segment, each in self.kept.items()}
            own = [0, 1, 2, listener.fileno(), entry, daemon.fileno()]
            forking.close_descriptors(but={*own, *(fd for _, fds in kept.values() for fd in fds)})
            for each in self.kept.values():
                os.dup2(path := path_descriptor(each), each.memory.fileno(), inheritable=False)
                os.close(path)
            with contextlib.suppress(OSError):
                daemon.send(protocol.encode(protocol.Done()))
            keeper.Keeper(self._directory.path, listener, entry, kept, self._restart).run(daemon)
        except BaseException:
            traceback.print_exc()
            # The next would fail in the same way.
            time.sleep(_RESTART_SECONDS)
        finally:
            os._exit(0)

    def _read(self) -> None:
        try:
            if self._channel is None or self._channel.recv(protocol.MAX_MESSAGE):
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        self._lose_keeper()

    def _lose_keeper(self) -> None:
        self._hang_up()
        self._untold = dict.fromkeys(self.kept)
        self._tell()
        log.warning("the keeper has gone")

    def _dismiss(self) -> None:
        if not self.kept:
            self._hang_up()
            self._untold.clear()

    def _hang_up(self) -> None:
        if self._channel is not None:
            self._loop.remove_reader(self._channel.fileno())
            self._channel.close()
            self._directory.remove(KEEPER_SOCKET)
        if self._pid is not None:
            kill(self._loop, self._pid)
        self._channel = self._pid = None
        self._is_introduced = False


def path_descriptor(kept: Kept) -> int:
    return os.open(overflow_memory.path_of(kept.memory), O_PATH)


def _order(segment: str, kept: Kept, memory: int) -> tuple[protocol.Preserve, list[int]]:
    if kept.gpu is None:
        return protocol.Preserve(segment), [memory]
    return protocol.Preserve(segment, kept.gpu[0]), [memory, kept.gpu[1].fileno()]


def _comes_soon(channel: socket.socket, event: int) -> bool:
    (poller := select.poll()).register(channel, event)
    return bool(poller.poll(1000 * _PATIENCE))


def kill(loop: Loop, child: int) -> None:
    """And collect it, but not by waiting: the kernel or a GPU's driver may take seconds to let a process go."""
    with contextlib.suppress(ChildProcessError):
        if not os.waitpid(child, os.WNOHANG)[0]:
            os.kill(child, signal.SIGKILL)
            loop.call_within(child, 0.25, functools.partial(kill, loop, child))
