"""What everything else depends on. `scripts/gpu` runs these first, and with the GPU to themselves."""

import os
import threading

import numpy as np
import pytest

import shmarray as sa
from shmarray._gpu import captures
from tests.gpu.gpu import host, new_peer, new_stream, queue_copy, setting, stalled, used_bytes
from tests.support import MIB, wait_until

KINDS = pytest.mark.parametrize("make", ["empty", "cuda.empty_ipc"])


def test_every_constructor_gives_a_plain_cupy_array():
    import cupy

    assert sa.cuda.is_available()
    zeros, full = sa.zeros((3, 5), "f4", device="cuda", order="F"), sa.full(700_001, 2.5, device=cupy.cuda.Device(0))
    assert (type(zeros), zeros.strides, zeros.device.id) == (cupy.ndarray, (4, 12), 0)
    assert (host(zeros).any(), set(host(full))) == (False, {2.5})
    assert host(sa.full((2, 2), [1, 2], device="cuda:0")).tolist() == [[1, 2], [1, 2]]
    assert (host(sa.full((), 7, device="cuda")), sa.zeros((0, 3), device="cuda").shape) == (7, (0, 3))
    like = sa.empty_like(zeros, name="like")
    info = sa.info(like)
    assert (info.type, info.device, info.strides, info.holders) == ("cupy.ndarray", "cuda:0", (4, 12), (os.getpid(),))
    assert sa.empty_shared("like", (3, 5), "f4", "cuda", create=False).data.ptr == like.data.ptr
    with pytest.raises(sa.MismatchError, match="on cuda:0, not .* on cpu"):
        sa.empty_shared("like", (3, 5), "f4", create=False)
    assert host(sa.view(full, 2, "u1", offset=6)).tolist() == [4, 64]


@pytest.mark.parametrize("is_old", [False, pytest.param(True, marks=pytest.mark.standin)])
def test_a_wait_for_the_device_covers_every_stream(is_old):
    if is_old:
        setting("old-driver").touch()
    stream, src, dst = new_stream(), sa.pin(np.ones(1)), sa.pin(np.zeros(1))
    with stalled(stream) as gate:
        queue_copy(dst.ctypes.data, src.ctypes.data, 8, stream)
        threading.Timer(0.3, gate.fill, [1]).start()
        captures.wait_for_device(0)
        assert dst[0] == 1


@KINDS
def test_memory_outlives_its_creator_and_returns_with_its_last_holder(make):
    creator, reader = new_peer(), new_peer()
    creator(f"a = sa.{make}(64 << 20, 'u1', name='x', device='cuda'); queue_fill(a, 7, 0); finish(0)")
    reader("a = sa.attach('x')")
    creator.kill()
    assert (reader("host(a[-2:]).tolist()"), sa.use_count("x")) == ([7, 7], 1)
    before = used_bytes()
    reader.kill()
    assert not sa.exists("x")
    wait_until(lambda: used_bytes() <= before - 64 * MIB)
