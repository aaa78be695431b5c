"""Slots: segments that one process writes large arrays into again and again, and that both sides keep mapped.

A slot counts its users. Each *lease* is one, and is the base of every array over the slot. So is a stream's message,
and a loader's batch that is on its way counts as UNREAD. If a view may outlive its lease, because it is shared or
inherited by a fork, the slot is *exported* for good.

The writer uses a slot again only if it has no users and is not exported. It drops any other slot sooner or later, and
the store frees that with its last view, as it does any array. So a count that a killed process never lowers costs one
slot, and holds up nobody.
"""

import collections
import contextlib
import math
import operator
import time
import weakref
from collections.abc import Callable, Iterable

from shmarray._arrays import Array, places
from shmarray._arrays.table import Table, describe_bytes
from shmarray._client import Mapping, Store, attachment
from shmarray._client.backings import shared_memory
from shmarray._core import core
from shmarray._errors import NotFoundError, StoreFullError
from shmarray._os import memory, native, process

UNREAD = 1 << 32
_WORDS = 64
_IDLE_SECONDS = 2.0
_MILLISECONDS_BETWEEN_LOOKS = 500
_MOST_KEPT = 1024


class Slot(core.Slot):
    # When it was last used, by its owner's clock.
    since: float = 0
    # For a reader that may not write: its read-only mapping, and the last lease over that.
    read_only: "tuple[Mapping, weakref.ref[core.Lease]] | None" = None

    @classmethod
    def over(cls, mapping: Mapping) -> "Slot":
        slot = cls(mapping, mapping.descriptor.size - _WORDS)
        mapping.export_flag = slot.capacity + 8
        return slot

    def lease_read_only(self) -> core.Lease:
        """A write through torch must neither show in another message nor hide the next one."""
        mapping, last = self.read_only or (None, None)
        if mapping is None or last is None or last() is not None or self.is_exported or mapping.has_stray_write():
            mapping = attachment.read_only_beside(self.mapping)
            mapping.export_flag = self.mapping.export_flag
        lease = self.lease(mapping)
        lease.is_readonly, self.read_only = True, (mapping, weakref.ref(lease))
        return lease


def owner_of(array: Array) -> object:
    """Its lease, unless it has none or something such as a DLPack capsule hides that. Otherwise its last base."""
    owner: object = array
    while type(owner) is not core.Lease and isinstance(owner, places.VIEWS):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner


class Cache:
    """Slots that a process has mapped. With no `clock` of its own, a thread drops those that have been idle."""

    def __init__(self, store: Store, clock: Callable[[], float] | None = None) -> None:
        self.store, self.clock, self.is_timed = store, clock or time.monotonic, clock is None
        self.clear()

    def clear(self) -> None:
        self.by_id: dict[str, Slot] = {}

    def expire(self, before: float) -> list[Slot]:
        """The caller drops them, which may take long."""
        return self._remove(slot for slot in list(self.by_id.values()) if slot.since < before or slot.is_exported)

    def is_empty(self) -> bool:
        return not self.by_id

    def _remove(self, slots: Iterable[Slot]) -> list[Slot]:
        return [slot for slot in slots if self.by_id.pop(slot.mapping.id, None)]

    def _add(self, slot: Slot) -> Slot:
        with process.guard():
            slot.since = self.clock()
            self.expire(sorted(each.since for each in self.by_id.values())[_MOST_KEPT // 2] if self._is_full() else 0)
            process.current[Caches].watch(self)
            return self.by_id.setdefault(slot.mapping.id, slot)

    def _is_full(self) -> bool:
        return len(self.by_id) >= _MOST_KEPT


class Mapped(Cache):
    """A reader's."""

    def lease(self, segment: str, read_only: bool) -> core.Lease:
        process.notice_fork()
        if (slot := self.by_id.get(segment)) is None:
            slot = self._add(Slot.over(attachment.on_host.by_id(self.store, segment, "r+", through_hold=True)))
        slot.since = self.clock()
        if read_only:
            return slot.lease_read_only()
        slot.mapping.loan = None
        return slot.lease(slot.mapping)


class Pool(Cache):
    """A writer's. It keeps at most what has been in use at once, and one slot more."""

    def clear(self) -> None:
        super().clear()
        # In order of capacity.
        self._slots: tuple[Slot, ...] = ()
        self._most_in_use = 0

    def take(self, size: int) -> core.Lease:
        lease = core.lease_first_free(self._slots, size, 2 * size + memory.PAGE) or self._create(size)
        lease.slot.since = self.clock()
        return lease

    def _create(self, size: int) -> core.Lease:
        # In steps of an eighth or so, so that messages of varying size find a slot that fits.
        size = memory.round_up(size or 1, max(memory.PAGE, 1 << max(size.bit_length() - 4, 0)))
        capacities = [size, *(slot.capacity for slot in self._slots)]
        self._most_in_use = max(self._most_in_use, size + sum(slot.capacity for slot in self._slots if slot.users))
        self._give_up(sum(capacities) - self._most_in_use - max(capacities))
        (descriptor := describe_bytes(size + _WORDS)).carrier = True
        try:
            mapping = Table().allocate(self.store, descriptor).mapping
        except StoreFullError:
            if not self._give_up(sum(capacities)):
                raise
            mapping = Table().allocate(self.store, descriptor).mapping
        # Memory from the warm pool is not cleared.
        mapping.write(size, bytes(_WORDS))
        lease = Slot.over(mapping).lease(mapping)
        with process.guard():
            self._add(lease.slot)
            self._sort()
        return lease

    def _give_up(self, nbytes: int) -> bool:
        """So much of the free slots, the oldest first. It is freed at once, although readers still have them mapped."""
        wanted = nbytes
        for slot in sorted(self._slots, key=operator.attrgetter("since")) if nbytes > 0 else ():
            if nbytes > 0 and (lease := slot.lease_if_free()) is not None:
                slot.export()
                # It may have left the store.
                with contextlib.suppress(NotFoundError):
                    shared_memory.shrink(lease.base, 0, slot.capacity)
                nbytes -= slot.capacity
        return nbytes < wanted

    def _remove(self, slots: Iterable[Slot]) -> list[Slot]:
        for slot in (dropped := super()._remove(filter(self._may_drop, slots))):
            # It also tells readers that the slot is not worth keeping mapped.
            slot.export()
            self._most_in_use = max(self._most_in_use - slot.capacity * (not slot.users), 0)
        if dropped:
            self._sort()
        return dropped

    def _may_drop(self, slot: Slot) -> bool:
        """Unless a message has a hold on it, only this pool keeps it until it is read."""
        if is_unread := slot.users >= UNREAD:
            slot.since = self.clock()
        return not is_unread

    def _sort(self) -> None:
        self._slots = tuple(sorted(self.by_id.values(), key=operator.attrgetter("capacity")))


class StreamPool(Pool):
    """Its messages have holds. It counts them as users of their slots, other pools' too, until they have passed."""

    def __init__(self, store: Store, ring: core.Ring) -> None:
        super().__init__(store)
        self._ring = ring

    def clear(self) -> None:
        super().clear()
        # Each with what the ring's `passed` must reach. One that is forgotten here exports its slot.
        self._unread: collections.deque[tuple[int, core.Unread]] = collections.deque(maxlen=_MOST_KEPT)

    def note_sent(self, unread: list[core.Unread], until: int) -> None:
        for each in unread:
            self._unread.append((until, each))
        if unread and unread[0].slot.mapping.id not in self.by_id:
            process.current[Caches].watch(self)

    def settle(self) -> None:
        passed, unread = self._ring.passed(), self._unread
        try:
            while unread[0][0] <= passed:
                # Another thread may have taken the first.
                if (first := unread.popleft())[0] <= passed:
                    first[1].settle()
        except IndexError:
            pass

    def expire(self, before: float) -> list[Slot]:
        self.settle()
        before = math.inf if self._ring.is_shut else before
        is_busy = any(slot.since >= before for slot in self._slots) and not self._is_full()
        # A busy writer will need the slots of its backlog again.
        self._backlog = {id(each.slot) for _, each in self._unread.copy()} if is_busy else set()
        dropped = super().expire(before)
        if dropped or not is_busy:
            # Popped, since other threads add to it meanwhile.
            kept = []
            with contextlib.suppress(IndexError):
                while True:
                    slot = (last := self._unread.pop())[1].slot
                    if not slot.is_exported and (is_busy or slot.since >= before):
                        kept.append(last)
                    else:
                        dropped.append(slot)
            self._unread.extendleft(kept)
        return dropped

    def _may_drop(self, slot: Slot) -> bool:
        return slot.is_exported or id(slot) not in self._backlog

    def is_empty(self) -> bool:
        return not (self.by_id or self._unread)


class Caches(process.State):
    """The caches that have slots, by their `id`. A thread runs only while there are timed ones."""

    def __init__(self) -> None:
        self._watched = core.WeakTable[int, Cache]()
        self._has_thread = False

    def watch(self, cache: Cache) -> None:
        with process.guard():
            self._watched[id(cache)] = cache
            if cache.is_timed and not self._has_thread:
                # Without a thread, as at exit, the slots stay until the stream is dropped.
                with contextlib.suppress(RuntimeError):
                    native.start_thread(self._expire_while_any_are_left)
                    self._has_thread = True

    def after_fork(self) -> None:
        for cache in self._watched.values():
            cache.clear()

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
            timed = [cache for cache in self._watched.values() if cache.is_timed]
            for cache in timed:
                dropped += cache.expire(time.monotonic() - _IDLE_SECONDS)
            self._has_thread = not all(cache.is_empty() for cache in timed)
            return self._has_thread
