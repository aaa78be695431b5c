"""The one way to make a value: plan, allocate, fill, publish.

The plan is a `Table`. `sharing` makes one from an object, and the constructors from a shape.
"""

import os
import time
import warnings
import weakref
from typing import Any

import numpy as np

from shmarray._arrays import Array, layout, places
from shmarray._arrays.table import Table, describe_bytes
from shmarray._client import Mapping, Store, aliases, creation, mapping as mappings
from shmarray._client.backings import shared_memory
from shmarray._client.creation import Naming
from shmarray._core import core
from shmarray._errors import NotFoundError, PrivateCopyWarning
from shmarray._gpu import interface as gpu
from shmarray._pickling import packing, values
from shmarray._store import sizes, trailer
from shmarray._store.descriptor import ARRAY, Descriptor

_ATTEMPTS = 3
# Private bytes worth a warning, beyond an allowance for each array's key and place in the pickle.
_LARGE_PRIVATE = 1 << 20
_PRIVATE_FOR_EACH_ARRAY = 256


def make(
    store: Store, table: Table, descriptor: Descriptor, naming: Naming, *, zeroed: bool = False, depth: int = 1
) -> tuple[Mapping, Any]:
    """The stored value, and the object over it. `depth` counts our functions between the user's code and this one."""
    attempts_left = _ATTEMPTS
    while True:
        draft = table.allocate(store, descriptor, naming, zeroed=zeroed)
        value, file, is_direct = draft
        with file:
            if descriptor.pickle is None:
                obj = packing.unpack(descriptor.type, _fill(value, table), None)
            else:
                obj = _unpickle_and_measure(value, _fill(value, table), naming, depth + 3)
                creation.rewrite_trailer(draft, naming)
        if naming.name is None:
            return value, obj
        try:
            creation.publish(value, naming, is_direct=is_direct)
        except NotFoundError:
            # The segment was overflow or GPU memory, and the daemon and its keeper died meanwhile.
            del value, draft, obj
            if not (attempts_left := attempts_left - 1):
                raise
            continue
        if table.parts:
            aliases.add(naming.name, value, [part for _, part in table.parts.values()])
        return value, obj


def copy_of(store: Store, array: Array, naming: Naming) -> tuple[Mapping, Array] | None:
    """For a small private array of numbers in C order, whose plan would take longer than all the rest. Or None."""
    if (entry := layout.entry_if_plain(array)) is None or places.locate(array) is not None:
        return None
    size = array.nbytes
    descriptor = Descriptor(ARRAY, size, size, [entry], time.time(), os.getpid())
    tail = trailer.build(descriptor, naming.name, naming.keep)
    if (made := shared_memory.make_here(store, size, tail, [(0, core.address_of(array), size, array)])) is None:
        return None
    with made[1] as file:
        value: Any = mappings.map_segment(store, made[0], descriptor, "r+", file.fileno())
    if naming.name is not None:
        creation.publish(value, naming, is_direct=True)
    return value, np.ndarray(entry.shape, array.dtype, value)


def store_bytes(store: Store, table: Table, *, carrier: bool = False) -> list[Array]:
    """The table's arrays, in a new segment that is no value itself. A value or a message must refer to it."""
    descriptor = describe_bytes(table.size)
    descriptor.bytes_only, descriptor.carrier = True, carrier
    return store_arrays(store, table, descriptor)


def store_arrays(store: Store, table: Table, descriptor: Descriptor) -> list[Array]:
    """The table's arrays, in a new segment with no name, for a caller that writes straight into the store."""
    return _fill(table.allocate(store, descriptor).mapping, table)


def _fill(value: Mapping, table: Table) -> list[Array]:
    """Make the table's arrays over a new segment, and copy in what `allocate` did not."""
    leaves = []
    for index, entry in enumerate(table.entries):
        memory, writeable = table.references.get(index) or (value, True)
        leaves.append(leaf := places.array_at(value, memory, entry))
        if not writeable:
            leaf.flags.writeable = False
    if table.copies:
        gpu.fill([(leaves[index], source) for index, source in table.copies.items()])
    return leaves


def _unpickle_and_measure(value: Mapping, leaves: list[Array], naming: Naming, stacklevel: int) -> Any:
    """Rebuild the object. An array that nothing then refers to was copied by its class, so it counts as private."""
    descriptor, pickled, count = value.descriptor, values.pickle_of(value) or b"", len(leaves)
    obj = packing.unpack(descriptor.type, leaves, pickled)
    writable = [(weakref.ref(leaf), leaf.nbytes) for leaf in leaves if leaf.flags.writeable]
    values.hold_if_bare(obj, value, leaves)
    leaves.clear()
    copied = [nbytes for reference, nbytes in writable if reference() is None]
    if len(copied) == count and not naming.keep and values.held_by(obj) is None:
        raise nothing_to_hold(descriptor.type, "copies its arrays when it is unpickled")
    descriptor.private_nbytes = private = len(pickled) + sum(copied)
    if private > _LARGE_PRIVATE + _PRIVATE_FOR_EACH_ARRAY * count:
        cause = "Python objects such as strings, lists and object columns. Put those in arrays or a SharedList"
        if 2 * sum(copied) > private:
            cause = "arrays that its classes copy when unpickled"
        message = f"each process gets its own copy of {sizes.show(private)} of this {type(obj).__name__}: {cause}"
        warnings.warn(message, PrivateCopyWarning, stacklevel=stacklevel)
    return obj


def nothing_to_hold(type_name: str, reason: str) -> ValueError:
    return ValueError(
        f"this {type_name.rpartition('.')[2]} {reason}, so no view would hold it and it would vanish at once. "
        "Give it a name and a `keep`"
    )
