"""Memory that has no path: memfds, for when /dev/shm is short or absent. The daemon and its keeper hold it.

Such a segment's entry under segments/ is an empty file, there for its name and its holds. The data, the
trailer and the holders' locks are all on the memfd.
"""

import os
from collections.abc import Container

from shmarray._core import core
from shmarray._os.files import Open, new_memfd
from shmarray._store import holds
from shmarray._store.directory import HOLDS, SEGMENTS, Directory, name_path


def new_memory(label: bytes = b"shmarray") -> core.Handle:
    # The kernel does not count memfd_create's own file as open, which would spoil the pool's proof.
    with new_memfd(label) as original:
        os.fchmod(original.fileno(), 0o600)
        return reopen(original)


def path_of(memory: Open) -> str:
    return f"/proc/self/fd/{memory.fileno()}"


def reopen(memory: Open, flags: int = os.O_RDWR) -> core.Handle:
    """Another open file of the same memory, with locks of its own."""
    return core.open_handle(path_of(memory).encode(), flags)


def forget(directory: Directory, kept: Container[str] = ()) -> int:
    """Remove every trace of the memfds that are not `kept`, and return how many those were."""
    lost = {each for each in directory.entries(SEGMENTS) if each not in kept and directory.is_placeholder(each)}
    if not lost:
        return 0
    links = {entry: holds.parse(entry) for entry in directory.entries(HOLDS)}
    stale = {
        entry: hold
        for entry, (segment, hold) in links.items()
        if segment in lost and not isinstance(hold, holds.Folder)
    }
    # A value with a lost part is no longer whole, so it loses its name too.
    broken = lost | {hold.whole for hold in stale.values() if isinstance(hold, holds.PartOf)}
    for name in directory.names():
        if directory.resolve(name) in broken:
            directory.remove(name_path(name))
    for entry in (*(f"holds/{entry}" for entry in stale), *(f"segments/{segment}" for segment in lost)):
        directory.remove(entry)
    return len(lost)
