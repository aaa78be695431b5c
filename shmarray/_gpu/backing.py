"""GPU memory as a backing. A child of the daemon allocates it, and each holder maps it from a descriptor or a handle.

The segment is a memfd, with a hole in place of the data. It has the trailer and the holders' locks.
"""

import functools
import os
import sys
import time
from collections.abc import Sequence

from shmarray._client import Mapping, Mode, Store, mapping as mappings
from shmarray._client.backings import Backing, Draft
from shmarray._client.connection import Answer, ask
from shmarray._client.pages import Piece
from shmarray._errors import CudaError, NotFoundError
from shmarray._gpu import devices, handles, release
from shmarray._os import process
from shmarray._os.files import write_all
from shmarray._store import launch, protocol
from shmarray._store.descriptor import CUDA, Descriptor

# Starting CUDA on a machine with many GPUs may take most of a minute.
_ALLOCATION_SECONDS = 120.0
# The daemon's child needs these of ours, to find the same driver and see the same devices.
_WORKER_PACKAGES = ("cuda.bindings", "cuda.pathfinder", "numpy")
_WORKER_VARIABLES = ("LD_LIBRARY_PATH", "CUDA_", "_PYI_")


class GpuMemory(Backing):
    device: int
    # What cudaMalloc gives, and so what kernels count on.
    alignment = 256

    def __init__(self, device: int = 0, classic: bool = False) -> None:
        # Whether new memory is to be behind a classic IPC handle.
        self.device, self.classic = device, classic

    def describe(self, descriptor: Descriptor) -> None:
        descriptor.gpu, descriptor.needs = devices.describe(self.device), (CUDA,)

    def allocate(
        self, store: Store, request: protocol.Create, descriptor: Descriptor, trailer: bytes, pieces: Sequence[Piece]
    ) -> Draft:
        uuid = devices.describe(self.device).uuid
        command = launch.python_command("gpu_worker", *filter(sys.modules.__contains__, _WORKER_PACKAGES))
        environment = {key: value for key, value in os.environ.items() if key.startswith(_WORKER_VARIABLES)}
        has_waited = False
        while True:
            made, (hold,) = ask(store, protocol.Create(request.size, request.name, overflow=True, charge=len(trailer)))
            assert isinstance(made, protocol.Held)
            order = protocol.Allocate(made.id, uuid, descriptor.size or 1, command, environment, self.classic)
            try:
                with hold:
                    held, files = answer = ask(store, order, until=time.monotonic() + _ALLOCATION_SECONDS)
            except NotFoundError:  # The daemon died between the two requests.
                continue
            except CudaError as error:
                if has_waited or "OUT_OF_MEMORY" not in str(error):
                    raise
                release.wait_for_dropped_memory()
                has_waited = True
                continue
            if not isinstance(held, protocol.Held):
                raise CudaError(f"{uuid} gave no memory within {_ALLOCATION_SECONDS:g} s; see `nvidia-smi`")
            try:
                write_all(files[0].fileno(), trailer, descriptor.size)
                return Draft(self.attach(store, held.id, descriptor, "r+", files[0].fileno(), answer), files[0])
            except BaseException:
                for file in files:
                    file.close()
                raise

    def attach(
        self, store: Store, segment: str, descriptor: Descriptor, mode: Mode, fd: int, answer: Answer | None
    ) -> Mapping:
        assert descriptor.gpu is not None and answer is not None and isinstance(answer[0], protocol.Held)
        if mode == "c":
            raise CudaError("a GPU has no copy-on-write; attach with mode 'r', and copy what you mean to change")
        held, files, device = answer[0], answer[1], devices.find(descriptor.gpu)
        mapping = mappings.map_file(fd, 1, mode)
        if held.classic_handle is not None:
            mapping.address = handles.open_classic(device, held.classic_handle)
            # The daemon frees it when the last hold goes, so that must come after the handle is closed.
            release.before_unmapping(mapping, functools.partial(handles.close_classic, device, mapping.address))
        elif len(files) > 1:
            with files[1] as file:
                mapping.address = handles.map_descriptor(device, file.fileno(), held.device_size, writable=mode == "r+")
            # The driver keeps it for as long as it is mapped, so the hold and the name may go first.
            unmap = functools.partial(handles.unmap_descriptor, device, mapping.address, held.device_size)
            mapping.undo = release.Deferred(unmap)
        else:
            raise CudaError("this value's GPU memory went with the daemon's helper, which was killed; share it again")
        mapping.classic_handle, mapping.device = held.classic_handle, device
        return process.current[mappings.Mappings].add(mapping, store, segment, descriptor)
