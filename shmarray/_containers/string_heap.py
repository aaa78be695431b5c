"""The strings of a `Vector`. Each is its length and its bytes; an element is its offset, so one write replaces it.

Strings are only ever added at the end. Once half of the heap is dead, the writer moves the live ones to the front. It
copies a string to where no element points, and then changes the element, so the vector is whole at every step.

A reader may still be at the old place when that is used again. So the writer first raises `reuses`, and a reader that
finds it changed reads again. It never waits for a writer that is stopped or dead.
"""

import contextlib
import struct

import numpy as np

from shmarray._arrays import Array
from shmarray._arrays.growing import Growing
from shmarray._client import Store
from shmarray._core import core
from shmarray._errors import StoreFullError

# Offset 0 is the empty string.
_LENGTH = struct.Struct("<Q")
_LEAST_DEAD = 64 << 10
# The live strings move in so many steps, and need the room of one step.
_STEPS = 16


def record(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


class StringHeap:
    """All but `read` need the vector's lock."""

    def __init__(self, header: Array) -> None:
        self.store = Growing(header)

    @property
    def _bytes(self) -> memoryview:
        return self.store.bytes.data

    @property
    def _lengths(self) -> Array:
        return np.ndarray(len(data := self.store.bytes) - _LENGTH.size + 1, "<i8", data, 0, (1,))

    @classmethod
    def create(cls, store: Store) -> "StringHeap":
        heap = cls(Growing.create(store, 0).header)
        heap.store.used = _LENGTH.size
        return heap

    def read(self, offset: int, reuses: int) -> bytes | None:
        """None if the string may have moved. `reuses` is from before the offset was read."""
        start, (length,) = offset + _LENGTH.size, _LENGTH.unpack_from(heap := self._bytes, offset)
        # A wrong length could lead through all the address space.
        if self.store.reuses != reuses:
            return None
        data = heap[start : start + length].tobytes()
        return data if self.store.reuses == reuses else None

    def add(self, records: bytes) -> int:
        """The offset of the first."""
        start = self.store.used
        self.store.reserve(end := start + len(records))
        self._bytes[start:end] = records
        self.store.used = end
        return start

    def size_at(self, offset: int) -> int:
        return offset and _LENGTH.size + int(self._lengths[offset])

    def size_of(self, offsets: Array) -> int:
        return int((self._lengths[offsets[offsets > 0]] + _LENGTH.size).sum())

    def note_live(self, size: int) -> None:
        """After their elements are written. So a kill leaves the count too low, which only makes `tidy` run early."""
        self.store.live += size

    def note_dead(self, size: int) -> None:
        """Before their elements go."""
        self.store.live = max(self.store.live - size, 0)

    def tidy(self, elements: Array) -> None:
        """The work is in proportion to the bytes that have died since the last time."""
        live = self.store.live
        if self.store.used - live > max(live, elements.nbytes, _LEAST_DEAD):
            with contextlib.suppress(StoreFullError):
                self._compact(elements)

    def _compact(self, elements: Array) -> None:
        indices = np.flatnonzero(elements)
        indices = indices[np.argsort(elements[indices], kind="stable")]
        offsets = elements[indices].astype(np.int64)
        sizes = self._lengths[offsets] + _LENGTH.size
        end = _LENGTH.size + int(sizes.sum())
        in_place = np.count_nonzero(offsets == _side_by_side(sizes, _LENGTH.size))
        if in_place < len(indices):
            self._slide(elements, indices[in_place:], offsets[in_place:], sizes[in_place:], end)
        self.store.begin_reuse()
        self.store.used, self.store.live = end, end - _LENGTH.size
        self.store.trim(2 * end)

    def _slide(self, elements: Array, indices: Array, offsets: Array, sizes: Array, end: int) -> None:
        """Move the strings, which are in order, so that they lie side by side up to `end`."""
        total = int(sizes.sum())
        front, gap = end - total, max(total // _STEPS, int(sizes.max()))
        # No string may overwrite itself, so the first few make way, by going to the far end.
        if count := int(np.searchsorted(offsets, front + gap)):
            far_end, size = self.store.used, int(sizes[:count].sum())
            self.store.reserve(far_end + size)
            self.store.used = far_end + size
            offsets[:count] = self._move(elements, indices[:count], offsets[:count], sizes[:count], far_end)
            indices, offsets, sizes = (np.roll(each, -count) for each in (indices, offsets, sizes))
        ends, done = front + np.cumsum(sizes), 0
        while done < len(indices):
            step = slice(done, int(np.searchsorted(ends, offsets[done], "right")))
            self.store.begin_reuse()
            self._move(elements, indices[step], offsets[step], sizes[step], int(ends[done] - sizes[done]))
            done = step.stop

    def _move(self, elements: Array, indices: Array, offsets: Array, sizes: Array, to: int) -> Array:
        targets = _side_by_side(sizes, to)
        # Strings that are neighbours already go in one copy.
        firsts = np.flatnonzero(np.diff(offsets - targets, prepend=offsets[0] - to - 1))
        runs = offsets[firsts].tolist(), targets[firsts].tolist(), np.add.reduceat(sizes, firsts).tolist()
        heap = self._bytes
        for source, target, size in zip(*runs, strict=True):
            heap[target : target + size] = heap[source : source + size]
        core.fence()
        # By index, each element is one store. A slice would be copied as bytes.
        elements[indices] = targets
        return targets


def _side_by_side(sizes: Array, start: int) -> Array:
    offsets: Array = start + np.cumsum(sizes) - sizes
    return offsets
