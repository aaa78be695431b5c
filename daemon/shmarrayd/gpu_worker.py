"""A child of the daemon that allocates on one GPU. Its standard input is a socket.

It leaves when that has closed and nobody holds the memory that would go with it.

It is apart because CUDA is slow to start, may hang or crash, and is installed only where the client is.
"""

import concurrent.futures
import os
import socket

from shmarray._core import core
from shmarray._errors import CudaError
from shmarray._gpu import driver, handles
from shmarray._os import File
from shmarray._store import protocol, sizes


def main() -> None:
    channel = socket.socket(fileno=0)
    # By segment: the device and address of memory behind a classic handle, which lasts only while it is here.
    classic: dict[str, tuple[int, int]] = {}
    # A path descriptor of each of those segments.
    segments: dict[str, list[int]] = {}
    try:
        while (received := socket.recv_fds(channel, protocol.MAX_MESSAGE, 1))[0]:
            request = protocol.decode_order(received[0])
            segments.setdefault(request.id, []).extend(received[1])
            fds: list[int] = []
            reply: protocol.Reply = protocol.Done()
            try:
                if isinstance(request, protocol.Allocate):
                    reply, fds = _allocate(request, classic)
                else:
                    handles.free_classic(*classic.pop(request.id))
            except CudaError as error:
                reply = protocol.failure_of(error)
            if request.id not in classic:
                for fd in segments.pop(request.id):
                    os.close(fd)
            socket.send_fds(channel, [protocol.encode(reply)], fds)
            for fd in fds:
                os.close(fd)
    except ConnectionError:
        pass
    # A thread for each, so that one which is held for long keeps no other.
    with concurrent.futures.ThreadPoolExecutor(len(classic) + 1) as threads:
        for segment, memory in classic.items():
            threads.submit(_free_when_unheld, segments[segment], *memory)
    os._exit(0)


def _free_when_unheld(segment: list[int], device: int, address: int) -> None:
    """With the daemon gone, it can get no new holder."""
    for fd in segment:
        with File(f"/proc/self/fd/{fd}", "r+") as file:
            core.wait_for_lock(file.fileno(), core.EXCLUSIVE, 0)
    handles.free_classic(device, address)


def _allocate(request: protocol.Allocate, classic: dict[str, tuple[int, int]]) -> tuple[protocol.Held, list[int]]:
    try:
        if request.uuid not in driver.uuids():
            raise CudaError("the daemon cannot see that GPU; run `shmarray daemon stop` to have this process start one")
        device = driver.uuids().index(request.uuid)
        if not request.classic and handles.supports_descriptors(device):
            fd, size = handles.export_descriptor(device, request.size)
            return protocol.Held(request.id, device_size=size), [fd]
        address, handle, size = handles.export_classic(device, request.size)
    except CudaError as error:
        raise CudaError(f"cannot allocate {sizes.show(request.size)} on {request.uuid}: {error}") from None
    classic[request.id] = device, address
    return protocol.Held(request.id, device_size=size, classic_handle=handle), []
