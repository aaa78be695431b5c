import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

import shmarray as sa
from shmarray._pickling import values
from tests import support
from tests.support import PeerError, frozen, kill, kill_daemon, wait_until

# A factory that says it has begun, and then does what the test tells it.
BUILD = "a = sa.get_or_create('x', lambda: print((None, 'building'), flush=True) or eval(eval(input())){})"


def begin_building(peer, arguments=""):
    peer.begin(BUILD.format(arguments))
    assert peer.result() == "building"


def test_one_of_many_callers_builds_and_all_share_its_array(new_peer):
    builder, *waiters = [new_peer() for _ in range(4)]
    begin_building(builder)
    for waiter in waiters:
        waiter.begin_waiting("a = sa.get_or_create('x', lambda: 1 / 0)")
    assert not sa.exists("x")
    builder("np.arange(3)")
    for waiter in waiters:
        waiter.result()
        assert waiter("a.tolist()") == [0, 1, 2]
    assert (sa.use_count("x"), sa.stats().segments) == (4, 1)


def test_of_many_threads_one_builds():
    calls, barrier = [], threading.Barrier(8)

    def get(_):
        barrier.wait()
        return sa.get_or_create("x", lambda: calls.append(1) or np.ones(1))

    with ThreadPoolExecutor(8) as pool:
        assert len({array.ctypes.data for array in list(pool.map(get, range(8)))}) == 1
    assert calls == [1]


@pytest.mark.parametrize("fault", ["raises", "killed", "killed with a forked child"])
def test_a_waiter_takes_over_from_a_builder_that_fails(new_peer, fault):
    builder, waiter = new_peer(), new_peer()
    begin_building(builder)
    waiter.begin_waiting("sa.get_or_create('x', lambda: np.full(1, 2)).item()")
    if fault == "raises":
        with pytest.raises(PeerError, match="ZeroDivisionError"):
            builder("1 / 0")
    elif fault == "killed":
        builder.kill()
    else:
        child = builder("print((None, os.fork() or signal.pause()), flush=True) or signal.pause()")
        builder.kill()
    assert waiter.result() == 2
    if "child" in fault:
        kill(child)


def test_another_version_is_rebuilt_and_the_old_holders_keep_theirs():
    old = sa.get_or_create("x", lambda: np.full(1, 1), version="1", keep=True)
    assert sa.get_or_create("x", lambda: 1 / 0, version="1")[0] == 1
    assert sa.get_or_create("x", lambda: 1 / 0)[0] == 1
    with pytest.raises(ZeroDivisionError):
        sa.get_or_create("x", lambda: 1 / 0, version="2")
    assert sa.info("x").version == "1"
    new = sa.get_or_create("x", lambda: np.full(1, 2), version="2", mode="r", keep=False)
    assert (old[0], new[0], new.flags.writeable, sa.info("x").version, sa.info(old).version) == (1, 2, False, "2", "1")


def test_a_factory_may_return_shared_memory_or_publish_it_itself():
    assert sa.get_or_create("x", lambda: sa.full(2, 1), version="1").tolist() == [1, 1]
    assert sa.get_or_create("y", lambda: sa.full(1, 2, name="y"), keep=True)[0] == 2
    sa.unlink("y")
    assert sa.info(sa.get_or_create("z", lambda: sa.full(1, 3, name="z"), version="1")).version == "1"


def test_a_value_that_appears_while_it_is_built_is_not_replaced():
    def by_name(*arguments):
        """The first rival dies just before this look, and the second comes just after it."""
        del values.attacher.by_name
        rivals.clear()
        found = values.attacher.by_name(*arguments)
        rivals.append(sa.full(1, 2, name="x"))
        return found

    def factory():
        rivals.append(sa.full(1, 1, name="x"))
        values.attacher.by_name = by_name
        return np.full(1, 3)

    rivals = []
    assert (sa.get_or_create("x", factory)[0], sa.info(rivals[0]).name) == (2, "x")


def test_get_or_create_refuses_itself_and_honours_its_timeout(peer):
    with pytest.raises(RuntimeError, match="factory of 'x'"):
        sa.get_or_create("x", lambda: sa.get_or_create("x", list))
    with pytest.raises(TypeError, match="factory"):
        sa.get_or_create("x", np.ones(1))
    begin_building(peer)
    with pytest.raises(sa.WaitTimeoutError, match="still building"):
        sa.get_or_create("x", list, timeout=0.05)
    with pytest.raises(sa.NotFoundError, match="is building"):
        sa.get_or_create("x", list, timeout=0)


def test_replace_ends_the_old_keep_and_leaves_the_old_views():
    old = sa.share(np.full(1, 1), name="x", keep=True, replace=True)
    new = sa.share(np.full(2, 2), name="x", keep=timedelta(0), replace=True)
    assert (old.tolist(), sa.attach("x").tolist()) == ([1], [2, 2])
    assert (sa.info(old).shape, sa.info(old).keep, sa.info(new).name) == ((1,), False, "x")
    with pytest.raises(ValueError, match="needs a name"):
        sa.share(old, replace=True)


def test_two_buffers_can_take_turns_under_one_name():
    buffers, ids = [sa.full(1, 0), sa.full(1, 1)], set()
    for turn in range(20):
        twin = sa.share(buffers[turn % 2], name="x", replace=True)
        assert np.shares_memory(sa.attach("x"), buffers[turn % 2])
        with pytest.raises(sa.NotFoundError, match="no newer value"):
            sa.attach("x", newer_than=twin)
        ids.add(sa.info("x").id)
    assert (len(ids), sa.stats().segments) == (20, 3)


def test_newer_than_waits_for_the_replacement(peer):
    old = sa.full(1, 1, name="x")
    peer.begin_waiting("sa.attach('x', newer_than=sa.attach('x'), timeout=None).item()")
    with pytest.raises(sa.WaitTimeoutError, match="no newer value"):
        sa.attach("x", newer_than=sa.info(old).id, timeout=0.01)
    new = sa.share(np.full(1, 2), name="x", replace=True)
    assert peer.result() == new[0] == sa.attach("x", newer_than=old)[0]
    with pytest.raises(ValueError, match="Info.id"):
        sa.attach("x", newer_than="x")


def test_a_lock_excludes_processes_and_threads(new_peer):
    counter = sa.zeros(1, int, name="counter")
    code = """
        from concurrent.futures import ThreadPoolExecutor
        def count(key):
            for _ in range(100):
                with sa.lock(key):
                    seen = int(a[0])
                    os.sched_yield()
                    a[0] = seen + 1
        a = sa.attach("counter")
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(count, ["counter", a[:]]))
    """
    peers = [new_peer() for _ in range(3)]
    for peer in peers:
        peer.begin(code)
    for peer in peers:
        peer.result()
    assert counter[0] == 600


def test_an_array_that_is_published_under_a_held_lock_is_locked_too(peer):
    with sa.lock("x"):
        held = sa.zeros(1, name="x")
        with pytest.raises(PeerError, match="is taken"):
            peer("sa.lock(sa.attach('x'), timeout=0).__enter__()")
    with sa.lock(held):
        peer.begin_waiting("sa.lock('x').__enter__()")
        with pytest.raises(RuntimeError, match="already holds"), sa.lock("x"):
            pass
    peer.result()


def test_a_lock_goes_to_waiters_in_turn(new_peer):
    first, second = new_peer(), new_peer()
    with sa.lock("x"):
        for peer in (first, second):
            peer.begin_waiting("held = sa.lock('x'); held.__enter__()")
    with pytest.raises(sa.WaitTimeoutError), sa.lock("x", timeout=0):
        pass
    first.result()
    first.kill()
    second.result()
    with frozen(second.pid), pytest.raises(sa.WaitTimeoutError, match="'x'.*0.05 s"), sa.lock("x", timeout=0.05):
        pass


def test_a_lock_is_not_inherited_by_a_fork(peer):
    peer("held = sa.lock('x'); held.__enter__()")
    child = peer("os.fork() or held.__exit__() or signal.pause()")
    with pytest.raises(sa.NotFoundError, match="is taken"), sa.lock("x", timeout=0):
        pass
    peer.kill()
    with sa.lock("x"):
        kill(child)


def test_taking_a_lock_twice_in_one_thread_raises_and_keeps_it(peer):
    array, guard = sa.zeros(1, name="x"), sa.lock("x")
    for _ in range(2):
        with guard:
            for again in (guard, sa.lock(array)):
                with pytest.raises(RuntimeError, match="already holds"), again:
                    pass
            with pytest.raises(PeerError, match="is taken"):
                peer("sa.lock('x', timeout=0).__enter__()")
    wait_until(lambda: not support.turns())


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_waiters_builders_and_lock_owners_outlive_the_daemon(new_peer, stop):
    builder, second_builder, attacher, locker = (new_peer() for _ in range(4))
    begin_building(builder)
    second_builder.begin_waiting("sa.get_or_create('x', lambda: 1 / 0).item()")
    attacher.begin_waiting("sa.attach('x', timeout=None).item()")
    with sa.lock("l"):
        locker.begin_waiting("sa.lock('l').__enter__()")
        old = sa.stats().daemon_pid
        os.kill(old, stop)
        wait_until(lambda: sa.stats().daemon_pid not in (old, None), "a waiter to start a daemon")
        kill_daemon()
        with pytest.raises(PeerError, match="is taken"):
            new_peer()("sa.lock('l', timeout=0).__enter__()")
        builder("np.full(1, 7)")
    assert (second_builder.result(), attacher.result(), locker.result()) == (7, 7, None)


def test_the_error_of_a_taken_lock_can_be_pickled(peer):
    peer("held = sa.lock('x'); held.__enter__()")
    with pytest.raises(sa.WaitTimeoutError) as caught, sa.lock("x", timeout=0):
        pass
    assert type(pickle.loads(pickle.dumps(caught.value))) is caught.type


def test_a_lock_that_was_just_used_needs_no_daemon_and_still_lets_waiters_go_first(peer):
    with sa.lock("x"):
        pid = sa.stats().daemon_pid
        os.kill(pid, signal.SIGSTOP)
    try:
        with sa.lock("x", timeout=0):
            pass
    finally:
        os.kill(pid, signal.SIGCONT)
    turns = sa.Vector(int, name="turns")
    peer("def take():\n with sa.lock('x'): sa.attach('turns').append(os.getpid())")
    for _ in range(20):
        with sa.lock("x"):
            peer.begin_waiting("take()")
        with sa.lock("x"):
            turns.append(os.getpid())
        peer.result()
    assert list(turns) == [peer.pid, os.getpid()] * 20
