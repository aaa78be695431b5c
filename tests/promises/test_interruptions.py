"""Ctrl-C, signal handlers and forks that come in the middle of a call."""

import signal
import sys

import pytest

import shmarray as sa
from tests.programs.faults import strike_at
from tests.support import PeerError, python, stop_daemon


@pytest.mark.parametrize("granted_meanwhile", [False, True])
def test_ctrl_c_ends_the_wait_for_a_lock_although_the_traceback_is_kept(peer, granted_meanwhile):
    array = sa.zeros(1, name="x")
    peer("signal.signal(signal.SIGINT, lambda *_: print((None, 'struck'), flush=True) or input() or 1 / 0) and None")
    with sa.lock(array):
        peer.begin_waiting("try: sa.lock('x').__enter__()\nexcept ZeroDivisionError as error: kept = error")
        peer.process.send_signal(signal.SIGINT)
        assert peer.result() == "struck"
        if not granted_meanwhile:
            peer.process.stdin.write("\n")
            peer.result()
    if granted_meanwhile:
        peer.process.stdin.write("\n")
        peer.result()
    assert peer("type(kept).__name__") == "ZeroDivisionError"
    with sa.lock("x", timeout=60), pytest.raises(PeerError, match="is taken"):
        peer("sa.lock('x', timeout=0).__enter__()")


def test_ctrl_c_is_raised_while_the_stores_directory_is_replaced():
    sa.zeros(1, name="x", keep=True)
    # With no daemon, each call opens the directory afresh and drops the one from before.
    stop_daemon()
    for moment in range(10_000):
        assert sa.exists("x")
        struck, raised = strike_at(moment, "KeyboardInterrupt"), []
        try:
            sa.exists("x")
        except KeyboardInterrupt:
            raised.append(True)
        sys.setprofile(None)
        assert raised == struck
        if not struck:
            break
    assert 50 < moment < 9999
    sa.unlink("x")


def test_a_signal_handler_may_attach_while_the_tables_are_rearranged():
    wrong = python("""
        names = [str(index) for index in range(300)]
        for name in names:
            sa.full(1, int(name), name=name, keep=True)
        held, wrong, count = [sa.attach(name) for name in names[:200]], 0, 0
        found_by_address = lambda array: sa.is_shared(np.from_dlpack(array))
        found_by_address(held[0])

        def handler(*_):
            global count, wrong
            count += 1
            held.append(sa.attach(names[count % 300], mode="c"))
            wrong += held[-1][0] != count % 300 or not found_by_address(held[count % 200])
            del held[200:-20]
            signal.setitimer(signal.ITIMER_REAL, 1e-4 * (count < 4000))

        signal.signal(signal.SIGALRM, handler)
        handler()
        while count < 4000:
            for name in names[200:]:
                sa.attach(name, mode="c")
            wrong += not all(map(found_by_address, held[190:]))
        for name in names:
            sa.unlink(name)
        print(wrong)
    """)
    assert wrong == "0"


def test_a_signal_handler_that_would_wait_for_its_own_thread_raises():
    printed = python("""
        vector = sa.Vector(int)
        vector.append(0)

        def handler(*_):
            try:
                vector.append(2)
            except RuntimeError as error:
                print(error)

        def strike(frame, event, function):
            if event == "call" and frame.f_code.co_name == "_grow_by":
                sys.setprofile(None)
                signal.raise_signal(signal.SIGUSR1)

        signal.signal(signal.SIGUSR1, handler)
        sys.setprofile(strike)
        vector.extend([1])
        print(vector.array().tolist())
    """)
    assert printed.endswith("would never end\n[0, 1]")


def test_get_or_create_in_a_signal_handler_never_waits_for_its_own_thread():
    outcomes = set()

    def handler(*_):
        try:
            outcomes.add(sa.get_or_create("x", lambda: sa.full(1, 1), timeout=60).item())
        except RuntimeError as error:
            outcomes.add(type(error).__name__)

    earlier = signal.signal(signal.SIGUSR1, handler)
    for moment in range(0, 10_000, 3):
        struck = strike_at(moment, "Handler")
        assert sa.get_or_create("x", lambda: sa.full(1, 1))[0] == 1
        sys.setprofile(None)
        if not struck:
            break
    signal.signal(signal.SIGUSR1, earlier)
    assert outcomes == {1, "DeadlockError"}


def test_no_ctrl_c_leaves_other_threads_shut_out():
    printed = python("""
        import threading
        # Imported first, since importlib may swallow a Ctrl-C.
        array, _ = sa.full(1, 7, name="x"), (sa.lock, sa.attach)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-6 * (20 + turn % 300))
                for _ in range(100_000):
                    with sa.lock("l", timeout=60):
                        sa.attach("x", mode="c")
                sys.exit("it was swallowed")
            except KeyboardInterrupt as error:
                kept = error
        other = threading.Thread(target=lambda: sa.lock("l").__enter__() or print(sa.attach("x")[0]), daemon=True)
        other.start()
        other.join(60)
    """)
    assert printed == "7"


def test_a_lock_is_released_where_ctrl_c_makes_python_skip_the_end_of_its_block():
    """Since Python 3.13, the jump back of a loop that ends in an `if` lies outside the block."""
    printed = python("""
        import itertools, threading
        from shmarray._os import process
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def spin():
            with process.guard(), sa.lock("l", timeout=0):
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                for number in itertools.count():
                    if number < 0:
                        break

        kept = []
        for _ in range(50):
            try:
                spin()
            except KeyboardInterrupt as error:
                kept.append(error)
        other = threading.Thread(target=lambda: print(sa.attach("x", mode="c")[0]), daemon=True)
        array = sa.full(1, 7, name="x")
        other.start()
        other.join(60)
    """)
    assert printed == "7"
