"""NumPy's .npy files."""

import contextlib
import io
import struct
import tokenize
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from shmarray._arrays import Array, dtypes, places
from shmarray._client.backings import user_file
from shmarray._errors import FormatError
from shmarray._formats import targets
from shmarray._formats.sources import Contents, Source
from shmarray._interop import adapters

MAGIC = np.lib.format.MAGIC_PREFIX
_LENGTHS = {1: struct.Struct("<H"), 2: struct.Struct("<I"), 3: struct.Struct("<I")}
_LONGEST_HEADER = 1 << 20


def read_header(take: Callable[[int], bytes]) -> tuple[tuple[int, ...], dtypes.DType, bool]:
    """The shape, the dtype, and whether it is in Fortran order. `take` gives the next bytes."""
    start = take(len(MAGIC) + 2)
    if not start.startswith(MAGIC) or start[-2] not in _LENGTHS:
        raise FormatError(f"it is no .npy file of versions 1 to 3: it begins with {start!r}")
    version = start[-2]
    (length,) = _LENGTHS[version].unpack(take(_LENGTHS[version].size))
    if length > _LONGEST_HEADER:
        raise FormatError(f"its header claims {length} bytes; the limit is {_LONGEST_HEADER}")
    text = take(length)
    try:
        # NumPy's only public readers take Latin-1, and version 3 differs only in being UTF-8.
        text = text.decode().encode("ascii", "backslashreplace") if version == 3 else text
        header = io.BytesIO(_LENGTHS[2].pack(len(text)) + text)
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(header, max_header_size=len(text))
    except (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError, RecursionError, MemoryError) as error:
        raise FormatError(f"its header is damaged: {str(error)[:200]}") from None
    if dtype.hasobject:
        raise FormatError("it holds pickled Python objects, and files are never unpickled")
    try:
        dtypes.encode(dtype.base)
    except TypeError as error:
        raise FormatError(str(error)) from None
    if dtype.shape:
        dtype, lanes = dtypes.resolve(dtype)
        shape += lanes
    return tuple(map(int, shape)), dtype, fortran


def read(source: Source) -> Contents:
    offset = 0

    def take(size: int) -> bytes:
        nonlocal offset
        offset += size
        return source.read(offset - size, size)

    header = read_header(take)
    array = source.array(offset, *header)
    # As `np.load` does, so that a file object with several arrays gives them in turn.
    source.end = offset + array.nbytes
    return Contents(array)


def is_mapping_of(path: str, obj: object) -> bool:
    """Whether `obj` is all of the array in that file, mapped so that writes go there."""
    if adapters.is_tensor(obj):
        obj = targets.one_array(obj, "a .npy file")
    if type(obj) is not np.ndarray or (place := places.locate(obj)) is None or place.memory.mode != "r+":
        return False
    if (record := place.memory.descriptor.file) is None or not user_file.is_at(path, record):
        return False
    with open(path, "rb") as file, contextlib.suppress(FormatError):
        shape, dtype, fortran = read_header(file.read)
        is_whole = (shape, dtype, file.tell()) == (obj.shape, obj.dtype, place.offset)
        return is_whole and (obj.flags.f_contiguous if fortran else obj.flags.c_contiguous)
    return False


def write_array(file: IO[bytes] | targets.Target, array: Array) -> None:
    np.lib.format.write_array(file, targets.on_host(array), allow_pickle=False)


def write(target: targets.Target, obj: Any) -> None:
    dtypes.require_npy_can_record((array := targets.one_array(obj, "a .npy file")).dtype)
    write_array(target, array)
