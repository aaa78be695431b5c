"""POSIX segments, in both directions."""

import mmap
import os
from multiprocessing.reduction import ForkingPickler
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest

import shmarray as sa
from tests.support import MIB, entries, kill_daemon, python, wait_until, wait_until_freed


def test_the_standard_librarys_segment_is_attached_checked_and_left_alone():
    theirs = SharedMemory(create=True, size=64)
    try:
        theirs.buf[8] = 5
        ours = sa.attach_posix(theirs.name, (2, 2), "u1", offset=8)
        ours[1, 1] = 9
        sa.attach_posix(theirs.name, 64, "u1", mode="c")[:] = 1
        assert (ours[0, 0], theirs.buf[11], sa.attach_posix(theirs.name, 1, "u1", mode="r").flags.writeable) == (
            5,
            9,
            0,
        )
        with pytest.raises(sa.MismatchError, match="has 64 bytes.*needs 72"):
            sa.attach_posix(theirs.name, 8, "f8", offset=8)
        assert python(f"print(sa.attach_posix({theirs.name!r}, 16, 'u1').sum())") == "14"
        assert Path("/dev/shm", theirs.name).exists()
    finally:
        theirs.close()
        theirs.unlink()
    assert ours[1, 1] == 9
    with pytest.raises(sa.NotFoundError):
        sa.attach_posix(theirs.name, 1, "u1")


def test_a_raw_segment_laid_out_as_dgls_goes_both_ways():
    posix_ipc = pytest.importorskip("posix_ipc")
    theirs = posix_ipc.SharedMemory(None, posix_ipc.O_CREX, size=24)
    os.write(theirs.fd, np.arange(6, dtype="f4").tobytes())
    theirs.close_fd()
    try:
        descriptors = os.listdir("/proc/self/fd")
        attached = sa.attach_posix(theirs.name, 2, "float32x3")
        assert os.listdir("/proc/self/fd") == descriptors
    finally:
        theirs.unlink()
    ours = sa.share(attached)
    opened = posix_ipc.SharedMemory(sa.posix_name(ours))
    with mmap.mmap(opened.fd, 24) as raw:
        assert raw[:] == np.arange(6, dtype="f4").tobytes()
        raw[:4] = np.float32(7).tobytes()
    opened.close_fd()
    assert ours[0, 0] == 7
    with pytest.raises(sa.MismatchError, match="has 24 bytes"):
        sa.attach_posix(sa.posix_name(ours), 25, "u1")


@pytest.mark.parametrize("fault", ["none", "daemon killed", "name removed"])
def test_a_posix_name_holds_nothing_and_goes_with_its_array(peer, fault):
    name = peer("sa.posix_name(a := sa.full(1 << 20, 3, 'u1', name='x'))")
    assert peer("sa.posix_name(a[:])") == name
    if fault == "name removed":
        # Its resource tracker unlinks whatever it has attached.
        code = f"from multiprocessing.shared_memory import *; s = SharedMemory({name!r}); print(s.buf[9]); s.close()"
        assert python(f"{code}; s.unlink()") == "3"
    if fault == "daemon killed":
        kill_daemon()
    peer.kill()
    assert not sa.exists("x")
    wait_until_freed()
    assert (Path("/dev/shm", name).exists(), entries("pool")) == (False, [])


def test_memory_with_a_posix_name_is_still_held_in_transit_and_never_reused():
    array = sa.full(MIB, 3, "u1")
    opened = pytest.importorskip("posix_ipc").SharedMemory(sa.posix_name(array))
    message = ForkingPickler.dumps(array)
    del array
    assert (sa.stats().segments, ForkingPickler.loads(message)[0]) == (1, 3)
    wait_until(lambda: not sa.stats().segments)
    assert (sa.full(MIB, 4, "u1")[0], os.read(opened.fd, 1)) == (4, b"\3")
    opened.close_fd()


def test_only_a_whole_shared_array_has_a_posix_name():
    for array in (np.ones(3), sa.zeros(3)[1:], sa.zeros(3)[::-1], sa.zeros((2, 3)).T, sa.share([np.ones(3)])[0]):
        with pytest.raises(ValueError, match="only a"):
            sa.posix_name(array)
