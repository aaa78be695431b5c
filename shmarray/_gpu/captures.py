"""Waiting for a device without ruining the capture of a CUDA graph.

NVIDIA documents no way to wait for every stream that is allowed during a capture, and no call says whether some stream
is capturing, unless that is a blocking one. So we wrap the public methods by which torch and CuPy begin and end a
capture, and wait only between captures. A capture that we do not know of is ruined, and our wait then counts as not
made: memory is never let go or handed over early.
"""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shmarray._errors import CudaError
from shmarray._gpu import driver
from shmarray._gpu.driver import CapturingError
from shmarray._os import native, process

# Between two looks at a capture. One lasts from milliseconds to seconds.
PAUSE = 0.02
# The thread that captures may be waiting for ours.
PATIENCE = 30.0
_LEGACY_STREAM = 1


class _Capture(NamedTuple):
    thread: int
    stream: int
    # The end of the work that the stream had before.
    earlier_work: driver.Event


class Captures(process.State):
    def __init__(self) -> None:
        # By the id of the object whose method began it.
        self.running: dict[int, _Capture] = {}
        # No capture begins while we have it.
        self.lock = native.new_guard()


class Wrapped(process.State):
    is_inherited = True

    def __init__(self) -> None:
        self.classes: set[type] = set()


def _torchs_stream(_: object) -> int:
    return int(sys.modules["torch"].cuda.current_stream().cuda_stream)


# The module, the class, its two methods, and how to get the stream from an instance.
_KNOWN: list[tuple[str, str, str, str, Callable[[Any], int]]] = [
    ("torch.cuda", "CUDAGraph", "capture_begin", "capture_end", _torchs_stream),
    ("torch.accelerator", "Graph", "capture_begin", "capture_end", _torchs_stream),
    ("cupy.cuda", "Stream", "begin_capture", "end_capture", lambda stream: stream.ptr),
    ("cupy.cuda", "ExternalStream", "begin_capture", "end_capture", lambda stream: stream.ptr),
]


def watch() -> None:
    """Wrap the methods of the libraries that have been imported by now."""
    for module, name, begin, end, stream_of in _KNOWN:
        cls = getattr(sys.modules.get(module), name, None)
        if cls is not None and cls not in process.current[Wrapped].classes:
            wrap(cls, begin, end, stream_of)


def wrap(cls: type, begin: str, end: str, stream_of: Callable[[Any], int]) -> None:
    @functools.wraps(original_begin := getattr(cls, begin))
    def begin_capture(self: object, *arguments: object, **options: object) -> object:
        with process.current[Captures].lock(), contextlib.ExitStack() as on_failure:
            # The library itself says what is wrong with the stream.
            with contextlib.suppress(CudaError):
                if driver.is_started() and id(self) not in process.current[Captures].running:
                    on_failure.callback(_forget, id(self))
                    _note(id(self), stream_of(self))
            result = original_begin(self, *arguments, **options)
            on_failure.pop_all()
            return result

    @functools.wraps(original_end := getattr(cls, end))
    def end_capture(self: object, *arguments: object, **options: object) -> object:
        try:
            return original_end(self, *arguments, **options)
        finally:
            _forget(id(self))

    with process.guard():
        if cls not in process.current[Wrapped].classes:
            process.current[Wrapped].classes.add(cls)
            setattr(cls, begin, begin_capture)
            setattr(cls, end, end_capture)


def _note(key: int, stream: int) -> None:
    device = driver.current_device() if (own := driver.device_of_stream(stream)) is None else own
    if not driver.is_capturing(stream, device):
        process.current[Captures].running[key] = _Capture(
            native.thread.get_ident(), stream, driver.event_after(device, stream)
        )


def _forget(key: int) -> None:
    with process.current[Captures].lock(), contextlib.suppress(CudaError):
        if (capture := process.current[Captures].running.pop(key, None)) is not None:
            capture.earlier_work.destroy()


def order_after_earlier_work(first: int, then: int, device: int) -> None:
    """As `driver.order`, where `first` may be capturing. What it captures is no work yet."""
    with process.current[Captures].lock():
        if not driver.is_capturing(first, device):
            return driver.order(first, then, device)
        running = process.current[Captures].running.values()
        if (capture := next((each for each in running if each.stream == first), None)) is not None:
            return capture.earlier_work.hold_up(then)
    wait_for_device(device)


def _threads_capturing_on(device: int) -> list[int]:
    return [each.thread for each in process.current[Captures].running.values() if each.earlier_work.device == device]


def wait_for_device(device: int, *, is_patient: bool = True) -> None:
    """Wait for the work that this process has queued on any stream, and first for other threads' captures to end."""
    watch()
    until = time.monotonic() + PATIENCE * is_patient
    while True:
        with process.current[Captures].lock():
            threads = _threads_capturing_on(device)
            if not threads and not driver.is_capturing(_LEGACY_STREAM, device):
                end = driver.event_after_all(device)
                break
        if native.thread.get_ident() in threads or time.monotonic() >= until:
            raise CapturingError(
                f"this call must wait for cuda:{device}, which CUDA forbids while a graph is being captured there; "
                "make it before or after the capture"
            )
        native.sleep(PAUSE)
    if end is not None:
        try:
            end.wait()
        finally:
            end.destroy()


def wait_for_all(*, is_patient: bool = True) -> None:
    for device in driver.active_devices():
        wait_for_device(device, is_patient=is_patient)
