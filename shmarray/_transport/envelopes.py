"""From an object to the body of a stream's record, and back.

A small object with no arrays is just its pickle. Any other is an `_Envelope`, which says where each array lies:

- A small array is in the envelope.
- Large arrays are copied into one slot, the message's own. A loan is that slot already.
- An array that is in the store stays there, and the record has a hold on it.
- If that array is in another slot, as a received one is, it is *borrowed*. Its slot is marked as lent until the
  message's own slot comes back. So a pipeline passes a frame on with no copy, and the slot is still reused.
"""

import os
import pickle
import warnings
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shmarray._arrays import Array, OnGpu, dtypes, layout, memories, places
from shmarray._arrays.table import Table
from shmarray._client import Mapping, Mode, attachment, catalog
from shmarray._errors import PrivateCopyWarning
from shmarray._gpu import interface as gpu
from shmarray._interop.multiprocessing import REDUCERS
from shmarray._pickling import culprits, making, packing
from shmarray._pickling.adapters import Options
from shmarray._store import holds
from shmarray._store.descriptor import ArrayEntry
from shmarray._transport import slots, stream_slots
from shmarray._transport.ring import Ring
from shmarray._transport.slots import EXPORTED, SMALLEST, Lease, Slot
from shmarray._transport.stream_slots import Mapped, Pool

_MOST_IN_ENVELOPE = 2 * SMALLEST
_OWN_SLOT = -1
# Each hop keeps a small slot until the array is dropped, so one that goes round for ever is exported instead.
_MOST_HOPS = 8
_PICKLE_BEGINS = pickle.PROTO[0]


class _Source(NamedTuple):
    value: str
    memory: str
    mode: Mode
    is_slot: bool


class _Leaf(msgspec.Struct, array_like=True, gc=False):
    # Its bytes, or an index into the sources, or `_OWN_SLOT`.
    where: bytearray | int
    dtype: dtypes.Spelling
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    readonly: bool = False


class _Envelope(msgspec.Struct, array_like=True, gc=False):
    type: str
    leaves: list[_Leaf]
    # If it is empty, the pickle is the last leaf.
    pickle: bytes | None
    slot: str | None = None
    sources: list[_Source] = []
    hops: int = 0


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Envelope).decode


def _is_in_a_segment(array: Array) -> bool:
    return places.locate_unmodified(array) is not None


_FOR_QUEUE = Options(_is_in_a_segment, elements_only=True, by_reference=True, reducers=REDUCERS)
# Many processes read a topic's message at once, as they do a stored value.
_FOR_TOPIC = _FOR_QUEUE._replace(is_stored=True)


def pack(obj: object, *, for_topic: bool) -> packing.Packed:
    try:
        return packing.pack_message(obj, _FOR_TOPIC if for_topic else _FOR_QUEUE)
    except culprits.ERRORS as error:
        raise culprits.explain(obj, error, "send").with_traceback(error.__traceback__) from None


def is_small_pickle(packed: packing.Packed) -> bool:
    return not packed.leaves and packed.pickle is not None and len(packed.pickle) < SMALLEST


class Parcel:
    """A snapshot that is ready for the ring. It keeps its slot and its sources until the record has holds on them."""

    def __init__(self, packed: packing.Packed, ring: Ring, pool: Pool, *, checks_sources: bool = False) -> None:
        self._ring, self._checks_sources = ring, checks_sources
        self._sources: dict[_Source, int] = {}
        self._borrowed: dict[int, Lease] = {}
        self._arrays, pickled = list(packed.leaves), packed.pickle
        if pickled is not None and len(pickled) >= SMALLEST:
            self._arrays.append(np.frombuffer(pickled, np.uint8))
            pickled = b""
        leaves, room, large = [], _MOST_IN_ENVELOPE, []
        for index, array in enumerate(self._arrays):
            if (leaf := self._refer_to(index)) is None:
                leaf = _Leaf(_OWN_SLOT, dtypes.encode(array.dtype), array.shape, array.strides)
                if array.nbytes < SMALLEST and array.nbytes <= room:
                    room -= array.nbytes
                    leaf.where, leaf.strides = _bytes_and_strides(array)
                else:
                    large.append(index)
            leaves.append(leaf)
        self._lease = lease = self._fill_slot(pool, leaves, large)
        self.slot = None if lease is None else lease.slot
        entries, hops = [], 0
        if lease is not None:
            entries.append(holds.PartOf(ring.id).entry(lease.slot.mapping.id))
            for lender in self._borrowed.values():
                assert lender.reader is not None
                lender.slot.count_lending(lender.reader, 1)
                lease.slot.borrowed.append((lender.slot, lender.reader))
                hops = max(hops, lender.hops + 1)
        if self._sources:
            hold = holds.PartOf(ring.id, os.urandom(6).hex())
            entries += map(hold.entry, {source.value for source in self._sources})
        own = None if self.slot is None else self.slot.mapping.id
        self.body = _encode(_Envelope(packed.type, leaves, pickled, own, list(self._sources), hops))
        self.holds = " ".join(entries).encode()

    def _refer_to(self, index: int) -> _Leaf | None:
        """None if the array is to be copied."""
        array, store = self._arrays[index], self._ring.store
        if array.base is None and type(array) is not OnGpu:
            return None
        place = places.locate_unmodified(array)
        if place is not None and place.value.store is not store:
            message = f"an array of the store {place.value.store.label} is copied into a stream of {store.label}"
            warnings.warn(message, PrivateCopyWarning, stacklevel=1)
            place = None
        if place is not None and self._checks_sources and not catalog.is_in_store(place.memory):
            place = None
        if place is None and isinstance(array, OnGpu):
            (table := Table(gpu.backing(array.ordinal))).add(array, keep_strides=min(array.strides, default=1) > 0)
            self._arrays[index] = array = making.store_bytes(store, table)[0]
            place = places.locate(array)
        if place is None or not (array.size or type(array) is OnGpu):
            return None
        memory, offset = place.memory, place.offset
        is_slot = memory.export_flag is not None and place.value is memory and memory.mode != "c"
        lease = _lease_under(array) if is_slot else None
        if lease is None or lease.hops >= _MOST_HOPS:
            memory.note_export()
        elif not (lease.slot.flags[EXPORTED] and lease.slot.mapping.id == memory.id):
            self._borrowed[id(lease)] = lease
        where = self._sources.setdefault(_Source(place.value.id, memory.id, memory.mode, is_slot), len(self._sources))
        offset = slots.offset_in(memory, array) if is_slot else offset
        return _Leaf(where, dtypes.encode(array.dtype), array.shape, array.strides, offset, not array.flags.writeable)

    def _fill_slot(self, pool: Pool, leaves: list[_Leaf], large: list[int]) -> Lease | None:
        if large:
            lease, copies = slots.copy_in([self._arrays[index] for index in large], pool.take, threads=True)
            for index, copy in zip(large, copies, strict=True):
                leaves[index].offset, leaves[index].strides = slots.offset_in(lease.slot.mapping, copy), copy.strides
            return lease
        if len(self._sources) == len(self._borrowed) == 1:
            (loan,) = self._borrowed.values()
            # Popped, so that only one message ever has it as its own.
            if loan.pool is pool.token and vars(loan).pop("pool", None) is not None:
                self._sources, self._borrowed = {}, {}
                for leaf in leaves:
                    leaf.where = _OWN_SLOT if isinstance(leaf.where, int) else leaf.where
                return loan
        return pool.take(0) if self._borrowed else None


def _bytes_and_strides(array: Array) -> tuple[bytearray, tuple[int, ...]]:
    if array.flags.c_contiguous:
        return array.tobytes(), layout.packed_strides(array.shape, array.itemsize)  # type: ignore[return-value]
    array = layout.packed_copy(array)
    return array.ravel("K").tobytes(), array.strides  # type: ignore[return-value]


def _lease_under(array: Array) -> Lease | None:
    """The lease whose flag protects the array. None if something such as a DLPack capsule hides it."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview | memories.Foreign) and type(owner) is not Lease:
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if type(owner) is not Lease:
        return None
    lease = owner if owner.carrier is None else owner.carrier
    return None if lease.reader is None else lease


class Delivery:
    """A record whose memory is mapped. Only if it is then claimed may it be opened."""

    def __init__(self, body: bytes, ring: Ring, mapped: Mapped) -> None:
        self._envelope = envelope = _decode(body)
        self._is_topic = is_topic = ring.is_topic
        self.slot = None if envelope.slot is None else mapped.open(envelope.slot, read_only=is_topic)
        self._sources: list[tuple[Slot | Mapping, Mapping]] = []
        for value, memory, given, is_slot in envelope.sources:
            mode: Mode = "r" if is_topic else given
            if is_slot:
                slot = mapped.open(value, read_only=mode == "r")
                self._sources.append((slot, slot.read_only if mode == "r" and slot.read_only else slot.mapping))
            else:
                held = attachment.by_id(ring.store, value, mode, through_hold=True)
                bytes_in = held if memory == value else attachment.by_id(ring.store, memory, mode, through_hold=True)
                self._sources.append((held, bytes_in))
        self._lease: Lease | None = None

    def accept(self, reader: int) -> None:
        """The reader has set its flag in the slot."""
        if self.slot is not None:
            self._lease = stream_slots.lease_for(self.slot, reader, read_only=self._is_topic)
            self._lease.hops = self._envelope.hops

    def open(self) -> Any:
        arrays, pickled = list(map(self._array, self._envelope.leaves)), self._envelope.pickle
        if pickled == b"":
            pickled = arrays.pop().data  # type: ignore[assignment]
        if not arrays and pickled is not None:
            return pickle.loads(pickled)
        return packing.unpack(self._envelope.type, arrays, pickled)

    def _array(self, leaf: _Leaf) -> Array:
        buffer: Any = leaf.where
        if buffer == _OWN_SLOT:
            buffer = self._lease
        elif isinstance(buffer, int):
            owner, memory = self._sources[buffer]
            if not isinstance(owner, Slot):
                entry = ArrayEntry(leaf.dtype, leaf.shape, leaf.strides, leaf.offset, readonly=leaf.readonly)
                return places.array_at(owner, memory, entry)
            buffer = owner.new_lease(memory)
            buffer.carrier = self._lease
        array: Array = np.ndarray(leaf.shape, dtypes.decode(leaf.dtype), buffer, leaf.offset, leaf.strides)
        if leaf.readonly or self._is_topic:
            array.flags.writeable = False
        return array


def is_pickle(body: bytes) -> bool:
    return body[0] == _PICKLE_BEGINS
