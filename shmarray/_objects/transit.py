"""Pickling shared arrays by reference. Each message has one ticket for each stored value that it mentions."""

import functools
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from shmarray._arrays import cupy_arrays, dtypes, places
from shmarray._arrays.layout import Array
from shmarray._client import attachment, tickets
from shmarray._client import store as stores
from shmarray._client.mapping import Mapping, Mode
from shmarray._errors import DaemonError, NotFoundError, PrivateCopyWarning
from shmarray._objects import kinds, packing
from shmarray._objects.kinds import KINDS, Kind
from shmarray._store.descriptor import ArrayEntry
from shmarray._store.directory import ForeignStoreError

_MESSAGE = "_shmarray_message"
_OUR_ARRAYS = (Kind.ARRAY, Kind.ON_GPU)

_warned_about: set[stores.Store] = set()


class _Segments:
    """Pickles as an array's two mappings. The pickler's memo then lets all arrays in them share one attach."""

    def __init__(self, value: Mapping, memory: Mapping, ticket: str | None) -> None:
        self.value, self.memory, self.ticket = value, memory, ticket

    def __reduce__(self) -> Any:
        return _attach, (self.memory.store.raw_path, self.value.id, self.memory.id, self.memory.mode, self.ticket)


class Message:
    """What one pickle refers to."""

    def __init__(self, *, with_tickets: bool) -> None:
        self._with_tickets = with_tickets
        self.segments: dict[tuple[int, int], _Segments] = {}

    def reduce(self, obj: Any, kind: Kind) -> Any:
        """NotImplemented for whatever has no shared bytes, which so pickles as it always did."""
        if kind in _OUR_ARRAYS:
            return self._reduce_array(obj)
        if kind is Kind.CUPY:
            array = cupy_arrays.from_user(obj)
            return NotImplemented if places.locate(array) is None else (cupy_arrays.for_user, (array,))
        if kind in (Kind.STORAGE, Kind.TYPED_STORAGE):
            return _reduce_storage(obj, kind)
        if kind is Kind.ARROW_BUFFER:
            if obj.is_cpu and places.locate(array := np.frombuffer(obj, np.uint8)) is not None:
                return sys.modules["pyarrow"].py_buffer, (array,)
        elif kind is Kind.CONTAINER:
            leaves = map(places.locate, packing.pack(obj).leaves) if stores.any_is_foreign() else ()
            if all(place is None or self._can_reach(place.value.store) for place in leaves):
                return kinds.take_apart(obj, kind, lambda _: True)
        elif _has_shared_bytes(obj, kind):
            return kinds.take_apart(obj, kind, lambda _: True)
        return NotImplemented

    def withdraw(self) -> None:
        for segments in self.segments.values():
            if segments.ticket is not None:
                tickets.redeem(segments.value.store, segments.ticket)

    def _can_reach(self, store: stores.Store) -> bool:
        """False, with one warning, if this process has become another user and so cannot make a ticket."""
        if not (self._with_tickets and store.is_foreign()):
            return True
        if store not in _warned_about:
            _warned_about.add(store)
            warnings.warn(
                f"this process now runs as uid {os.geteuid()}, and the store {store.path!r} is another user's. "
                "Its arrays are sent as copies. To send them by reference, share them after changing user",
                PrivateCopyWarning,
                stacklevel=1,
            )
        return False

    def _reduce_array(self, array: Array) -> Any:
        place = places.locate_unmodified(array)
        if place is None:
            return NotImplemented
        key = id(place.value), id(place.memory)
        if key not in self.segments:
            if not self._can_reach(place.value.store):
                return NotImplemented
            place.memory.note_export()
            ticket = tickets.issue(place.value) if self._with_tickets else None
            self.segments[key] = _Segments(place.value, place.memory, ticket)
        spelling = dtypes.encode(array.dtype)
        return _array, (self.segments[key], spelling, array.shape, array.strides, place.offset, array.flags.writeable)


def _has_shared_bytes(obj: Any, kind: Kind) -> bool:
    if kind in (Kind.ARRAY_SUBCLASS, Kind.MASKED):
        return places.locate(obj) is not None
    if kind is Kind.ARROW_COLUMN:
        buffers = (buffer for chunk in obj.__arrow_array__().chunks for buffer in chunk.buffers() if buffer)
        return any(places.locate(np.frombuffer(buffer, np.uint8)) for buffer in buffers)
    if kind is Kind.TENSOR and kinds.is_torchs_own(obj) and (obj.is_leaf or not obj.requires_grad):
        from shmarray._objects import tensors

        return any(map(tensors.is_ours, tensors.storages_of(obj)))
    return False


def _reduce_storage(obj: Any, kind: Kind) -> Any:
    from shmarray._objects import tensors

    storage, dtype = (obj, None) if kind is Kind.STORAGE else tensors.untyped_parts(obj)
    # Even when it must go by value: torch's own reducer would move the storage out of our memory.
    if not tensors.is_ours(storage):
        return NotImplemented
    return (
        (tensors.storage_of, (tensors.bytes_of(storage),))
        if dtype is None
        else (tensors.typed_storage, (storage, dtype))
    )


@functools.lru_cache(maxsize=16)
def _store_at(path: bytes) -> stores.Store:
    return stores.at(os.fsdecode(path))


def attach_value(path: bytes, value: str, mode: Mode, ticket: str | None) -> Mapping:
    store = _store_at(path)
    try:
        return attachment.by_id(store, value, mode, through_hold=ticket is not None)
    except NotFoundError:
        why = "A Ref holds nothing: keep a view alive until it is used, or pass `keep` to `ref`"
        if ticket is not None:
            why = "Its sender and the sender's parent exited before it was received, or it was received already"
        raise NotFoundError(f"the referenced array has left the store {store.label}. {why}") from None
    except ForeignStoreError:
        raise DaemonError(
            f"the referenced array is in the store {store.path!r}, and this process runs as another user, "
            f"uid {os.geteuid()}. Send it a copy, or share the array before the fork so that it is inherited"
        ) from None
    finally:
        if ticket is not None and not store.is_foreign():
            tickets.redeem(store, ticket)


# References name these two, and may be read by a later release: keep their names and arguments.


def _attach(path: bytes, value: str, memory: str, mode: Mode, ticket: str | None) -> tuple[Mapping, Mapping]:
    held = attach_value(path, value, mode, ticket)
    return held, held if memory == value else attachment.by_id(held.store, memory, mode, through_hold=True)


def _array(
    segments: tuple[Mapping, Mapping],
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    writeable: bool,
) -> Array:
    array = places.array_at(*segments, ArrayEntry(dtype, shape, strides, offset))
    if not writeable:
        array.flags.writeable = False
    return array


def teach(pickler_class: Any) -> None:
    """Make a pickler send shared arrays by reference.

    Through `reducer_override`: it sees subclasses, may decline, and outranks the reducers that torch registers.
    """
    if not isinstance(pickler_class, type) or not issubclass(pickler_class, pickle.Pickler):
        return
    if _MESSAGE in vars(pickler_class):
        return
    earlier: Callable[[Any, Any], Any] | None = getattr(pickler_class, "reducer_override", None)
    plain_dump = pickler_class.dump
    other, array, ndarray = Kind.OTHER, Kind.ARRAY, np.ndarray

    def reducer_override(pickler: Any, obj: Any) -> Any:
        kind = KINDS[type(obj)]
        # Private arrays, and views of them, are let through in the fewest steps.
        if kind is not other and (
            kind is not array
            or ((base := obj.base) is not None and (type(base) is not ndarray or base.base is not None))
        ):
            if pickler._shmarray_message is None:
                pickler._shmarray_message = Message(with_tickets=True)
            if (reduced := pickler._shmarray_message.reduce(obj, kind)) is not NotImplemented:
                return reduced
        return NotImplemented if earlier is None else earlier(pickler, obj)

    def dump(pickler: Any, obj: Any) -> None:
        try:
            plain_dump(pickler, obj)
        except BaseException:
            # The message will never be sent, so nothing is in transit.
            if pickler._shmarray_message is not None:
                pickler._shmarray_message.withdraw()
            raise
        finally:
            pickler._shmarray_message = None

    for name, member in {_MESSAGE: None, "dump": dump, "reducer_override": reducer_override}.items():
        setattr(pickler_class, name, member)
