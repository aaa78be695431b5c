"""The segment of a container that every holder changes through the core: a stream, a dict, an event and their like."""

from shmarray._arrays import Array, places
from shmarray._arrays.table import Table, describe_bytes
from shmarray._client import Mapping, Store, attachment, locks
from shmarray._store.descriptor import ArrayEntry


def create(store: Store, size: int, feature: str) -> Mapping:
    """It is zeroed."""
    # It replaces a daemon of 0.1, which knows no folders of holds.
    locks.board_of(store)
    descriptor = describe_bytes(size)
    descriptor.adopts, descriptor.needs = True, (feature,)
    return Table().allocate(store, descriptor, zeroed=True).mapping


def header_of(mapping: Mapping) -> Array:
    """The array by which a container's pickle refers to it."""
    return places.array_at(mapping, mapping, ArrayEntry("|u1", (8,), (1,)))


def mapping_of(header: Array, kind: str) -> Mapping:
    """Writable whatever the header's mode is, since even reading changes it."""
    if (place := places.locate(header)) is None or not place.memory.descriptor.adopts:
        raise TypeError(f"this {kind} cannot be copied here; send it, or attach it by name")
    return attachment.on_host.by_id(place.memory.store, place.memory.id, "r+", through_hold=True)


def is_writable(header: Array) -> bool:
    """Whether its user may change the container."""
    return header.flags.writeable and (place := places.locate(header)) is not None and place.memory.mode == "r+"
