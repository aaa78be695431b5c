"""Giving a new segment its holds, and its name once it is whole."""

import errno
import math
import os
from typing import NamedTuple

from shmarray._client import Mapping, Store, aliases, cycles
from shmarray._client.attachment import wait_if_name_was_dropped
from shmarray._client.backings import Draft
from shmarray._client.connection import ask
from shmarray._errors import ExistsError, NotFoundError, StoreFullError
from shmarray._os.files import NO_ROOM, write_all
from shmarray._store import holds, protocol, trailer
from shmarray._store.directory import name_path


class Naming(NamedTuple):
    """How a value is to be published."""

    name: str | None = None
    keep: float = 0.0
    replace: bool = False
    # The value takes the keep of the one that it replaces. `keep` is then what that was when the call began.
    inherits: bool = False


UNNAMED = Naming()


def rewrite_trailer(draft: Draft, naming: Naming) -> None:
    """Store a change to the descriptor, which must not have become longer."""
    descriptor, fd = draft.mapping.descriptor, draft.file.fileno()
    length = os.fstat(fd).st_size - descriptor.size
    write_all(fd, trailer.build(descriptor, naming.name, naming.keep, length), descriptor.size)


def add_hold(store: Store, segment: str, hold: holds.Hold) -> str:
    """Link a segment that this process holds."""
    return _link(store, hold.entry(segment))


def adopt(owner: Mapping, part: Mapping, kind: str | None = None) -> str:
    """Have a segment that `adopts` hold another."""
    return _link(owner.store, f"{holds.Folder(kind or folder_for(part)).entry(owner.id)}/{part.id}")


def folder_for(part: Mapping) -> str:
    return holds.BRANCHES if part.descriptor.refers or part.descriptor.adopts else holds.LEAVES


def _link(store: Store, entry: str) -> str:
    if (directory := store.opened()) is None:
        raise left_the_store(store)
    try:
        return holds.add(directory, entry)
    except OSError as error:
        raise explain_link(store, error) from None


def explain_link(store: Store, error: OSError) -> Exception:
    if error.errno in (*NO_ROOM, errno.EMLINK):
        return StoreFullError(f"no room for another link in {store.path!r}: {error.strerror}")
    return left_the_store(store) if error.errno == errno.ENOENT else error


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
    is_linked = is_awaited = False
    if is_direct and (access := mapping.store.access) and (board := mapping.store.usable_board()):
        is_linked, is_awaited = access.link_name(name_path(name), mapping.id, board)
    # Somebody who has begun to wait since must get the value before we can drop it.
    if is_awaited or not is_linked:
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
