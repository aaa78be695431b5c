"""Making a segment, and giving it a name once it is whole."""

import errno
import math
from collections.abc import Sequence

from shmarray._client import pages
from shmarray._client.connection import ask
from shmarray._client.mapping import Mapping, map_segment
from shmarray._client.store import Store
from shmarray._errors import NotFoundError, StoreFullError
from shmarray._os.files import write_all
from shmarray._store import holds, protocol, sizes, trailer
from shmarray._store.descriptor import Descriptor

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG)


def create(
    store: Store, value: Descriptor, pieces: Sequence[pages.Piece], claim: str | None, *, zeroed: bool = False
) -> Mapping:
    """A new segment, held and committed. Refused at once if the name `claim` is live.

    The caller must hold the segments in `value.refers`.
    """
    tail = trailer.build(value)
    reply, files = ask(store, protocol.Create(value.size + len(tail), claim, 0 if zeroed else value.size))
    assert isinstance(reply, protocol.Held)
    with files[0] as file:
        mapping = map_segment(store, reply.id, value, "r+", file.fileno())
        try:
            pages.commit(file, mapping, pieces, reply.warm)
            write_all(file.fileno(), tail, value.size)
        except OSError as error:
            del mapping
            if error.errno in _NO_ROOM:
                raise StoreFullError(
                    f"no room for {sizes.show(value.size)} in {store.path!r}: {error.strerror}"
                ) from None
            raise
    # After the trailer, which is how the daemon finds these holds again.
    for part in value.refers:
        add_hold(store, part, holds.PartOf(reply.id))
    return mapping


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
        f"this array has left the store {store.label}, whose directory was deleted. It is still valid "
        "here, but no other process can reach it; `share(a, copy=True)` makes one that they can"
    )


def publish(mapping: Mapping, name: str, keep: float) -> bool:
    """False if the segment has had another name."""
    request = protocol.Publish(mapping.id, name, None if keep == math.inf else keep)
    return isinstance(ask(mapping.store, request)[0], protocol.Done)
