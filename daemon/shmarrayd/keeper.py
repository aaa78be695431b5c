"""The keeper: a small process that has a second descriptor of each memfd and of all GPU memory, for the next daemon.

Such memory goes with its last descriptor. So two processes have them at all times, and when one dies the other forks
at once. The two are the daemon and the keeper; or, while no daemon watches the keeper, the keeper and its standby.
The standby only sleeps until the keeper dies, and then is the keeper.

The keeper tells each daemon that connects what it has, ending with `Done`, and then obeys that daemon until it hangs
up. Unless the daemon said `Stop` first, it then starts another; after a `Stop`, only when something that it has is
dead. It leaves when it has no daemon, and either nothing to keep or no socket by which a daemon could reach it.
"""

import contextlib
import json
import math
import os
import select
import signal
import socket
import subprocess
import time
from typing import NamedTuple

from shmarray._core import core
from shmarray._errors import Error
from shmarray._os import File, inotify
from shmarray._store import protocol, refcount, trailer
from shmarray._store.directory import BOARD, KEEPER_SOCKET, SEGMENTS, Directory
from shmarrayd import forking

# Between two starts of a daemon that keeps dying, two forks that fail, and looks at the directory without inotify.
_PAUSE = 1.0
_SETTLING = 0.05

# By segment: what to tell a daemon, and the descriptors that go with that.
Descriptors = dict[str, tuple[protocol.Preserve, list[int]]]
# The command and the environment that start a daemon like the last one. No command if somebody else does that.
Restart = tuple[list[str], dict[str, str]]


class _Standby(NamedTuple):
    pid: int
    # Nothing is sent over it. Its end tells each side that the other has died.
    link: socket.socket


class _IsStandby(Exception):
    """Raised in a new standby, so that it closes on the way out what only the keeper may have open."""


class Keeper:
    def __init__(self, path: str, listener: socket.socket, entry: int, kept: Descriptors, restart: Restart) -> None:
        """`entry` is a descriptor of the listener's entry in the store at `path`."""
        self._path, self._listener, self._entry, self._kept, self._restart = path, listener, entry, kept, restart
        self._standby: _Standby | None = None
        self._needs_standby = self._needs_daemon = False
        self._started = -math.inf
        # Standbys share it. Its last close takes the kernel 10 ms or more, which would delay the news of our death.
        self._events: inotify.Inotify | None = None

    def run(self, daemon: socket.socket | None) -> None:
        # The kernel then collects the children that end.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            while True:
                try:
                    return self._serve(daemon)
                except _IsStandby as forked:
                    link, daemon = forked.args[0], None
                forking.set_title("shmarrayd.standby", self._path)
                with link:
                    link.recv(1)
                forking.set_title("shmarrayd.keeper", self._path)
        finally:
            self._replace_standby(None)

    def _serve(self, daemon: socket.socket | None) -> None:
        while True:
            if daemon is not None:
                with daemon:
                    self._needs_daemon = not self._obey(daemon)
            if self._kept:
                self._fork_standby()
            if not self._await_daemon():
                return
            daemon = self._listener.accept()[0]
            try:
                self._hand_over(daemon)
            except _IsStandby:
                daemon.close()
                raise

    def _hand_over(self, daemon: socket.socket) -> None:
        # A daemon that has died may still have left orders.
        with contextlib.suppress(OSError):
            for message, fds in [*self._kept.values(), (protocol.Done(), [])]:
                self._wait({daemon.fileno(): select.POLLOUT})
                socket.send_fds(daemon, [protocol.encode(message)], fds)

    def _obey(self, daemon: socket.socket) -> bool:
        """Whether the daemon left on purpose."""
        while True:
            if self._needs_standby:
                self._wait({daemon.fileno(): select.POLLIN})
            try:
                packet, fds, _, _ = socket.recv_fds(daemon, protocol.MAX_MESSAGE, 2)
            except ConnectionResetError:  # It comes before what the daemon had sent.
                continue
            if not packet:
                return False
            message = protocol.decode_for_keeping(packet)
            if isinstance(message, protocol.Restart):
                for fd in fds:
                    with File(fd) as file:
                        self._restart = json.load(file)
                continue
            if not isinstance(message, protocol.Preserve | protocol.Free):
                return True
            # A daemon gives its first order when it has everything and watches us.
            self._needs_standby = False
            self._replace_standby(None)
            self._drop(message.id)
            if isinstance(message, protocol.Preserve) and fds:
                self._kept[message.id] = message, fds

    def _drop(self, segment: str) -> None:
        for fd in self._kept.pop(segment, (None, ()))[1]:
            os.close(fd)

    def _fork_standby(self) -> None:
        """A standby has what we had at its fork, so each change needs a new one."""
        self._needs_standby = True
        with contextlib.suppress(OSError):
            self._events = self._events or inotify.Inotify()
        with contextlib.suppress(OSError):
            ours, theirs = socket.socketpair()
            if not (pid := os.fork()):
                ours.close()
                if self._standby is not None:
                    self._standby.link.close()
                self._standby = None
                raise _IsStandby(theirs)
            theirs.close()
            self._replace_standby(_Standby(pid, ours))

    def _replace_standby(self, new: _Standby | None) -> None:
        old, self._standby = self._standby, new
        if old is not None:
            # First, or it would take over.
            with old.link, contextlib.suppress(ProcessLookupError):
                os.kill(old.pid, signal.SIGKILL)

    def _wait(self, events: dict[int, int], seconds: float = math.inf) -> bool:
        """Whether one of the events came in time. Every wait is this one, which replaces a standby that dies."""
        until = time.monotonic() + seconds
        while True:
            poller, left = select.poll(), max(until - time.monotonic(), 0)
            for fd, event in events.items():
                poller.register(fd, event)
            if self._standby is not None:
                poller.register(self._standby.link, select.POLLIN)
            elif self._needs_standby:
                left = min(left, _PAUSE)
            ready = dict(poller.poll(None if left == math.inf else 1000 * left))
            if self._standby is not None and ready.pop(self._standby.link.fileno(), 0):
                self._standby.link.close()
                self._standby = None
            if self._standby is None and self._needs_standby:
                self._fork_standby()
            if ready or time.monotonic() >= until:
                return bool(ready)

    def _await_daemon(self) -> bool:
        """False once there is no point in that, as when the store has been deleted."""
        calling = {self._listener.fileno(): select.POLLIN}
        if self._kept and self._needs_daemon and self._start_daemon(calling):
            return True
        watches: list[int] = []
        events = self._events if self._watch(watches) else None
        while not self._wait(calling, 0):
            gone = [each for each in self._kept if not os.path.exists(self._entry_of(each))]
            for segment in gone:
                self._drop(segment)
            if not self._kept or not self._is_reachable():
                return False
            if gone:
                self._fork_standby()
            if any(_is_dead(self._path, each, self._lock_file_of(each)) for each in self._kept):
                self._start_daemon(calling)
            if events is None:
                self._wait(calling, _PAUSE)
            else:
                self._wait({**calling, events.fd: select.POLLIN})
                # The kernel reports a close just before it drops the lock.
                self._wait(calling, _SETTLING)
                events.read()
        if self._events is not None:
            for watch in watches:
                self._events.unwatch(watch)
        return True

    def _entry_of(self, kept: str) -> str:
        entry = kept if kept == BOARD else f"{SEGMENTS}/{kept.removesuffix(protocol.FILE_SUFFIX)}"
        return os.path.join(self._path, entry)

    def _lock_file_of(self, kept: str) -> str:
        """The file on which the segment's holders have their locks."""
        memory = self._kept.get(kept.removesuffix(protocol.FILE_SUFFIX))
        return self._entry_of(kept) if memory is None or kept == BOARD else f"/proc/self/fd/{memory[1][0]}"

    def _watch(self, watches: list[int]) -> bool:
        """Whether every change that matters will be an event."""
        if (events := self._events) is None:
            return False
        try:
            watches.append(events.watch(os.path.join(self._path, SEGMENTS), inotify.DELETE))
            watches.append(events.watch(self._path, inotify.MOVE_SELF | inotify.DELETE))
            for each in self._kept:
                watches.append(events.watch(self._lock_file_of(each), inotify.CLOSE_WRITE))
        except OSError:
            return False
        return True

    def _start_daemon(self, calling: dict[int, int]) -> bool:
        """Whether one has called soon after."""
        command, environment = self._restart
        if not command:
            return False
        if self._wait(calling, self._started + _PAUSE - time.monotonic()):
            return True
        # It would make a store again that has been deleted.
        if not (os.path.isdir(os.path.join(self._path, SEGMENTS)) and self._is_reachable()):
            return False
        self._started, quiet = time.monotonic(), subprocess.DEVNULL
        with contextlib.suppress(OSError):
            subprocess.Popen(command, env=environment, stdin=quiet, stdout=quiet, start_new_session=True)
        return self._wait(calling, _PAUSE)

    def _is_reachable(self) -> bool:
        try:
            return os.path.samestat(os.stat(os.path.join(self._path, KEEPER_SOCKET)), os.fstat(self._entry))
        except OSError as error:
            return not isinstance(error, FileNotFoundError | NotADirectoryError)


def _is_dead(path: str, kept: str, lock_file: str) -> bool:
    """Only a daemon may free it, since it may have a name or be a part of another value."""
    try:
        with File(lock_file) as file, contextlib.closing(Directory(path)) as directory:
            if kept == BOARD:
                return core.probe(file.fileno(), 0, 0) == core.UNLOCKED
            segment = kept.removesuffix(protocol.FILE_SUFFIX)
            footer = trailer.read_footer(file.fileno(), os.fstat(file.fileno()).st_size)
            is_held = refcount.has_holder(file.fileno())
            return not is_held and refcount.survey(directory, segment, footer) is refcount.Verdict.DEAD
    except (OSError, Error):
        return False
