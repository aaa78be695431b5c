"""CuPy's arrays, to and from ours. The memory is never copied."""

import math
from typing import Any

from shmarray._arrays import Array, OnGpu, dtypes, layout, memories, places
from shmarray._errors import CudaError
from shmarray._gpu import interface as gpu
from shmarray._interop.adapter import Adapter, Leaf, Options
from shmarray._store.descriptor import ARRAY

try:
    import cupy
except ImportError as error:
    raise CudaError(f"GPU arrays need CuPy ({str(error).strip()[:200]}); {gpu.INSTALL}") from None

VERSION: str = cupy.__version__
_NUMPY_TYPES = "?bhilqBHILQefdFD"
_FIRST_WITH_BFLOAT16 = 14


def has_dtype(dtype: dtypes.DType) -> bool:
    has_bfloat16 = int(VERSION.partition(".")[0]) >= _FIRST_WITH_BFLOAT16
    return has_bfloat16 and dtype.name == "bfloat16" if dtypes.is_extension(dtype) else dtype.char in _NUMPY_TYPES


def require_dtype(dtype: dtypes.DType) -> None:
    """CuPy would accept any dtype here, and fail only later, in a kernel."""
    if not (has_dtype(dtype) and dtype.isnative):
        raise CudaError(
            f"CuPy cannot hold {dtype}; convert it to a number type in native byte order, or share a torch tensor"
        )


class _SharedMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    # An address alone cannot say which stored value an array belongs to.
    root: Array


def from_array(array: OnGpu) -> Any:
    require_dtype(array.dtype)
    gpu.start()
    low, high = layout.extent(array.shape, array.strides, array.itemsize)
    memory = _SharedMemory(layout.address_of(array) + low, high - low, array, array.ordinal)
    memory.root = array
    return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, -low), array.strides)


def current_stream(device: int) -> int:
    return int(cupy.cuda.get_current_stream(device).ptr)


def empty_on_gpu(shape: tuple[int, ...], dtype: dtypes.DType, strides: tuple[int, ...], device: int) -> Any:
    """From CuPy's own allocator. The strides leave no gaps."""
    with gpu.using(device):
        return cupy.ndarray(shape, dtype, cupy.cuda.alloc(max(math.prod(shape) * dtype.itemsize, 1)), strides)


def from_dlpack(producer: Any) -> Array:
    return _Array().array_of(cupy.from_dlpack(producer))


class _Array(Adapter):
    stored_as = ARRAY

    def array_of(self, obj: Any) -> Array:
        root: Array | None = getattr(obj.data.mem, "root", None)
        low, high = layout.extent(obj.shape, obj.strides, obj.itemsize)
        owner, writeable = (obj, True) if root is None else (root, root.flags.writeable)
        span = memories.bytes_at(obj.data.ptr + low, high - low, owner, obj.data.device_id, writeable=writeable)
        return memories.array_over(span, obj.shape, obj.dtype, -low, obj.strides)

    bare = array_of

    def leaf(self, obj: Any, options: Options) -> Leaf:
        return Leaf(obj, self.array_of)

    def send(self, obj: Any) -> Any:
        return NotImplemented if places.locate(array := self.array_of(obj)) is None else (from_array, (array,))


ADAPTERS = {cupy.ndarray: _Array()}
