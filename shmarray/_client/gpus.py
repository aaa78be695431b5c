"""Which GPU a stored value means here, and bringing its memory into this process."""

import functools
import os
from typing import NamedTuple

from shmarray._errors import CudaError
from shmarray._os import cuda_driver
from shmarray._os.files import File
from shmarray._store import protocol
from shmarray._store.descriptor import Gpu


class Opened(NamedTuple):
    device: int
    address: int
    classic_handle: bytes | None
    close: "functools.partial[None]"


def _visible() -> str | None:
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def _what_is_visible() -> str:
    setting = "is not set" if _visible() is None else f"is {_visible()!r}"
    return f"this process sees {len(cuda_driver.uuids())} GPUs, and CUDA_VISIBLE_DEVICES {setting}"


def describe(device: int) -> Gpu:
    if device >= len(cuda_driver.uuids()):
        raise CudaError(f"there is no cuda:{device}: {_what_is_visible()}")
    return Gpu(cuda_driver.uuids()[device], device, _visible())


def find(gpu: Gpu) -> int:
    if gpu.uuid not in cuda_driver.uuids():
        raise CudaError(f"this value is on {gpu.uuid}, which is hidden: {_what_is_visible()}. Add that GPU to it")
    return cuda_driver.uuids().index(gpu.uuid)


def label(gpu: Gpu) -> str:
    """Without starting CUDA, which would spoil a later fork. By UUID if its ordinal here is unknown."""
    if cuda_driver.is_started():
        return f"cuda:{find(gpu) if gpu.uuid in cuda_driver.uuids() else gpu.uuid}"
    return f"cuda:{gpu.ordinal if gpu.visible == _visible() else gpu.uuid}"


def open_memory(gpu: Gpu, held: protocol.Held, files: list[File], *, writable: bool) -> Opened:
    """`files` are those that came with `held` after the segment's own."""
    device = find(gpu)
    if held.classic_handle is not None:
        address = cuda_driver.open_classic(device, held.classic_handle)
        close = functools.partial(cuda_driver.close_classic, device, address)
    elif files:
        with files[0] as file:
            address = cuda_driver.map_descriptor(device, file.fileno(), held.device_size, writable=writable)
        close = functools.partial(cuda_driver.unmap_descriptor, device, address, held.device_size)
    else:
        raise CudaError("this value's GPU memory went with the daemon's helper, which was killed; share it again")
    return Opened(device, address, held.classic_handle, close)
