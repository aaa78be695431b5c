"""multiprocessing: its pickler sends shared arrays by reference, and a reference that nobody can read is given up."""

import contextlib
import functools
import multiprocessing.context
import multiprocessing.process
import multiprocessing.reduction
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from shmarray import _extras
from shmarray._client import tickets
from shmarray._interop import private
from shmarray._os import pipes

# Where a connection has the inode that it writes to, and where a spawned child's `Popen` has its tickets.
_DESTINATION, _WITHDRAW = "_shmarray_destination", "_shmarray_withdraw"


class _LastMessage(threading.local):
    issued: tickets.Issued | None = None


_last = _LastMessage()


def _spawning_popen() -> Any:
    return private.find(multiprocessing.context, "get_spawning_popen", lambda: None)()


def is_starting_process() -> bool:
    """Whether the present pickle is for a child that is being spawned."""
    return _spawning_popen() is not None


def dumped(issued: tickets.Issued) -> None:
    if not issued or (popen := _spawning_popen()) is None:
        _last.issued = issued
    else:
        # The child may end before it has read its arguments. multiprocessing keeps this object for as long as it runs.
        vars(popen)[_WITHDRAW] = finalizer = weakref.finalize(popen, _withdraw_in, os.getpid(), issued)
        finalizer.atexit = False


def _withdraw_in(pid: int, issued: tickets.Issued) -> None:
    if os.getpid() == pid:
        tickets.withdraw(issued)


def _destination(connection: Any) -> int:
    if _DESTINATION not in vars(connection):
        vars(connection)[_DESTINATION] = pipes.destination(connection.fileno())
    return int(vars(connection)[_DESTINATION])


def _tie_when_sent(module: str) -> None:
    connection = private.find(sys.modules[module], "Connection")
    # Not the public methods, which a queue or a pool may have looked up before we were imported.
    if (send := private.find(connection, "_send_bytes")) is None:
        return

    @functools.wraps(send)
    def send_bytes(self: Any, message: Any, *rest: Any, **options: Any) -> Any:
        if issued := _last.issued:
            _last.issued = None
            # A pickler's own buffer. Bytes may be something that the user will keep or pass on.
            if isinstance(message, memoryview) and not message.readonly and (pipe := _destination(self)):
                tickets.tie(issued, message, pipe)
        return send(self, message, *rest, **options)

    connection._send_bytes = send_bytes


def _withdraw_when_terminated(module: str) -> None:
    """A terminated pool keeps its pipes open, and the tasks that it had yet to send, until it is dropped."""
    pool = sys.modules[module].Pool
    terminate = pool.terminate

    @functools.wraps(terminate)
    def terminate_and_withdraw(self: Any) -> None:
        terminate(self)
        # Those of a pool of threads have no pipe.
        writers = (getattr(private.find(self, name), "_writer", None) for name in ("_inqueue", "_outqueue"))
        tickets.withdraw(tickets.tied_to(_destination(each) for each in writers if each and not each.closed))
        with contextlib.suppress(queue.Empty):
            while private.find(self, "_taskqueue", queue.SimpleQueue()).get_nowait():
                pass

    pool.terminate = terminate_and_withdraw


def _withdraw_when_joined(process: Any) -> None:
    join = process.join

    @functools.wraps(join)
    def join_and_withdraw(self: Any, *arguments: Any, **options: Any) -> None:
        join(self, *arguments, **options)
        if (withdraw := getattr(private.find(self, "_popen"), _WITHDRAW, None)) and self.exitcode is not None:
            withdraw()

    process.join = join_and_withdraw


def hook(teach: Callable[..., None]) -> None:
    teach(multiprocessing.reduction.ForkingPickler)
    _withdraw_when_joined(multiprocessing.process.BaseProcess)
    for module in ("multiprocessing.connection", "multiprocess.connection", "billiard.connection"):
        _extras.after_import(module, functools.partial(_tie_when_sent, module))
    for module in ("multiprocessing.pool", "multiprocess.pool"):
        _extras.after_import(module, functools.partial(_withdraw_when_terminated, module))


# For what only its pickler can send, such as a `Connection` or a socket. Modules add to it as they are imported.
REDUCERS: dict[type, Any] = private.find(multiprocessing.reduction.ForkingPickler, "_extra_reducers", {})
