"""A small object with its arrays as one run of bytes, for containers that hold many.

The run is a 4-byte length, a MessagePack header of that length, and then, aligned, the arrays.
"""

import struct
from typing import Any

import msgspec
import numpy as np

from shmarray._arrays import Array, OnGpu, dtypes
from shmarray._arrays.table import Table
from shmarray._errors import CudaError
from shmarray._os.memory import round_up
from shmarray._pickling import packing
from shmarray._store.descriptor import ArrayEntry

_LENGTH = struct.Struct("<I")


class _Header(msgspec.Struct, array_like=True, gc=False):
    type: str
    entries: list[ArrayEntry]
    pickle: bytes | None


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Header).decode


class Record:
    """An object that is ready to be written, into `size` bytes that begin at an aligned address."""

    def __init__(self, packed: packing.Packed) -> None:
        table = Table()
        for leaf in packed.leaves:
            if type(leaf) is OnGpu:
                raise CudaError("the arrays of a container's items must be on the host; copy them there first")
            table.add(leaf)
        self._arrays = list(zip(packed.leaves, table.entries, strict=True))
        header = _encode(_Header(packed.type, table.entries, packed.pickle))
        self._head = _LENGTH.pack(len(header)) + header
        self._start = round_up(len(self._head), packing.ALIGNMENT)
        self.size = self._start + table.size

    def write(self, target: Array) -> None:
        target.data[: len(self._head)] = self._head
        for leaf, entry in self._arrays:
            if leaf.size:
                np.ndarray(entry.shape, leaf.dtype, target, self._start + entry.offset, entry.strides)[...] = leaf


def read(source: Array) -> Any:
    """The object, with its arrays as views of `source`."""
    end = _LENGTH.size + _LENGTH.unpack_from(source.data)[0]
    header, start = _decode(source.data[_LENGTH.size : end]), round_up(end, packing.ALIGNMENT)
    leaves = [np.ndarray(e.shape, dtypes.decode(e.dtype), source, start + e.offset, e.strides) for e in header.entries]
    return packing.unpack(header.type, leaves, header.pickle, immutable=not source.flags.writeable)
