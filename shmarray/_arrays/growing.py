"""Bytes that grow in place, for every process at once.

The segment spans all the address space that it may ever need, and only its start is committed. So growth
moves nothing, and every view stays valid and shared. Where address space is limited, a process maps it again as it
grows, and old views keep the old mapping.
"""

import math
import weakref
from collections.abc import Callable

import numpy as np

from shmarray._arrays import Array, layout, memories, places
from shmarray._arrays.table import Table, describe_bytes
from shmarray._client import Mapping, Store, attachment, view_claims
from shmarray._client.backings import shared_memory
from shmarray._client.part_locks import PartLocks
from shmarray._client.value_lock import WritersLock
from shmarray._core import core
from shmarray._errors import FormatError, StoreFullError
from shmarray._os import limits, memory, process
from shmarray._store import sizes

# A header of 8-byte words comes first. Each is written by one store instruction, so it is never torn.
# Its last byte is that of `view_claims`.
_HEADER = 64
_USED, _COMMITTED, _REUSES, _LIVE = range(4)
# Address space is finite too: this lets a process have about two thousand.
_LARGEST_DEFAULT_SPAN = 64 << 30
_LARGEST_STEP = 16 << 20
_WORTH_GIVING_BACK = 1 << 20
# So much is never given back, and a view of it needs no claim, which takes a few system calls.
ALWAYS_KEPT = 256 << 10


class Growing:
    """It is made from `header`, which is the only array of it that a pickle has."""

    def __init__(self, header: Array) -> None:
        place = places.locate(header)
        if place is None or not place.memory.descriptor.grows:
            raise TypeError("a growing container cannot be copied into this one; store its elements instead")
        self.header, self._place, self._words = header, place, header.data
        self.writable = place.memory.mode == "r+" and header.flags.writeable
        self.span = place.memory.descriptor.size - _HEADER
        self.mapping, self.start = place.memory, _HEADER
        self.locks = PartLocks(place.memory)
        self.writers_lock = WritersLock(place.memory.store, place.memory.id, math.inf, None)
        self._bytes, self._is_whole = self._bytes_in(place.memory), len(place.memory) >= place.memory.descriptor.size
        self._claimed: weakref.ref[Array] | None = None

    @property
    def bytes(self) -> Array:
        """At least those that are committed now. The rest must not be touched."""
        if not self._is_whole and self.mapping.is_outgrown():
            with process.guard():
                if (old := self.mapping).is_outgrown():
                    new = attachment.on_host.by_id(old.store, old.id, old.mode, through_hold=True)
                    self._bytes, self.mapping = self._bytes_in(new), new
        return self._bytes

    def _bytes_in(self, mapping: Mapping) -> Array:
        entry = layout.packed_entry((mapping.extent - _HEADER,), np.dtype(np.uint8), False)
        entry.offset = _HEADER
        array = places.array_at(
            mapping if self._place.value is self._place.memory else self._place.value, mapping, entry
        )
        array.flags.writeable &= self.header.flags.writeable
        return array

    @classmethod
    def create(cls, store: Store, capacity: int, span: int | None = None) -> "Growing":
        span = span or max(min(limits.machine_memory().limit, _LARGEST_DEFAULT_SPAN), 2 * capacity)
        entry = layout.packed_entry((_HEADER // 8,), np.dtype(np.uint64), False)
        descriptor = describe_bytes(memory.round_up(span, memory.HUGE_PAGE))
        descriptor.arrays, descriptor.nbytes, descriptor.grows = [entry], _HEADER, True
        value = Table().allocate(store, descriptor).mapping
        header = places.array_at(value, value, entry)
        header[_COMMITTED] = memory.PAGE
        growing = cls(header)
        growing.reserve(capacity, exactly=True)
        return growing

    @property
    def used(self) -> int:
        """The container's own count. Raising it shows other processes the bytes that were written before."""
        if (count := self._words[_USED]) > self.span:
            raise FormatError(f"a stored container is damaged: it claims {count} elements")
        core.fence()
        return count

    @used.setter
    def used(self, count: int) -> None:
        core.fence()
        self._words[_USED] = count

    @property
    def reuses(self) -> int:
        """What a reader has read is right if this is the same before and after."""
        core.fence()
        count = self._words[_REUSES]
        core.fence()
        return count

    def begin_reuse(self) -> None:
        """Call it before bytes at which a reader may still be are overwritten or given back."""
        core.fence()
        self._words[_REUSES] += 1
        core.fence()

    @property
    def live(self) -> int:
        """A second count of the container's, which only writers look at."""
        return self._words[_LIVE]

    @live.setter
    def live(self, count: int) -> None:
        self._words[_LIVE] = count

    def claim(self, size: int) -> Array:
        """At least the first `size` bytes, or all. From now on `trim` spares them, while they have a view."""
        claimed = None if self._claimed is None else self._claimed()
        if claimed is None or len(claimed) < size:
            size, whole = 1 << (size - 1).bit_length(), self.bytes
            address, writeable = layout.address_of(whole), self.header.flags.writeable
            claimed = memories.bytes_at(address, min(size, len(whole)), whole, writeable=writeable)
            vars(claimed.base)["claim"] = view_claims.claim(self.mapping, size)
            self._claimed = weakref.ref(claimed)
        return claimed

    def locked(self, part: int = 0, is_worth_waiting: Callable[[], bool] | None = None) -> core.Handle:
        """Use it in a `with`. A killed owner releases it."""
        self.require_writable()
        return self.locks.hold(part, is_worth_waiting)

    def require_writable(self) -> None:
        if not self.writable:
            raise ValueError("it was attached read-only or copy-on-write; attach it with mode 'r+' to change it")

    def reserve(self, size: int, *, exactly: bool = False) -> None:
        """Commit at least the first `size` bytes. The caller has the lock."""
        committed, needed = self._words[_COMMITTED], _HEADER + size
        if committed % memory.PAGE or not 0 < committed <= _HEADER + self.span:
            raise FormatError(f"a stored container is damaged: it claims {committed} bytes")
        if needed <= committed:
            return
        if size > self.span:
            raise StoreFullError(
                f"{sizes.show(size)} is more than the {sizes.show(self.span)} that this container can grow to; "
                "make it with a larger `capacity`"
            )
        ample = min(max(needed, committed + min(committed, _LARGEST_STEP)), _HEADER + self.span)
        try:
            self._words[_COMMITTED] = shared_memory.grow(self.mapping, committed, needed if exactly else ample)
        except StoreFullError:
            if exactly:
                raise
            self.reserve(size, exactly=True)

    def trim(self, size: int) -> None:
        """As `shrink`, if that frees most of it, and sparing what is claimed. The caller has lowered `used`."""
        most = (self._words[_COMMITTED] - _WORTH_GIVING_BACK) // 2
        if size < most and (size := max(size, ALWAYS_KEPT, view_claims.claimed(self.mapping))) < most:
            self.begin_reuse()
            self.shrink(size)

    def shrink(self, size: int) -> None:
        """Give back all but the first `size` bytes. The caller has the lock."""
        committed, kept = self._words[_COMMITTED], memory.round_up(_HEADER + size, memory.PAGE)
        if kept < (committed := min(committed, _HEADER + len(self.bytes))):
            self._words[_COMMITTED] = kept
            shared_memory.shrink(self.mapping, kept, committed)
