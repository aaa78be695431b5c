"""From an object to the body of a stream's record, and back.

A small object with no arrays is just its pickle. Any other is an `Envelope`, which says where each array lies:

- A small array is in the envelope.
- Large arrays are copied into one slot, the message's own. A loan is that slot already.
- An array that the user put in the store stays there, and the record has a hold on it.
- A loan in another slot is *borrowed*, and so is an array that was received read-only, which nobody can change. Its
  slot is marked as lent until the message's own slot comes back. So it is not copied, and the slot is still reused.
- Any other received array is copied as a private one is, because its receiver may go on writing to it.
"""

import os
import pickle
import warnings
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from shmarray._arrays import Array, OnGpu, copying, dtypes, layout, places
from shmarray._arrays.table import Table
from shmarray._client import Mapping, Mode, catalog
from shmarray._errors import PrivateCopyWarning
from shmarray._gpu import interface as gpu
from shmarray._interop.adapter import Options
from shmarray._interop.multiprocessing import REDUCERS
from shmarray._pickling import culprits, making, moved, packing, values
from shmarray._store import holds
from shmarray._store.descriptor import ARRAY, ArrayEntry
from shmarray._transport import slots
from shmarray._transport.ring import Ring
from shmarray._transport.slots import EXPORTED, SMALLEST, WRITER, Lease, Slot
from shmarray._transport.stream_slots import Mapped, Pool

_MOST_IN_ENVELOPE = 2 * SMALLEST
_OWN_SLOT = -1
# Each hop keeps a small slot until the array is dropped, so one that goes round for ever is exported instead.
_MOST_HOPS = 8
PICKLE_BEGINS = pickle.PROTO[0]


# The id of its value, that of the segment with its bytes, its mode, and whether that is a slot.
_Source = tuple[str, str, Mode, bool]


class _Leaf(msgspec.Struct, array_like=True, gc=False):
    # Its bytes, or an index into the sources, or `_OWN_SLOT`.
    where: bytearray | int
    dtype: dtypes.Spelling
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    readonly: bool = False


class Envelope(msgspec.Struct, array_like=True, gc=False):
    type: str
    leaves: list[_Leaf]
    # If it is empty, the pickle is the last leaf.
    pickle: bytes | None
    slot: str | None = None
    sources: Sequence[_Source] = ()
    hops: int = 0


_encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Envelope).decode


def _is_stored(array: Array) -> bool:
    return (place := places.locate_unmodified(array)) is not None and not place.is_received


_FOR_QUEUE = Options(_is_stored, elements_only=True, by_reference=True, keeps_types=True, reducers=REDUCERS)
# Many processes read a topic's message at once, as they do a stored value.
_FOR_TOPIC = _FOR_QUEUE._replace(is_stored=True)


def pack(obj: object, for_topic: bool, copy: bool) -> bytes | packing.Packed:
    """Bytes are a whole body already."""
    if (
        type(obj) is np.ndarray
        and obj.dtype.kind in "biufc"
        and obj.ndim <= layout.MAX_DIMENSIONS
        and not obj.dtype.metadata
    ):
        return packing.Packed(ARRAY, [obj], None)
    options = _FOR_TOPIC if for_topic else _FOR_QUEUE
    if copy:
        options = options._replace(can_refer=lambda _: False)
    try:
        if (pickled := packing.dumps_if_plain(obj, REDUCERS)) is None:
            return packing.pack(obj, options)
    except culprits.ERRORS as error:
        raise culprits.explain(obj, error, "send").with_traceback(error.__traceback__) from None
    return pickled if len(pickled) < SMALLEST else packing.Packed("", [], pickled)


class Parcel:
    """A snapshot that is ready for the ring. It keeps its slot and its sources until the record has holds on them."""

    # The message's own slot, and whether that is a loan, which has not left its pool.
    slot: Slot | None = None
    is_loan = False
    # Whether the sender's queued GPU work must run before the message is sent.
    is_on_gpu = False
    _references: "_References | None" = None

    def __init__(
        self, packed: packing.Packed, ring: Ring, pool: Pool, copy: bool, checks_sources: bool = False
    ) -> None:
        self.packed, self.copy, arrays, pickled = packed, copy, packed.leaves, packed.pickle
        # The arrays that lie in loans, each with its loan.
        self.loans: list[tuple[Array, Lease]] = []
        if pickled is None and not checks_sources and self._is_one_slot(packed.type, arrays[0], pool):
            return
        if pickled is not None and len(pickled) >= SMALLEST:
            arrays, pickled = [*arrays, np.frombuffer(pickled, np.uint8)], b""
        leaves, large, room, size = [], [], _MOST_IN_ENVELOPE, 0
        for array in arrays:
            readonly = False
            if type(array) is OnGpu or (
                (base := array.base) is not None and (type(base) is Lease or places.locate(array))
            ):
                self.is_on_gpu |= type(array) is OnGpu
                self._references = self._references or _References(ring, self.loans, copy, checks_sources)
                if (leaf := self._references.add(array)) is not None:
                    leaves.append(leaf)
                    continue
            if not (copy or array.flags.writeable or array.nbytes >= SMALLEST):
                # As a large one does, which goes by reference.
                readonly = (lease := _lease_under(array)) is not None and lease.is_readonly
            if (nbytes := array.nbytes) < SMALLEST and nbytes <= room:
                room -= nbytes
                data, strides = _bytes_and_strides(array)
                leaves.append(_Leaf(data, dtypes.encode(array.dtype), array.shape, strides, 0, readonly))
            else:
                strides, needed = slots.plan(array)
                leaves.append(_Leaf(_OWN_SLOT, dtypes.encode(array.dtype), array.shape, strides, size, readonly))
                large.append((array, size, strides))
                size += needed
        envelope, self.holds = Envelope(packed.type, leaves, pickled), ""
        if large:
            self.slot = slot = pool.take(size)
            for array, offset, strides in large:
                copying.copy(slot.array(array.shape, array.dtype, offset, strides), array)
        if self._references is not None and self._references.sources:
            self._add_references(self._references, envelope, ring, pool)
        if self.slot is not None:
            envelope.slot, self.holds = self.slot.mapping.id, f"{self.holds} {self.slot.hold}".lstrip()
        self.body = _encode(envelope)

    def sent(self, is_topic: bool) -> None:
        """Its loans are the readers' from now on."""
        for array, loan in self.loans:
            if loan.flags.writeable and not is_topic:
                loan.slot.mapping.loan = None
            for each in (array, loan.loaned(), loan):
                if each is not None:
                    each.flags.writeable = False

    def _is_one_slot(self, type_name: str, array: Array, pool: Pool) -> bool:
        """For a large private array, or a loan. A stream of those repeats itself, so each slot keeps its last body."""
        base: Any = array.base
        if type(array) is OnGpu or array.dtype.kind not in "biufc" or not array.flags.c_contiguous:
            return False
        if array.dtype.metadata:  # It does not count when dtypes are compared.
            return False
        is_leased = type(base) is Lease
        if is_leased and base.reader == WRITER and not self.copy:
            if base.pool is not pool.token or not array.flags.writeable or vars(base).pop("pool", None) is None:
                return False
            slot, offset, self.is_loan = base.slot, slots.offset_in(base.slot.mapping, array), True
            self.loans.append((array, base))
        elif array.nbytes >= SMALLEST and (
            base is None or self.copy or (not base.is_readonly if is_leased else places.locate(array) is None)
        ):
            slot, offset = pool.take(array.nbytes), 0
        else:
            return False
        if slot.last[0] != (key := (type_name, array.dtype, array.shape, offset)):
            target = slot.array(array.shape, array.dtype, offset)
            leaf = _Leaf(_OWN_SLOT, dtypes.encode(array.dtype), array.shape, target.strides, offset)
            slot.last = key, target, _encode(Envelope(type_name, [leaf], None, slot.mapping.id))
        if not self.is_loan:
            copying.copy(slot.last[1], array)
        self.slot, self.holds, self.body = slot, slot.hold, slot.last[2]
        return True

    def _add_references(self, references: "_References", envelope: Envelope, ring: Ring, pool: Pool) -> None:
        lenders = list(references.borrowed.values())
        # Popped, so that only one message ever has a loan as its own slot.
        is_one_loan = (
            self.slot is None
            and [mode for _, _, mode, _ in references.sources] == ["r+"]
            and len(lenders) == 1
            and lenders[0].pool is pool.token
        )
        if is_one_loan and vars(lenders[0]).pop("pool", None) is not None:
            self.slot, self.is_loan = lenders[0].slot, True
            for leaf in envelope.leaves:
                leaf.where = _OWN_SLOT if type(leaf.where) is int else leaf.where
            return
        for lender in lenders:
            assert lender.reader is not None
            self.slot = self.slot or pool.take(0)
            lender.slot.count_lending(lender.reader, 1)
            self.slot.borrowed.append((lender.slot, lender.reader))
            envelope.hops = max(envelope.hops, lender.hops + 1)
        envelope.sources = list(references.sources)
        hold = holds.PartOf(ring.id, os.urandom(6).hex())
        self.holds = " ".join({hold.entry(source[0]) for source in references.sources})


class _References:
    """A message's arrays that are not copied."""

    def __init__(self, ring: Ring, loans: list[tuple[Array, Lease]], copy: bool, checks_sources: bool) -> None:
        self._store, self._loans, self._copy, self._checks_sources = ring.store, loans, copy, checks_sources
        self.sources: dict[_Source, int] = {}
        self.borrowed: dict[int, Lease] = {}
        self._kept: list[Array] = []

    def add(self, array: Array) -> _Leaf | None:
        """None if the array is to be copied after all."""
        if (place := places.locate_unmodified(array)) is not None and not self._may_stay(array, place):
            place = None
        if place is not None and place.value.store is not self._store:
            message = f"an array of the store {place.value.store.label} is copied into a stream of {self._store.label}"
            warnings.warn(message, PrivateCopyWarning, stacklevel=1)
            place = None
        if place is not None and self._checks_sources and not catalog.is_in_store(place.memory):
            place = None
        if place is not None and not places.has_file(place, for_sending=True):
            place = None
        if place is None and isinstance(array, OnGpu):
            (table := Table(gpu.backing(array.ordinal))).add(array, keep_strides=min(array.strides, default=1) > 0)
            self._kept.append(array := making.store_bytes(self._store, table, carrier=True)[0])
            place = places.locate(array)
        if place is None or not (array.size or type(array) is OnGpu):
            return None
        value, memory, offset = place
        is_slot = place.is_in_carrier and memory.device is None
        lease, readonly = _lease_under(array) if is_slot else None, not array.flags.writeable
        if (loan := place.loan) is not None:
            lease, readonly = loan, readonly or not loan.flags.writeable
            self._loans.append((array, loan))
        elif lease is not None and lease.carrier is not None:
            lease = lease.carrier
        if lease is None or lease.reader is None or lease.hops >= _MOST_HOPS:
            memory.note_export()
        elif not (lease.slot.flags[EXPORTED] and lease.slot.mapping.id == memory.id):
            self.borrowed[id(lease)] = lease
        mode = "r" if is_slot and readonly else memory.mode
        where = self.sources.setdefault((value.id, memory.id, mode, is_slot), len(self.sources))
        offset -= slots.HEADER * is_slot
        return _Leaf(where, dtypes.encode(array.dtype), array.shape, array.strides, offset, readonly)

    def _may_stay(self, array: Array, place: places.Place) -> bool:
        if self._copy:
            return place.is_container_header(array)
        if not place.is_received:
            return True
        # A small one is quicker to copy, and then keeps no slot.
        return place.memory.mode == "r" and (type(array) is OnGpu or array.nbytes >= SMALLEST)


def _bytes_and_strides(array: Array) -> tuple[Any, tuple[int, ...]]:
    if array.flags.c_contiguous:
        return array.tobytes(), layout.packed_strides(array.shape, array.itemsize)
    array = layout.packed_copy(array)
    return array.ravel("K").tobytes(), array.strides


def _lease_under(array: Array) -> Lease | None:
    """None if it has none, or something such as a DLPack capsule hides it."""
    owner: object = array.base
    while type(owner) is not Lease:
        if not isinstance(owner, places.VIEWS):
            return None
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner


# A source's slot, or its value; and the mapping that has its bytes.
MappedSources = list[tuple[Slot | Mapping, Mapping]]


def map_sources(envelope: Envelope, ring: Ring, mapped: Mapped) -> MappedSources:
    """Before the record is claimed, while its holds are still there."""
    sources: MappedSources = []
    for value, memory, given, is_slot in envelope.sources:
        mode: Mode = "r" if ring.is_topic else given
        if is_slot:
            sources.append(mapped.open(value, mode == "r"))
        else:
            held = values.attacher.as_sent(ring.store, value, mode)
            sources.append((held, held if memory == value else values.attacher.as_sent(ring.store, memory, mode)))
    return sources


def unpack(envelope: Envelope, lease: Lease | None, sources: MappedSources, readonly: bool) -> Any:
    arrays = []
    for leaf in envelope.leaves:
        buffer: Any = leaf.where
        if buffer == _OWN_SLOT:
            buffer = lease
        elif type(buffer) is int:
            owner, memory = sources[buffer]
            if not isinstance(owner, Slot):
                entry = ArrayEntry(leaf.dtype, leaf.shape, leaf.strides, leaf.offset, readonly=leaf.readonly)
                arrays.append(places.array_at(owner, memory, entry))
                continue
            buffer = owner.new_lease(memory)
            buffer.carrier = lease
        elif readonly or leaf.readonly:
            buffer = Lease(len(buffer), np.uint8, buffer)
        array: Array = np.ndarray(leaf.shape, dtypes.decode(leaf.dtype), buffer, leaf.offset, leaf.strides)
        if readonly or leaf.readonly:
            array.flags.writeable, buffer.is_readonly = False, True
        if envelope.pickle is None and envelope.type == ARRAY:
            return array
        arrays.append(array)
    if (pickled := envelope.pickle) == b"":
        pickled = arrays.pop().data  # type: ignore[assignment]
    if not arrays and pickled is not None:
        return moved.loads(pickled)
    return packing.unpack(envelope.type, arrays, pickled)
