"""What a forked process needs in order to stop being its parent."""

import contextlib
import os
from collections.abc import Container

from shmarray._os import File

# In /proc/self/stat, counted from after the command's name: where the command line starts and ends.
_COMMAND_LINE = slice(45, 47)


def close_descriptors(but: Container[int]) -> None:
    """The objects that owned them must never be freed."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd not in but:
            # The listing's own is closed already.
            with contextlib.suppress(OSError):
                os.close(fd)


def set_title(*words: str) -> None:
    """Replace the command line that `ps` shows, so that `pkill -f` for one role spares the others."""
    with contextlib.suppress(OSError, ValueError), File("/proc/self/stat") as status:
        start, end = map(int, status.readall().rpartition(b")")[2].split()[_COMMAND_LINE])
        if start:
            with File("/proc/self/mem", "r+") as memory:
                title = b"\0".join(map(os.fsencode, words))[: end - start - 1]
                os.pwrite(memory.fileno(), title.ljust(end - start, b"\0"), start)
