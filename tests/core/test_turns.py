"""Locks on the board. tests/api/test_finding.py has their everyday behaviour."""

import contextlib
import ctypes
import inspect
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmarray as sa
from shmarray._core import core
from tests.support import (
    PeerError,
    entries,
    frozen,
    kill_daemon,
    python,
    require_command,
    stop_daemon,
    store_path,
    turns,
    wait_until,
)

TRY = "sa.lock({}, timeout=0).__enter__()"


def is_taken_for(peer, target):
    try:
        peer(TRY.format(target))
    except PeerError as error:
        assert "is taken" in str(error)
        return True
    return False


def test_waiters_keep_their_order_when_the_daemon_or_one_of_them_dies(new_peer):
    order, peers = sa.Vector(int, name="order"), [new_peer() for _ in range(4)]
    with sa.lock("x"):
        for number, peer in enumerate(peers):
            peer.begin_waiting(f"with sa.lock('x'): sa.attach('order').append({number})")
        kill_daemon()
        peers.pop(1).kill()
    for peer in peers:
        peer.result()
    assert list(order) == [0, 2, 3]


def test_a_stopped_waiter_keeps_its_turn_and_holds_up_no_other_lock(peer):
    with sa.lock("x"):
        peer.begin_waiting("with sa.lock('x'): pass")
        os.kill(peer.pid, signal.SIGSTOP)
    with frozen(peer.pid):
        with pytest.raises(sa.WaitTimeoutError), sa.lock("x", timeout=0.05):
            pass
        for name in map(str, range(100)):
            with sa.lock(name, timeout=0):
                pass
    peer.result()


def test_many_threads_get_it_in_the_order_in_which_they_asked():
    order = []

    def take(number):
        with sa.lock("x"):
            order.append(number)

    with ThreadPoolExecutor(100) as pool, sa.lock("x"):
        for number in range(100):
            pool.submit(take, number)
            wait_until(lambda number=number: turns() == number + 2)
    assert order == list(range(100))


def test_one_process_may_hold_thousands_and_the_board_grows(peer):
    with contextlib.ExitStack() as stack:
        for number in range(3000):
            stack.enter_context(sa.lock(str(number)))
        assert turns() == 3000 and is_taken_for(peer, "'2999'") and not is_taken_for(peer, "'3000'")
    assert turns() == 0


def test_threads_may_share_one_lock_object():
    counter, guard = sa.zeros(1, int), sa.lock("x")

    def count(_):
        for _ in range(500):
            with guard:
                seen = int(counter[0])
                os.sched_yield()
                counter[0] = seen + 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert counter[0] == 2000


def test_a_new_thread_is_not_taken_for_the_dead_one_that_holds_the_lock():
    guard, errors = sa.lock("x"), []

    def try_it():
        with pytest.raises(sa.WaitTimeoutError) as caught, sa.lock("x", timeout=0):
            pass
        errors.append(caught.type)

    for target in (guard.__enter__, try_it):
        (thread := threading.Thread(target=target)).start()
        thread.join()
    guard.__exit__()
    assert len(errors) == 1


@pytest.mark.parametrize("change", ["created", "named", "replaced"])
def test_what_a_process_remembers_of_a_name_ends_when_the_name_changes(peer, change):
    """It may remember for 20 ms, so this is done many times with nothing slow in between."""
    peer("_ = sa.lock, sa.attach, sa.unlink")
    for _ in range(30):
        old = sa.zeros(1, name="x") if change == "replaced" else None
        array = sa.zeros(1)
        for target in ("x", array):
            with sa.lock(target):
                pass
        array = sa.zeros(1, name="x") if change == "created" else sa.share(array, name="x", replace=True)
        with sa.lock("x"):
            # With the name gone, only the memory's lock can keep the peer out.
            peer("array = sa.attach('x'); sa.unlink('x')")
            assert is_taken_for(peer, "array") and not is_taken_for(peer, "sa.zeros(1)")
        with sa.lock(array):
            assert not is_taken_for(peer, "'x'")
        peer("del array")
        del old


def test_a_child_of_c_code_neither_owns_nor_releases_it(peer):
    with (guard := sa.lock("x")):
        if not (child := ctypes.PyDLL(None).fork()):
            try:
                guard.__exit__()
                sa.lock("x", timeout=0).__enter__()
            except sa.WaitTimeoutError:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0 and is_taken_for(peer, "'x'")


def test_after_the_store_is_deleted_new_locks_exclude_each_other(peer):
    with sa.lock("x"):
        stop_daemon()
    shutil.rmtree(store_path())
    peer("sa.zeros(1).size")
    with sa.lock("x"):
        assert is_taken_for(peer, "'x'")


def test_an_owner_in_another_pid_namespace_is_waited_for_until_it_is_killed(new_peer):
    require_command(*(wrapper := ("unshare", "-Urpf", "--kill-child")), "true")
    if os.geteuid():
        pytest.skip("there it would be another user")
    array, owner, waiter = sa.zeros(1, name="x"), new_peer(wrapper=wrapper), new_peer()
    owner("held = sa.lock('x'); held.__enter__()")
    waiter.begin_waiting("sa.lock('x').__enter__()")
    owner.kill()
    assert waiter.result() is None and array.size


def test_in_a_full_dev_shm_locks_work_and_outlive_the_daemon():
    stop = f"{sys.executable} -m shmarray daemon stop >/dev/null"
    script = f'mount -t tmpfs -o size=1m shm /dev/shm && "$@"; status=$?; {stop}; exit $status'
    require_command("unshare", "-Urm", "mount", "-t", "tmpfs", "shm", "/dev/shm")
    code = """
        import subprocess
        os.posix_fallocate(os.open("/dev/shm/other", os.O_CREAT | os.O_WRONLY), 0, 1 << 20)
        array = sa.get_or_create("x", lambda: np.ones(1))
        other = [sys.executable, "-c", "import shmarray; shmarray.lock('x', timeout=0).__enter__()"]
        with sa.lock(array):
            os.kill(sa.stats().daemon_pid, signal.SIGKILL)
            print(b"is taken" in subprocess.run(other, capture_output=True).stderr)
        del array
        with sa.lock("x"):
            subprocess.run([sys.executable, "-m", "shmarray", "daemon", "stop"], capture_output=True, check=True)
            print(b"is taken" in subprocess.run(other, capture_output=True).stderr)
        print(subprocess.run(other).returncode)
    """
    wrapper = "env", "SHMARRAY_DIR=", "unshare", "-Urm", "sh", "-c", script, "sh"
    assert python(code, wrapper=wrapper).split() == ["True", "True", "0"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_an_owner_that_has_changed_its_user_still_wakes_the_next(new_peer):
    owner, waiter = new_peer(), new_peer()
    owner("held = sa.lock('x'); held.__enter__()")
    waiter.begin_waiting("sa.lock('x').__enter__()")
    owner("os.seteuid(65534); held.__exit__()")
    assert waiter.result() is None


def test_a_timeout_holds_while_the_daemon_is_stopped(peer):
    peer("held = sa.lock('x'); held.__enter__()")
    with frozen(sa.stats().daemon_pid), pytest.raises(sa.WaitTimeoutError), sa.lock("x", timeout=0.1):
        pass


def test_a_thread_is_refused_its_own_lock_under_another_spelling_of_the_store(base, monkeypatch):
    (base / "link").symlink_to(base)
    with sa.lock("x"):
        monkeypatch.setenv("SHMARRAY_DIR", str(base / "link"))
        with pytest.raises(RuntimeError, match="already holds"), sa.lock("x"):
            pass


def test_looking_at_its_attributes_does_not_take_it():
    guard = sa.lock("x")
    assert inspect.getmembers(guard) and turns() == 0


def test_no_board_is_made_while_a_lock_of_the_earlier_release_is_held():
    (store_path() / "locks").mkdir(parents=True)
    store_path().chmod(0o700)
    with open(store_path() / "locks" / "name=x", "w") as file:
        core.try_lock(file.fileno(), core.EXCLUSIVE)
        with pytest.raises(sa.DaemonError, match="0.1 holds a lock.*upgrade"), sa.lock("x"):
            pass
        assert sa.full(100_000, 7, name="works")[0] == 7
    with sa.lock("x"):
        assert entries("locks") == ["this store needs shmarray 0.2 or later; upgrade"]


def test_a_follower_sees_each_replacement_at_once_and_otherwise_asks_nothing(peer):
    held, follower = sa.full(1, 0, name="x"), sa.follow("x")
    for number in range(1, 50):
        follower.get()
        peer(f"held = sa.full(1, {number}, name='x', replace=True)")
        assert follower.get()[0] == number
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    same = [follower.get() for _ in range(1000)]
    sys.setprofile(None)
    assert len(calls) < 1500 and np.shares_memory(same[0], same[-1]) and held[0] == 0
