"""Copies, streams and pinning."""

import ctypes
import io
import itertools
import random
import types
import weakref

import numpy as np
import pytest

import shmarray as sa
from tests.gpu.gpu import finish, host, new_stream, queue_copy, queue_fill, setting, stalled, standin
from tests.support import MIB, wait_until

SHAPE = (70, 3, 140)


def some_view(choose):
    """A function that gives a view of shape (35, 3, 70), on the host or a GPU alike."""
    first = choose([slice(35), slice(None, None, 2), slice(None, 34, -1)])
    last = choose([slice(70), slice(70, None), slice(1, None, 2), slice(None, None, -2)])
    if choose([True, False, False]):
        return lambda array: array.reshape(SHAPE[::-1]).T[first, :, last]
    return lambda array: array[first, :, last]


def copies_match_numpys(dst_device, src_device, stream_device):
    choose, values = random.Random(0).choice, np.arange(np.prod(SHAPE), dtype="i4").reshape(SHAPE)
    stream = None if stream_device is None else new_stream(stream_device)
    src, dst = sa.share(values, device=src_device), sa.zeros(SHAPE, "i4", device=dst_device)
    expected = np.zeros_like(values)
    for to, source in [(lambda a: a, lambda a: a), *((some_view(choose), some_view(choose)) for _ in range(25))]:
        sa.copy_into(to(dst), source(src), stream=stream)
        to(expected)[...] = source(values)
        if stream is not None:
            finish(stream, stream_device)
        assert np.array_equal(host(dst), expected)


@pytest.mark.parametrize("stream_device", [None, 0])
@pytest.mark.parametrize(("dst_device", "src_device"), list(itertools.product(["cpu", "cuda"], repeat=2)))
def test_strided_copies_match_numpys_in_every_direction(dst_device, src_device, stream_device):
    copies_match_numpys(dst_device, src_device, stream_device)


@pytest.mark.two_gpus
@pytest.mark.parametrize("stream_device", [None, 0, 1])
def test_strided_copies_match_numpys_between_two_gpus(stream_device):
    copies_match_numpys("cuda:1", "cuda:0", stream_device)
    with pytest.raises(ValueError, match="stream is on cuda:1"):
        sa.copy_into(sa.empty(1, device="cuda:0"), np.ones(1), stream=new_stream(1))


@pytest.mark.parametrize("stream", [None, 0])
def test_overlap_broadcasting_byte_order_and_nothing(stream):
    array, swapped = sa.share(np.arange(200, dtype="i4"), name="x", device="cuda"), np.empty(200, ">i4")
    sa.copy_into(array[1:], array[:-1], stream=stream)
    sa.copy_into(array[1:], sa.attach("x", mode="r")[:-1], stream=stream)
    sa.copy_into(swapped, array[::-1], stream=stream)
    assert swapped.tolist() == [*range(197, 0, -1), 0, 0, 0]
    sa.copy_into(array, np.broadcast_to(np.array(7, ">i4"), 200), stream=stream)
    sa.copy_into(array[:0], np.empty(0, "i4"), stream=stream)
    assert set(host(array)) == {7}


def test_a_copy_on_a_stream_returns_at_once_and_keeps_both_ends():
    stream, out = new_stream(), sa.pin(sa.zeros(9))
    src, middle = sa.pin(sa.full(9, 4.0, name="src")), sa.empty(9, name="middle", device="cuda")
    with stalled(stream):
        sa.copy_into(middle, src, stream=types.SimpleNamespace(ptr=stream))
        sa.copy_into(out, middle, stream=types.SimpleNamespace(cuda_stream=stream))
        del src, middle
        assert (sa.names(), out.any()) == (["middle", "src"], False)
    assert (sa.names(), set(out)) == ([], {4})
    with pytest.raises(TypeError, match="stream must be"):
        sa.copy_into(out, out, stream="default")


def test_a_copy_without_a_stream_comes_after_queued_work():
    array = sa.zeros(5, "u1", device="cuda")
    queue_fill(array, 8, new_stream())
    assert set(host(array)) == {8}


def test_record_stream_keeps_even_a_private_array():
    stream, array = new_stream(), np.ones(3)
    alive = weakref.ref(array)
    with stalled(stream):
        sa.record_stream(array, stream)
        del array
        assert sa.names() == []
        assert alive() is not None
    wait_until(lambda: alive() is None)


@pytest.mark.parametrize("make", ["sa", "np"])
def test_overlapping_views_are_pinned_until_the_last_is_unpinned(make):
    array = {"sa": sa, "np": np}[make].zeros(100_000)
    one, other = array[:60_000], array[40_000:]
    assert not sa.is_pinned(one)
    assert sa.pin(sa.pin(one)) is one
    sa.pin(other)
    sa.unpin(one), sa.unpin(one)
    assert sa.is_pinned(other)
    sa.unpin(array)
    assert not sa.is_pinned(other)
    assert (sa.is_pinned(sa.pin(array[:0])), sa.is_pinned(sa.pin(array))) == (False, True)


@pytest.mark.parametrize("make", ["sa", "np"])
@pytest.mark.parametrize("unpin", [True, False])
def test_pinned_memory_is_let_go_only_after_the_copies_from_it(make, unpin):
    src, dst = sa.pin({"sa": sa, "np": np}[make].full(50_000, 3.0)), sa.empty(50_000, device="cuda")
    queue_copy(dst.data.ptr, src.ctypes.data, src.nbytes, new_stream())
    if unpin:
        sa.unpin(src)
    del src
    wait_until(lambda: sa.stats().segments == 1)
    assert set(host(dst)) == {3}


@pytest.mark.standin
def test_what_cannot_be_pinned_says_why():
    held = sa.zeros(9, name="x")
    assert sa.is_pinned(sa.pin(sa.attach("x", mode="r")))
    assert not sa.is_pinned(held)
    setting("old-driver").touch()
    with pytest.raises(sa.CudaError, match="mode 'r\\+'"):
        sa.pin(sa.attach("x", mode="r"))
    with pytest.raises(sa.CudaError, match="private mapping"):
        sa.pin(sa.attach_posix(sa.posix_name(held), 9, float, mode="r"))
    with pytest.raises(ValueError, match="only host memory"):
        sa.pin(sa.empty(1, device="cuda"))
    vector = sa.Vector(int)
    vector.append(1)
    with pytest.raises(ValueError, match="growing"):
        sa.pin(vector.array())


@pytest.mark.two_gpus
def test_a_default_stream_keeps_its_device():
    src, dst = sa.zeros(9, "u1", device="cuda:1"), sa.zeros(9, "u1", device="cuda:0")
    queue_fill(src, 7, 0)
    sa.copy_into(dst, src, stream=types.SimpleNamespace(cuda_stream=0, device_index=1))
    finish(0, 1)
    assert set(host(dst)) == {7}


def test_files_go_to_and_from_a_gpu_through_the_host():
    arrays = {"big-endian": np.arange(5_000_000, dtype=">i4"), "fortran": np.arange(6.0).reshape(2, 3).T}
    np.savez(original := io.BytesIO(), **arrays)
    loaded = sa.load(io.BytesIO(original.getvalue()), name="x", device="cuda")
    assert (sa.info("x").device, loaded["fortran"].strides) == ("cuda:0", (8, 24))
    sa.save(again := io.BytesIO(), loaded)
    assert all(np.array_equal(array, arrays[key]) for key, array in np.load(io.BytesIO(again.getvalue())).items())


def test_the_docstrings_examples_that_need_a_gpu_are_true():
    from tests.test_docstrings import NEEDING_A_GPU, check_example

    assert len(NEEDING_A_GPU) >= 6
    for path in NEEDING_A_GPU:
        check_example(path)


def test_a_pinned_reader_still_shares_the_writers_pages():
    writer = sa.zeros(MIB, "u1", name="x")
    reader, on_gpu = sa.pin(sa.attach("x", mode="r")), sa.empty(MIB, "u1", device="cuda")
    writer[:] = 3
    sa.copy_into(on_gpu, reader)
    assert (set(reader), set(host(on_gpu))) == ({3}, {3})
    del writer
    assert sa.use_count("x") == 1
    sa.unpin(reader)
    # As torch would, which ignores the flag. It is again this process's own affair.
    ctypes.memset(reader.ctypes.data, 4, 1)
    assert (reader[0], sa.attach("x")[0]) == (4, 3)
    with pytest.raises(sa.CudaError, match="has written to"):
        sa.pin(reader)


@pytest.mark.standin
@pytest.mark.parametrize("way", ["load", "share", "copy_into"])
def test_a_large_upload_goes_through_a_few_pinned_buffers_and_does_not_wait_after_each(way):
    arrays = {"large": np.arange(100 * MIB // 8), "turned": np.arange(6.0).reshape(2, 3).T, "none": np.ones(0)}
    sa.save(path := setting("x.npz"), arrays)
    for _ in range(2):
        if way == "copy_into":
            sa.copy_into(large := sa.empty_like(arrays["large"], device="cuda"), arrays["large"])
            found = {"large": large}
        else:
            found = sa.load(path, device="cuda") if way == "load" else sa.share(arrays, device="cuda")
        assert all(np.array_equal(host(found[key]), arrays[key]) for key in found)
    assert (standin().standin_pageable_bytes(), standin().standin_most_queued() > 1) == (0, True)
    assert standin().standin_pins_made() <= 12


@pytest.mark.standin
def test_an_upload_goes_on_if_nothing_can_be_pinned():
    setting("fail-cuMemHostAlloc").write_text("2")
    assert np.array_equal(host(sa.share(np.arange(8 * MIB), device="cuda")), np.arange(8 * MIB))
