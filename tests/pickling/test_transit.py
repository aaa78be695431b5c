import copy
import io
import pickle
import re
import shutil
import time
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler

import cloudpickle
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import shmarray as sa
from tests.support import (
    MIB,
    START_METHODS,
    UNDER_A_SHELL,
    entries,
    frozen,
    program,
    python,
    store_path,
    wait_until_freed,
)

# The promised figure, and not the daemon's constant, which is what is being tested.
TICKET_GRACE = 5
SEND = "from multiprocessing.reduction import ForkingPickler; message = bytes(ForkingPickler.dumps({}))"


def sent(obj):
    return pickle.loads(ForkingPickler.dumps(obj))


@pytest.mark.parametrize("method", START_METHODS)
def test_every_route_passes_views_by_reference(method):
    assert program("routes.py", method) == "7 routes"


@pytest.mark.parametrize(
    "derive",
    [
        lambda a: a.T[::-1, 1:],
        lambda a: a[1, 2, ...],
        lambda a: a.view("u1")[:, 3:],
        lambda a: a.view("i4,f4")["f1"],
        lambda a: np.broadcast_to(a[0], (5, 4)),
        lambda a: sliding_window_view(a, 2, axis=1),
        lambda a: np.asarray(memoryview(a[1:])),
        lambda a: np.from_dlpack(a[:, 2]),
        lambda a: sa.share(a[1:], name="part")[1],
    ],
)
def test_a_view_arrives_with_its_offset_strides_and_writability(derive):
    view = derive(sa.share(np.arange(12).reshape(3, 4)))
    arrived = sent(view)
    assert arrived.__array_interface__ == view.__array_interface__
    assert sa.info(arrived).id == sa.info(view).id


def test_empty_arrays_travel_too():
    for array in (sa.empty((0, 3)), sa.empty(512)[512:]):
        assert (sent(array).shape, sa.is_shared(sent(array))) == (array.shape, True)


def test_the_mode_travels(peer):
    array = sa.zeros(MIB, name="x")
    private = sa.attach("x", mode="c")
    message = bytes(ForkingPickler.dumps((sa.attach("x", mode="r"), private)))
    assert len(message) < 1000
    peer(f"import pickle; r, c = pickle.loads({message}); c[0] = 1")
    assert (peer("r.flags.writeable"), array[0], private[0]) == (False, 0, 0)
    private[5] = 2
    assert (sent(private)[5], sa.is_shared(sent(private))) == (2, False)


def test_everything_else_stores_values():
    array = sa.share(np.arange(4))
    file = io.BytesIO()
    np.save(file, array)
    copies = [pickle.loads(pickle.dumps(array)), copy.deepcopy(array), np.load(io.BytesIO(file.getvalue()))]
    array[:] = 0
    assert [each.tolist() for each in copies] == [[0, 1, 2, 3]] * 3
    assert not any(map(sa.is_shared, [*copies, array + 1, array[[0]]]))


def test_other_arrays_pickle_as_they_always_did():
    sa.zeros(1)
    for array in (np.arange(5), np.ones((2, 3)).T[1:], np.frombuffer(bytearray(8)), np.array([None])):
        assert ForkingPickler.dumps(array) == pickle.dumps(array)


def test_a_receiver_may_be_in_another_store_and_may_pass_it_on(new_peer):
    peer = new_peer(SHMARRAY_STORE="elsewhere")
    message = bytes(ForkingPickler.dumps(sa.full(2, 4, name="x")))
    peer(f"import pickle; {SEND.format(f'pickle.loads({message})')}")
    assert sa.use_count("x") == 0
    assert pickle.loads(peer("message")).tolist() == [4, 4]
    assert not sa.exists("x")


def test_a_ticket_stands_while_its_sender_or_the_parent_lives_and_then_lapses(new_peer):
    # The peer is the parent here, and this process the grandparent.
    parent = new_peer()
    child = "import shmarray as sa;" + SEND.format("sa.zeros(1, name='x')")
    parent(f"import subprocess; subprocess.run([sys.executable, '-c', {child!r}], check=True)")
    with pytest.raises(sa.WaitTimeoutError):
        sa.attach("never", timeout=TICKET_GRACE + 1)
    assert sa.exists("x")
    killed = time.monotonic()
    parent.kill()
    wait_until_freed()
    assert time.monotonic() - killed >= TICKET_GRACE


def test_a_ticket_stands_while_the_parent_lives_though_its_fork_server_is_dead():
    work = "import os, shmarray as sa; pipe.send(sa.full(1, os.getppid(), name='x'))"
    received = python(f"""
        import contextlib, multiprocessing
        reader, writer = multiprocessing.Pipe()
        worker = multiprocessing.get_context("forkserver").Process(target=exec, args=({work!r}, dict(pipe=writer)))
        worker.start()
        worker.join()
        server = sa.attach("x").item()
        os.kill(server, signal.SIGKILL)
        with contextlib.suppress(sa.WaitTimeoutError):
            sa.attach("never", timeout={TICKET_GRACE + 1})
        print(reader.recv().item() == server)
    """)
    assert received == "True"


def test_a_later_process_with_the_senders_pid_is_no_guardian(peer):
    array = sa.zeros(1)
    with frozen(sa.stats().daemon_pid):
        ForkingPickler.dumps(array)
        (ticket,) = (store_path() / "holds").iterdir()
        # As if sent by a process that had the peer's pid, one clock tick after boot.
        ticket.rename(ticket.with_name(re.sub(r"\d+-\d+", f"{peer.pid}-1", ticket.name)))
    del array
    wait_until_freed()


def test_a_shell_is_no_guardian_and_a_lapsed_reference_says_why():
    message = python(SEND.format("sa.zeros(1)") + "; print(message.hex())", wrapper=UNDER_A_SHELL)
    assert len(entries("holds")) == 1
    wait_until_freed()
    with pytest.raises(sa.NotFoundError, match="exited before it was received"):
        pickle.loads(bytes.fromhex(message))


def test_the_sender_fails_when_no_ticket_can_be_made():
    array = sa.full(2, 1)
    shutil.rmtree(store_path(), ignore_errors=True)
    with pytest.raises(sa.NotFoundError, match="deleted"):
        ForkingPickler.dumps(array)
    assert sent(sa.share(array, copy=True)).tolist() == [1, 1]


def test_a_ref_is_small_travels_in_any_pickle_and_holds_nothing(peer):
    array = sa.zeros(MIB)
    reference = sa.ref(array[2::3])
    message = cloudpickle.dumps(reference)
    assert len(message) < 400
    peer(f"import pickle; pickle.loads({message}).get()[1] = 8")
    assert array[5] == 8
    del array
    with pytest.raises(sa.NotFoundError, match="holds nothing"):
        reference.get()


def test_a_ref_with_a_keep_outlasts_the_last_view():
    reference = sa.ref(sa.full(1, 3), keep=timedelta(seconds=2))
    array = reference.get()
    assert array[0] == 3
    dropped = time.monotonic()
    del array
    wait_until_freed()
    assert time.monotonic() - dropped >= 2


def test_a_ref_is_refused_for_private_memory_or_for_ever():
    with pytest.raises(ValueError, match="not in the store"):
        sa.ref(np.ones(1))
    with pytest.raises(ValueError, match="timedelta"):
        sa.ref(sa.zeros(1), keep=True)


def test_a_message_that_cannot_be_pickled_holds_nothing():
    with pytest.raises(TypeError, match="generator"):
        ForkingPickler.dumps((sa.zeros(1, name="x"), (_ for _ in ())))
    assert not sa.exists("x")


def test_a_worker_that_has_only_received_an_array_sends_it_back_by_reference():
    pytest.importorskip("joblib")
    printed = python("""
        import joblib
        held = sa.zeros(3)
        print(np.shares_memory(held, joblib.Parallel(2)([joblib.delayed(np.ravel)(held)])[0]))
    """)
    assert printed == "True"
