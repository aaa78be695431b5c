"""Slots: segments that a worker writes batches into again and again, and that both sides keep mapped.

Three flags at the start of a slot pass it between them:

- The worker clears them all when it takes the slot.
- The consumer sets RECEIVED, and makes the batch's arrays over a *lease*. When the last view of that
  dies, it sets RETURNED.
- It sets EXPORTED if a view may outlive the lease: one sent on, shared, or inherited by a fork.

The worker writes again only to a slot that is RETURNED and not EXPORTED, and of which it has no view itself.
It drops any other slot, and the store frees that with its last view, as it does any array. A slot needs
no ticket, since its worker holds it until it is received; so a message that is never read holds nothing.

A pinned slot may still be the source of a copy when its lease dies, on a stream that nobody has told us of. So
at its next batch the consumer takes back RECEIVED, and sets RETURNED only after all that its GPUs then had queued.
"""

import functools
import multiprocessing
import operator
import weakref

import numpy as np

from shmarray._arrays import Array, layout
from shmarray._arrays.table import describe_bytes
from shmarray._client import Mapping, Store, attachment, creation
from shmarray._gpu import interface as gpu
from shmarray._os import fork, memory, ordering
from shmarray._pickling import packing

# Smaller arrays are quicker through the pipe. A user who collects them, such as labels, then keeps no slot.
SMALLEST = 16 << 10

_RETURNED, _RECEIVED, _EXPORTED = range(3)
_HEADER = packing.ALIGNMENT
# In batches: how long a worker waits for a received slot to come back, and keeps one that it has no use for.
_LONGEST_LEASE = 4
_LONGEST_IDLE = 12
_OWNED = "_shmarray_slots"


class Lease(np.ndarray):
    """A slot's bytes, and the base of every array over them. NumPy never skips a subclass in a chain of bases."""

    slot: object


class Slot:
    def __init__(self, mapping: Mapping) -> None:
        self.mapping = mapping
        self.capacity = mapping.descriptor.size - _HEADER
        self.flags = memoryview(mapping)[mapping.start : mapping.start + _HEADER]
        self.lease: weakref.ref[Lease] | None = None
        # For the consumer: a weak reference whose callback sets RETURNED.
        self.returner: weakref.ref[object] | None = None
        self.delay: object = None
        # For the worker: whether the consumer has it, and the batch at which its state last changed.
        self.is_out = False
        self.since = 0

    @property
    def is_leased(self) -> bool:
        return self.lease is not None and self.lease() is not None

    def new_lease(self) -> Lease:
        lease = Lease(self.capacity, np.uint8, self.mapping, self.mapping.start + _HEADER)
        lease.slot = self
        self.lease = weakref.ref(lease)
        return lease

    def return_after(self, thing: object) -> None:
        # After every read of the batch, and after any setting of EXPORTED.
        set_returned = functools.partial(operator.setitem, self.flags, _RETURNED, 1)
        self.returner = weakref.ref(thing, ordering.after_fence(set_returned))


class _Delay:
    """A pinned slot is returned when this dies, which is after its lease has died and the GPUs have caught up."""


class Pool:
    """A worker's slots."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._slots: list[Slot] = []
        self._batch = 0

    def take(self, size: int) -> Lease:
        with fork.guard:
            fitting = [slot for slot in self._slots if size <= slot.capacity <= 4 * size and self._is_free(slot)]
            # The one used last is likeliest to be in the cache, and the others can then be let go.
            slot = min(fitting, key=lambda slot: (slot.capacity, -slot.since)) if fitting else self._add(size)
            slot.is_out, slot.since = False, self._batch
            slot.flags[:3] = bytes(3)
            return slot.new_lease()

    def unsent(self, array: Array) -> Slot | None:
        """The slot that `array` was made in, unless it has gone out with an earlier batch."""
        address = layout.address_of(array)
        for slot in self._slots:
            if not slot.is_out and 0 <= address - slot.mapping.address - _HEADER < slot.capacity:
                return slot
        return None

    def send(self, slots: list[Slot]) -> list[str]:
        """End a batch. Returns the ids of the slots that were let go."""
        self._batch += 1
        for slot in slots:
            slot.is_out = True
        dropped = [slot for slot in self._slots if self._is_spent(slot)]
        for slot in dropped:
            self._slots.remove(slot)
        return [slot.mapping.id for slot in dropped]

    def _is_free(self, slot: Slot) -> bool:
        is_back = not slot.is_out or slot.flags[_RETURNED] > 0
        ordering.fence()
        return is_back and not slot.flags[_EXPORTED] and not slot.is_leased

    def _is_spent(self, slot: Slot) -> bool:
        if slot.is_out and not (slot.flags[_RECEIVED] or slot.flags[_RETURNED]):
            slot.since = self._batch
            return False
        patience = _LONGEST_IDLE if self._is_free(slot) else _LONGEST_LEASE
        return slot.flags[_EXPORTED] > 0 or self._batch - slot.since > patience

    def _add(self, size: int) -> Slot:
        # In steps of an eighth or so, so that batches of varying size find a slot that fits.
        size = memory.round_up(size + _HEADER, max(memory.PAGE, 1 << max(size.bit_length() - 4, 0)))
        size = memory.round_up(size, memory.HUGE_PAGE if size > 2 * memory.HUGE_PAGE else memory.PAGE)
        self._slots.append(_open(creation.allocate(self.store, describe_bytes(size)).mapping))
        return self._slots[-1]


def _open(mapping: Mapping) -> Slot:
    mapping.export_flag = _EXPORTED
    return Slot(mapping)


def offset_in(slot: Slot, array: Array) -> int:
    return layout.address_of(array) - slot.mapping.address - _HEADER


class _Mapped(dict[str, Slot]):
    """The consumer's mappings of one worker's slots."""


_mapped_by_worker: dict[int, weakref.ref[_Mapped]] = {}
_leases: list[weakref.ref[Lease]] = []
_prune_at = 16


def receive(store: Store, worker: int, ids: list[str], dropped: list[str], pinned: bool) -> list[Lease]:
    global _prune_at
    mapped, leases = _mapped_for(worker), []
    for segment in dropped:
        mapped.pop(segment, None)
    if pinned:
        with fork.guard:
            _return_after_queued_work()
    for segment in ids:
        if segment not in mapped:
            mapped[segment] = _open(attachment.by_id(store, segment, "r+", through_hold=False))
            if pinned:
                gpu.pin_whole(mapped[segment].mapping)
        slot = mapped[segment]
        leases.append(slot.new_lease())
        slot.delay = _Delay() if pinned else None
        slot.return_after(slot.delay or leases[-1])
        slot.flags[_RECEIVED] = 1
    with fork.guard:
        if (count := len(_leases)) > _prune_at:
            _leases[:count] = [reference for reference in _leases[:count] if reference() is not None]
            _prune_at = 2 * len(_leases) + 16
        _leases.extend(map(weakref.ref, leases))
    return leases


def _mapped_slots() -> list[Slot]:
    return [slot for reference in list(_mapped_by_worker.values()) for slot in list((reference() or {}).values())]


def _return_after_queued_work() -> None:
    if ended := [slot for slot in _mapped_slots() if slot.delay is not None and not slot.is_leased]:
        gpu.keep_for_all_work([slot.delay for slot in ended])
        for slot in ended:
            slot.flags[_RECEIVED] = 0
            slot.delay = None
        # While a slot is late, its worker makes new ones, and each must be pinned.
        gpu.drop_finished()


def _mapped_for(worker: int) -> _Mapped:
    reference = _mapped_by_worker.get(worker)
    mapped = None if reference is None else reference()
    if mapped is None:
        mapped = _Mapped()
        for pid in [pid for pid, reference in list(_mapped_by_worker.items()) if reference() is None]:
            _mapped_by_worker.pop(pid, None)
        # The worker's Process owns them, so that they go when the loader is done with it, whoever's loader it is.
        for process in multiprocessing.active_children():
            if process.pid == worker:
                vars(process)[_OWNED] = mapped
                _mapped_by_worker[worker] = weakref.ref(mapped)
    return mapped


def forget(process: object) -> None:
    """Unmap the slots of a worker that has left."""
    vars(process).pop(_OWNED, None)


def _export_leases() -> None:
    # A forked child drops its copy of a delay at once, and must not return the slot by that.
    for slot in _mapped_slots():
        if slot.returner is not None and slot.returner() is not None:
            slot.flags[_EXPORTED] = 1
    for reference in list(_leases):
        if (lease := reference()) is not None and isinstance(lease.slot, Slot):
            lease.slot.flags[_EXPORTED] = 1


def _forget_mappings() -> None:
    for reference in _mapped_by_worker.values():
        if (mapped := reference()) is not None:
            mapped.clear()
    _mapped_by_worker.clear()


fork.at(fork.Step.BEFORE, _export_leases)
fork.at(fork.Step.FORGET_SLOTS, _forget_mappings)
