"""Nothing ruins the capture of a CUDA graph that we can know of, and no capture makes us let go of memory early."""

import contextlib
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shmarray as sa
from shmarray._gpu import captures, release
from tests.data.datasets import WIDTH, Rows
from tests.gpu.gpu import Graph, KnownGraph, address, capturing, host, new_stream, queue_copy, queue_fill, setting
from tests.support import MIB, wait_until

either_stream = pytest.mark.parametrize("blocking", [False, True])


def drop_during(capture):
    """One of each kind, with work pending. Each stays until the capture is over."""
    other, out, private = new_stream(), sa.pin(sa.zeros(8, "u1")), sa.pin(np.full(4, 6, "u1"))
    held = [sa.empty(4, "u1", name="a", device="cuda"), sa.cuda.empty_ipc(1, name="b"), sa.pin(sa.zeros(1, name="c"))]
    queue_fill(held[0], 5, other)
    queue_copy(out.ctypes.data, held[0].data.ptr, 4, other)
    queue_copy(out.ctypes.data + 4, private.ctypes.data, 4, other)
    alive = weakref.ref(private)
    try:
        with capture:
            del private, held
            release.look_for_drops()
            release.wait_for_dropped_memory()
            assert (sa.names(), alive() is None) == (["b", "c"], False)
    finally:
        wait_until(lambda: not sa.names() and alive() is None)
        assert out.tolist() == [5] * 4 + [6] * 4


@pytest.mark.parametrize(("kind", "blocking"), [(KnownGraph, False), (Graph, True)])
def test_no_drop_does(kind, blocking):
    drop_during(capturing(new_stream(blocking=blocking), kind))


@pytest.mark.standin
@pytest.mark.parametrize("is_old", [False, True])
def test_one_that_nothing_tells_us_of_is_ruined_rather_than_memory_freed_early(is_old):
    if is_old:
        setting("old-driver").touch()
    with pytest.raises(sa.CudaError, match="CAPTURE_INVALIDATED"):
        drop_during(capturing(new_stream(), Graph))


@pytest.mark.standin
def test_those_of_torch_and_cupy_are_known():
    """Their classes are real. What lies beneath those needs NVIDIA's runtime, so `Graph` takes its place."""
    import cupy

    torch, stream = pytest.importorskip("torch"), new_stream()
    if torch.version.cuda:
        pytest.skip("the base class of a CUDA build cannot be changed")
    torch.cuda.current_stream = lambda: types.SimpleNamespace(cuda_stream=stream)
    for base, begin, end in [
        (torch.cuda.CUDAGraph.__base__, "capture_begin", "capture_end"),
        (cupy.cuda.Stream.__base__, "begin_capture", "end_capture"),
    ]:
        setattr(base, begin, lambda _, **options: Graph(stream).capture_begin())
        setattr(base, end, lambda _: Graph(stream).capture_end())
    graph, cupys = object.__new__(torch.cuda.CUDAGraph), object.__new__(cupy.cuda.ExternalStream)
    graph._tracker, cupys.ptr = None, stream

    def of_cupy(_):
        return types.SimpleNamespace(capture_begin=cupys.begin_capture, capture_end=cupys.end_capture)

    for kind in (lambda _: graph, of_cupy):
        drop_during(capturing(stream, kind))


@either_stream
@pytest.mark.parametrize("workers", [0, 1])
def test_no_pinned_batch_does(blocking, workers):
    other, out = new_stream(), sa.empty((20, WIDTH), "f4", device="cuda")
    with capturing(new_stream(blocking=blocking)):
        for number, batch in enumerate(sa.data.DataLoader(Rows(20), num_workers=workers, pin_memory=True)):
            queue_copy(out[number].data.ptr, address(batch), 4 * WIDTH, other)
    assert host(out)[:, 0].tolist() == list(range(20))


@either_stream
def test_a_call_in_another_thread_waits_for_its_end(blocking):
    found, other = [], new_stream()

    def work():
        array = sa.share(np.ones(MIB), name="x", device="cuda")
        sa.copy_into(pinned := sa.pin(np.zeros(MIB)), ForkingPickler.loads(ForkingPickler.dumps(array)), stream=other)
        sa.unpin(pinned)
        found.extend([pinned.sum(), host(sa.attach("x", mode="r")).sum(), host(sa.full(2, 3, device="cuda")).sum()])

    with capturing(new_stream(blocking=blocking)):
        (thread := threading.Thread(target=work)).start()
        wait_until(lambda: sys._current_frames()[thread.ident].f_back.f_code.co_name == "sleep")
    thread.join()
    assert found == [MIB, MIB, 6]


def test_a_call_that_cannot_wait_for_its_end_raises_and_loses_nothing():
    array, q, pinned = sa.ones(2, device="cuda"), sa.Queue(), sa.pin(np.ones(1))
    with capturing(new_stream()), ThreadPoolExecutor(1) as other:
        for attempt in (lambda: host(array), lambda: q.put(array), lambda: sa.unpin(pinned)):
            with pytest.raises(sa.CudaError, match="before or after the capture"):
                attempt()
        captures.PATIENCE = 0.1
        assert "before or after the capture" in str(other.submit(host, array).exception())
    assert (q.qsize(), host(array).sum(), sa.is_pinned(pinned)) == (0, 2, True)


@pytest.mark.standin
@pytest.mark.parametrize("are_peers", [True, False])
def test_a_copy_between_two_gpus_is_captured_or_refused(are_peers):
    if not are_peers:
        setting("no-peers").touch()
    stream, dst, src = new_stream(), sa.zeros(4, device="cuda:0"), sa.ones(4, device="cuda:1")
    with capturing(stream), contextlib.nullcontext() if are_peers else pytest.raises(sa.CudaError, match="not peers"):
        sa.copy_into(dst, src, stream=stream)
    assert not host(dst).any()


@either_stream
def test_a_copy_is_captured_unless_it_needs_the_host(blocking):
    stream, dst, src = new_stream(blocking=blocking), sa.zeros(4, device="cuda"), sa.ones(4, device="cuda")
    with capturing(stream):
        sa.copy_into(dst, src, stream=stream)
        sa.record_stream(src, stream)
        with pytest.raises(sa.CudaError, match="capturing a graph"):
            sa.copy_into(dst[1:], dst[:-1], stream=stream)
        assert sa.stats().segments == 2
    assert not host(dst).any()
