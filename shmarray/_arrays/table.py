"""The plan that every segment is made from: where each array will lie, and what is to be copied there."""

import os
import time

from shmarray._arrays import Array, OnGpu, dtypes, layout
from shmarray._arrays.overlap import Span
from shmarray._arrays.places import Place
from shmarray._client import Mapping, Store, allocation
from shmarray._client.backings import Backing, Draft
from shmarray._client.backings.shared_memory import SHARED_MEMORY
from shmarray._client.creation import UNNAMED, Naming
from shmarray._client.pages import Piece
from shmarray._store.descriptor import ARRAY, CUDA, FILE, REPLAY, TABLE, ArrayEntry, Descriptor


class Table:
    def __init__(self, backing: Backing = SHARED_MEMORY) -> None:
        self.backing = backing
        self.entries: list[ArrayEntry] = []
        # The bytes of the new segment, and of the arrays in it.
        self.size = self.nbytes = 0
        # Contiguous sources, which are copied as plain bytes while the pages are committed.
        self.pieces: list[Piece] = []
        # By index: the other sources, which are copied afterwards.
        self.copies: dict[int, Array] = {}
        # By index: the arrays that stay in another segment, and whether each may be written to.
        self.references: dict[int, tuple[Mapping, bool]] = {}
        # By id: those other segments, each with its index in `Descriptor.refers`.
        self.parts: dict[str, tuple[int, Mapping]] = {}
        self._referred: list[int] = []

    def add(self, array: Array, *, keep_strides: bool = False) -> None:
        """Plan a copy. With `keep_strides`, an array without gaps keeps its layout, such as torch's channels-last."""
        shape, strides, size, flags = array.shape, array.strides, array.nbytes, array.flags
        self.nbytes += size
        if keep_strides and (span := layout.extent(shape, strides, array.itemsize)[1]) <= size:
            size, contiguous = span, True
        else:
            strides, contiguous = layout.packed_strides(shape, array.itemsize, flags.fnc), flags.forc
        offset = 0
        if size and contiguous and self.backing.device is None and type(array) is not OnGpu:
            offset = self.add_bytes(array, size)
        elif size:
            offset, self.copies[len(self.entries)] = self._reserve(size), array
        self.entries.append(ArrayEntry(dtypes.encode(array.dtype), shape, strides, offset))

    def add_view(self, span: Span, index: int) -> None:
        """Plan one of the arrays that share the bytes of `span`."""
        array, readonly = span.views[index], span.is_readonly(index)
        if span.offset is None:
            # Every element stays as aligned as it was.
            gap = span.address % self.backing.alignment
            span.offset = self._reserve(gap + span.size) + gap
            self.pieces.append(Piece(span.offset, span.address, span.size, span.views))
            self.nbytes += span.size
        offset = span.offset + layout.address_of(array) - span.address
        self.entries.append(
            ArrayEntry(dtypes.encode(array.dtype), array.shape, array.strides, offset, readonly=readonly)
        )

    def add_room(self, entry: ArrayEntry, size: int) -> None:
        """Plan an array that the caller fills."""
        entry.offset = self._reserve(size) if size else 0
        self.nbytes += size
        self.entries.append(entry)

    def add_reference(self, array: Array, place: Place, *, readonly: bool = False) -> None:
        """Plan an array that is in the store already."""
        entry = place.entry(array)
        entry.readonly = readonly
        if place.memory.id not in self.parts:
            self.parts[place.memory.id] = len(self.parts), place.memory
            self._referred.append(0)
        entry.segment = self.parts[place.memory.id][0]
        self.references[len(self.entries)] = place.memory, array.flags.writeable
        self._referred[entry.segment] += array.nbytes
        self.entries.append(entry)

    def add_bytes(self, array: Array, size: int) -> int:
        offset = self._reserve(size)
        self.pieces.append(Piece(offset, layout.address_of(array), size, array))
        return offset

    def describe(self, type_name: str = ARRAY) -> Descriptor:
        descriptor = Descriptor(type_name, self.size, self.nbytes, self.entries, time.time(), os.getpid())
        if self.parts:
            descriptor.refers = tuple(self.parts)
            # Views that overlap count for no more than the segment that they lie in.
            descriptor.nbytes += sum(min(self._referred[i], part.descriptor.size) for i, part in self.parts.values())
            descriptor.growing = tuple(part.id for _, part in self.parts.values() if part.descriptor.grows)
            descriptor.counted = tuple(
                part.id for _, part in self.parts.values() if part.descriptor.needs in ((TABLE,), (REPLAY,))
            )
            descriptor.gpus = tuple(part.descriptor.gpu for _, part in self.parts.values() if part.descriptor.gpu)
            descriptor.files = tuple(
                part.descriptor.file.path for _, part in self.parts.values() if part.descriptor.file
            )
            descriptor.needs = (CUDA,) * bool(descriptor.gpus) + (FILE,) * bool(descriptor.files)
        return descriptor

    def allocate(
        self, store: Store, descriptor: Descriptor, naming: Naming = UNNAMED, *, zeroed: bool = False
    ) -> Draft:
        """The segment, with `pieces` copied in. Nobody else can find it until it is published or referred to."""
        return allocation.allocate(store, descriptor, self.backing, naming, self.pieces, zeroed=zeroed)

    def _reserve(self, size: int) -> int:
        offset = self.size + -self.size % self.backing.alignment
        self.size = offset + size
        return offset


def describe_bytes(size: int) -> Descriptor:
    """Describe a segment of raw bytes that other values or messages refer to."""
    return Descriptor(ARRAY, size, size, [ArrayEntry("|u1", (size,), (1,))], time.time(), os.getpid())
