"""Asking the daemon, and starting one when none answers."""

import math
import os
import socket
import time

from shmarray._client.store import Store
from shmarray._errors import DaemonError
from shmarray._os import fork, native, sockets, tracking
from shmarray._os.files import File
from shmarray._store import protocol
from shmarray._store.directory import LOG, SOCKET

# For an answer, or for word that the request is queued.
DEADLINE_SECONDS = 10.0

_NO_SIGNAL = int(socket.MSG_NOSIGNAL)

Answer = tuple[protocol.Reply, list[File]]


class NoDaemon(Exception):
    """None runs, and the caller did not want one started."""


def ask(
    store: Store,
    request: protocol.Request,
    *,
    start: bool = True,
    until: float = math.inf,
    files: list[File] | None = None,
) -> Answer:
    """The daemon's answer; a failure is raised. A request still queued at `until` returns `Queued`.

    Each call has a connection to itself, so threads and signal handlers need no lock. A caller that must close
    the answer's descriptors even after a Ctrl-C passes the list that is to receive them as `files`.
    """
    packet = protocol.encode(request)
    deadline = time.monotonic() + DEADLINE_SECONDS
    files = [] if files is None else files
    while True:
        connection = _idle_connection(store) or _connect(store, deadline, start)
        queued = reusable = False
        try:
            connection.send(packet, _NO_SIGNAL)
            answer = _receive(connection, deadline, files)
            if answer is None:
                raise _no_answer(store)
            if isinstance(answer[0], protocol.Queued):
                queued = True
                if (final := _receive(connection, until, files)) is None:
                    return answer
                answer = final
            if isinstance(request, protocol.Stop) and isinstance(answer[0], protocol.Done):
                _wait_readable(connection, deadline)
            else:
                reusable = True
        except (BrokenPipeError, ConnectionResetError):
            if queued:
                deadline = time.monotonic() + DEADLINE_SECONDS
            elif time.monotonic() > deadline:
                raise _no_answer(store) from None
            continue
        finally:
            if reusable and not store.idle_connections:
                store.idle_connections.append(connection)
            else:
                tracking.close(connection)
        if isinstance(answer[0], protocol.Failure):
            raise protocol.error_of(answer[0])
        return answer


def ensure_daemon(store: Store) -> None:
    """Return once a daemon has swept the store."""
    ask(store, protocol.Status())


def _idle_connection(store: Store) -> sockets.Socket | None:
    store.check_descriptors()
    try:
        connection = store.idle_connections.pop()
    except IndexError:
        return None
    if tracking.is_ours(connection):
        return connection
    tracking.abandon_lost()
    return None


def _wait_readable(connection: sockets.Socket, until: float) -> bool:
    return bool(native.poll({connection.fileno(): native.select.POLLIN}, until))


def _receive(connection: sockets.Socket, until: float, files: list[File]) -> Answer | None:
    if not _wait_readable(connection, until):
        return None
    packet = sockets.receive(connection, protocol.MAX_MESSAGE, files)
    if not packet:
        raise ConnectionResetError
    return protocol.decode_reply(packet), files


def _connect(store: Store, deadline: float, start: bool) -> sockets.Socket:
    pause, complaint = 0.001, ""
    while True:
        runs = store.reopen()
        directory = store.directory
        if runs and directory is not None:
            connection = sockets.new_socket()
            try:
                connection.connect(directory.short_path(SOCKET))
            except (FileNotFoundError, ConnectionError, BlockingIOError):
                # It is starting, leaving or swamped.
                connection.close()
            else:
                return connection
        if not runs and not start:
            raise NoDaemon
        if not runs and complaint:
            raise DaemonError(f"cannot start the daemon of the store {store.label}: {complaint}")
        if time.monotonic() > deadline:
            raise _no_answer(store)
        if runs:
            native.sleep(pause)
            pause = min(2 * pause, 0.05)
        else:
            complaint = _launch(store, deadline)


def _launch(store: Store, deadline: float) -> str:
    """Start a daemon, wait until it listens or leaves, and return the last line that it printed."""
    import subprocess

    from shmarray._store import launch

    try:
        with fork.guard:
            process = subprocess.Popen(
                launch.command(store.path),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                env=launch.environment(),
                start_new_session=True,
            )
    except OSError as error:
        return str(error)
    try:
        printed = process.communicate(timeout=max(deadline - time.monotonic(), 1.0))[1]
    except subprocess.TimeoutExpired:
        raise _no_answer(store) from None
    last_line = printed.decode(errors="replace").strip().rpartition("\n")[2]
    # A negative status is a signal, and then another try may work.
    return last_line or (f"it exited with status {process.returncode}" if process.returncode > 0 else "")


def _no_answer(store: Store) -> DaemonError:
    return DaemonError(
        f"the daemon of the store {store.label} did not answer within {DEADLINE_SECONDS:g} s. If it is stopped, "
        f"continue or kill it (`pgrep -af shmarrayd`); its log is {os.path.join(store.path, LOG)!r}"
    )
