"""The CUDA driver, through cuda-bindings. Nothing is imported or initialised until the first call.

A device is an ordinal of this process. Work runs in its primary context, the one that CuPy and torch use.

Any thread may be capturing a CUDA graph. A capture is ruined by work on the legacy default stream, and by most other
calls unless the calling thread is in the relaxed capture mode. So we use streams of our own, and `using` sets that
mode. A wait for a whole device ruins it even so, which is the subject of `captures.py`.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from shmarray._errors import CudaError
from shmarray._os import process

INSTALL = "install shmarray's `cuda12` or `cuda13` extra, whichever `nvidia-smi` shows: `pip install '.[cuda13]'`"
# The least that every driver's CU_DEVICE_ATTRIBUTE_MAX_PITCH allows.
LARGEST_PITCH = (1 << 31) - 1

_FORKED = "CUDA cannot be used in a fork of a process that had used it; use the 'spawn' start method"
_CAUSES = {
    "NOT_INITIALIZED": _FORKED,
    "NO_DEVICE": "no GPU is visible; see `nvidia-smi` and CUDA_VISIBLE_DEVICES",
    "OUT_OF_MEMORY": "out of memory; drop or unlink something, or empty CuPy's and torch's caches",
    "HOST_MEMORY_ALREADY_REGISTERED": "something else has pinned some of that memory; pin a shared copy instead",
    **dict.fromkeys(
        ("ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "ASSERT", "LAUNCH_FAILED", "LAUNCH_TIMEOUT"),
        "a kernel has failed, and this process cannot use the GPU again; restart it",
    ),
    "STREAM_CAPTURE_UNSUPPORTED": "CUDA forbids this while a graph is being captured; do it before or after",
    "STUB_LIBRARY": "libcuda.so.1 is the toolkit's stub; take its folder out of LD_LIBRARY_PATH",
    "SYSTEM_DRIVER_MISMATCH": "the driver's library and its kernel module differ; restart the machine",
}
# The NULL, legacy and per-thread streams belong to whichever context is current.
_LAST_SPECIAL_STREAM = 2
_FIRST_WITH_CONTEXT_EVENTS = 12050
# Before that cuda-bindings, a thread that waits for the GPU would stop all others.
_FIRST_TO_RELEASE_THE_GIL = (12, 9, 1)


class Driver(process.State):
    is_inherited = True
    bindings: Any = None
    user_pid: int | None = None


class CapturingError(CudaError):
    """The call may succeed once a capture has ended."""


def api() -> Any:
    state = process.current[Driver]
    if state.user_pid is None:
        try:
            from cuda.bindings import __version__, driver
        except ImportError as error:
            raise CudaError(f"GPU arrays need cuda-bindings ({error}); {INSTALL}") from None
        if tuple(map(int, re.findall(r"\d+", __version__)[:3])) < _FIRST_TO_RELEASE_THE_GIL:
            raise CudaError(f"GPU arrays need cuda-bindings 12.9.1 or later, not {__version__}; {INSTALL}")
        try:
            (status,) = driver.cuInit(0)
        except (RuntimeError, OSError):
            raise CudaError(
                "there is no NVIDIA driver (libcuda.so.1); install one, or start the container with `--gpus all`"
            ) from None
        _check("cuInit", status)
        state.bindings, state.user_pid = driver, os.getpid()
    elif state.user_pid != os.getpid():
        raise CudaError(_FORKED)
    return state.bindings


def is_started() -> bool:
    return process.current[Driver].user_pid == os.getpid()


def was_inherited() -> bool:
    return process.current[Driver].user_pid not in (None, os.getpid())


def call(function: str, *arguments: object) -> Any:
    """The function's one result, or a list of several."""
    status, *results = getattr(api(), function)(*arguments)
    _check(function, status)
    return results[0] if len(results) == 1 else results


def _check(function: str, status: Any) -> None:
    if status:
        code = status.name.removeprefix("CUDA_ERROR_")
        kind = CapturingError if code.startswith("STREAM_CAPTURE") else CudaError
        raise kind(f"{_CAUSES.get(code, 'the CUDA driver refused')} ({function}: {status.name})")


@functools.cache
def _uuids() -> list[str]:
    import uuid

    # In CUDA 12 only the second version tells the MIG instances of a GPU apart. In CUDA 13 it has the plain name.
    function = "cuDeviceGetUuid_v2" if hasattr(api(), "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    found = (call(function, call("cuDeviceGet", device)) for device in range(call("cuDeviceGetCount")))
    return [f"GPU-{uuid.UUID(bytes=bytes(each.bytes))}" for each in found]


def uuids() -> list[str]:
    """Of the visible devices, by ordinal."""
    api()
    return _uuids()


@functools.cache
def _context(device: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


@contextlib.contextmanager
def sparing_captures() -> Iterator[None]:
    """The relaxed capture mode, for this thread."""
    mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)


@contextlib.contextmanager
def _in_context(context: Any) -> Iterator[None]:
    with sparing_captures():
        call("cuCtxPushCurrent", context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")


def using(device: int) -> contextlib.AbstractContextManager[None]:
    return _in_context(_context(device))


def active_devices() -> list[int]:
    """Those on which this process has a context, and so may have work."""
    return [d for d in range(len(uuids())) if call("cuDevicePrimaryCtxGetState", call("cuDeviceGet", d))[1]]


def current_device() -> int:
    """The one that CuPy or torch has chosen for this thread."""
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0


def device_in_use() -> int:
    """A device that needs no new context, which would cost it hundreds of MiB, if there is one."""
    current, active = current_device(), active_devices()
    return current if current in active or not active else active[0]


def device_of_stream(stream: int) -> int | None:
    if stream <= _LAST_SPECIAL_STREAM:
        return None
    with _in_context(call("cuStreamGetCtx", stream)):
        return int(call("cuCtxGetDevice"))


@functools.cache
def own_stream(device: int, purpose: str = "copies") -> int:
    """One that waits for no other, kept for the life of the process."""
    with using(device):
        return int(call("cuStreamCreate", api().CUstream_flags.CU_STREAM_NON_BLOCKING))


def is_capturing(stream: int, device: int) -> bool:
    """Also true of the legacy stream while a blocking one captures, since it cannot be used then."""
    with using(device):
        status, capture = api().cuStreamIsCapturing(stream)
    if status == api().CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        return True
    _check("cuStreamIsCapturing", status)
    return bool(capture)


def wait_for_stream(stream: int, device: int) -> None:
    if is_capturing(stream, device):
        raise CudaError("the stream is capturing a graph, and this copy would have to wait for it on the host")
    with using(device):
        call("cuStreamSynchronize", stream)


class Event(NamedTuple):
    device: int
    handle: Any

    @classmethod
    def create(cls, device: int) -> "Event":
        """Until it is recorded, it counts as done."""
        flags = api().CUevent_flags
        with using(device):
            # Blocking, or a thread that waits for it would spin.
            return cls(device, call("cuEventCreate", flags.CU_EVENT_BLOCKING_SYNC | flags.CU_EVENT_DISABLE_TIMING))

    def record(self, stream: int) -> None:
        with using(self.device):
            call("cuEventRecord", self.handle, stream)

    def is_done(self) -> bool:
        with using(self.device):
            (status,) = api().cuEventQuery(self.handle)
        if status == api().CUresult.CUDA_ERROR_NOT_READY:
            return False
        _check("cuEventQuery", status)
        return True

    def wait(self) -> None:
        with using(self.device):
            call("cuEventSynchronize", self.handle)

    def hold_up(self, stream: int) -> None:
        """What is queued on the stream from now on waits for this event. The host goes on."""
        with using(self.device):
            call("cuStreamWaitEvent", stream, self.handle, 0)

    def destroy(self) -> None:
        with using(self.device):
            call("cuEventDestroy", self.handle)


def event_after(device: int, stream: int) -> Event:
    """The end of what is queued on a stream."""
    event = Event.create(device)
    try:
        event.record(stream)
    except BaseException:
        event.destroy()
        raise
    return event


def event_after_all(device: int) -> Event | None:
    """The end of what this process has queued on any stream. An older driver has no such event, so it waits here."""
    with using(device):
        if call("cuDriverGetVersion") < _FIRST_WITH_CONTEXT_EVENTS:
            call("cuCtxSynchronize")
            return None
        event = Event.create(device)
        try:
            call("cuCtxRecordEvent", _context(device), event.handle)
        except BaseException:
            event.destroy()
            raise
        return event


def order(first: int, then: int, device: int) -> None:
    """Make what is queued on one stream from now on wait for what is now queued on the other. The host goes on."""
    event = event_after(device, first)
    try:
        event.hold_up(then)
    finally:
        event.destroy()


def copy_rows(dst: int, dst_pitch: int, src: int, src_pitch: int, width: int, height: int, stream: int) -> None:
    """Within the current device, or between it and the host."""
    if height == 1:
        call("cuMemcpyAsync", dst, src, width, stream)
        return
    # The 2D call may refuse pitches that the driver did not choose.
    rows = api().CUDA_MEMCPY3D()
    rows.srcMemoryType = rows.dstMemoryType = api().CUmemorytype.CU_MEMORYTYPE_UNIFIED
    rows.dstDevice, rows.dstPitch, rows.dstHeight = dst, dst_pitch, height
    rows.srcDevice, rows.srcPitch, rows.srcHeight = src, src_pitch, height
    rows.WidthInBytes, rows.Height, rows.Depth = width, height, 1
    call("cuMemcpy3DAsync", rows, stream)


def copy_between(dst: int, dst_device: int, src: int, src_device: int, size: int, stream: int) -> None:
    """The current device is the stream's."""
    if not is_capturing(stream, current_device()):
        call("cuMemcpyPeerAsync", dst, _context(dst_device), src, _context(src_device), size, stream)
    elif are_peers(dst_device, src_device) and are_peers(src_device, dst_device):
        # That call cannot be captured, and this one has no way through the host.
        call("cuMemcpyAsync", dst, src, size, stream)
    else:
        raise CudaError(f"cuda:{src_device} and cuda:{dst_device} are not peers, so a graph cannot capture this copy")


def are_peers(device: int, other: int) -> bool:
    """Whether the first can reach the other's memory."""
    return bool(call("cuDeviceCanAccessPeer", call("cuDeviceGet", device), call("cuDeviceGet", other)))


def pin(device: int, address: int, size: int, *, read_only: bool) -> None:
    if read_only and not supports(device, "READ_ONLY_HOST_REGISTER_SUPPORTED"):
        raise CudaError(f"cuda:{device} cannot pin read-only memory; open it with mode 'r+'")
    flags = api().CU_MEMHOSTREGISTER_PORTABLE | api().CU_MEMHOSTREGISTER_READ_ONLY * read_only
    with using(device):
        call("cuMemHostRegister", address, size, flags)


def unpin(device: int, address: int) -> None:
    with using(device):
        call("cuMemHostUnregister", address)


def allocate_pinned(device: int, size: int) -> int:
    with using(device):
        return int(call("cuMemHostAlloc", size, api().CU_MEMHOSTALLOC_PORTABLE))


def free_pinned(device: int, address: int) -> None:
    with using(device):
        call("cuMemFreeHost", address)


def is_pinned(device: int, address: int) -> bool:
    """By any library."""
    with using(device):
        status, _ = api().cuPointerGetAttribute(api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
    return not status


def supports(device: int, attribute: str) -> bool:
    number = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
    return bool(call("cuDeviceGetAttribute", number, call("cuDeviceGet", device)))
