"""From a stored value to its object, and from an object to the stored value that it belongs to."""

import os
import time
from collections.abc import Sequence
from typing import Any

from shmarray._arrays import places
from shmarray._arrays.layout import Array
from shmarray._client import attachment, gpus
from shmarray._client.mapping import Mapping
from shmarray._errors import FormatError
from shmarray._objects import packing
from shmarray._store.descriptor import CUDA, ArrayEntry, Descriptor


def describe(
    type_name: str, entries: list[ArrayEntry], size: int, nbytes: int, device: int | None = None
) -> Descriptor:
    descriptor = Descriptor(type_name, size, nbytes, entries, time.time(), os.getpid())
    if device is not None:
        descriptor.gpu, descriptor.needs = gpus.describe(device), (CUDA,)
    return descriptor


def describe_bytes(size: int, device: int | None = None) -> Descriptor:
    """For a segment that only others give a meaning."""
    return describe(packing.ARRAY, [ArrayEntry("|u1", (size,), (1,))], size, size, device)


def leaves_of(value: Mapping, parts: Sequence[Mapping]) -> list[Array]:
    """Each is its own root: SciPy copies an array whose base is much larger than itself."""
    try:
        return [
            places.array_at(value, value if entry.segment is None else parts[entry.segment], entry)
            for entry in value.descriptor.arrays
        ]
    except IndexError:
        raise FormatError("a stored array lies in a segment that its value does not refer to") from None


def pickle_of(value: Mapping) -> bytes | None:
    if value.descriptor.pickle is None:
        return None
    offset, size = value.descriptor.pickle
    return value[value.start + offset : value.start + offset + size]


def rebuild(value: Mapping) -> Any:
    """The object that a mapped value stands for."""
    stored = value.descriptor
    if stored.type == packing.ARRAY and not (stored.refers or stored.pickle or stored.gpu) and len(stored.arrays) == 1:
        return places.array_at(value, value, stored.arrays[0])
    parts = [attachment.by_id(value.store, part, value.mode, through_hold=True) for part in value.descriptor.refers]
    return packing.unpack(value.descriptor.type, leaves_of(value, parts), pickle_of(value))


def arrays_in(obj: object) -> list[Array]:
    """None, for an object that cannot be pickled."""
    try:
        return packing.pack(obj).leaves
    except Exception:
        return []


def value_of(obj: object) -> Mapping:
    """The stored value that `obj` belongs to."""
    found = {place.value.id: place.value for place in map(places.locate, arrays_in(obj)) if place is not None}
    if not found:
        raise ValueError(f"this {type(obj).__name__} is not in the store")
    for value in found.values():
        if found.keys() <= {value.id, *value.descriptor.refers}:
            return value
    raise ValueError(f"this {type(obj).__name__} has arrays of {len(found)} stored values; pass one of its arrays")


def is_stored_as(value: Mapping, packed: packing.Packed, found: Sequence[places.Place | None]) -> bool:
    """Whether rebuilding `value` would give just this object, whose leaves lie at `found`."""
    stored = value.descriptor
    if packed.pickle is None or packed.pickle != pickle_of(value) or len(found) != len(stored.arrays):
        return False
    for leaf, place, entry in zip(packed.leaves, found, stored.arrays, strict=True):
        memory = value.id if entry.segment is None else stored.refers[entry.segment]
        if place is None or (place.memory.id, place.memory.mode) != (memory, value.mode):
            return False
        if place.entry(leaf) != ArrayEntry(entry.dtype, entry.shape, entry.strides, entry.offset):
            return False
    return True
