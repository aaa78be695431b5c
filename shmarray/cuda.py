"""What only a GPU has. Everything else takes `device="cuda"`."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from shmarray._arrays import cupy_arrays as _cupy_arrays
from shmarray._arrays import places as _places
from shmarray._errors import CudaError as _CudaError
from shmarray._objects import constructors as _constructors
from shmarray._objects import moving as _moving
from shmarray._os import cuda_driver as _cuda_driver

if _TYPE_CHECKING:
    from typing import Any

    from shmarray._arrays.layout import ShapeLike
    from shmarray._objects.arguments import Keep

__all__ = ["empty_ipc", "ipc_handle", "is_available"]


def is_available() -> bool:
    """Whether this process has a driver, a GPU and CuPy. It never raises. It starts CUDA, so use spawn afterwards."""
    try:
        return bool(_cuda_driver.uuids() and _cupy_arrays.require_cupy())
    except Exception:
        return False


def empty_ipc(
    shape: "ShapeLike", dtype: object = float, *, name: str | None = None, device: object = "cuda", keep: "Keep" = False
) -> "Any":
    """As `empty`, behind a classic CUDA IPC handle. Its memory, unlike any other, dies with the daemon."""
    return _constructors.new(shape, dtype, None, name, device, "C", None, keep, classic=True)


def ipc_handle(a: object) -> tuple[bytes, int]:
    """The 64-byte `cudaIpcMemHandle_t` of an array from `empty_ipc`, and the offset of its first element.

    The handle holds nothing: keep a view until whoever opened it has closed it.
    """
    place = _places.locate(_moving.array_from(a, "a"))
    if place is None or place.memory.gpu is None:
        raise ValueError("only a shared GPU array has a handle; make one with `cuda.empty_ipc`")
    if place.memory.gpu.classic_handle is None:
        raise _CudaError("this array is shared by descriptor and has no classic handle; make it with `cuda.empty_ipc`")
    return place.memory.gpu.classic_handle, place.offset
