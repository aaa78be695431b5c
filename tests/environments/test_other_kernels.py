"""Machines that the tests cannot have, by making the system calls answer as theirs do."""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import shmarray as sa
from shmarray._core import core
from tests.support import ROOT, python, require_command, run

HUGE_PAGE_FILE = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size"


@pytest.fixture
def kernel(tmp_path):
    """Gives the command prefix for a kernel of other_kernel.c, with a /dev/shm of that size."""
    require_command("cc", "--version")
    require_command("unshare", "-Urm", "mount", "-t", "tmpfs", "shm", "/dev/shm")
    run("cc", "-shared", "-fPIC", "-o", tmp_path / "kernel.so", Path(__file__).with_name("other_kernel.c"), "-ldl")
    (tmp_path / "size").write_text(f"{512 << 20}\n")

    def prefix(name, size):
        setup = f"mount -t tmpfs -o size={size} shm /dev/shm"
        if name == "64k" and os.path.exists(HUGE_PAGE_FILE):
            setup += f" && mount --bind {tmp_path}/size {HUGE_PAGE_FILE}"
        script = f'{setup} && "$@"; status=$?; {sys.executable} -m shmarray daemon stop >/dev/null 2>&1; exit $status'
        settings = "SHMARRAY_DIR=", f"OTHER_KERNEL={name}", f"LD_PRELOAD={tmp_path}/kernel.so"
        return "env", *settings, "unshare", "-Urm", "sh", "-c", script, "sh"

    return prefix


def test_with_64_kib_pages_every_page_is_committed(kernel):
    code = """
        import mmap
        arrays, space = [sa.zeros(40 << 20, "u1"), sa.share(np.arange(1 << 20))], os.statvfs("/dev/shm")
        print(mmap.PAGESIZE, space.f_frsize * (space.f_blocks - space.f_bfree) >> 20)
        print(np.array_equal(arrays[1], np.arange(1 << 20)))
    """
    assert python(code, wrapper=kernel("64k", "64m")).split() == ["65536", "48", "True"]


def test_with_64_kib_pages_nothing_is_rounded_to_a_huge_page_of_512_mib(kernel):
    code = 'vector = sa.Vector("u1", capacity=513 << 20); print(sa.info(vector).nbytes >> 20)'
    assert python(code, wrapper=kernel("64k", "0")) == "514"
    assert (
        "512.0 MiB here, and are not used"
        in run(*kernel("64k", "0"), sys.executable, "-m", "shmarray", "doctor").stdout
    )


def test_under_gvisor_a_vector_counts_for_what_it_holds_even_after_the_daemon_is_killed(kernel):
    printed = python(
        f"""
        sys.path.append({str(ROOT)!r})
        from tests.support import kill_daemon
        vector = sa.Vector("u1", capacity=3 << 20)
        with open(f"/dev/shm/probe", "w") as probe:
            probe.truncate(1 << 20)
            assert os.fstat(probe.fileno()).st_blocks == 2048
        kill_daemon()
        print(sa.info(vector).nbytes >> 20, sa.stats().nbytes >> 20, sa.full(1 << 20, 1).sum())
        """,
        wrapper=kernel("gvisor", "0"),
    )
    assert printed == f"4 4 {1 << 20}"


def test_under_gvisor_a_vector_that_fills_dev_shm_is_refused_and_stays_good(kernel):
    printed = python(
        """
        os.environ["SHMARRAY_CAPACITY"] = "200MiB"
        vector = sa.Vector("u1")
        try:
            vector.resize(100 << 20)
        except sa.StoreFullError:
            vector.resize(1 << 20)
            print(len(vector), vector.array().any())
        """,
        wrapper=kernel("gvisor", "64m"),
    )
    assert printed == f"{1 << 20} False"


@pytest.mark.parametrize("call", ["sa.zeros(1)", "sa.attach('x')", "sa.names()"])
def test_without_the_locks_that_keep_the_count_the_first_call_says_so(kernel, call):
    code = f"try: {call}\nexcept sa.DaemonError as error: print(error)"
    assert "needs open-file-description locks" in python(code, wrapper=kernel("no-ofd", "64m"))


def test_without_proc_the_first_call_says_so():
    wrapper = ("unshare", "-Urm", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh")
    require_command(*wrapper, "true")
    assert "mount /proc" in python("try: sa.zeros(1)\nexcept sa.DaemonError as error: print(error)", wrapper=wrapper)


@pytest.fixture
def at_fences(monkeypatch):
    """Runs an action, and gives what `look` saw at each fence."""

    def record(action, look):
        seen = []
        with monkeypatch.context() as patch:
            patch.setattr(core, "fence", lambda: seen.append(look()))
            action()
        return seen

    return record


def first_bytes(array):
    """Those of its segment, which begins with a header of 64."""
    start = array.ctypes.data - array.ctypes.data % 4096
    return np.ctypeslib.as_array((ctypes.c_ubyte * 256).from_address(start))


def test_a_vector_has_a_fence_between_its_elements_and_its_length_on_both_sides(at_fences):
    vector = sa.Vector(np.uint64)
    words = first_bytes(vector.array()).view(np.uint64)
    assert (0, 7) in at_fences(lambda: vector.extend([7]), lambda: (words[0], words[8]))

    def arrive_late():
        words[8] = 8

    read = []
    at_fences(lambda: read.append(vector[0]), arrive_late)
    assert read == [8]


def test_the_cache_has_a_fence_between_a_sample_and_its_place_on_both_sides(at_fences):
    cache = sa.data.cached([np.full(8, 7, "u1")], "cache")
    _, index, header = sa.attach("cache")
    heap = first_bytes(header)
    seen = at_fences(lambda: (cache[0], cache[0]), lambda: (b"\7" * 8 in heap.tobytes(), bool(index[0, 1])))
    assert seen[-2:] == [(True, False), (True, True)]
