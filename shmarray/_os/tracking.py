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
from collections.abc import MutableSequence
from typing import Any

from shmarray._os import fork

_MARK, _GET_MARK = 61, fcntl.F_GETSIG
# Keyed by descriptor, which bounds it without weakref callbacks: those would swallow a Ctrl-C.
_tracked: dict[int, weakref.ref[Any]] = {}
_abandoned_ids: set[int] = set()


def track(file: Any) -> None:
    """Call it under the `fork.guard` that covered the open. `file` has `fileno`, `close` and `closed`."""
    fd = file.fileno()
    if fd in _tracked and (earlier := _tracked[fd]()) is not None and earlier is not file and not earlier.closed:
        abandon(earlier)
    fcntl.fcntl(fd, fcntl.F_SETSIG, _MARK)
    _tracked[fd] = weakref.ref(file)


def is_ours(file: Any) -> bool:
    """Whether it is open, and its number still leads where it did."""
    try:
        return _tracked[fd := file.fileno()]() is file and fcntl.fcntl(fd, fcntl.F_GETSIG) == _MARK
    except (KeyError, ValueError, OSError):
        return False


def take_ours(idle: MutableSequence[Any]) -> Any:
    """Take a file out of a list of tracked ones. None unless there is one that is still ours, in this process.

    It does the work of `fork.notice` and `is_ours` in one call, for a caller that counts microseconds.
    """
    try:
        file = idle.pop()
    except IndexError:
        return None
    try:
        if os.getpid() == fork.pid and _tracked[fd := file.fileno()]() is file and fcntl.fcntl(fd, _GET_MARK) == _MARK:
            return file
    except (KeyError, ValueError, OSError):
        pass
    fork.notice()
    close(file)
    return None


def was_lost(file: Any) -> bool:
    """Whether the program has closed its number. A file that is about to be tracked is not ours yet, but not lost."""
    if not is_ours(file):
        abandon_lost()
    return id(file) in _abandoned_ids


def close(file: Any) -> None:
    if is_ours(file):
        file.close()
    elif not file.closed:
        abandon(file)


def abandon_lost() -> None:
    """Make sure that no object closes a number which the program has taken over."""
    with fork.guard:
        for fd, reference in _tracked.copy().items():
            if (file := reference()) is None or file.closed or is_ours(file):
                continue
            abandon(file)
            _tracked.pop(fd, None)


def abandon(owner: object) -> None:
    """Python's file objects cannot be told to forget a descriptor. One that is never freed never closes it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    _abandoned_ids.add(id(owner))


def _close_in_child() -> None:
    for fd, reference in _tracked.copy().items():
        if (file := reference()) is not None:
            close(file)
        with contextlib.suppress(OSError):
            # Another thread was closing it: the object had let go, and the kernel not yet.
            if fcntl.fcntl(fd, fcntl.F_GETSIG) == _MARK:
                # Not `os.close`: gevent's lets other green threads run.
                posix.close(fd)
    _tracked.clear()


fork.at(fork.Step.CLOSE_DESCRIPTORS, _close_in_child)
atexit.register(abandon_lost)
