"""A stored value as bytes, and its copy in another store."""

import os
import time
from collections.abc import Iterable, Iterator

import msgspec

from shmarray._arrays import Array, memories
from shmarray._arrays.table import Table
from shmarray._client import Mapping, Store
from shmarray._gpu import interface as gpu
from shmarray._pickling import values
from shmarray._store.descriptor import FILE, LIVE, Descriptor

_CHUNK = 32 << 20


def require_copyable(memories: Iterable[Mapping]) -> None:
    for stored in (memory.descriptor for memory in memories):
        if stored.grows:
            raise TypeError("a Vector cannot be copied to other hosts, where it would grow apart; copy its array")
        if set(LIVE) & set(stored.needs):
            raise TypeError("a stream, a Dict, a ReplayBuffer, an Event or their like cannot be copied to other hosts")


def segments_of(value: Mapping) -> list[Mapping]:
    """The segments that it refers to, and then its own. Mode "r" would show this process's private writes."""
    parts = [values.attacher.by_id(value.store, part, "r+", through_hold=True) for part in value.descriptor.refers]
    require_copyable(parts)
    return [*parts, value]


def allocate(store: Store, originals: list[Descriptor], made: list[Mapping]) -> None:
    """Add to `made` segments like those, with no name yet. What was on a GPU goes to this process's current one.

    What was in a mapped file goes to memory, since this host may lack the file, or have another at that path.
    """
    for original in originals:
        descriptor = msgspec.structs.replace(original, created=time.time(), creator=os.getpid(), refers=(), gpus=())
        descriptor.file, descriptor.files = None, ()
        descriptor.needs = tuple(need for need in original.needs if need != FILE)
        backing = gpu.backing(None if original.gpu is None else gpu.resolve("cuda"))
        if original is originals[-1]:
            descriptor.refers = tuple(part.id for part in made)
            descriptor.gpus = tuple(part.descriptor.gpu for part in made if part.descriptor.gpu)
        made.append(Table(backing).allocate(store, descriptor, zeroed=original.adopts).mapping)


def chunks(segments: list[Mapping]) -> Iterator[Array]:
    for segment in segments:
        # A sparse.Matrix's index names segments of its own store, and is left empty.
        size = 0 if segment.descriptor.adopts else segment.descriptor.size
        data = memories.bytes_at(segment.address, size, segment, segment.device)
        yield from (data[start : start + _CHUNK] for start in range(0, size, _CHUNK))
