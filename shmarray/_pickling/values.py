"""From a stored value to its object, and from an object to the stored value that it belongs to."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from shmarray._arrays import Array, places
from shmarray._client import Mapping, attachment
from shmarray._errors import FormatError
from shmarray._gpu import interface as gpu
from shmarray._interop.adapters import ADAPTERS
from shmarray._os import process
from shmarray._pickling import packing
from shmarray._store.descriptor import ARRAY, ArrayEntry, Descriptor

attacher = attachment.Attacher(gpu.backing_of)


class BareTables(process.State):
    is_inherited = True

    def __init__(self) -> None:
        # By its id, each table that holds its value itself. The reference's callback, all in C, removes the entry.
        self.held: dict[int, tuple[weakref.ref[Any], Mapping]] = {}


def pickle_of(value: Mapping) -> bytes | None:
    if value.descriptor.pickle is None:
        return None
    return value.read(*value.descriptor.pickle)


def is_one_array(stored: Descriptor) -> bool:
    """Whether it is a NumPy array that lies in its own segment."""
    is_array = stored.type == ARRAY and stored.pickle is None and stored.gpu is None
    return is_array and len(stored.arrays) == 1 and stored.arrays[0].segment is None


def rebuild(value: Mapping) -> Any:
    """The object that a mapped value stands for."""
    stored, leaves = value.descriptor, []
    if is_one_array(stored):
        return places.array_at(value, value, stored.arrays[0])
    parts: dict[int | None, Mapping] = {None: value}
    for index, part in enumerate(stored.refers):
        parts[index] = attacher.by_id(value.store, part, value.mode, through_hold=True)
    for entry in value.entries():
        if entry.segment not in parts:
            raise FormatError("a stored array lies in a segment that its value does not refer to")
        # No array is a view of another, because SciPy copies one whose base is much larger than itself.
        leaves.append(places.array_at(value, parts[entry.segment], entry))
    obj = packing.unpack(stored.type, leaves, stored.pickle and pickle_of(value))
    if stored.pickle is not None:
        hold_if_bare(obj, value, leaves)
    return obj


def hold_if_bare(obj: Any, value: Mapping, leaves: list[Array]) -> None:
    """Make a table hold its value, unless one of the arrays that it was just built from does. It empties `leaves`."""
    if not ADAPTERS[type(obj)].is_tabular:
        return
    # The libraries drop, or make again, the buffers that have no rows or only nulls.
    used = [weakref.ref(leaf) for leaf in leaves if leaf.size]
    leaves.clear()
    if not len(obj) or all(reference() is None for reference in used):
        held = process.current[BareTables].held
        held[id(obj)] = weakref.ref(obj, functools.partial(held.pop, id(obj))), value


def held_by(obj: object) -> Mapping | None:
    """The value that this table holds itself."""
    return process.current[BareTables].held.get(id(obj), (None, None))[1]


def arrays_in(obj: object) -> list[Array]:
    """An object that cannot be pickled counts as having no arrays."""
    try:
        return packing.pack(obj).leaves
    except Exception:
        return []


def value_of(obj: object) -> Mapping:
    """The stored value that `obj` belongs to."""
    if (held := held_by(obj)) is not None:
        return held
    located = [place for place in map(places.locate, arrays_in(obj)) if place is not None]
    found = {place.value.id: place.value for place in located}
    if not found:
        raise ValueError(f"this {type(obj).__name__} is not in the store")
    for value in found.values():
        if len(found) == 1 or {place.memory.id for place in located} <= {value.id, *value.descriptor.refers}:
            return value
    raise ValueError(f"this {type(obj).__name__} has arrays of {len(found)} stored values; pass one of its arrays")


def is_stored_as(value: Mapping, packed: packing.Packed, found: Sequence[places.Place | None]) -> bool:
    """Whether rebuilding `value` would give just this object, whose leaves lie at `found`."""
    stored = value.descriptor
    if packed.pickle is None or packed.pickle != pickle_of(value) or len(found) != len(value.entries()):
        return False
    for leaf, place, entry in zip(packed.leaves, found, stored.arrays, strict=True):
        memory = value.id if entry.segment is None else stored.refers[entry.segment]
        if place is None or (place.memory.id, place.memory.mode) != (memory, value.mode):
            return False
        if place.entry(leaf) != ArrayEntry(entry.dtype, entry.shape, entry.strides, entry.offset):
            return False
    return True
