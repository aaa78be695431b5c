"""All that host code needs of GPUs. With host arrays, nothing here loads the driver."""

from typing import Any

from shmarray._arrays import Array, OnGpu, copying
from shmarray._client.backings import Backing
from shmarray._client.backings.shared_memory import SHARED_MEMORY
from shmarray._errors import CudaError
from shmarray._gpu import driver, release, transfers
from shmarray._gpu.backing import GpuMemory
from shmarray._gpu.devices import label as label, resolve as resolve
from shmarray._gpu.driver import INSTALL as INSTALL
from shmarray._gpu.pinning import is_pinned as is_pinned, pin as pin, pin_whole as pin_whole, unpin as unpin

start = driver.api


def why_unavailable() -> str | None:
    """None if this process has a GPU. It starts CUDA."""
    try:
        return None if driver.uuids() else "no GPU is visible"
    except CudaError as error:
        return str(error)


def backing(device: int | None, *, classic: bool = False) -> Backing:
    return SHARED_MEMORY if device is None else GpuMemory(device, classic)


def copy(dst: Array, src: Array, stream: Any = None) -> None:
    """Copy between arrays of one shape, wherever they are. Without a stream, host arrays must not overlap."""
    if stream is not None:
        transfers.copy_on(*transfers.resolve_stream(stream, dst, src), dst, src)
    else:
        (transfers.copy if type(dst) is OnGpu or type(src) is OnGpu else copying.copy)(dst, src)


def fill(dst: Array, src: Array) -> None:
    """As `copy`, into a new array."""
    (transfers.fill if type(dst) is OnGpu else copy)(dst, src)


def keep_for_stream(things: object, array: Array, stream: Any) -> None:
    """Keep `things` alive until the work that is now queued on the stream has run."""
    handle, device = transfers.resolve_stream(stream, array)
    release.keep_until_done(things, device, handle)


def keep_for_all_work(things: object) -> None:
    """Keep `things` alive until the work that is now queued on any GPU has run."""
    for device in driver.active_devices():
        release.keep_until_done(things, device, None)


drop_finished = release.drop_finished
