"""A file to be written, and the arrays that go into it."""

import io
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from shmarray._arrays import Array, device_of, places
from shmarray._containers.vector import Vector
from shmarray._errors import CudaError, FormatError
from shmarray._gpu import interface as gpu
from shmarray._interop import adapters

_ELEMENTS_PER_WRITE = 1 << 21


class Target(io.RawIOBase):
    """Counts what is written."""

    def __init__(self, file: IO[bytes], wrote: Callable[[int], None]) -> None:
        self._file, self._wrote, self._count = file, wrote, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._count

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B") if len(data) else memoryview(b"")
        while rest:
            count = self._file.write(rest)
            # Some file objects return nothing, and a raw one may take only a part.
            rest = rest[len(rest) if count is None else count :]
        self._count += len(whole)
        self._wrote(self._count)
        return len(whole)


def one_array(obj: object, holder: str) -> Array:
    """`holder` names the file or the entry, for errors."""
    if isinstance(obj, Vector) and isinstance(obj.dtype, np.dtype):
        obj = obj.array()
    if isinstance(obj, np.ma.MaskedArray):
        raise FormatError(f"{holder} cannot hold a mask; save the data and the mask as two arrays")
    try:
        array = adapters.array_of(np.asarray(obj) if isinstance(obj, np.generic) else obj, "it")
    except (TypeError, ValueError, CudaError) as error:
        if adapters.is_tensor(obj):
            raise FormatError(f"{holder} cannot hold this tensor: {error}") from None
        raise FormatError(f"{holder} holds one dense array, and this is a {type(obj).__name__}") from None
    if array.dtype.hasobject:
        raise FormatError(f"{holder} cannot hold Python objects; convert them to a fixed-size dtype")
    return array


def named_arrays(obj: object, holder: str) -> dict[str, Array]:
    if not isinstance(obj, Mapping):
        advice = "its `state_dict()`" if hasattr(obj, "state_dict") else "one array as .npy"
        raise FormatError(f"{holder} holds a dict of arrays, and this is a {type(obj).__name__}; save {advice}")
    for key in obj:
        if not isinstance(key, str) or key.encode(errors="replace").decode() != key:
            raise FormatError(f"{holder} has Unicode text for keys, not {key!r}")
    return {key: one_array(value, f"the entry {key!r} of {holder}") for key, value in obj.items()}


def on_host(array: Array) -> Array:
    if device_of(array) is None:
        return np.asarray(array)
    gpu.copy(copy := np.empty_like(array, subok=False), array)
    return copy


def little_endian(array: Array) -> Array:
    return on_host(array).astype(array.dtype.newbyteorder("<"), copy=False)


def in_c_order(array: Array) -> Iterator[memoryview]:
    """Its bytes, a piece at a time."""
    for start in range(0, array.size, _ELEMENTS_PER_WRITE):
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        yield flat[start : start + _ELEMENTS_PER_WRITE].view(np.uint8).data


def dims_of(array: Array) -> list[str] | None:
    """Those of the stored value, if this is all of it."""
    place = places.locate(array)
    if place is None or place.value.descriptor.pickle is not None:
        return None
    entry = place.value.descriptor.arrays[0]
    is_whole = entry.shape == array.shape and (entry.strides == array.strides or not array.size)
    return list(entry.dims) if entry.dims and is_whole else None
