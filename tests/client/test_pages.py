import contextlib
import mmap
import re
from pathlib import Path

import numpy as np
import pytest

import shmarray as sa
from shmarray._cli.findings import can_collapse
from tests.support import MIB, entries, no_huge_pages, peak_growth, store_path, wait_until

PAGES = pytest.mark.parametrize("pages", [contextlib.nullcontext, no_huge_pages])


def huge_bytes(array):
    array[::4096].sum()
    region = Path("/proc/self/smaps").read_text().partition(f"\n{array.ctypes.data:x}-")[2]
    return 1024 * int(re.search(r"ShmemPmdMapped: +(\d+)", region)[1])


@pytest.mark.parametrize("mode", ["r+", "r", "c"])
def test_large_arrays_are_attached_as_huge_pages(mode):
    if not can_collapse():
        pytest.skip("this kernel does not collapse shared memory")
    sa.share(np.ones(16 * MIB + 5, "u1"), name="x", keep=True)
    assert huge_bytes(sa.attach("x", mode=mode)) >= 8 * MIB
    sa.unlink("x")


def test_without_collapse_the_pages_are_small():
    with no_huge_pages():
        assert not can_collapse()
        assert huge_bytes(sa.share(np.ones(16 * MIB, "u1"))) == 0


@PAGES
def test_data_is_whole_at_every_boundary_on_fresh_and_reused_pages(pages):
    random = np.random.default_rng(0)
    with pages():
        for size in (1, 4096, 70_000, 100_001, 2 * MIB - 1, 2 * MIB, 3 * MIB, 41 * MIB + 3, 50 * MIB, 33 * MIB + 1):
            source = np.frombuffer(random.bytes(size), "u1")
            assert np.array_equal(sa.share(source), source)
            assert np.array_equal(sa.share(source[::-1]), source[::-1])
            assert not sa.zeros(size, "u1").any()


@PAGES
@pytest.mark.parametrize("size", [5000, 9 * MIB + 1])
def test_every_page_is_committed_before_the_array_is_returned(pages, size):
    with pages():
        for grown in (size, size * 3 // 2):
            array = sa.empty(grown, "u1")
            assert (store_path() / "segments" / sa.info(array).id).stat().st_blocks * 512 >= grown
            del array


@PAGES
@pytest.mark.parametrize("size", [100_000, 5 * MIB + 1])
def test_every_page_that_a_vector_reserves_is_committed(pages, size):
    with pages():
        vector = sa.Vector("u1", capacity=size)
    assert max(path.stat().st_blocks for path in (store_path() / "segments").iterdir()) * 512 >= size
    assert len(vector) == 0


@pytest.mark.parametrize("source", ["a", "a.reshape(1024, -1)[:, ::-1]"])
def test_share_makes_no_second_copy(source):
    size = 128 * MIB
    resident, heap = peak_growth(f"sa.zeros(1); a = np.ones({size}, 'u1')", f"b = sa.share({source})")
    assert resident < 1.1 * size
    assert heap < 0.1 * size


def inode(array):
    return (store_path() / "segments" / sa.info(array).id).stat().st_ino


def test_dead_memory_is_reused_under_a_new_id_and_then_given_back():
    def reused():
        first = sa.empty(MIB, "u1")
        old = inode(first), sa.info(first).id
        del first
        second = sa.empty(MIB, "u1")
        assert sa.info(second).id != old[1]
        return inode(second) == old[0]

    # More than once only if this process is held up for the pool's whole second.
    wait_until(reused)
    wait_until(lambda: not entries("segments") and not entries("pool"))


def test_memory_that_anybody_still_maps_is_never_reused():
    array = sa.full(MIB, 1, "u1")
    with open(store_path() / "segments" / sa.info(array).id, "rb") as file:
        without_a_lock = mmap.mmap(file.fileno(), MIB, access=mmap.ACCESS_READ)
    del array
    assert sa.stats().segments == 0
    assert sa.full(MIB, 2, "u1").all()
    assert without_a_lock[:] == b"\1" * MIB
    without_a_lock.close()
