"""Making a segment, and giving it a name once it is whole."""

import errno
import math
from collections.abc import Sequence
from typing import NamedTuple

from shmarray._client import anchors, pages
from shmarray._client.connection import ask
from shmarray._client.mapping import Mapping, map_segment
from shmarray._client.store import Store
from shmarray._errors import NotFoundError, StoreFullError
from shmarray._os import limits
from shmarray._os.files import write_all
from shmarray._store import holds, protocol, sizes, trailer
from shmarray._store.descriptor import Descriptor

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG)
_WORTH_MEASURING = 32 << 20


class Naming(NamedTuple):
    """How a value is to be published."""

    name: str | None = None
    keep: float = 0.0
    replace: bool = False


def create(
    store: Store, value: Descriptor, pieces: Sequence[pages.Piece], naming: Naming, *, zeroed: bool = False
) -> Mapping:
    """A new segment, held and committed. It is not yet published, but is refused at once if its name is taken.

    The caller must hold the segments in `value.refers`.
    """
    tail = trailer.build(value, naming.name, naming.keep)
    claim = None if naming.replace else naming.name
    size = value.size + len(tail)
    request = protocol.Create(size, claim, 0 if zeroed else value.size, room=_room_if_short(store, size))
    while True:
        try:
            mapping = _commit(store, request, value, pieces, tail)
            break
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            if request.overflow or error.errno == errno.EFBIG:
                advice = "; see `ulimit -f`" * (error.errno == errno.EFBIG)
                raise StoreFullError(f"the kernel refused {sizes.show(size)}: {error.strerror}{advice}") from None
        # Somebody else took the room in /dev/shm first.
        request.overflow = True
    # After the trailer, which is how the daemon finds these holds again.
    for part in value.refers:
        add_hold(store, part, holds.PartOf(mapping.id))
    return mapping


def _commit(
    store: Store, request: protocol.Create, value: Descriptor, pieces: Sequence[pages.Piece], tail: bytes
) -> Mapping:
    reply, files = ask(store, request)
    assert isinstance(reply, protocol.Held)
    with files[0] as file:
        mapping = map_segment(store, reply.id, value, "r+", file.fileno())
        pages.commit(file, mapping, pieces, reply.warm)
        write_all(file.fileno(), tail, value.size)
    return mapping


def _room_if_short(store: Store, size: int) -> int | None:
    """The pages are charged to this process's cgroup, which need not be the daemon's."""
    if size < _WORTH_MEASURING or size <= _room():
        return None
    ask(store, protocol.Status(make_room=True))
    return _room()


def _room() -> int:
    return limits.available_memory() * 19 // 20


def add_hold(store: Store, segment: str, hold: holds.Hold) -> str:
    """Link a segment that this process holds."""
    if (directory := store.opened()) is not None:
        try:
            return holds.add(directory, segment, hold)
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno in (*_NO_ROOM, errno.EMLINK):
                raise StoreFullError(f"no room for another link in {store.path!r}: {error.strerror}") from None
            raise
    raise NotFoundError(
        f"this array has left the store {store.label}: the directory was deleted, or it was overflow memory and the "
        "daemon died. It is still valid here, and `share` makes a copy that other processes can reach"
    )


def publish(mapping: Mapping, naming: Naming) -> bool:
    """False if the segment has had another name."""
    name, keep, replace = naming
    if name is None:
        return True
    request = protocol.Publish(mapping.id, name, None if keep == math.inf else keep, replace)
    if not isinstance(ask(mapping.store, request)[0], protocol.Done):
        return False
    anchors.release(mapping.store, name, unless=mapping.id)
    return True
