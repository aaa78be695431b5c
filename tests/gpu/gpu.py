"""What the GPU tests have in common. Nothing here runs a kernel."""

import contextlib
import ctypes
import gc
import os
import pickle
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import shmarray as sa
from shmarray._gpu import captures, driver, release
from shmarray._gpu.driver import call, using
from tests.support import Peer, wait_until

IS_STANDIN = "STANDIN_DIR" in os.environ
_peers, _endings = [], []


def main():
    test, parameters = pickle.loads(bytes.fromhex(sys.argv[1]))
    try:
        test(**parameters)
    except pytest.skip.Exception as reason:
        print(reason)
        sys.exit(os.EX_UNAVAILABLE)
    finally:
        for each in _peers:
            each.kill()
    gc.collect()
    for ending in _endings:
        ending()
    if IS_STANDIN and driver.is_started() and not setting("faulted").exists():
        wait_until(lambda: not standin().standin_live(), "everything of the driver's to be released")
        wait_until(lambda: not any(map(used_bytes, range(len(driver.uuids())))), "the device memory to return")


def standin():
    return ctypes.CDLL("libcuda.so.1")


def setting(name):
    return Path(os.environ["STANDIN_DIR"], name)


def new_peer(**environment):
    _peers.append(peer := Peer(**environment))
    peer("sys.path.append(os.getcwd()); from tests.gpu.gpu import *")
    return peer


def used_bytes(device=0):
    with using(device):
        free, total = call("cuMemGetInfo")
    return total - free


def host(array):
    copy = np.empty(array.shape, array.dtype)
    sa.copy_into(copy, array)
    return copy


def new_stream(device=0, blocking=False):
    with using(device):
        return int(call("cuStreamCreate", int(not blocking)))


class Graph:
    """It captures in the global mode, as torch does. Ending raises if anything has ruined the capture."""

    def __init__(self, stream):
        self.stream = stream

    def capture_begin(self, **_):
        with using(0):
            call("cuStreamBeginCapture", self.stream, driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)

    def capture_end(self):
        with using(0):
            call("cuStreamEndCapture", self.stream)


class KnownGraph(Graph):
    """As those of torch and CuPy, which need NVIDIA's runtime."""


captures.wrap(KnownGraph, "capture_begin", "capture_end", lambda graph: graph.stream)


@contextlib.contextmanager
def capturing(stream, kind=KnownGraph):
    (graph := kind(stream)).capture_begin()
    yield
    graph.capture_end()


def address(batch):
    return batch.ctypes.data if isinstance(batch, np.ndarray) else batch.data_ptr()


def let_cupy_allocate():
    """Its allocator and its current stream need NVIDIA's runtime, which does not run over the stand-in."""
    import cupy

    # A block is reused at once, as CuPy's are.
    idle = {}

    class Block(cupy.cuda.UnownedMemory):
        def __del__(self):
            idle.setdefault(self.size, []).append(self.array)

    def allocate(size):
        array = idle[size].pop() if idle.setdefault(size, []) else sa.empty(size, "u1", device="cuda")
        (block := Block(array.data.ptr, size, None, array.device.id)).array = array
        return cupy.cuda.MemoryPointer(block, 0)

    if IS_STANDIN:
        cupy.cuda.set_allocator(allocate)
        cupy.cuda.get_current_stream = lambda device: types.SimpleNamespace(ptr=0)
        _endings.extend(
            [
                cupy.cuda.set_allocator,
                lambda: wait_until(lambda: not release.pending.kept or setting("faulted").exists()),
                # That thread drops a block a moment after it has taken it out of `kept`.
                release.pending.events.catch_up,
                idle.clear,
            ]
        )


@contextlib.contextmanager
def as_current(stream):
    """For CuPy. Entering one of its streams would ask NVIDIA's runtime for the device."""
    import cupy

    with mock.patch.object(cupy.cuda, "get_current_stream", lambda device: types.SimpleNamespace(ptr=stream)):
        yield


def finish(stream, device=0):
    with using(device):
        call("cuStreamSynchronize", stream)


@contextlib.contextmanager
def stalled(stream, device=0):
    """What is queued on the stream meanwhile runs only afterwards."""
    flag = sa.pin(sa.zeros(1, np.uint32))
    with using(device):
        address = flag.ctypes.data if IS_STANDIN else call("cuMemHostGetDevicePointer", flag.ctypes.data, 0)
        call("cuStreamWaitValue32", stream, address, 1, 0)
    # So that a call which waits for the stream fails the test, rather than hang it.
    (watchdog := threading.Timer(20, flag.fill, [2])).start()
    try:
        yield flag
        assert flag[0] != 2, "something waited for the stalled stream"
    finally:
        watchdog.cancel()
        watchdog.join()
        flag[0] = 1
        finish(stream, device)


def queue_fill(array, value, stream):
    """Work that shmarray knows nothing of, as a kernel would be."""
    with using(array.device.id):
        call("cuMemsetD8Async", array.data.ptr, value, array.nbytes, stream)


def queue_copy(dst_address, src_address, size, stream):
    with using(0):
        call("cuMemcpyAsync", dst_address, src_address, size, stream)
