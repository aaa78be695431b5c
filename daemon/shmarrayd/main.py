"""The daemon's process: shedding what it inherited from its starter, logging, and signals.

Arguments: the store's directory, then `--foreground` or `--idle=SECONDS`.
"""

import logging
import math
import os
import resource
import signal
import sys

from shmarray._core import core
from shmarray._errors import Error
from shmarray._store import settings
from shmarray._store.directory import APPEND, LOG
from shmarrayd import abandoned, locks
from shmarrayd.claim import claim
from shmarrayd.loop import Loop
from shmarrayd.registry import Registry

_IDLE_SECONDS = 10.0
_LONGEST_LOG = 256 * 1024
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_LIMITS = ("NOFILE", "FSIZE", "AS", "DATA", "CPU", "NPROC")


class _LogFile(logging.Handler):
    """The log lives in memory, so it starts over when long. A full disk loses lines and nothing else."""

    def __init__(self, file: core.Handle) -> None:
        super().__init__()
        self._file = file

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.fstat(self._file.fileno()).st_size > _LONGEST_LOG:
                os.ftruncate(self._file.fileno(), 0)
            os.write(self._file.fileno(), f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except OSError:
            pass


def main() -> None:
    core.let_children_inherit()
    path, *words = sys.argv[1:]
    options = {key: value for key, _, value in (word.partition("=") for word in words)}
    foreground = "--foreground" in options
    _shed_inheritance()
    try:
        _run(path, foreground, math.inf if foreground else float(options.get("--idle", _IDLE_SECONDS)))
    except (Error, ValueError, OSError) as error:
        sys.exit(str(error))
    # At once: clients wait for the socket to close.
    os._exit(0)


def _run(path: str, foreground: bool, idle_seconds: float) -> None:
    settings.fixed_capacity()  # A bad value must be refused before anything is made.
    claimed = claim(path)
    if claimed is None:
        sys.exit(f"a daemon already serves {path!r}" if foreground else 0)
    locks.shut_out_earlier_release(claimed.directory)
    # The starter collects the first process. So it is left with no zombie, and knows that the store has a daemon.
    if not foreground and os.fork():
        os._exit(0)
    log_file = claimed.directory.open(LOG, APPEND)
    handlers = [_LogFile(log_file), *([logging.StreamHandler()] if foreground else [])]
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s [%(process)d] %(levelname)s %(message)s", handlers=handlers
    )
    loop = Loop()
    abandoned.tidy_beside(loop, path)
    registry = Registry(loop, claimed, idle_seconds)
    _leave_on_signals(loop, registry)
    if not foreground:
        # This closes the starter's pipe, which tells it that the socket is ready.
        os.dup2(log_file.fileno(), 2)
    try:
        registry.run()
    except Exception:
        logging.exception("leaving: an unexpected error; the next call starts another daemon")
        os._exit(1)
    # Before the sockets close, which is how `daemon stop` learns that another may start.
    claimed.lock.close()


def _shed_inheritance() -> None:
    os.chdir("/")
    os.umask(0o077)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Sent if somebody opens a segment in the instant that the pool has a lease on it.
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for name in _LIMITS:
        limit = getattr(resource, f"RLIMIT_{name}")
        hard = resource.getrlimit(limit)[1]
        try:
            resource.setrlimit(limit, (hard, hard))
        except (OSError, ValueError):
            pass


def _leave_on_signals(loop: Loop, registry: Registry) -> None:
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer)
    loop.add_reader(reader, lambda: os.read(reader, 64))
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda number, _: registry.leave(signal.Signals(number).name))
