"""Between Python objects and stored values."""

import os
import time
from typing import Any

import numpy as np

from shmarray._arrays import places
from shmarray._client import attachment
from shmarray._client.mapping import Mapping
from shmarray._errors import FormatError
from shmarray._store.descriptor import ArrayEntry, Descriptor

ARRAY = "numpy.ndarray"


def describe_array(entry: ArrayEntry, size: int, nbytes: int, version: str | None = None) -> Descriptor:
    return Descriptor(ARRAY, size, nbytes, [entry], time.time(), os.getpid(), version=version)


def rebuild(value: Mapping) -> Any:
    """The object that a mapped value stands for."""
    descriptor = value.descriptor
    if descriptor.type != ARRAY or len(descriptor.arrays) != 1:
        raise FormatError(f"this release cannot read a stored {descriptor.type!r}; upgrade shmarray")
    entry, memory = descriptor.arrays[0], value
    if entry.segment is not None:
        memory = attachment.by_id(value.store, descriptor.refers[entry.segment], value.mode, through_hold=True)
    return places.array_at(value, memory, entry)


def value_of(obj: object) -> Mapping:
    """The stored value that `obj` belongs to."""
    place = places.locate(obj) if isinstance(obj, np.ndarray) else None
    if place is None:
        raise ValueError(f"this {type(obj).__name__} is not in the store")
    return place.value
