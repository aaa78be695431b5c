"""A message is a record whose arrays lie in *blocks*. Loaders and streams both write and read it here.

A large block gets a slot to itself, and the reader makes its arrays over a lease. Small ones go with the record, and
the reader gets a private copy of each. So an array that is kept keeps only about its own memory.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shmarray._arrays import Array, copying, dtypes, layout, places
from shmarray._client import Mapping, Mode
from shmarray._core import core
from shmarray._pickling import moved, packing, records, values
from shmarray._pickling.records import MessageHeader, Outside
from shmarray._store.descriptor import ArrayEntry
from shmarray._transport.slots import Mapped, Pool

# A smaller block is quicker to copy twice.
SMALLEST_IN_SLOT = 128 << 10
# A longer record is itself put in a slot. What takes its place has this type, and three entries for its parts.
LONGEST_RECORD = 256 << 10
_IN_A_SLOT = ""


class Block(NamedTuple):
    """Bytes that no other block's arrays view."""

    size: int
    # For each of its arrays: the index in the message's table, the array, and its offset and strides in the block.
    members: list[tuple[int, Array, int, tuple[int, ...]]]

    @classmethod
    def alone(cls, index: int, array: Array) -> "Block":
        return cls(array.nbytes, [(index, array, 0, layout.strides_of_copy(array))])

    def write(self, target: Any, start: int) -> None:
        for _, array, offset, strides in self.members:
            view: Array = np.ndarray(array.shape, array.dtype, target, start + offset, strides)
            if all(strides):
                copying.copy(view, array)
            else:
                once = tuple(slice(None if stride else 1) for stride in strides)
                view[once] = array[once]


class Message:
    """One that is being written. It keeps the leases of its slots."""

    def __init__(self, packed: packing.Packed, pool: Pool) -> None:
        self._header, self._pool = MessageHeader(packed.type, list[Any](packed.leaves), packed.pickle, []), pool
        self._small: list[Block] = []
        self._outside: dict[Outside, int] = {}
        self.entries = self._header.entries
        self.leases: dict[str, core.Lease] = {}

    def add_copy(self, block: Block) -> None:
        if block.size < SMALLEST_IN_SLOT:
            self._describe(block, len(self._header.sources), 0)
            self._header.sources.append(block.size)
            self._small.append(block)
        else:
            block.write(lease := self._pool.take(block.size), 0)
            self.add_in_slot(block, lease, 0)

    def add_in_slot(self, block: Block, lease: core.Lease, start: int, mode: Mode = "r+") -> None:
        """It lies there already."""
        self._describe(block, self._source_for(lease, mode), start)

    def add_in_store(self, block: Block, place: places.Place) -> None:
        self._describe(block, self._source((place.value.id, place.memory.id, place.memory.mode, False)), place.offset)

    def _source_for(self, lease: core.Lease, mode: Mode) -> int:
        self.leases[segment := lease.base.id] = lease
        return self._source((segment, segment, mode, True))

    def _source(self, outside: Outside) -> int:
        if (index := self._outside.get(outside)) is None:
            index = self._outside[outside] = len(self._header.sources)
            self._header.sources.append(outside)
        return index

    def _describe(self, block: Block, source: int, start: int) -> None:
        for index, array, offset, strides in block.members:
            self.entries[index] = ArrayEntry(
                dtypes.encode(array.dtype), array.shape, strides, start + offset, None, source
            )

    def finish(self) -> tuple[bytes, bytearray]:
        """The record's head and its data."""
        header, size, pickled = self._header, sum(block.size for block in self._small), self._header.pickle or b""
        if size + len(pickled) < LONGEST_RECORD and len(head := records.encode(header)) < LONGEST_RECORD:
            self._write_small(data := bytearray(size), 0)
            return head, data
        head = records.encode(MessageHeader(header.type, header.entries, header.pickle and b""))
        memoryview(lease := self._pool.take(len(head) + len(pickled) + size))[: len(head)] = head
        memoryview(lease)[len(head) : len(head) + len(pickled)] = pickled
        self._write_small(lease, len(head) + len(pickled))
        sizes, source = (len(head), len(pickled), size), self._source_for(lease, "r+")
        starts = itertools.accumulate(sizes, initial=0)
        parts = [ArrayEntry("|u1", (n,), (1,), start, None, source) for n, start in zip(sizes, starts, strict=False)]
        return records.encode(MessageHeader(_IN_A_SLOT, parts, None, header.sources)), bytearray()

    def _write_small(self, target: Any, start: int) -> None:
        for block in self._small:
            block.write(target, start)
            start += block.size


# For each of a header's sources: a size, a lease, or a value and the mapping that has its bytes.
Opened = list[int | core.Lease | tuple[Mapping, Mapping]]


def open_sources(header: MessageHeader, mapped: Mapped, readonly: bool) -> Opened:
    """While the message is still sure to have them."""
    opened: Opened = []
    for source in header.sources:
        if isinstance(source, int):
            opened.append(source)
            continue
        value, memory, mode, is_slot = source
        if is_slot:
            opened.append(mapped.lease(value, readonly or mode == "r"))
        else:
            held = values.attacher.as_sent(mapped.store, value, mode := "r" if readonly else mode)
            opened.append((held, held if memory == value else values.attacher.as_sent(mapped.store, memory, mode)))
    return opened


def read(header: MessageHeader, data: Any, opened: Sequence[Any], readonly: bool) -> Any:
    pickled: Any = header.pickle
    if header.type == _IN_A_SLOT:
        head, pickled, data = (memoryview(opened[-1])[e.offset : e.offset + e.shape[0]] for e in header.entries)
        header = records.decode(head)
        pickled = None if header.pickle is None else pickled
    sources, start, arrays = list(opened), 0, []
    for index, size in enumerate(opened):
        if type(size) is int:
            sources[index], start = memoryview(data)[start : start + size], start + size
    for entry in header.entries:
        source, is_readonly = sources[entry.segment or 0], readonly or entry.readonly
        if type(source) is tuple:
            arrays.append(places.array_at(source[0], source[1], entry))
            continue
        if type(source) is memoryview:
            source = sources[entry.segment or 0] = core.ReadOnly(bytes(source)) if is_readonly else bytearray(source)
        arrays.append(np.ndarray(entry.shape, dtypes.decode(entry.dtype), source, entry.offset, entry.strides))
        if is_readonly:
            arrays[-1].flags.writeable = False
    return packing.unpack(header.type, arrays, pickled) if arrays else moved.loads(pickled)
