"""All that host code needs of GPUs. With host arrays, nothing here loads the driver."""

from collections.abc import Iterable
from typing import Any

from shmarray._arrays import Array, OnGpu, copying
from shmarray._client.attachment import host_backing
from shmarray._client.backings import Backing
from shmarray._client.backings.shared_memory import SHARED_MEMORY
from shmarray._errors import CudaError
from shmarray._gpu import captures, driver, release, transfers
from shmarray._gpu.backing import GpuMemory
from shmarray._gpu.devices import label as label, resolve as resolve
from shmarray._gpu.driver import INSTALL as INSTALL, sparing_captures as sparing_captures, using as using
from shmarray._gpu.pinning import is_pinned as is_pinned, pin as pin, pin_whole as pin_whole, unpin as unpin
from shmarray._gpu.prefetching import Prefetch as Prefetch
from shmarray._gpu.release import keep_for_all_work as keep_for_all_work
from shmarray._gpu.staging import CHUNK as CHUNK, Upload as Upload
from shmarray._store.descriptor import Descriptor

start = driver.api


def why_unavailable() -> str | None:
    """None if this process has a GPU. It starts CUDA."""
    try:
        return None if driver.uuids() else "no GPU is visible"
    except CudaError as error:
        return str(error)


def backing(device: int | None, *, classic: bool = False) -> Backing:
    return SHARED_MEMORY if device is None else GpuMemory(device, classic)


def backing_of(descriptor: Descriptor) -> Backing:
    return host_backing(descriptor) if descriptor.gpu is None else GpuMemory()


def copy(dst: Array, src: Array, stream: Any = None) -> None:
    """Copy between arrays of one shape, wherever they are. Without a stream, host arrays must not overlap."""
    if stream is not None:
        transfers.copy_on(*transfers.resolve_stream(stream, dst, src), dst, src)
    elif type(dst) is OnGpu or type(src) is OnGpu:
        transfers.copy([(dst, src)])
    else:
        copying.copy(dst, src)


def fill(pairs: list[transfers.Pair]) -> None:
    """As `copy`, into the new arrays of one segment."""
    if type(pairs[0][0]) is OnGpu:
        transfers.fill(pairs)
    else:
        for dst, src in pairs:
            copy(dst, src)


def before_handing_over(arrays: Iterable[Array]) -> None:
    """If any is on a GPU, wait for this process's queued work, so that another process finds it done.

    An interprocess event, as torch sends, would spare this wait. But it is undefined once its sender has gone.
    """
    if driver.is_started() and OnGpu in map(type, arrays):
        captures.wait_for_all()


def keep_for_stream(things: object, array: Array, stream: Any) -> None:
    """Keep `things` alive until the work that is now queued on the stream has run."""
    handle, device = transfers.resolve_stream(stream, array)
    release.keep_until_done(things, device, handle)
