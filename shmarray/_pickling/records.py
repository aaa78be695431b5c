"""A record is an object as a *head*, which is a MessagePack `Header`, and the bytes of its arrays.

Where it is one run of bytes, that is a 4-byte length, the head, and then, aligned, the arrays.
"""

import collections
import functools
import io
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shmarray._arrays import Array, OnGpu, copying, dtypes, layout
from shmarray._arrays.table import Table
from shmarray._client import Mapping, Mode, Store
from shmarray._errors import CudaError
from shmarray._interop import adapters
from shmarray._os.memory import round_up
from shmarray._pickling import moved, packing
from shmarray._store.descriptor import ARRAY, ArrayEntry, Descriptor

_LENGTH = struct.Struct("<I")


# A place outside the record: the id of a value, that of the segment with its bytes, a mode, and whether it is a slot.
Outside = tuple[str, str, Mode, bool]


class Header(msgspec.Struct, array_like=True, gc=False):
    type: str
    entries: list[ArrayEntry]
    pickle: bytes | None


class MessageHeader(Header):
    # What each entry's `segment` indexes. A number is the size of the next block of its own bytes.
    sources: list[int | Outside] = []


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(MessageHeader).decode
_decode_plain = msgspec.msgpack.Decoder(dict[str, tuple[int, ...]]).decode
_MAP_OF_ONE = 0x81


def head_if_plain(array: Array) -> bytes | None:
    """For an array of NumPy's own numbers in C order, whose bytes are the record's as they are: {dtype: shape}."""
    dtype = array.dtype
    return _plain_head(dtype.char, array.shape) if dtype.isbuiltin == 1 and array.flags.c_contiguous else None


@functools.lru_cache(maxsize=256)
def _plain_head(char: str, shape: tuple[int, ...]) -> bytes | None:
    return None if (entry := layout.plain_entry(char, shape)) is None else encode({entry.dtype: shape})


def plain_layout(head: bytes) -> tuple[tuple[int, ...], dtypes.DType] | None:
    """The shape and the dtype, if `head_if_plain` has made it."""
    return layout_of_plain(head) if head[0] == _MAP_OF_ONE else None


@functools.lru_cache(maxsize=256)
def layout_of_plain(head: bytes) -> tuple[tuple[int, ...], dtypes.DType]:
    spelling, shape = _decode_plain(head).popitem()
    return shape, dtypes.decode(spelling)


class Record:
    """An object that is ready to be written, into `size` bytes that begin at an aligned address."""

    def __init__(self, packed: packing.Packed) -> None:
        table = Table()
        for leaf in packed.leaves:
            if type(leaf) is OnGpu:
                raise CudaError("the arrays of a container's items must be on the host; copy them there first")
            table.add(leaf)
        self._table, self._arrays = table, list(zip(packed.leaves, table.entries, strict=True))
        header = encode(Header(packed.type, table.entries, packed.pickle))
        self._head = _LENGTH.pack(len(header)) + header
        self._start = round_up(len(self._head), packing.ALIGNMENT)
        self.size = self._start + table.size

    def write(self, target: Array) -> None:
        target.data[: len(self._head)] = self._head
        for leaf, entry in self._arrays:
            if leaf.size:
                np.ndarray(entry.shape, leaf.dtype, target, self._start + entry.offset, entry.strides)[...] = leaf

    def store(self, store: Store, descriptor: Descriptor) -> Mapping:
        """As a segment of its own, whose large arrays are copied while its pages are committed."""
        table, start = Table(), self._start
        table.add_bytes(np.frombuffer(self._head, np.uint8), len(self._head))
        table.pieces += [piece._replace(offset=start + piece.offset) for piece in self._table.pieces]
        mapping: Any = table.allocate(store, descriptor).mapping
        for index, leaf in self._table.copies.items():
            entry = self._table.entries[index]
            copying.copy(np.ndarray(entry.shape, leaf.dtype, mapping, start + entry.offset, entry.strides), leaf)
        return mapping  # type: ignore[no-any-return]


def read(source: Array, *, copies_tensors: bool = True) -> Any:
    """The object, with its arrays as views of `source`. If that is read-only, a write to a tensor shows in no other."""
    end = _LENGTH.size + _LENGTH.unpack_from(source.data)[0]
    header, start = decode(source.data[_LENGTH.size : end]), round_up(end, packing.ALIGNMENT)
    leaves = [np.ndarray(e.shape, dtypes.decode(e.dtype), source, start + e.offset, e.strides) for e in header.entries]
    return packing.unpack(header.type, leaves, header.pickle, immutable=copies_tensors and not source.flags.writeable)


class Found(NamedTuple):
    """Where several records lie."""

    # Runs of bytes, and for each record the index of its run, its start and its stop.
    sources: list[Array]
    source_of: Array
    starts: Array
    stops: Array


# Past this, the Python around a record costs less than a second copy of its bytes.
_LARGEST_SMALL_RECORD = 8 << 10


def read_batch(found: Found, allocate: Callable[[tuple[int, ...], dtypes.DType], Array]) -> Array | list[Any] | None:
    """Small arrays that are all alike, stacked. Other records come as a list, and even their tensors are views.

    None if rebuilding a record would run code that could write to those views.
    """
    if (stacked := _stack_alike(found, allocate)) is not None:
        return stacked
    samples, buffers = [], [source.data for source in found.sources]
    entries, layouts = None, []
    for index, start in zip(found.source_of.tolist(), found.starts.tolist(), strict=True):
        source, buffer = found.sources[index], buffers[index]
        size = _LENGTH.size + _LENGTH.unpack_from(buffer, start)[0]
        header = _decode_lazily(buffer[start + _LENGTH.size : start + size])
        if header.entries != entries:
            entries = header.entries
            layouts = [(e.shape, dtypes.decode(e.dtype), e.offset, e.strides) for e in _decode_entries(entries)]
        start += size + -size % packing.ALIGNMENT
        leaves = [np.ndarray(shape, dtype, source, start + at, strides) for shape, dtype, at, strides in layouts]
        if header.pickle is None:
            samples.append(leaves[0] if header.type == ARRAY else _tensor_of(leaves[0]))
            continue
        unpickler = _DataOnly(io.BytesIO(header.pickle))
        unpickler.leaves = leaves
        try:
            samples.append(unpickler.load())
        except _RunsCode:
            return None
    return samples


def _stack_alike(found: Found, allocate: Callable[[tuple[int, ...], dtypes.DType], Array]) -> Array | None:
    source, start = found.sources[found.source_of[0]], int(found.starts[0])
    size, end = int(found.stops[0]) - start, _LENGTH.size + _LENGTH.unpack_from(source.data, start)[0]
    if size > _LARGEST_SMALL_RECORD or (found.stops - found.starts != size).any():
        return None
    header = decode(source.data[start + _LENGTH.size : start + end])
    if header.pickle is not None or header.type != ARRAY or not (entry := header.entries[0]).shape:
        return None
    copies = np.empty(len(found.starts), f"V{size}")
    for index in set(found.source_of.tolist()):
        source, chosen = found.sources[index], found.source_of == index
        # One element for each byte at which a record could start.
        copies[chosen] = np.ndarray(len(source) - size + 1, copies.dtype, source, 0, (1,))[found.starts[chosen]]
    heads = np.ndarray(len(copies), f"V{end}", copies, 0, (size,)).tobytes()
    if heads != heads[:end] * len(copies):
        return None
    batch = allocate((len(copies), *entry.shape), dtypes.decode(entry.dtype))
    offset = round_up(end, packing.ALIGNMENT) + entry.offset
    if batch.size:
        batch[...] = np.ndarray(batch.shape, batch.dtype, copies, offset, (size, *entry.strides))
    return batch


class _LazyHeader(msgspec.Struct, array_like=True, gc=False):
    type: str
    entries: msgspec.Raw
    pickle: bytes | None


_decode_lazily = msgspec.msgpack.Decoder(_LazyHeader).decode
_decode_entries = msgspec.msgpack.Decoder(list[ArrayEntry]).decode


class _RunsCode(Exception):
    pass


class _DataOnly(moved.Unpickler):
    """For arrays, tensors and NumPy's scalars in the standard containers."""

    leaves: list[Array]

    def persistent_load(self, pid: Any) -> Any:
        if type(pid) is int:
            return self.leaves[pid]
        if pid[0] != "tensor":
            raise _RunsCode
        return _tensor_of(self.leaves[pid[1]])

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        is_record = isinstance(found, type) and found.__bases__ == (tuple,) and hasattr(found, "_fields")
        if is_record or found in (collections.OrderedDict, np.dtype, _REBUILD_SCALAR):
            return found
        raise _RunsCode


_REBUILD_SCALAR = np.int64().__reduce__()[0]


def _tensor_of(array: Array) -> Any:
    return adapters.library("torch").tensor_to_read(array)
