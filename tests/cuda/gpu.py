"""What the GPU tests have in common. Nothing here runs a kernel."""

import contextlib
import ctypes
import gc
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import shmarray as sa
from shmarray._gpu import driver
from shmarray._gpu.driver import call, using
from tests.support import Peer, wait_until

IS_STANDIN = "STANDIN_DIR" in os.environ
_peers = []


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
    if IS_STANDIN and driver.is_started():
        wait_until(lambda: not standin().standin_live(), "everything of the driver's to be released")
        wait_until(lambda: not any(map(used_bytes, range(len(driver.uuids())))), "the device memory to return")


def standin():
    return ctypes.CDLL("libcuda.so.1")


def setting(name):
    return Path(os.environ["STANDIN_DIR"], name)


def new_peer(**environment):
    _peers.append(peer := Peer(**environment))
    peer("sys.path.append(os.getcwd()); from tests.cuda.gpu import *")
    return peer


def used_bytes(device=0):
    with using(device):
        free, total = call("cuMemGetInfo")
    return total - free


def host(array):
    copy = np.empty(array.shape, array.dtype)
    sa.copy_into(copy, array)
    return copy


def new_stream(device=0):
    with using(device):
        return int(call("cuStreamCreate", 1))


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
    try:
        yield flag
    finally:
        flag[0] = 1
        finish(stream, device)


def queue_fill(array, value, stream):
    """Work that shmarray knows nothing of, as a kernel would be."""
    with using(array.device.id):
        call("cuMemsetD8Async", array.data.ptr, value, array.nbytes, stream)


def queue_copy(dst_address, src_address, size, stream):
    with using(0):
        call("cuMemcpyAsync", dst_address, src_address, size, stream)
