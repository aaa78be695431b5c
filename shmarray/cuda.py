"""What only a GPU has. Everything else takes `device="cuda"`."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from shmarray._api import NO_KEEP as _NO_KEEP, constructors as _constructors
from shmarray._arrays import places as _places
from shmarray._errors import CudaError as _CudaError
from shmarray._gpu import interface as _gpu
from shmarray._interop import adapters as _adapters

if _TYPE_CHECKING:
    from typing import Any

    from shmarray._api import Keep
    from shmarray._arrays import ShapeLike

__all__ = ["empty_ipc", "ipc_handle", "is_available"]


def is_available() -> bool:
    """Return whether this process has a driver, a GPU and CuPy. It takes no arguments and raises nothing.

    It starts CUDA, so start child processes with spawn afterwards.

    Example:
        >>> sa.cuda.is_available()  # needs a GPU
        True
    """
    try:
        return not _gpu.why_unavailable() and bool(_adapters.library("cupy"))
    except Exception:
        return False


def empty_ipc(
    shape: "ShapeLike",
    dtype: object = float,
    *,
    name: str | None = None,
    device: object = "cuda",
    keep: "Keep" = _NO_KEEP,
    replace: bool = False,
) -> "Any":
    """Make a GPU array that has a classic CUDA IPC handle, for Triton or C++.

    CUDA ties this memory to the daemon's child that made it. It is freed if that child is killed, even under views.

    Args:
        shape, dtype, name, device, keep, replace: As for `empty`. The device must be a GPU.

    Raises:
        CudaError: There is no GPU, or the driver refused.
        ExistsError: The name is in use, and `replace` is false.

    Example:
        >>> sa.cuda.empty_ipc(4, "f4").shape  # needs a GPU
        (4,)
    """
    return _constructors.new(shape, dtype, None, device, classic=True, name=name, keep=keep, replace=replace)


def ipc_handle(a: object) -> tuple[bytes, int]:
    """Return the 64-byte `cudaIpcMemHandle_t` of an array, and the offset of its first element.

    The handle does not keep the memory alive, so keep a view until whoever opened it has closed it.

    Args:
        a: An array from `empty_ipc`, or a view of one.

    Raises:
        ValueError: It is no shared GPU array.
        CudaError: It was not made by `empty_ipc`.

    Example:
        >>> handle, offset = sa.cuda.ipc_handle(sa.cuda.empty_ipc(4, "f4")[1:])  # needs a GPU
        >>> len(handle), offset
        (64, 4)
    """
    place = _places.locate(_adapters.array_of(a, "a"))
    if place is None or place.memory.device is None:
        raise ValueError("only a shared GPU array has a handle; make one with `cuda.empty_ipc`")
    if (handle := place.memory.classic_handle) is None:
        raise _CudaError("this array is shared by descriptor and has no classic handle; make it with `cuda.empty_ipc`")
    return handle, place.offset
