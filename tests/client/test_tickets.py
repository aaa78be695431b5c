"""A reference that was sent is freed once nobody can read it, and not before."""

import multiprocessing
import sys
import time

import pytest

import shmarray as sa
from tests.support import ROOT, UNDER_A_SHELL, python, run, wait_until


def test_what_nobody_can_read_is_freed_and_the_rest_stays():
    pytest.importorskip("torch")
    assert run(sys.executable, "-m", "tests.programs.unread", cwd=ROOT).stdout.strip() == "freed"


def test_a_reader_that_is_neither_sender_nor_parent_may_wait_for_ever():
    printed = python(
        """
        import contextlib, multiprocessing
        ends = [multiprocessing.Pipe(duplex) for duplex in (False, True)]
        if os.fork():
            for number, (_, writer) in enumerate(ends):
                writer.send(sa.full(1, number))
        else:
            with contextlib.suppress(sa.WaitTimeoutError):
                sa.attach("never", timeout=7)
            print([reader.recv().item() for reader, _ in ends])
        """,
        wrapper=UNDER_A_SHELL,
    )
    assert printed == "[0, 1]"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_arguments_of_a_child_that_never_read_them_are_freed(method):
    class_that_waits = type("Waits", (), {"__reduce__": lambda _: (time.sleep, (60,))})
    child = multiprocessing.get_context(method).Process(target=print, args=(class_that_waits(), sa.zeros(1, name="x")))
    child.start()
    child.join(0)
    assert sa.exists("x")
    child.kill(), child.join()
    wait_until(lambda: not sa.exists("x"), seconds=10)
