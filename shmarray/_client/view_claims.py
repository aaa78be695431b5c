"""How much of a growing segment is under a view, in any process. Only the rest may be given back.

A claim on the first `2**n` bytes is a shared lock on byte `_FIRST + n`. A small mapping of its own keeps that lock,
so the claim needs no descriptor, and ends with its last view or its process. Nothing takes those bytes exclusively,
so a claim never waits.

A view that is sent or stored comes back as a plain array, with no claim. It therefore sets a byte of the segment's
header, which claims everything for good.
"""

import contextlib
import os

from shmarray._client import Mapping, mapping as mappings
from shmarray._client.connection import ask
from shmarray._core import core
from shmarray._errors import NotFoundError
from shmarray._os import limits
from shmarray._store import protocol
from shmarray._store.directory import ForeignStoreError

_FIRST = 1 << 40
_SENT = 63
# The store was deleted, or this process has changed user. It still has its views.
_OUT_OF_REACH = FileNotFoundError, NotFoundError, ForeignStoreError


def claim(segment: Mapping, size: int) -> object:
    """It lasts until the result is dropped. `size` is a power of two."""
    try:
        with _open(segment) as file:
            core.try_lock(file.fileno(), core.SHARED, _FIRST + size.bit_length() - 1)
            return mappings.map_file(file.fileno(), 1, "c")
    except _OUT_OF_REACH:
        if segment.mode == "r+":
            note_sent(segment)
        return None


def note_sent(segment: Mapping) -> None:
    if segment.mode == "r+":
        segment.write(_SENT, b"\1")
    elif not any(segment.read(_SENT, 1)):
        # Then it cannot be sent either.
        with contextlib.suppress(*_OUT_OF_REACH), ask(segment.store, protocol.Open(segment.id))[1][0] as file:
            os.pwrite(file.fileno(), b"\1", _SENT)


def claimed(segment: Mapping) -> int:
    with _open(segment) as file:
        powers = range(segment.descriptor.size.bit_length() + 1)
        sizes = [1 << n for n in powers if core.probe(file.fileno(), _FIRST + n) != core.UNLOCKED]
    # Only now, since a view is sent while it still has its claim.
    return segment.descriptor.size if any(segment.read(_SENT, 1)) else max(sizes, default=0)


def _open(segment: Mapping) -> core.Handle:
    if (directory := segment.store.opened()) is None:
        raise FileNotFoundError
    if not limits.is_tmpfs(directory.short_path(".")):
        # On overlayfs a mapping keeps no lock. The segment is then a memfd, where it does.
        return ask(segment.store, protocol.Open(segment.id))[1][0]
    return directory.open(f"segments/{segment.id}")
