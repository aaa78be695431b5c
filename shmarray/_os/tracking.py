"""Descriptors that stay open while the program's own code runs.

The program may fork, and its child must not inherit them. It may also close them all, as daemonizing code does, and
open its own files under the same numbers. So each is known by its inode, and checked before it is used or closed.
"""

import atexit
import ctypes
import os
import re
import weakref
from typing import Protocol

from shmarray._os import fork


class Closable(Protocol):
    @property
    def closed(self) -> bool: ...
    def fileno(self) -> int: ...
    def close(self) -> None: ...


# Keyed by descriptor, which bounds it without weakref callbacks: those would swallow a Ctrl-C.
_tracked: dict[int, tuple[weakref.ref[Closable], tuple[object, ...]]] = {}


def _identity(fd: int) -> tuple[object, ...]:
    """Its inode and device."""
    return os.fstat(fd)[1:3]


def track(file: Closable) -> None:
    """Call it under the `fork.guard` that covered the open."""
    fd = file.fileno()
    if fd in _tracked and (earlier := _tracked[fd][0]()) is not None and earlier is not file:
        _abandon(earlier)
    _tracked[fd] = weakref.ref(file), _identity(fd)


def is_ours(file: Closable) -> bool:
    """Whether it is open, and its number still leads where it did."""
    try:
        reference, identity = _tracked[fd := file.fileno()]
        return reference() is file and _identity(fd) == identity
    except (KeyError, ValueError, OSError):
        return False


def close(file: Closable) -> None:
    if is_ours(file):
        file.close()
    else:
        _abandon(file)


def abandon_lost() -> None:
    """Make sure that no object closes a number which the program has taken over."""
    with fork.guard:
        for fd, (reference, _) in _tracked.copy().items():
            if (file := reference()) is not None and not file.closed and not is_ours(file):
                _abandon(file)
                _tracked.pop(fd, None)


def _abandon(file: Closable) -> None:
    # Python's file objects cannot be told to forget a descriptor. One that is never freed never closes it.
    if not file.closed:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))


def _close_in_child() -> None:
    while _tracked:
        fd, (reference, identity) = _tracked.popitem()
        try:
            is_same = _identity(fd) == identity
        except OSError:
            is_same = False
        if (file := reference()) is not None and not file.closed:
            file.close() if is_same else _abandon(file)
        # Another thread was closing it: the object had let go, and the kernel not yet. The path must agree too,
        # because a file of the program's may by now have both the number and the inode of a deleted one.
        elif is_same and re.search("shmarray|^socket:", os.readlink(f"/proc/self/fd/{fd}")):
            os.close(fd)


fork.at(fork.Step.CLOSE_DESCRIPTORS, _close_in_child)
atexit.register(abandon_lost)
