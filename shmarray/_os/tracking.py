"""Descriptors that stay open while the program's own code runs.

The program may fork, and its child must not inherit them. It may also close them all, as daemonizing code does, and
open its own files under the same numbers. So each open file gets a mark, which is checked before it is used or closed.
The mark is the signal that the file would send for asynchronous I/O, which we never turn on. An inode would not do,
because a new file may get that of a deleted one.
"""

import atexit
import contextlib
import ctypes
import fcntl
import os
import posix
import weakref
from collections.abc import Callable, MutableSequence
from typing import Any, TypeVar

from shmarray._os import process

_MARK, _GET_MARK = 61, fcntl.F_GETSIG
T = TypeVar("T")


class Descriptors(process.State):
    # An inherited descriptor keeps the parent's locks and segments.
    is_inherited = is_urgent = True

    def __init__(self) -> None:
        # Keyed by descriptor, which bounds it without weakref callbacks: those would swallow a Ctrl-C.
        self.tracked: dict[int, weakref.ref[Any]] = {}
        self.abandoned_ids: set[int] = set()

    def after_fork(self) -> None:
        for fd, reference in self.tracked.copy().items():
            if (file := reference()) is not None:
                close(file)
            with contextlib.suppress(OSError):
                # Another thread was closing it: the object had let go, and the kernel not yet.
                if fcntl.fcntl(fd, fcntl.F_GETSIG) == _MARK:
                    # Not `os.close`: gevent's lets other green threads run.
                    posix.close(fd)
        self.tracked.clear()


def opened(open_file: Callable[..., T], *arguments: object) -> T:
    """Open a file and track it, with no fork in between."""
    with process.guard:
        track(file := open_file(*arguments))
    return file


def track(file: Any) -> None:
    """Call it under the `process.guard` that covered the open. `file` has `fileno`, `close` and `closed`."""
    fd, tracked = file.fileno(), process.current[Descriptors].tracked
    if fd in tracked and (earlier := tracked[fd]()) is not None and earlier is not file and not earlier.closed:
        abandon(earlier)
    fcntl.fcntl(fd, fcntl.F_SETSIG, _MARK)
    tracked[fd] = weakref.ref(file)


def is_ours(file: Any) -> bool:
    """Whether it is open, and its number still leads where it did."""
    try:
        return (
            process.current[Descriptors].tracked[fd := file.fileno()]() is file and fcntl.fcntl(fd, _GET_MARK) == _MARK
        )
    except (KeyError, ValueError, OSError):
        return False


def take_ours(idle: MutableSequence[Any]) -> Any:
    """Take a file out of a list of tracked ones. None unless there is one that is still ours, in this process."""
    try:
        file = idle.pop()
    except IndexError:
        return None
    if os.getpid() == process.current.pid and is_ours(file):
        return file
    process.notice_fork()
    close(file)
    return None


def was_lost(file: Any) -> bool:
    """Whether the program has closed its number. A file that is about to be tracked is not ours yet, but not lost."""
    if not is_ours(file):
        abandon_lost()
    return id(file) in process.current[Descriptors].abandoned_ids


def close(file: Any) -> None:
    if is_ours(file):
        file.close()
    elif not file.closed:
        abandon(file)


def abandon_lost() -> None:
    """Make sure that no object closes a number which the program has taken over."""
    tracked = process.current[Descriptors].tracked
    with process.guard:
        for fd, reference in tracked.copy().items():
            if (file := reference()) is None or file.closed or is_ours(file):
                continue
            abandon(file)
            tracked.pop(fd, None)


def abandon(owner: object) -> None:
    """Python's file objects cannot be told to forget a descriptor. One that is never freed never closes it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    process.current[Descriptors].abandoned_ids.add(id(owner))


atexit.register(abandon_lost)
