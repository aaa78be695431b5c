"""Making a segment, and giving it a name once it is whole."""

import errno
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from shmarray._client import Mapping, Store, aliases, cycles
from shmarray._client.attachment import wait_if_name_was_dropped
from shmarray._client.backings import Backing, Draft
from shmarray._client.backings.shared_memory import SHARED_MEMORY
from shmarray._client.connection import ask
from shmarray._client.pages import Piece
from shmarray._client.store import wait_for_late_frees
from shmarray._errors import ExistsError, NotFoundError, StoreFullError
from shmarray._os.files import NO_ROOM, write_all
from shmarray._store import holds, protocol, trailer
from shmarray._store.descriptor import Descriptor
from shmarray._store.directory import NAMING_BYTE, Directory


class Naming(NamedTuple):
    """How a value is to be published."""

    name: str | None = None
    keep: float = 0.0
    replace: bool = False
    # The value takes the keep of the one that it replaces. `keep` is then what that was when the call began.
    inherits: bool = False


UNNAMED = Naming()


def allocate(
    store: Store,
    descriptor: Descriptor,
    backing: Backing = SHARED_MEMORY,
    naming: Naming = UNNAMED,
    pieces: Sequence[Piece] = (),
    *,
    zeroed: bool = False,
) -> Draft:
    """A new segment with `pieces` copied in. It is refused at once if the name that it is meant for is taken.

    The caller must hold the segments that `descriptor` refers to. Only host memory can be `zeroed`.
    """
    backing.describe(descriptor)
    tail, size = trailer.build(descriptor, naming.name, naming.keep), descriptor.size
    wanted = size + len(tail), None if naming.replace else naming.name, 0 if zeroed else size
    try:
        draft = backing.allocate(store, protocol.Create(*wanted), descriptor, tail, pieces)
    except (ExistsError, StoreFullError) as error:
        if isinstance(error, ExistsError):
            may_work_now = wait_if_name_was_dropped(store, naming.name or "")
        else:
            may_work_now = cycles.collect(store) | wait_for_late_frees()
        if not may_work_now:
            raise
        draft = backing.allocate(store, protocol.Create(*wanted), descriptor, tail, pieces)
    # After the trailer is written, because the daemon reads there which holds to remove with the segment.
    for part in descriptor.refers:
        add_hold(store, part, holds.PartOf(draft.mapping.id))
    return draft


def rewrite_trailer(draft: Draft, naming: Naming) -> None:
    """Store a change to the descriptor, which must not have become longer."""
    descriptor, fd = draft.mapping.descriptor, draft.file.fileno()
    length = os.fstat(fd).st_size - descriptor.size
    write_all(fd, trailer.build(descriptor, naming.name, naming.keep, length), descriptor.size)


def add_hold(store: Store, segment: str, hold: holds.Hold) -> str:
    """Link a segment that this process holds."""
    return link(store, store.opened(), hold.entry(segment))


def link(store: Store, directory: Directory | None, entry: str) -> str:
    if directory is not None:
        try:
            return holds.add(directory, entry)
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno in (*NO_ROOM, errno.EMLINK):
                raise StoreFullError(f"no room for another link in {store.path!r}: {error.strerror}") from None
            raise
    raise left_the_store(store)


def left_the_store(store: Store) -> NotFoundError:
    return NotFoundError(
        f"this array has left the store {store.label}: the directory was deleted, or it was overflow or GPU memory "
        "and the daemon died with its keeper. It is still valid here, and `share` makes a copy that other processes "
        "can reach"
    )


def publish(mapping: Mapping, naming: Naming, *, is_direct: bool = False) -> bool:
    """Give the segment its name. False if it has had another, since a segment has only one in its life.

    `is_direct` is the draft's, if that was allocated with this `naming`. Any other draft needs the request: without
    the answer, the daemon's copy of its file could keep the name for a moment after the last view.
    """
    name, keep, replace, inherits = naming
    if name is None:
        return True
    is_linked = is_direct and _link_if_free(mapping, name)
    # Somebody who has begun to wait since must get the value before we can drop it.
    if not (is_linked and mapping.store.permits(NAMING_BYTE)):
        request = protocol.Publish(mapping.id, name, None if keep == math.inf else keep, replace, is_linked, inherits)
        try:
            reply = ask(mapping.store, request)[0]
        except ExistsError:
            if not wait_if_name_was_dropped(mapping.store, name):
                raise
            reply = ask(mapping.store, request)[0]
        if not isinstance(reply, protocol.Done):
            return False
    aliases.release(mapping.store, name, unless=mapping.id)
    cycles.note(name, mapping)
    return True


def _link_if_free(mapping: Mapping, name: str) -> bool:
    """Without a request. False if the daemon must be asked."""
    store = mapping.store
    store.check_descriptors()
    try:
        return (
            (directory := store.directory) is not None
            and store.permits(NAMING_BYTE)
            # The store may have been deleted and made again.
            and directory.has(f"segments/{mapping.id}")
            and directory.link_name(name, mapping.id)
        )
    except OSError:
        return False
