"""Between Python objects and stored values."""

import os
import time

from shmarray._arrays import places
from shmarray._arrays.layout import Array
from shmarray._client import attachment, creation
from shmarray._client.mapping import Mapping
from shmarray._errors import FormatError
from shmarray._objects.arguments import Naming
from shmarray._store.descriptor import ArrayEntry, Descriptor

ARRAY = "numpy.ndarray"


def describe_array(entry: ArrayEntry, size: int, nbytes: int, version: str | None = None) -> Descriptor:
    return Descriptor(ARRAY, size, nbytes, [entry], time.time(), os.getpid(), version=version)


def publish(value: Mapping, naming: Naming) -> bool:
    return naming.name is None or creation.publish(value, naming.name, naming.keep)


def rebuild(value: Mapping) -> Array:
    """The object that a mapped value stands for."""
    descriptor = value.descriptor
    if descriptor.type != ARRAY or len(descriptor.arrays) != 1:
        raise FormatError(f"this release cannot read a stored {descriptor.type!r}; upgrade shmarray")
    entry, memory = descriptor.arrays[0], value
    if entry.segment is not None:
        memory = attachment.by_id(value.store, descriptor.refers[entry.segment], value.mode, through_hold=True)
    return places.array_at(value, memory, entry)
