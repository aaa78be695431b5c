"""safetensors files, and the JSON index of a model that is split among several."""

import os
import shutil
import struct
import tempfile
from typing import Any

import msgspec
import numpy as np
import safetensors

from shmarray._arrays import dtypes, layout
from shmarray._errors import FormatError
from shmarray._formats import sources, targets
from shmarray._formats.sources import Contents, Source, Unread
from shmarray._objects.kinds import KINDS, Kind
from shmarray._os.files import File, write_all

_LENGTH = struct.Struct("<Q")
# The library's own limit.
_LONGEST_HEADER = 100_000_000
_DTYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def is_json(start: bytes) -> bool:
    return start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") and b"\0" not in start


def read(source: Source) -> Contents:
    is_index = is_json(source.read(0, min(source.size, 64)))
    return Contents(_read_index(source) if is_index else _read_shard(source))


def _read_shard(source: Source) -> dict[str, Unread]:
    offset = _LENGTH.size + _LENGTH.unpack(source.read(0, _LENGTH.size))[0]
    if offset > _LONGEST_HEADER:
        raise FormatError(f"it is no safetensors file: its header claims {offset} bytes")
    arrays = {}
    # The library wants a path. It gets a file of the same size, with the header and a hole.
    with File(os.memfd_create("header"), "r+") as outline:
        write_all(outline.fileno(), source.read(0, offset), 0)
        outline.truncate(source.size)
        try:
            with safetensors.safe_open(f"/proc/self/fd/{outline.fileno()}", "numpy") as file:
                for key in file.offset_keys():
                    tensor = file.get_slice(key)
                    arrays[key] = source.array(offset, tuple(tensor.get_shape()), _dtype(key, tensor.get_dtype()))
                    offset += arrays[key].nbytes
        except safetensors.SafetensorError as error:
            raise FormatError(f"it is cut short or damaged: {error}") from None
    return arrays


def _dtype(key: str, code: str) -> dtypes.DType:
    try:
        return dtypes.resolve(_DTYPES[code])[0]
    except (KeyError, TypeError):
        raise FormatError(f"{key!r} has the type {code}, for which NumPy and ml_dtypes have no dtype") from None


def _read_index(source: Source) -> dict[str, Unread]:
    try:
        text = source.read(0, min(source.size, _LONGEST_HEADER)).decode("utf-8-sig")
        homes = msgspec.json.decode(text, type=_Index).weight_map
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FormatError(f"it is text, and no index of safetensors shards: {error}") from None
    if source.path is None:
        raise FormatError("it is an index of shards, which can be found only from its path")
    shards = {}
    for name in dict.fromkeys(homes.values()):
        try:
            if os.path.isabs(name) or os.pardir in name.split(os.sep) or "\0" in name:
                raise FormatError("it lies outside the index's folder")
            path = os.path.join(os.path.dirname(source.path), name)
            shards[name] = _read_shard(sources.open_source(path, source.stack))
        except (FormatError, FileNotFoundError) as error:
            problem = error if isinstance(error, FormatError) else "it is missing"
            raise FormatError(f"of its shard {name!r}, {problem}") from None
    if missing := [key for key, name in homes.items() if key not in shards[name]]:
        raise FormatError(f"its shard {homes[missing[0]]!r} lacks {missing[0]!r}")
    return {key: shards[name][key] for key, name in homes.items()}


def write(target: targets.Target, obj: Any) -> None:
    arrays = targets.named_arrays(obj, "a safetensors file")
    if "__metadata__" in arrays:
        raise FormatError("a safetensors file cannot hold the key '__metadata__'")
    for key, array in arrays.items():
        if array.dtype.name not in _DTYPES.values():
            raise FormatError(f"a safetensors file cannot hold {key!r}, of dtype {array.dtype}; use npz")
    arrays = {key: np.asarray(targets.little_endian(array), order="C") for key, array in arrays.items()}
    specifications = {
        key: safetensors.TensorSpec(
            dtype=array.dtype.name, shape=array.shape, data_ptr=layout.address_of(array), data_len=array.nbytes
        )
        for key, array in arrays.items()
    }
    # transformers asks for this.
    metadata = {"format": "pt"} if any(KINDS[type(value)] is Kind.TENSOR for value in obj.values()) else None
    try:
        if target.path is not None:
            safetensors.serialize_file(specifications, target.path, metadata)
            return
        with tempfile.TemporaryDirectory() as folder:
            safetensors.serialize_file(specifications, path := os.path.join(folder, "draft"), metadata)
            with open(path, "rb") as file:
                shutil.copyfileobj(file, target)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write the safetensors file: {error}") from None
