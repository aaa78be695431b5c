"""safetensors files.

A file is the length of a JSON header, that header, and the tensors' bytes with no gap. The `safetensors` library is
not used, because it cannot be installed on free-threaded Python and a dependency cannot leave out that build alone.
The tests compare both directions with it, byte for byte.
"""

import struct
from collections.abc import Container
from typing import Any

import msgspec

from shmarray._arrays import dtypes
from shmarray._errors import FormatError
from shmarray._formats import targets
from shmarray._formats.sources import Contents, Source, Unread
from shmarray._interop import adapters

_LENGTH = struct.Struct("<Q")
# The format's own limit.
_LONGEST_HEADER = 100_000_000
_METADATA = "__metadata__"
# In the order in which they are written. The widest come first, so that every tensor is aligned.
_DTYPES = {
    "U64": "uint64",
    "I64": "int64",
    "F64": "float64",
    "C64": "complex64",
    "F32": "float32",
    "U32": "uint32",
    "I32": "int32",
    "BF16": "bfloat16",
    "F16": "float16",
    "U16": "uint16",
    "I16": "int16",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
_CODES = {name: code for code, name in _DTYPES.items()}


class _Tensor(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read(source: Source) -> Contents:
    return Contents(read_tensors(source, source.request.keys))


def read_tensors(source: Source, wanted: Container[str] | None) -> dict[str, Unread]:
    """A tensor that is not `wanted` may have any type."""
    offset = _LENGTH.size + _LENGTH.unpack(source.read(0, _LENGTH.size))[0]
    if offset > _LONGEST_HEADER:
        raise FormatError(f"it is no safetensors file: its header claims {offset} bytes")
    start, arrays = offset, {}
    for key, tensor in _read_header(source.read(_LENGTH.size, offset - _LENGTH.size)):
        if wanted is None or key in wanted:
            array = source.array(offset, tensor.shape, _dtype(key, tensor.dtype))
        else:
            array = source.array(offset, (tensor.data_offsets[1] - tensor.data_offsets[0],), _dtype(key, "U8"))
        if tensor.data_offsets != (expected := (offset - start, offset - start + array.nbytes)):
            raise FormatError(f"it is damaged: {key!r} claims the bytes {tensor.data_offsets}, and needs {expected}")
        arrays[key], offset = array, offset + array.nbytes
    if offset < source.size:
        raise FormatError(f"it has {source.size - offset} bytes after its last tensor")
    return arrays


def _read_header(text: bytes) -> list[tuple[str, _Tensor]]:
    """The tensors, in the order of their bytes."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        tensors = {key: msgspec.json.decode(field, type=_Tensor) for key, field in fields.items() if key != _METADATA}
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FormatError(f"its header is damaged: {error}") from None
    return sorted(tensors.items(), key=lambda item: item[1].data_offsets)


def _dtype(key: str, code: str) -> dtypes.DType:
    try:
        return dtypes.resolve(_DTYPES[code])[0]
    except (KeyError, TypeError):
        raise FormatError(
            f"{key!r} has the type {code!r}, for which NumPy and ml_dtypes have no dtype; `keys` can leave it out"
        ) from None


def write(target: targets.Target, obj: Any) -> None:
    arrays = targets.named_arrays(obj, "a safetensors file")
    if _METADATA in arrays:
        raise FormatError("a safetensors file cannot hold the key '__metadata__'")
    for key, array in arrays.items():
        if array.dtype.name not in _CODES:
            raise FormatError(f"a safetensors file cannot hold {key!r}, of dtype {array.dtype}; use npz")
    # transformers asks for this.
    is_torch = any(adapters.is_tensor(value) for value in obj.values())
    header: dict[str, object] = {_METADATA: {"format": "pt"}} if is_torch else {}
    keys, offset = sorted(arrays, key=lambda key: (list(_CODES).index(arrays[key].dtype.name), key)), 0
    for key in keys:
        array = arrays[key]
        header[key] = _Tensor(_CODES[array.dtype.name], array.shape, (offset, offset := offset + array.nbytes))
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % _LENGTH.size)
    if _LENGTH.size + len(text) > _LONGEST_HEADER:
        raise FormatError(f"a safetensors header holds {_LONGEST_HEADER} bytes, and these keys need {len(text)}")
    target.write(_LENGTH.pack(len(text)) + text)
    for key in keys:
        for piece in targets.in_c_order(targets.little_endian(arrays[key])):
            target.write(piece)
