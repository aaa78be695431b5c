"""Never early, never late, no partial data, and nothing idle costs anything."""

import itertools
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import psutil
import pytest

import shmarray as sa
from tests.support import (
    MIB,
    ROOT,
    entries,
    frozen,
    kill,
    python,
    store_path,
    wait_until,
    wait_until_freed,
    with_fault_points,
)


@pytest.mark.parametrize("derive", [lambda a: a[1:], memoryview, lambda a: a.__dlpack__(), lambda a: a.flat])
def test_any_view_holds_the_memory_and_the_last_one_frees_it(derive):
    view = derive(sa.zeros(4, name="x"))
    assert sa.exists("x")
    del view
    assert not sa.exists("x")
    assert sa.stats().segments == 0


def test_the_memory_cannot_be_closed_under_an_array():
    array = sa.full(1, 2)
    assert array[0] == 2 and not any(hasattr(array.base, method) for method in ("close", "resize", "__exit__"))


@pytest.mark.parametrize(
    "leave",
    [
        lambda peer: peer("del a"),
        lambda peer: peer.exit(),
        lambda peer: peer.kill(),
        lambda peer: peer("os.execv(sys.executable, [sys.executable, '-c', 'print((0, 0), flush=True); input()'])"),
    ],
    ids=["del", "exit", "kill", "exec"],
)
@pytest.mark.parametrize("mode", ["r+", "r", "c"])
def test_the_daemon_frees_the_memory_unasked_when_the_last_holder_leaves(peer, leave, mode):
    array = sa.full(MIB, 1, name="x")
    peer(f"a = sa.attach('x', mode={mode!r})")
    del array
    assert peer("int(a.sum())") == MIB
    assert sa.use_count("x") == 1
    leave(peer)
    wait_until_freed()
    wait_until(lambda: not entries("pool"))


def test_no_call_finds_a_dead_name_however_soon_it_asks():
    def raises(call):
        with pytest.raises(sa.NotFoundError):
            call("x")
        return False

    for finds in (sa.exists, sa.names, *(lambda _, f=f: raises(f) for f in (sa.attach, sa.info, sa.unlink))):
        for _ in range(30):
            sa.zeros(1, name="x")
            assert not finds("x")


def test_pollers_do_not_keep_a_dead_name_alive():
    def poll(_):
        while sa.exists("x"):
            pass

    array = sa.zeros(1, name="x")
    with ThreadPoolExecutor(4) as pool:
        polls = pool.map(poll, range(4))
        del array
        list(polls)
    assert entries("segments") == []


def wait_until_stopped(peer):
    wait_until(lambda: psutil.Process(peer.pid).status() == psutil.STATUS_STOPPED, "the peer to stop itself")


def test_an_attach_that_the_last_holder_overtakes_gets_a_live_name_or_none(peer):
    peer(f"sys.path.append({str(ROOT)!r}); from tests.programs.faults import strike_at")
    outcomes = set()
    for moment in itertools.count():
        array = sa.zeros(1, name="x")
        peer.begin(f"""
            struck = strike_at({moment}, "SIGSTOP")
            try:
                a = sa.attach("x")
            except sa.NotFoundError:
                a = None
            sys.setprofile(None)
            if not struck:
                signal.raise_signal(signal.SIGSTOP)
        """)
        wait_until_stopped(peer)
        del array
        survived = sa.exists("x")
        os.kill(peer.pid, signal.SIGCONT)
        peer.result()
        assert peer("a is not None") == survived, moment
        outcomes.add(survived)
        peer("del a")
        if not peer("struck"):
            break
    assert outcomes == {False, True}


def test_a_reference_sent_while_the_daemon_is_about_to_free_the_memory_holds_it(new_peer):
    daemon, sender = new_peer(), with_fault_points(new_peer())
    stop_at = """
        def stop(frame, event, _):
            if event == "call" and frame.f_code.co_name == {!r}:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGSTOP)
    """
    daemon(stop_at.format("shut_out_holders"))
    daemon("_ = signal.signal(signal.SIGUSR1, lambda *_: sys.setprofile(stop) or print((None, 0), flush=True))")
    daemon.begin(f"import shmarrayd.main as m; sys.argv[1:] = [{str(store_path())!r}, '--foreground']; m.main()")
    wait_until(lambda: sa.stats().daemon_pid == daemon.pid)
    array = sa.full(1, 7, name="x")
    # At a segment's first close, the daemon locks without looking first.
    sender("sa.attach('x').item()")
    assert sa.stats().segments == 1
    os.kill(daemon.pid, signal.SIGUSR1)
    daemon.result()

    # The sender has seen a holder, and then the daemon sees none. Neither has locked yet.
    sender.begin("points.arm(1, signal.SIGSTOP) and 0 or bytes(ForkingPickler.dumps(sa.attach('x')))")
    wait_until_stopped(sender)
    del array
    wait_until_stopped(daemon)
    os.kill(sender.pid, signal.SIGCONT)
    message = sender.result()
    os.kill(daemon.pid, signal.SIGCONT)
    assert sa.stats().segments == 1
    assert pickle.loads(message)[0] == 7
    wait_until_freed()


def test_a_forked_child_holds_what_was_mapped_at_the_fork_and_no_more(peer):
    peer("before = sa.full(1, 1, name='before')")
    child = peer("os.fork() or signal.pause()")
    peer("after = sa.full(1, 2, name='after')")
    assert sa.use_count("before") == 2
    peer.kill()
    assert (sa.names(), sa.info("before").holders) == (["before"], (child,))
    kill(child)
    wait_until_freed()


def test_a_fork_beside_busy_threads_inherits_no_stray_descriptor():
    strays = python("""
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        sa.zeros(1, name="x", keep=True)
        done = False
        def churn():
            while not done:
                sa.attach("x"), sa.zeros(100_000), sa.info("x")
        threads = [threading.Thread(target=churn) for _ in range(2)]
        [thread.start() for thread in threads]
        strays = 0
        for _ in range(100):
            if not (pid := os.fork()):
                links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
                os._exit(sum("/segments/" in link or "socket:" in link for link in links) + int(sa.attach("x")[0]))
            strays += os.waitpid(pid, 0)[1]
        done = True
        [thread.join() for thread in threads]
        sa.unlink("x")
        print(strays)
    """)
    assert strays == "0"


def test_a_live_name_is_attached_and_described_without_the_daemon(peer):
    held = sa.full(1, 1, name="held")
    sa.full(1, 2, name="kept", keep=True)
    with frozen(sa.stats().daemon_pid):
        assert peer("[sa.attach(name).item() for name in sa.names()]") == [held[0], 2]
        assert sa.info("kept").keep is True
    sa.unlink("kept")


@pytest.mark.parametrize("make", ["sa.share(np.ones(1 << 22), name='x')", "sa.full(1 << 22, 1.0, name='x')"])
def test_a_name_never_shows_partial_data(peer, make):
    for _ in range(5):
        peer.begin(f"a = {make}")
        wait_until(lambda: sa.exists("x"))
        assert sa.attach("x")[::-512].all()
        peer.result()
        peer("del a")


def test_arrays_cost_no_descriptor_and_no_thread():
    process, first = psutil.Process(), sa.zeros(1, name="first")
    descriptors, threads = process.num_fds(), set(threading.enumerate())
    arrays = [first, *(sa.zeros(1, name=str(i)) for i in range(200)), sa.share(np.ones(4 * MIB))]
    arrays += [sa.attach(str(i), mode="r") for i in range(200)]
    assert process.num_fds() <= descriptors
    assert set(threading.enumerate()) <= threads


def test_nothing_is_printed_at_exit_and_no_child_is_left():
    printed = python("""
        import psutil
        a = sa.zeros(3, name="x")
        cycle = [a[1:], sa.attach("x", mode="c")]
        cycle.append(cycle)
        assert not psutil.Process().children()
    """)
    assert printed == ""


def test_a_daemon_and_a_waiter_with_nothing_to_do_never_wake(peer):
    held = sa.zeros(1, name="held")
    in_transit = ForkingPickler.dumps(sa.full(1, 2))
    peer.begin_waiting("sa.attach('x', timeout=None)")
    processes = [psutil.Process(pid) for pid in (sa.stats().daemon_pid, peer.pid)]

    def slept_throughout():
        before = [process.num_ctx_switches() for process in processes]
        # The span under observation: longer than any poll that either might make.
        time.sleep(1.5)
        return [process.num_ctx_switches() for process in processes] == before

    wait_until(slept_throughout, seconds=15)
    assert sa.is_shared(held)
    assert pickle.loads(in_transit)[0] == 2
