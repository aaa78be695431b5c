"""Arrow's tensor IPC message."""

import mmap
import struct
from typing import Any

import numpy as np

from shmarray import _extras as extras
from shmarray._arrays import dtypes, layout
from shmarray._errors import FormatError
from shmarray._formats import targets
from shmarray._formats.sources import Contents, Source
from shmarray._os import memory

MAGIC = b"\xff\xff\xff\xff"
_PREFIX = struct.Struct("<4sI")
_FARTHEST_ROOT = 256


def holds_table(source: Source) -> bool:
    """Whether its first message is a schema, with which a stream of record batches begins."""
    if source.size < _PREFIX.size:
        return False
    first, second = _PREFIX.unpack(source.read(0, _PREFIX.size))
    if first == MAGIC:
        end = _PREFIX.size + second
    else:
        # Before Arrow 0.15 it had no magic: a length that pads it to 8 bytes, and then the offset of its root.
        end = len(first) + int.from_bytes(first, "little")
        if end % 8 or end > source.size or not 0 < second < min(end, _FARTHEST_ROOT):
            return False
    pyarrow = extras.require("pyarrow")
    try:
        return bool(pyarrow.ipc.read_message(source.read(0, end)).type == "schema")
    except (pyarrow.ArrowException, OSError, EOFError):
        return False


def read(source: Source) -> Contents:
    pyarrow = extras.require("pyarrow")
    magic, length = _PREFIX.unpack(source.read(0, _PREFIX.size))
    if magic != MAGIC:
        raise FormatError(f"it is no Arrow message: it begins with {magic!r}")
    source.require(_PREFIX.size + length)
    # The library reads without copying. It gets memory of the file's size, of which only the header is touched.
    outline = mmap.mmap(-1, source.size, memory.COPY_ON_WRITE)
    source.read_into(0, memoryview(outline)[: _PREFIX.size + length])
    try:
        message = pyarrow.ipc.read_message(pyarrow.BufferReader(outline))
        if message.type != "tensor":
            raise FormatError(f"it is an Arrow {message.type}, not a tensor; for a table, pass no `format`")
        tensor = pyarrow.ipc.read_tensor(reader := pyarrow.BufferReader(outline))
        model, names = tensor.to_numpy(), tuple(tensor.dim_names)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise FormatError(f"it is cut short or damaged: {error}") from None
    source.end = reader.tell()
    offset = layout.address_of(model) - layout.address_of(outline) if model.size else 0
    if not model.flags.forc or offset < 0:
        raise FormatError(f"its tensor is not contiguous: shape {model.shape}, strides {model.strides}")
    array = source.array(offset, model.shape, model.dtype, layout.is_fortran(model))
    array.dims = names if any(names) and len(names) == model.ndim else None
    return Contents(array)


def write(target: targets.Target, obj: Any) -> None:
    pyarrow, array = extras.require("pyarrow"), targets.one_array(obj, "an Arrow tensor")
    if array.dtype.kind not in "iuf" or array.itemsize > 8 or dtypes.is_extension(array.dtype):
        raise FormatError(f"an Arrow tensor holds integers and floats of up to 64 bits, not {array.dtype}")
    dims, array = targets.dims_of(array), targets.little_endian(array)
    # Arrow drops the names of a tensor that it does not take for contiguous.
    if not array.size:
        array = np.ndarray(array.shape, array.dtype, bytes(array.itemsize), 0, (array.itemsize,) * array.ndim)
    tensor = pyarrow.Tensor.from_numpy(array if array.flags.forc else np.ascontiguousarray(array), dims)
    pyarrow.ipc.write_tensor(tensor, pyarrow.PythonFile(target, "w"))
