"""After a kernel has faulted, which spoils a process's context for good."""

import warnings
import weakref

import numpy as np
import pytest

import shmarray as sa
from shmarray._gpu import driver
from tests.data.datasets import Rows
from tests.gpu.gpu import host, let_cupy_allocate, new_stream, queue_copy, setting

pytestmark = pytest.mark.standin


def test_calls_for_the_gpu_raise_and_those_for_the_host_go_on():
    array, stream, q = sa.zeros(4, device="cuda"), new_stream(), sa.Queue()
    event = driver.event_after(0, stream)
    setting("faulted").touch()
    for attempt in (
        event.is_done,
        lambda: host(array),
        lambda: q.put(array),
        lambda: sa.share(array, name="x"),
        lambda: sa.record_stream(array, stream),
        lambda: sa.pin(np.ones(1)),
    ):
        with pytest.raises(sa.CudaError, match="ILLEGAL_ADDRESS"):
            attempt()
    assert (q.qsize(), sa.names(), sa.ones(2).sum()) == (0, [], 2)


def test_memory_is_not_let_go_under_a_copy_whose_end_is_unknown():
    stream, dst, gate = new_stream(), sa.empty(4, device="cuda"), np.zeros(1, "u4")
    with driver.using(0):
        driver.call("cuStreamWaitValue32", stream, gate.ctypes.data, 1, 0)
    private, pinned = np.ones(4), sa.pin(sa.ones(4, name="x"))
    sa.copy_into(dst, private, stream=stream)
    queue_copy(dst.data.ptr, pinned.ctypes.data, 32, stream)
    alive = weakref.ref(private)
    setting("faulted").touch()
    del private, pinned
    # It waits for the release of the name, which is over only when that has failed.
    with pytest.raises(sa.ExistsError):
        sa.ones(1, name="x")
    assert alive() is not None


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}])
def test_a_loader_raises(options):
    warnings.filterwarnings("ignore", "a batch could not be pinned")
    let_cupy_allocate()
    batches = iter(sa.data.DataLoader(Rows(1000), num_workers=1, **options))
    next(batches)
    setting("faulted").touch()
    with pytest.raises(sa.CudaError, match="ILLEGAL_ADDRESS"):
        for _ in batches:
            pass
