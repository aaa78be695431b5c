"""The slots of a loader's worker. Each has one reader, the consumer.

- The worker clears the flags when it takes the slot.
- The consumer sets RECEIVED, and then RETURNED when its lease dies.

A slot needs no ticket, since its worker holds it until it is received; so a message that is never read holds nothing.

A pinned slot may still be the source of a copy when its lease dies, on a stream that nobody has told us of. So
at its next batch the consumer takes back RECEIVED, and sets RETURNED only after all that its GPUs then had queued.
"""

import multiprocessing

from shmarray._arrays import Array
from shmarray._client import Store, attachment
from shmarray._core import core
from shmarray._gpu import interface as gpu
from shmarray._os import process
from shmarray._transport import slots
from shmarray._transport.slots import EXPORTED, RECEIVED, RETURNED, Lease, Slot

# In batches: how long a worker waits for a received slot to come back, and keeps one that it has no use for.
_LONGEST_LEASE = 4
_LONGEST_IDLE = 12
# With more late slots than this, the consumer pauses, in case it only keeps the releasing thread from running.
_MOST_LATE = 2
_PATIENCE_FOR_LATE_SLOTS = 0.002
_OWNED = "_shmarray_slots"


class _Delay:
    """A pinned slot is returned when this dies, which is after its lease has died and the GPUs have caught up."""


class Pool:
    """A worker's slots."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._slots: list[Slot] = []
        self._batch = 0

    def take(self, size: int) -> Lease:
        with process.guard():
            fitting = self._free_slots(size)
            # The one used last is likeliest to be in the cache, and the others can then be let go.
            slot = min(fitting, key=lambda slot: (slot.capacity, -slot.since)) if fitting else self._add(size)
            slot.is_out, slot.since = False, self._batch
            slot.flags[:3] = bytes(3)
            return slot.new_lease()

    def unsent(self, array: Array) -> Slot | None:
        """The slot that `array` was made in, unless it has gone out with an earlier batch."""
        for slot in self._slots:
            if not slot.is_out and 0 <= slots.offset_in(slot.mapping, array) < slot.capacity:
                return slot
        return None

    def send(self, used: list[Slot]) -> list[str]:
        """End a batch. Returns the ids of the slots that were let go."""
        self._batch += 1
        for slot in used:
            slot.is_out = True
        dropped = [slot for slot in self._slots if self._is_spent(slot)]
        for slot in dropped:
            self._slots.remove(slot)
        return [slot.mapping.id for slot in dropped]

    def _free_slots(self, size: int) -> list[Slot]:
        return [slot for slot in self._slots if size <= slot.capacity <= 4 * size and self._is_free(slot)]

    def _is_free(self, slot: Slot) -> bool:
        is_back = not slot.is_out or slot.flags[RETURNED] > 0
        core.fence()
        return is_back and not slot.flags[EXPORTED] and not slot.is_leased

    def _is_spent(self, slot: Slot) -> bool:
        if slot.is_out and not (slot.flags[RECEIVED] or slot.flags[RETURNED]):
            slot.since = self._batch
            return False
        patience = _LONGEST_IDLE if self._is_free(slot) else _LONGEST_LEASE
        return slot.flags[EXPORTED] > 0 or self._batch - slot.since > patience

    def _add(self, size: int) -> Slot:
        self._slots.append(Slot.create(self.store, size))
        return self._slots[-1]


class _Mapped(dict[str, Slot]):
    """The consumer's mappings of one worker's slots."""


class Consumer(process.State):
    def __init__(self) -> None:
        self.by_worker = core.WeakTable[int, _Mapped]()

    def after_fork(self) -> None:
        for mapped in self.by_worker.values():
            mapped.clear()


def receive(store: Store, worker: int, ids: list[str], dropped: list[str], pinned: bool) -> list[Lease]:
    mapped, leases = _mapped_for(worker), []
    for segment in dropped:
        mapped.pop(segment, None)
    if pinned:
        _return_after_queued_work()
    for segment in ids:
        if segment not in mapped:
            mapped[segment] = Slot(attachment.on_host.by_id(store, segment, "r+", through_hold=False))
            if pinned:
                gpu.pin_whole(mapped[segment].mapping)
        slot = mapped[segment]
        leases.append(slot.new_lease())
        slot.delay = _Delay() if pinned else None
        slot.return_after(slot.delay or leases[-1])
        slot.flags[RECEIVED] = 1
    return leases


def _mapped_slots() -> list[Slot]:
    return [slot for mapped in process.current[Consumer].by_worker.values() for slot in list(mapped.values())]


def _return_after_queued_work() -> None:
    with process.guard():
        mapped, delays = _mapped_slots(), []
        late = sum(slot.delay is None and slot.returner is not None and slot.returner() is not None for slot in mapped)
        for slot in filter(lambda slot: slot.delay is not None and not slot.is_leased, mapped):
            delays.append(slot.delay)
            slot.flags[RECEIVED] = 0
            slot.delay = None
    if delays:
        # While a slot is late, its worker makes new ones, and each must be pinned.
        gpu.keep_for_all_work(delays, _PATIENCE_FOR_LATE_SLOTS if late > _MOST_LATE else 0)


def _mapped_for(worker: int) -> _Mapped:
    by_worker = process.current[Consumer].by_worker
    if (mapped := by_worker.get(worker)) is None:
        mapped = _Mapped()
        # The worker's Process owns them, so that they go when the loader is done with it, whoever's loader it is.
        for child in multiprocessing.active_children():
            if child.pid == worker:
                vars(child)[_OWNED] = by_worker[worker] = mapped
    return mapped


def forget(worker: object) -> None:
    """Unmap the slots of a worker's `multiprocessing.Process` that has left."""
    vars(worker).pop(_OWNED, None)
