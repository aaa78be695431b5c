"""CuPy's arrays, to and from ours. Neither way calls the driver."""

import functools
import sys
from typing import Any

from shmarray._arrays import dtypes, layout, memories
from shmarray._arrays.layout import Array
from shmarray._arrays.memories import OnGpu
from shmarray._errors import CudaError
from shmarray._os import cuda_driver

_NUMPY_TYPES = "?bhilqBHILQefdFD"
_FIRST_WITH_BFLOAT16 = 14


def require_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise CudaError(f"GPU arrays need CuPy ({str(error).strip()[:200]}); {cuda_driver.INSTALL}") from None
    return cupy


def require_dtype(dtype: dtypes.DType) -> None:
    """CuPy would wrap any, and fail only in a kernel."""
    has_bfloat16 = int(require_cupy().__version__.partition(".")[0]) >= _FIRST_WITH_BFLOAT16
    known = has_bfloat16 and dtype.name == "bfloat16" if dtypes.is_extension(dtype) else dtype.char in _NUMPY_TYPES
    if not (known and dtype.isnative):
        raise CudaError(
            f"CuPy cannot hold {dtype}; convert it to a number type in native byte order, or share a torch tensor"
        )


def is_cupy(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("cupy"), "ndarray", ()))


@functools.cache
def _memory_class() -> Any:
    # Its instances can have a `root`: an address alone cannot say which stored value an array belongs to.
    return type("SharedMemory", (require_cupy().cuda.UnownedMemory,), {})


def for_user(array: Array) -> Any:
    """A CuPy array if it is on a GPU."""
    if type(array) is not OnGpu:
        return array
    require_dtype(array.dtype)
    cuda_driver.api()
    cupy, address = require_cupy(), layout.address_of(array)
    low, high = layout.extent(array.shape, array.strides, array.itemsize)
    memory = _memory_class()(address + low, high - low, array, array.ordinal)
    memory.root = array
    return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, -low), array.strides)


def from_user(array: Any) -> Any:
    """Ours for a CuPy array; anything else as it is."""
    if not is_cupy(array):
        return array
    root: Array | None = getattr(array.data.mem, "root", None)
    low, high = layout.extent(array.shape, array.strides, array.itemsize)
    owner, writeable = (array, True) if root is None else (root, root.flags.writeable)
    span = memories.bytes_at(array.data.ptr + low, high - low, owner, array.data.device_id, writeable=writeable)
    return memories.array_over(span, array.shape, array.dtype, -low, array.strides)
