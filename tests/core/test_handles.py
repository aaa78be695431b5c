import ctypes
import os

import pytest

from shmarray._core import core
from tests.support import python


def opened(path):
    return core.open_handle(os.fsencode(path), os.O_RDWR | os.O_CREAT)


@pytest.mark.parametrize("fork", [os.fork, ctypes.PyDLL(None).fork], ids=["Python", "C"])
def test_a_child_has_closed_it_before_its_first_instruction(tmp_path, fork):
    fd = (handle := opened(tmp_path / "file")).fileno()
    if not (child := fork()):
        os._exit(os.path.exists(f"/proc/self/fd/{fd}") + 2 * (not handle.closed))
    assert (os.waitpid(child, 0)[1], handle.is_ours()) == (0, True)


def test_a_number_that_the_program_has_taken_over_is_not_closed(tmp_path):
    fd = (handle := opened(tmp_path / "ours")).fileno()
    with open(tmp_path / "theirs", "w") as theirs:
        os.dup2(theirs.fileno(), fd)
    assert not handle.is_ours()
    del handle
    os.close(fd)


def test_a_number_that_another_handle_has_got_is_not_closed(tmp_path):
    os.close(fd := (first := opened(tmp_path / "first")).fileno())
    second = opened(tmp_path / "second")
    first.close()
    assert (second.fileno(), second.is_ours()) == (fd, True)


def test_no_standard_stream_is_ever_a_file_of_the_store():
    python("""
        array = sa.zeros(1)
        os.closerange(0, 4096)
        with sa.lock("x"):
            sa.Vector(int).append(1)
            # A Python built without getrandom opens this itself.
            links = filter(os.path.exists, (f"/proc/self/fd/{fd}" for fd in range(3)))
            assert set(map(os.readlink, links)) <= {"/dev/urandom"}
    """)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        core.open_handle(os.fsencode(tmp_path / "missing"), os.O_RDONLY)
