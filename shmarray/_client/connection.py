"""Asking the daemon and blocking until it answers: the I/O for an `Exchange`."""

import contextlib
import math
import time
from typing import TYPE_CHECKING

from shmarray._client import Store
from shmarray._client.exchange import CONNECT, DONE, LAUNCH, PAUSE, SEND, Exchange
from shmarray._core import core
from shmarray._errors import DaemonError
from shmarray._os import native, process
from shmarray._store import protocol
from shmarray._store.directory import SOCKET

if TYPE_CHECKING:
    import subprocess

# If a store has more, a call about one name does not check them all, or wait for a new daemon to check them.
FEW_SEGMENTS = 16

Answer = tuple[protocol.Reply, list[core.Handle]]


def ask(
    store: Store,
    request: protocol.Request,
    *,
    start: bool = True,
    until: float = math.inf,
    enclosed: core.Handle | None = None,
) -> Answer:
    """The daemon's answer; a failure is raised. A request still queued at `until` returns `Queued`.

    Each call has a connection to itself, so threads and signal handlers need no lock.
    """
    exchange = Exchange(store.path, request, time.monotonic(), until, start=start)
    files, connection = list[core.Handle](), None
    try:
        while (step := exchange.step) != DONE:
            if step == CONNECT:
                if connection is not None:
                    connection.close()
                connection = connect(store, exchange)
            elif step == LAUNCH:
                launch_daemon(store, exchange)
            elif step == PAUSE:
                native.sleep(exchange.pause)
                exchange.paused()
            else:
                assert connection is not None
                if step == SEND:
                    send(connection, exchange, enclosed)
                elif native.poll({connection.fileno(): native.select.POLLIN}, exchange.deadline):
                    receive(connection, exchange, files)
                else:
                    exchange.timed_out()
    finally:
        put_away(store, connection, exchange)
    return exchange.result(), files


def ensure_daemon(store: Store) -> None:
    """Return once a daemon has swept the store."""
    ask(store, protocol.Status())


def start_daemon(store: Store) -> None:
    """Start one, and let it sweep the store while the caller goes on. If it cannot start, the next request says why."""
    import subprocess

    with contextlib.suppress(DaemonError, OSError):
        _spawn(store, subprocess.DEVNULL).wait()


def put_away(store: Store, connection: core.Handle | None, exchange: Exchange) -> None:
    if connection is not None:
        if exchange.is_reusable and not store.idle_connections:
            store.idle_connections.append(connection)
        else:
            connection.close()


def send(connection: core.Handle, exchange: Exchange, enclosed: core.Handle | None = None) -> None:
    try:
        connection.send(exchange.packet, enclosed)
    except (BrokenPipeError, ConnectionResetError):
        return exchange.disconnected(time.monotonic())
    return exchange.sent()


def receive(connection: core.Handle, exchange: Exchange, files: list[core.Handle]) -> None:
    """The connection is readable."""
    try:
        # A green thread that was waiting at a fork goes on in the child, where the connection is closed.
        packet = b"" if connection.closed else connection.receive(protocol.MAX_MESSAGE, files)
    except (BrokenPipeError, ConnectionResetError):
        packet = b""
    return exchange.received(packet) if packet else exchange.disconnected(time.monotonic())


def connect(store: Store, exchange: Exchange) -> core.Handle | None:
    if (connection := store.take_idle_connection()) is None:
        runs, directory = store.reopen(), store.directory
        try:
            if not runs or directory is None:
                raise FileNotFoundError
            connection = core.connect_to(directory.short_path(SOCKET).encode())
        except (FileNotFoundError, ConnectionError, BlockingIOError):
            # If it runs, it is starting, leaving or has too many clients.
            exchange.not_connected(time.monotonic(), daemon_runs=runs)
            return None
    exchange.connected()
    return connection


def _spawn(store: Store, stderr: int) -> "subprocess.Popen[bytes]":
    """Start a launcher. It exits when a daemon has the store's lock, and its stderr closes when that one listens."""
    import subprocess

    from shmarray._store import launch

    with process.guard():
        return subprocess.Popen(
            launch.command(store.path),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            cwd="/",
            env=launch.environment(),
            start_new_session=True,
        )


def launch_daemon(store: Store, exchange: Exchange) -> None:
    import subprocess

    try:
        launcher = _spawn(store, subprocess.PIPE)
        printed = launcher.communicate(timeout=max(exchange.deadline - time.monotonic(), 1.0))[1]
    except subprocess.TimeoutExpired:
        return exchange.timed_out()
    except OSError as error:
        return exchange.launched(str(error))
    last_line = printed.decode(errors="replace").strip().rpartition("\n")[2]
    # A negative status is a signal, and then another try may work.
    return exchange.launched(last_line or f"it exited with status {launcher.returncode}" * (launcher.returncode > 0))
