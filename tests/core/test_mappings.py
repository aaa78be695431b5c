import ctypes
import itertools
import os
import sys

import numpy as np
import pytest

import shmarray as sa
from shmarray._core import core
from shmarray._os.files import new_memfd

EDGES = [-(1 << 63), -4096, -1, 0, 1, 2048, 4095, 4096, 4097, 1 << 32, (1 << 63) - 4096, (1 << 63) - 1]


def mapped(size):
    with new_memfd(b"test") as file:
        file.truncate(size)
        return core.Mapping(file.fileno(), size, "r+")


def test_a_range_is_inside_or_refused():
    mapping = mapped(4096)
    calls = mapping.read, lambda *where: mapping.advise(*where, 0)
    for call, offset, size in itertools.product(calls, EDGES, EDGES):
        if 0 <= offset <= offset + size <= 4096:
            call(offset, size)
        else:
            with pytest.raises(sa.FormatError):
                call(offset, size)


@pytest.mark.parametrize("offset", [-4, 4096, 4094, 1])
def test_a_word_is_inside_and_aligned_or_refused(offset):
    for kind in (core.Bell, core.Slot):
        with pytest.raises(sa.FormatError):
            kind(mapped(4096), offset)


def test_a_large_one_is_aligned_and_takes_one_entry():
    def count():
        with open("/proc/self/maps") as maps:
            return sum("memfd:test" in line or "---p" in line for line in maps)

    before, mappings = count(), [mapped((2 << 20) + 5) for _ in range(20)]
    assert ({mapping.address % (2 << 20) for mapping in mappings}, count() - before) == ({0}, 20)


def test_a_slot_is_returned_with_no_python_code():
    slot, calls = core.Slot(mapped(24), 8), []
    lease = slot.lease_if_free()
    assert (slot.users, slot.lease_if_free()) == (1, None)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    del lease
    sys.setprofile(None)
    assert (slot.users, calls) == (0, [])


def test_a_message_that_a_child_of_c_code_inherits_is_not_overwritten():
    queue, (done, finish) = sa.Queue(), os.pipe()
    queue.put(np.full(50_000, 1))
    message = queue.get()
    if not (child := ctypes.PyDLL(None).fork()):
        os.read(done, 1)
        os._exit(int((message != 1).any()))
    del message
    for _ in range(5):
        queue.put(np.full(50_000, 2))
        queue.get()
    os.write(finish, b".")
    assert os.waitpid(child, 0)[1] == 0
    os.close(done), os.close(finish)
