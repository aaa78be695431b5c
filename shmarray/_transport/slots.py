"""Slots: segments that one process writes messages into again and again, and that both sides keep mapped.

The receiver makes a message's arrays over a *lease*. When the last view of that dies, a flag at the start of the slot
tells the writer. If a view may outlive the lease, because it is sent on, shared or inherited by a fork, the flag
EXPORTED is set for good.

The writer uses a slot again only if it has been given back and is not EXPORTED. It drops any other slot sooner or
later, and the store frees that with its last view, as it does any array. So a flag that a killed process never
changes costs one slot, and holds up nobody.

`worker_slots` has the rules for a loader's workers, and `stream_slots` those for `Queue` and `Topic`.
"""

import weakref
from typing import Any

import numpy as np

from shmarray._arrays import Array, layout
from shmarray._arrays.table import Table, describe_bytes
from shmarray._client import Mapping, Store
from shmarray._core import core
from shmarray._os import memory, process

# Smaller arrays are quicker inside the message. A user who collects them, such as labels, then keeps no slot.
SMALLEST = 16 << 10
MOST_READERS = 256
# As a reader's number: the writer itself, while it has a loan.
WRITER = -1

RETURNED, RECEIVED, EXPORTED = range(3)
# Then for each reader of a stream: whether it has a lease, and whether it has passed that on in another stream.
_LEASED, _LENT = 6, 7
HEADER = memory.round_up(_LEASED + 2 * MOST_READERS, 64)
_BYTE = np.dtype(np.uint8)


class Lease(np.ndarray):
    """A slot's bytes, and the base of every array over them. NumPy never skips a subclass in a chain of bases."""

    slot: "Slot"
    # In a stream: whose flag it clears, and how many streams have passed the slot on before.
    reader: int | None = None
    hops = 0
    # If the bytes were passed on from another stream, the lease that does that in place of this one.
    carrier: "Lease | None" = None
    # For a loan that has not been sent: the pool that it is from.
    pool: object = None
    # For a loan: the array that the user got.
    loaned: "weakref.ref[Array]"
    # Whether its arrays were received read-only.
    is_readonly = False


class Slot:
    def __init__(self, mapping: Mapping) -> None:
        mapping.export_flag = EXPORTED
        self.mapping = mapping
        self.capacity = mapping.descriptor.size - HEADER
        self.flags = memoryview(mapping)[:HEADER]
        # The lease that the slot is given back with, and a weak reference whose callback does that.
        self.lease: weakref.ref[Lease] | None = None
        self.returner: weakref.ref[object] | None = None
        # When it was last used, by the clock of its pool.
        self.since: float = 0
        # For a loader: whether the consumer has it, and what a pinned slot waits for.
        self.is_out = False
        self.delay: object = None
        # For a stream's writer: its last message, the leases whose bytes that passed on, and its entry in holds/.
        self.position = 0
        self.borrowed: list[tuple[Slot, int]] = []
        self.hold = ""
        # If that message was one array: its layout, a view of it, and the record's body.
        self.last: tuple[Any, ...] = (None,)
        # For a stream's reader: its read-only mapping, and how many messages have passed its lease on.
        self.read_only: Mapping | None = None
        self.times_lent = 0
        process.current[Slots].all[id(self)] = self

    @classmethod
    def create(cls, store: Store, size: int) -> "Slot":
        # In steps of an eighth or so, so that messages of varying size find a slot that fits.
        size = memory.round_up(size + HEADER, max(memory.PAGE, 1 << max(size.bit_length() - 4, 0)))
        size = memory.round_up(size, memory.HUGE_PAGE if size > 2 * memory.HUGE_PAGE else memory.PAGE)
        (descriptor := describe_bytes(size)).carrier = True
        slot = cls(Table().allocate(store, descriptor).mapping)
        # Memory from the warm pool is not cleared.
        slot.flags[:] = bytes(HEADER)
        return slot

    @property
    def is_leased(self) -> bool:
        """In this process."""
        return self.lease is not None and self.lease() is not None

    def is_flagged(self) -> bool:
        """Whether it is exported, or any process of a stream may have a view of it."""
        return self.mapping.has_byte(1, EXPORTED, HEADER - EXPORTED)

    def array(self, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...] | None = None) -> Array:
        """For its writer."""
        return np.ndarray(shape, dtype, self.mapping, HEADER + offset, strides)  # type: ignore[arg-type, unused-ignore]

    def new_lease(self, over: Mapping | None = None) -> Lease:
        """Its bytes in one of its mappings, with no effect on its flags."""
        mapping: Any = self.mapping if over is None else over
        lease = Lease(self.capacity, _BYTE, mapping, HEADER)
        lease.slot, self.lease = self, weakref.ref(lease)
        return lease

    def return_after(self, thing: object, reader: int | None = None) -> None:
        """Give it back when `thing` dies, which is after every read of the message, and any setting of EXPORTED."""
        flag, value = (RETURNED, 1) if reader is None else (_LEASED + 2 * reader, 0)
        # A fork that has looked at the slots already must be over before the user gets this lease.
        with process.guard():
            self.returner = weakref.ref(thing, core.Returner(self.mapping, flag, value, EXPORTED))

    def set_leased(self, reader: int, is_leased: bool) -> None:
        self.flags[_LEASED + 2 * reader] = is_leased

    def count_lending(self, reader: int, change: int) -> None:
        with process.guard():
            self.times_lent += change
            self.flags[_LENT + 2 * reader] = self.times_lent > 0


def offset_in(mapping: Mapping, array: Array) -> int:
    """From the start of a lease."""
    return layout.address_of(array) - mapping.address - HEADER


def plan(array: Array) -> tuple[tuple[int, ...], int]:
    """The strides of its copy in a slot, and the room for that. One with no gaps keeps its layout, as channels-last."""
    size, flags = array.nbytes, array.flags
    if flags.c_contiguous or (
        min(array.strides) > 0 and layout.extent(array.shape, array.strides, array.itemsize)[1] == size
    ):
        return array.strides, size + -size % 64
    return layout.packed_strides(array.shape, array.itemsize, flags.fnc), size + -size % 64


class Slots(process.State):
    """Every slot that this process has mapped, by its `id`."""

    is_inherited = True

    def __init__(self) -> None:
        self.all = core.WeakTable[int, Slot]()

    def before_fork(self) -> None:
        """The child gets views that its parent cannot see, and a copy of what a pinned slot waits for."""
        for slot in self.all.values():
            if slot.returner is not None and slot.returner() is not None:
                slot.flags[EXPORTED] = 1

    # For a fork in C, which runs nothing before it.
    after_fork = before_fork
