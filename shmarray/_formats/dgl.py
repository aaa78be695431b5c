"""DGL's files: one array, or the dict that `save_tensors` writes. See docs/format.md."""

import struct
from collections.abc import Mapping
from typing import Any

from shmarray._arrays import Array, dtypes, layout
from shmarray._errors import FormatError
from shmarray._formats import targets
from shmarray._formats.sources import Contents, Source, Unread

_ARRAY, _TENSORS, _GRAPHS = 0xDD5E40F096B4A13F, 0xDD5A9FBE3FA2443F, 0xDD2E4FF046B4A13F
MAGICS = tuple(magic.to_bytes(8, "little") for magic in (_ARRAY, _TENSORS, _GRAPHS))

# Magic, reserved, device type and id, dimensions, and DLPack's type code, bits and lanes.
_HEADER = "<QQiiiBBH"
_HOST = 1
_KINDS = {
    0: ("int", 8, 16, 32, 64),
    1: ("uint", 8, 16, 32, 64),
    2: ("float", 16, 32, 64),
    4: ("bfloat", 16),
    5: ("complex", 64, 128),
}
_TYPES = {f"{kind}{bits}": (code, bits) for code, (kind, *widths) in _KINDS.items() for bits in widths}
_NAMES = {pair: name for name, pair in _TYPES.items()}
_LONGEST_KEY = 1 << 20


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source, self.offset = source, 0

    def take(self, fields: str) -> tuple[Any, ...]:
        start, self.offset = self.offset, self.offset + struct.calcsize(fields)
        return struct.unpack(fields, self.source.read(start, self.offset - start))

    def array(self) -> Unread:
        start = self.offset
        magic, _, device, _, ndim, code, bits, lanes = self.take(_HEADER)
        if magic != _ARRAY or device != _HOST:
            raise FormatError(f"it has no DGL array at byte {start}")
        if not 0 <= ndim <= layout.MAX_DIMENSIONS:
            raise FormatError(f"an array claims {ndim} dimensions; the limit is {layout.MAX_DIMENSIONS}")
        if (code, bits) not in _NAMES or not lanes:
            raise FormatError(f"an array has an unknown type: code {code}, {bits} bits, {lanes} lanes")
        *shape, nbytes = self.take(f"<{ndim + 1}q")
        dtype, trailing = dtypes.resolve(f"{_NAMES[code, bits]}x{lanes}")
        array = self.source.array(self.offset, (*shape, *trailing), dtype)
        if array.nbytes != nbytes:
            raise FormatError(f"an array claims {nbytes} bytes, and {dtype} {array.shape} has {array.nbytes}")
        self.offset += nbytes
        return array

    def tensors(self) -> dict[str, Unread]:
        _, count, again = self.take("<3Q")
        if count != again:
            raise FormatError(f"it claims both {count} and {again} arrays")
        arrays: dict[str, Unread] = {}
        for _ in range(count):
            if (length := self.take("<Q")[0]) > _LONGEST_KEY:
                raise FormatError(f"a name claims {length} bytes; the limit is {_LONGEST_KEY}")
            try:
                key = self.take(f"{length}s")[0].decode()
            except UnicodeDecodeError:
                raise FormatError(f"the name before byte {self.offset} is not UTF-8") from None
            if key in arrays:
                raise FormatError(f"it has {key!r} twice")
            arrays[key] = self.array()
        return arrays


def read(source: Source) -> Contents:
    magic, reader = int.from_bytes(source.read(0, 8), "little"), _Reader(source)
    if magic == _GRAPHS:
        raise FormatError("it is a DGL graph file; load it with DGL, and share its tensors")
    arrays = reader.tensors() if magic == _TENSORS else reader.array()
    if reader.offset < source.size:
        raise FormatError(f"it has {source.size - reader.offset} bytes after its last array")
    return Contents(arrays)


def write(target: targets.Target, obj: Any) -> None:
    is_dict = isinstance(obj, Mapping)
    arrays = targets.named_arrays(obj, "a DGL file") if is_dict else {"": targets.one_array(obj, "a DGL record")}
    for key, array in arrays.items():
        if array.dtype.name not in _TYPES:
            advice = "convert it to uint8, as DGL does" if array.dtype == bool else "use npz or safetensors"
            raise FormatError(f"a DGL file cannot hold the dtype {array.dtype}; {advice}")
        if len(key.encode()) > _LONGEST_KEY:
            raise FormatError(f"a DGL file cannot hold a key of more than {_LONGEST_KEY} bytes")
    if is_dict:
        target.write(struct.pack("<3Q", _TENSORS, len(arrays), len(arrays)))
    for key, array in arrays.items():
        if is_dict:
            target.write(struct.pack("<Q", len(key.encode())) + key.encode())
        _write_array(target, array)


def _write_array(target: targets.Target, array: Array) -> None:
    target.write(struct.pack(_HEADER, _ARRAY, 0, _HOST, 0, array.ndim, *_TYPES[array.dtype.name], 1))
    target.write(struct.pack(f"<{array.ndim + 1}q", *array.shape, array.nbytes))
    for piece in targets.in_c_order(targets.little_endian(array)):
        target.write(piece)
