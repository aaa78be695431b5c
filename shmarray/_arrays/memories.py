"""Arrays over memory that something else owns, on the host or on a GPU."""

from typing import Any

import numpy as np

from shmarray._arrays import dtypes, layout
from shmarray._arrays.layout import Array


class OnGpu(np.ndarray):
    """An array whose address is a GPU's, so that layouts and places are worked out in one way for both.

    NumPy must never read its elements, and a user never sees one.
    """

    ordinal: int
    __array_ufunc__ = None  # type: ignore[assignment]

    def __array_finalize__(self, source: Any) -> None:
        self.ordinal = getattr(source, "ordinal", -1)

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.shape} on cuda:{self.ordinal}>"

    __str__ = __repr__

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError("this GPU memory has left the store, and cannot be sent by reference")


class Foreign:
    def __init__(self, interface: dict[str, object], base: object) -> None:
        self.__array_interface__ = interface
        self.base = base


def device_of(array: Array) -> int | None:
    return array.ordinal if type(array) is OnGpu else None


def bytes_at(address: int, size: int, owner: object, device: int | None = None, *, writeable: bool = True) -> Array:
    """Memory that `owner` keeps alive."""
    # Nothing may have no address, which NumPy refuses.
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address or 256, not writeable)}
    if device is None:
        return np.asarray(Foreign(interface, owner))
    found = np.asarray(Foreign(interface, owner)).view(OnGpu)
    found.ordinal = device
    return found


def array_in(buffer: Any, shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
    return np.ndarray(shape, dtype, buffer)


def array_over(
    buffer: Array, shape: tuple[int, ...], dtype: dtypes.DType, offset: int, strides: tuple[int, ...]
) -> Array:
    if type(buffer) is not OnGpu:
        return np.ndarray(shape, dtype, buffer, offset, strides)
    found = OnGpu(shape, dtype, buffer, offset, strides)
    found.ordinal = buffer.ordinal
    return found


def span_of(array: Array) -> Array:
    """The bytes from the first element to the last, of an array that has no negative stride in use."""
    size = layout.extent(array.shape, array.strides, array.itemsize)[1]
    return bytes_at(layout.address_of(array), size, array, device_of(array), writeable=array.flags.writeable)
