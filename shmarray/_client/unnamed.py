"""The memory that no name accounts for."""

import collections
import os
from collections.abc import Mapping
from typing import NamedTuple

from shmarray._client import Store, catalog
from shmarray._errors import FormatError
from shmarray._os import procfs
from shmarray._store import holds, trailer
from shmarray._store.directory import SEGMENTS


class Share(NamedTuple):
    nbytes: int
    # If true, only a reference that has yet to be received keeps it, and `pids` has its sender.
    in_transit: bool
    pids: tuple[int, ...]
    # Its own, or that of a value which it is a part of.
    former_name: str | None


def survey(store: Store, known: Mapping[str | None, str]) -> list[Share]:
    """One for each live segment that has no name and is no part of a named value.

    `known` has the ids of the names that the caller has just looked up.
    """
    directory = catalog.tidied(store)
    if directory is None:
        return []
    segments = set(directory.entries(SEGMENTS))
    if segments.issubset(known.values()):
        return []
    accounted = {known.get(name) or directory.resolve(name) or "" for name in directory.names()}
    links = [link[1:] for link in holds.listed(directory)]
    parts = [(part, hold.whole) for part, hold in links if isinstance(hold, holds.PartOf)]
    parts_of = collections.defaultdict(list)
    for part, whole in parts:
        parts_of[whole].append(part)
    pending = list(accounted & parts_of.keys())
    while pending:
        accounted.update(found_parts := parts_of.pop(pending.pop(), []))
        pending += found_parts
    senders = {
        segment: hold.senders[0][0] for segment, hold in links if isinstance(hold, holds.Ticket) and hold.senders
    }
    senders |= {part: senders[whole] for part, whole in parts if whole in senders}
    found, former = {}, {}
    for segment in segments - accounted:
        if (file := catalog.open_live(store, directory, segment)) is not None:
            with file:
                found[segment] = _size(file.fileno()), procfs.file_identity(file.fileno())
                footer = trailer.read_footer(file.fileno(), os.fstat(file.fileno()).st_size)
            if footer and footer.name:
                former[segment] = footer.name
    pending = list(former)
    while pending:
        for part in parts_of.pop(whole := pending.pop(), []):
            former.setdefault(part, former[whole])
            pending.append(part)
    holders = procfs.mappers(identity for _, identity in found.values())
    return [
        Share(size, True, (senders[segment],), former.get(segment))
        if segment in senders and not holders[identity]
        else Share(size, False, tuple(holders[identity]), former.get(segment))
        for segment, (size, identity) in found.items()
    ]


def _size(fd: int) -> int:
    size = os.fstat(fd).st_size
    try:
        footer, descriptor = trailer.read(fd, size)
    except FormatError:  # It is still being filled.
        return size
    return trailer.charge(fd) if footer.grows else descriptor.size
