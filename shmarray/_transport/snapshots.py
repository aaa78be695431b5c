"""Which arrays of a stream's message are copied, and which go by reference.

- An array that the user put in the store stays there, and the record has a hold on it.
- So does a loan, and a large array that was received read-only, which nobody can change. Its slot is still used again.
- Any other is copied. That includes a received one, because its receiver may go on writing to it.
"""

import warnings

import numpy as np

from shmarray._arrays import Array, OnGpu, copying, memories, places
from shmarray._arrays.table import Table
from shmarray._client import catalog, creation
from shmarray._core import core
from shmarray._errors import PrivateCopyWarning
from shmarray._gpu import interface as gpu
from shmarray._interop.adapter import Options
from shmarray._interop.multiprocessing import REDUCERS
from shmarray._pickling import culprits, making, packing, records
from shmarray._store import holds
from shmarray._store.descriptor import ARRAY
from shmarray._transport import slots
from shmarray._transport.messages import LONGEST_RECORD, SMALLEST_IN_SLOT, Block, Message


def _is_stored(array: Array) -> bool:
    return (place := places.locate_unmodified(array)) is not None and not place.is_received


_LEAF = holds.LEAVES[0].encode()
_FOR_QUEUE = Options(_is_stored, elements_only=True, by_reference=True, keeps_types=True, reducers=REDUCERS)
# Many processes read a topic's message at once, as they do a stored value.
_FOR_TOPIC = _FOR_QUEUE._replace(is_stored=True)


def pack(obj: object, for_topic: bool, copy: bool) -> "tuple[bytes, Array | None] | LargeArray | packing.Packed":
    """A pair is a record's head and its data already: a small pickle, or a small private array."""
    if type(obj) is np.ndarray and (head := records.head_if_plain(obj)) is not None:
        is_private = obj.base is None or (obj.flags.writeable and places.locate(obj) is None)
        if is_private:
            return (head, obj) if obj.nbytes < SMALLEST_IN_SLOT else LargeArray(head, obj)
        return packing.Packed(ARRAY, [obj], None)
    try:
        if (pickled := packing.dumps_if_plain(obj, REDUCERS)) is not None:
            return pack_pickle(pickled)
        options = _FOR_TOPIC if for_topic else _FOR_QUEUE
        return packing.pack(obj, options._replace(can_refer=lambda _: False) if copy else options)
    except culprits.ERRORS as error:
        raise culprits.explain(obj, error, "send").with_traceback(error.__traceback__) from None


def pack_pickle(pickled: bytes) -> tuple[bytes, None] | packing.Packed:
    return (pickled, None) if len(pickled) < LONGEST_RECORD else packing.Packed("pickle", [], pickled)


class LargeArray:
    """A private array with the same head as a small one. Its record's data is the id of the slot that has its bytes."""

    def __init__(self, head: bytes, array: Array) -> None:
        self.head, self._array = head, array

    def copy_to(self, pool: slots.StreamPool) -> "LargeArray":
        array = self._array
        lease = pool.take(array.nbytes)
        copying.copy(memories.array_in(lease, array.shape, array.dtype), array)
        self.data, self.leases = lease.base.id.encode(), {"": lease}
        self.holds = _LEAF + self.data
        return self

    def sent(self, is_topic: bool) -> None:
        pass


class Snapshot(Message):
    """It is ready for the ring. It keeps what it refers to until the record has holds on that."""

    # Whether the sender's queued GPU work must run before the message is sent.
    is_on_gpu = False

    def __init__(self, packed: packing.Packed, pool: slots.StreamPool, copy: bool, checks_sources: bool) -> None:
        super().__init__(packed, pool)
        self._store, self._copy, self._checks_sources = pool.store, copy, checks_sources
        # By the id of each value that it refers to: the kind of folder for its hold, and an array that keeps it.
        self._values: dict[str, tuple[str, Array]] = {}
        self._loans: list[tuple[Array, core.Lease]] = []
        for index, array in enumerate(packed.leaves):
            if array.base is None or not self._add_reference(index, array):
                self.add_copy(Block.alone(index, array))
                if not (copy or array.flags.writeable):
                    owner = slots.owner_of(array)
                    is_received = type(owner) is core.ReadOnly or (type(owner) is core.Lease and owner.is_readonly)
                    self.entries[index].readonly = is_received and array.nbytes < SMALLEST_IN_SLOT
        self.head, self.data = self.finish()
        held = [holds.LEAVES[0] + segment for segment in self.leases]
        self.holds = "".join(held + [kind[0] + segment for segment, (kind, _) in self._values.items()]).encode()

    def sent(self, is_topic: bool) -> None:
        """Its loans are the readers' from now on."""
        for array, loan in self._loans:
            if not (loan.is_readonly or is_topic):
                loan.base.loan = None
            loan.is_readonly = True
            for each in (array, None if loan.loaned is None else loan.loaned()):
                if each is not None:
                    each.flags.writeable = False

    def _add_reference(self, index: int, array: Array) -> bool:
        """False if the array is to be copied."""
        self.is_on_gpu |= type(array) is OnGpu
        if (place := self._place_to_stay(array)) is None and isinstance(array, OnGpu):
            (table := Table(gpu.backing(array.ordinal))).add(array, keep_strides=min(array.strides, default=1) > 0)
            place = places.locate(array := making.store_bytes(self._store, table, carrier=True)[0])
        if place is None or not (array.size or type(array) is OnGpu):
            return False
        block, readonly = Block(0, [(index, array, 0, array.strides)]), not array.flags.writeable
        lease = (loan := place.loan) or (slots.owner_of(array) if place.is_in_carrier else None)
        if type(lease) is core.Lease:
            self._loans += [(array, lease)] * (loan is not None)
            self.add_in_slot(block, lease, place.offset, "r" if (readonly := readonly or lease.is_readonly) else "r+")
        else:
            place.memory.note_export()
            self._values[place.value.id] = creation.folder_for(place.value), array
            self.add_in_store(block, place)
        self.entries[index].readonly = readonly
        return True

    def _place_to_stay(self, array: Array) -> places.Place | None:
        if (place := places.locate_unmodified(array)) is None:
            return None
        if self._copy and not place.is_container_header(array):
            return None
        # A small one is quicker to copy, and then keeps no slot.
        is_large = type(array) is OnGpu or array.nbytes >= SMALLEST_IN_SLOT
        if place.is_received and not (place.memory.mode == "r" and is_large):
            return None
        if place.value.store is not self._store:
            message = f"an array of the store {place.value.store.label} is copied into a stream of {self._store.label}"
            warnings.warn(message, PrivateCopyWarning, stacklevel=1)
            return None
        if self._checks_sources and not catalog.is_in_store(place.memory):
            return None
        return place if places.has_file(place, for_sending=True) else None
