"""GPU memory that other processes can open: through a file descriptor, or through a classic IPC handle."""

import contextlib
import ctypes
import functools
from typing import Any

from shmarray._errors import CudaError
from shmarray._gpu.driver import api, are_peers, call, supports, using, uuids

_CLASSIC_GRANULARITY = 2 << 20


def supports_descriptors(device: int) -> bool:
    needed = ("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED", "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED")
    return all(supports(device, attribute) for attribute in needed)


def _by_descriptor() -> Any:
    return api().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _locate(location: Any, device: int) -> None:
    location.type, location.id = api().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device


def export_descriptor(device: int, size: int) -> tuple[int, int]:
    """New memory that only the returned descriptor keeps, and its rounded size. It needs no context."""
    properties = api().CUmemAllocationProp()
    properties.type = api().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _by_descriptor()
    _locate(properties.location, device)
    # Without it, NCCL and network cards cannot register the memory.
    properties.allocFlags.gpuDirectRDMACapable = supports(device, "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED")
    recommended = api().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    size += -size % call("cuMemGetAllocationGranularity", properties, recommended)
    handle = call("cuMemCreate", size, properties, 0)
    try:
        return int(call("cuMemExportToShareableHandle", handle, _by_descriptor(), 0)), size
    finally:
        call("cuMemRelease", handle)


@functools.cache
def _peers_of(device: int) -> list[int]:
    """The other devices that can reach its memory."""
    return [each for each in range(len(uuids())) if each != device and are_peers(each, device)]


def _access(device: int, writable: bool) -> Any:
    access, flags = api().CUmemAccessDesc(), api().CUmemAccess_flags
    access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    _locate(access.location, device)
    return access


def map_descriptor(device: int, fd: int, size: int, *, writable: bool) -> int:
    with using(device), contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        handle = call("cuMemImportFromShareableHandle", fd, _by_descriptor())
        always.callback(call, "cuMemRelease", handle)
        # The size is a multiple of the granularity, so its lowest bit is an alignment that will do.
        address = int(call("cuMemAddressReserve", size, min(size & -size, 1 << 29), 0, 0))
        on_failure.callback(call, "cuMemAddressFree", address, size)
        call("cuMemMap", address, size, 0, handle, 0)
        on_failure.callback(call, "cuMemUnmap", address, size)
        call("cuMemSetAccess", address, size, [_access(device, writable)], 1)
        for peer in _peers_of(device):
            # A device has room for only so many peers. Its own kernels must still work.
            with contextlib.suppress(CudaError):
                call("cuMemSetAccess", address, size, [_access(peer, writable)], 1)
        on_failure.pop_all()
    return address


def unmap_descriptor(device: int, address: int, size: int) -> None:
    with using(device):
        call("cuMemUnmap", address, size)
        call("cuMemAddressFree", address, size)


def export_classic(device: int, size: int) -> tuple[int, bytes, int]:
    """New memory's address, handle and rounded size. A smaller allocation would share its block with others."""
    size += -size % _CLASSIC_GRANULARITY
    with using(device):
        address = int(call("cuMemAlloc", size))
        try:
            handle = call("cuIpcGetMemHandle", address)
            return address, bytes(_bytes_of(handle)), size
        except BaseException:
            call("cuMemFree", address)
            raise


def free_classic(device: int, address: int) -> None:
    with using(device):
        call("cuMemFree", address)


def open_classic(device: int, handle: bytes) -> int:
    opaque = api().CUipcMemHandle()
    _bytes_of(opaque)[:] = handle
    with using(device):
        return int(call("cuIpcOpenMemHandle", opaque, api().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))


def close_classic(device: int, address: int) -> None:
    with using(device):
        call("cuIpcCloseMemHandle", address)


def _bytes_of(handle: Any) -> memoryview:
    return memoryview((ctypes.c_ubyte * 64).from_address(handle.getPtr())).cast("B")
