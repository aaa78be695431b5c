"""The slots that one process has mapped for a stream, as its writer and as its reader.

Both sets are only caches. An unread message has a hold on its slot, and a view holds it as any array does. So dropping
a slot here is always safe, and a thread drops those that have not been used for a while.
"""

import contextlib
import time
import weakref

from shmarray._client import Mapping, Store, attachment
from shmarray._client.backings import shared_memory
from shmarray._core import core
from shmarray._errors import StoreFullError
from shmarray._os import memory, native, process
from shmarray._store import holds
from shmarray._transport.ring import Ring
from shmarray._transport.slots import EXPORTED, WRITER, Lease, Slot

_IDLE_SECONDS = 2.0
_MILLISECONDS_BETWEEN_LOOKS = 500
_FEWEST_KEPT, _MOST_KEPT = 64, 1024


class Pool:
    """A writer's slots, with the one that was used last at the end."""

    def __init__(self, ring: Ring, maxsize: int) -> None:
        self._ring = ring
        self._most = min(max(_FEWEST_KEPT, 2 * maxsize), _MOST_KEPT)
        self._slots: list[Slot] = []
        # It marks this pool's loans, and is another object in a forked child.
        self.token = object()
        self.is_watched = False

    def take(self, size: int) -> Slot:
        """The free slot of about that size which was used last, or a new one. It is the caller's until `put_back`."""
        passed, largest, found = self._ring.passed(), 2 * size + memory.PAGE, None
        for slot in self._slots[::-1]:
            if slot.position >= passed:
                continue
            if slot.flags[EXPORTED]:
                self._drop(slot)
            elif found is None and size <= slot.capacity <= largest:
                found = slot if self._take_if_free(slot, passed) else None
            elif slot.borrowed and self._take_if_free(slot, passed):
                self._slots.insert(0, slot)
        return found or self._create(size)

    def put_back(self, slot: Slot) -> None:
        """It now has a message or a loan, or is free again."""
        slot.since = time.monotonic()
        self._slots.append(slot)
        if len(self._slots) > self._most:
            for oldest in self._slots[:1]:
                self._drop(oldest)
        if not self.is_watched:
            process.current[SlotCaches].watch(self)

    def lend(self, size: int) -> Lease:
        """The slot is free again when the lease has died, unless a message has been sent in it."""
        slot = self.take(size)
        slot.set_leased(WRITER, True)
        lease = lease_for(slot, WRITER, slot.mapping)
        lease.pool, slot.mapping.loan = self.token, weakref.ref(lease)
        self.put_back(slot)
        return lease

    def _take_if_free(self, slot: Slot, passed: int) -> bool:
        """Take it out of the pool, and give back what its last message had borrowed."""
        core.fence()
        if (position := slot.position) >= passed or slot.is_flagged():
            return False
        try:
            self._slots.remove(slot)
        except ValueError:
            return False
        # Another thread or a signal handler may have taken it, used it and put it back meanwhile.
        if slot.position != position or slot.is_flagged():
            self._slots.append(slot)
            return False
        while slot.borrowed:
            lender, reader = slot.borrowed.pop()
            lender.count_lending(reader, -1)
        return True

    def _create(self, size: int) -> Slot:
        try:
            slot = Slot.create(self._ring.store, size)
        except StoreFullError:
            if not self._give_up_free_slots():
                raise
            slot = Slot.create(self._ring.store, size)
        slot.hold = holds.PartOf(self._ring.id).entry(slot.mapping.id)
        return slot

    def _give_up_free_slots(self) -> bool:
        """At once, although readers still have them mapped."""
        passed = self._ring.passed()
        free = [slot for slot in self._slots[:] if self._take_if_free(slot, passed)]
        for slot in free:
            slot.flags[EXPORTED] = 1
            shared_memory.shrink(slot.mapping, memory.PAGE, slot.mapping.descriptor.size)
        return bool(free)

    def _drop(self, slot: Slot) -> None:
        # The flag also tells readers that it is not worth keeping mapped.
        slot.flags[EXPORTED] = 1
        with contextlib.suppress(ValueError):
            self._slots.remove(slot)

    def expire(self, before: float) -> list[Slot]:
        """Drop the slots that were last used `before`. If the writer is busy, unread ones stay."""
        passed, is_busy = self._ring.passed(), any(slot.since >= before for slot in self._slots)
        for slot in self._slots[:]:
            if slot.borrowed and self._take_if_free(slot, passed):
                self._slots.insert(0, slot)
        old = [slot for slot in self._slots if slot.since < before and not (is_busy and slot.position >= passed)]
        for slot in old:
            self._drop(slot)
        return old

    def clear(self) -> None:
        self._slots, self.token = [], object()

    def __len__(self) -> int:
        return len(self._slots)


class Mapped:
    """The slots that a reader has mapped."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._slots: dict[str, Slot] = {}
        self.is_watched = False

    def open(self, segment: str, read_only: bool) -> tuple[Slot, Mapping]:
        if (slot := self._slots.get(segment)) is None:
            slot = Slot(attachment.on_host.by_id(self._store, segment, "r+", through_hold=True))
            slot.since = time.monotonic()
            with process.guard():
                self._drop_useless()
                slot = self._slots.setdefault(segment, slot)
                process.current[SlotCaches].watch(self)
        slot.since = time.monotonic()
        if not read_only:
            slot.mapping.loan = None
            return slot, slot.mapping
        # A write through torch must neither show in another message nor hide the next one.
        if (mapping := slot.read_only) is None or slot.is_leased or slot.flags[EXPORTED] or mapping.has_stray_write():
            slot.read_only = mapping = attachment.read_only_beside(slot.mapping)
            mapping.export_flag = EXPORTED
        return slot, mapping

    def _drop_useless(self) -> None:
        for segment, slot in list(self._slots.items()):
            if slot.flags[EXPORTED] or len(self._slots) > _MOST_KEPT:
                self._slots.pop(segment, None)

    def expire(self, before: float) -> list[Slot]:
        return [self._slots.pop(key) for key, slot in list(self._slots.items()) if slot.since < before]

    def clear(self) -> None:
        self._slots = {}

    def __len__(self) -> int:
        return len(self._slots)


def lease_for(slot: Slot, reader: int, mapping: Mapping) -> Lease:
    """For a reader that has set its flag."""
    lease = slot.new_lease(mapping)
    lease.reader = reader
    slot.return_after(lease, reader)
    return lease


class SlotCaches(process.State):
    """The caches that have slots, by their `id`. A thread runs only while there are some."""

    def __init__(self) -> None:
        self._watched = core.WeakTable[int, Pool | Mapped]()
        self._has_thread = False

    def watch(self, cache: Pool | Mapped) -> None:
        with process.guard():
            self._watched[id(cache)] = cache
            if not self._has_thread:
                # Without a thread, as at exit, the slots stay until the stream is dropped.
                with contextlib.suppress(RuntimeError):
                    native.start_thread(self._expire_while_any_are_left)
                    self._has_thread = True
            cache.is_watched = True

    def after_fork(self) -> None:
        for cache in self._watched.values():
            cache.clear()
            cache.is_watched = False

    def _expire_while_any_are_left(self) -> None:
        # Not `native.sleep`, which would start gevent's loop in this thread.
        sleep = native.select.poll().poll
        # First, so that this thread is not at work if its starter forks in C next.
        sleep(_MILLISECONDS_BETWEEN_LOOKS)
        while self._expire():
            sleep(_MILLISECONDS_BETWEEN_LOOKS)

    def _expire(self) -> bool:
        # Unmapped after the guard is released, since that may take long.
        dropped = []
        with process.guard():
            for cache in self._watched.values():
                dropped += cache.expire(time.monotonic() - _IDLE_SECONDS)
                # In this order, since a writer adds a slot and then looks at `is_watched`.
                cache.is_watched = False
                if len(cache):
                    cache.is_watched = True
                    continue
                self._watched.discard(id(cache))
            self._has_thread = self._watched.count() > 0
            return self._has_thread
