"""From a table entry to an array over shared memory, and from an array back to where it lies."""

import functools
import os
import warnings
import weakref
from typing import Any, NamedTuple

import numpy as np

from shmarray._arrays import Array, dtypes, layout, memories
from shmarray._client import Mapping, attachment, view_claims
from shmarray._client.backings import user_file
from shmarray._client.mapping import Mappings
from shmarray._core import core
from shmarray._errors import FormatError, NotFoundError, PrivateCopyWarning
from shmarray._os import process
from shmarray._store.descriptor import ArrayEntry


class _Borrowed(np.ndarray):
    """The base of an array whose stored value and bytes are different segments. It holds both."""

    value: Mapping


VIEWS = (np.ndarray, memoryview, memories.Foreign, core.Lease)


class Place(NamedTuple):
    # The stored value that the array belongs to, and the segment that has its bytes. Often the same.
    value: Mapping
    memory: Mapping
    offset: int

    def entry(self, array: Array) -> ArrayEntry:
        self.note_sent()
        return ArrayEntry(dtypes.encode(array.dtype), array.shape, array.strides, self.offset)

    def note_sent(self) -> None:
        """From its place a vector's view can be made again, in any process and at any time."""
        if self.offset and self.memory.descriptor.grows:
            view_claims.note_sent(self.memory)

    @property
    def is_in_carrier(self) -> bool:
        """Whether it is an array of a message or a batch, or a loan. The user has not put those in the store."""
        memory = self.memory
        return self.value is memory and (memory.descriptor.carrier or memory.export_flag is not None)

    @property
    def loan(self) -> Any:
        return None if self.memory.loan is None else self.memory.loan()

    @property
    def is_received(self) -> bool:
        """Such an array counts as private, since a small one is."""
        return self.is_in_carrier and self.loan is None

    def is_container_header(self, array: Array) -> bool:
        """It stays where it is even in a copy, since by then the container has copied itself."""
        stored = self.memory.descriptor
        return stored.adopts or (stored.grows and array.size > 0 and not self.offset)


def _measure(spelling: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[dtypes.DType, int, int]:
    dtype = dtypes.decode(spelling)
    # NumPy would take -1 for the rest of the buffer.
    return dtype, *layout.extent(layout.integers(shape, "its shape"), strides, dtype.itemsize)


_measure_once = functools.lru_cache(maxsize=256)(_measure)


def array_at(value: Mapping, memory: Mapping, entry: ArrayEntry) -> Array:
    try:
        measure: Any = _measure_once if type(entry.dtype) is str else _measure
        dtype, low, high = measure(entry.dtype, entry.shape, entry.strides)
        if entry.offset + low < 0 or entry.offset + high > memory.descriptor.size:
            raise ValueError(f"it lies outside the {memory.descriptor.size} bytes of its segment")
        owner: Any = memory
        if value is not memory:
            owner = _Borrowed(len(memory), np.uint8, owner)
            owner.value = value
            if memory.descriptor.bytes_only and (memory.value is None or memory.value() is None):
                memory.value = weakref.ref(value)
        if (device := memory.device) is None:
            array: Array = np.ndarray(entry.shape, dtype, owner, entry.offset, entry.strides)
        else:
            span = memories.bytes_at(memory.address, memory.descriptor.size, owner, device)
            array = memories.array_over(span, entry.shape, dtype, entry.offset, entry.strides)
    except FormatError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        raise FormatError(f"a stored array's layout is damaged: {error}") from None
    if memory.mode == "r" or entry.readonly:
        array.flags.writeable = False
    return array


def locate(array: Array) -> Place | None:
    """Where the array lies, if it is in a segment."""
    owner: object = array.base
    if owner is None:
        return None
    if type(owner) is Mapping:
        return Place(owner, owner, layout.address_of(array) - owner.address if array.size else 0)
    value = None
    while isinstance(owner, VIEWS):
        if type(owner) is _Borrowed:
            value = owner.value
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if owner is None or type(owner) in (bytes, bytearray, core.ReadOnly):
        return None
    address = layout.address_of(array)
    # A tensor, an Arrow buffer or a DLPack capsule hides its owner, so the address has to tell.
    if isinstance(owner, Mapping):
        memory = owner
    elif (found := process.current[Mappings].containing(address)) is not None:
        memory, value = found, found.value() if found.value else None
    else:
        return None
    return Place(memory if value is None else value, memory, address - memory.address if array.size else 0)


def has_file(place: Place, *, for_sending: bool = False) -> bool:
    """False, with a warning, if it lies in a mapped file that another process might not get."""
    if (file := place.memory.descriptor.file) is None:
        return True
    if user_file.keep_open(place.memory) if for_sending else user_file.is_at(file.path, file):
        return True
    message = f"{os.fsdecode(file.path)!r} has been deleted, replaced or changed, so its arrays are now copied"
    warnings.warn(message, PrivateCopyWarning, stacklevel=1)
    return False


def locate_unmodified(array: Array, *, may_send: bool = True) -> Place | None:
    """As `locate`, but None if this process has written to its private view of these bytes."""
    place = locate(array)
    if place is not None and place.memory.mode != "r+":
        low, high = layout.extent(array.shape, array.strides, array.itemsize)
        if place.memory.was_modified(place.memory.address + place.offset + low, high - low):
            return None
    if place is not None and may_send:
        place.note_sent()
    return place


def may_overlap(one: Array, other: Array) -> bool:
    """Whether two arrays may share bytes, even through two mappings of one segment, which NumPy cannot see."""
    if np.may_share_memory(one, other):
        return True
    first, second = locate(one), locate(other)
    if first is None or second is None:
        return False
    return first.memory is not second.memory and first.memory.id == second.memory.id


def for_tensor(array: Array, own: dict[str, Mapping]) -> Array:
    """torch ignores the read-only flag. So a read-only array moves to a mapping in which no other result lies.

    `own` has those mappings by id, so that the tensors of one object share them.
    """
    if array.flags.writeable or (place := locate(array)) is None or (memory := place.memory).origin is not None:
        return array
    if memory.mode == "c" or memory.device is not None:
        return array
    if memory.id not in own:
        memory.note_export()
        try:
            own[memory.id] = attachment.read_only_beside(memory)
        except NotFoundError:  # Its file has gone, or it has left the store.
            return array
    return array_at(own[memory.id] if place.value is memory else place.value, own[memory.id], place.entry(array))


def privately_writable(array: Array) -> Array | None:
    """A writable alias of read-only shared bytes, through which writes stay in this process."""
    place = locate(array)
    if place is None:
        return None
    if (memory := place.memory).origin is not None:
        # Over the array itself, so that it keeps a slot's lease.
        return memories.bytes_at(layout.address_of(array), array.size, array)
    memory.note_export()
    if memory.mode == "r+":
        memory = attachment.on_host.by_id(memory.store, memory.id, "r", through_hold=False)
    alias = array_at(memory if place.value is place.memory else place.value, memory, place.entry(array))
    alias.flags.writeable = True
    return alias
