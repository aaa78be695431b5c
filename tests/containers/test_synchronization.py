"""`Event`, `Barrier` and `Semaphore`."""

import asyncio
import contextlib
import copy
import multiprocessing
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shmarray as sa
from tests.containers import workers
from tests.support import START_METHODS, frozen, is_asleep, python, stop_daemon, wait_until


def test_an_event_wakes_every_waiter_even_if_it_is_cleared_at_once(new_peer):
    event, (killed, stopped) = sa.Event(name="event"), (new_peer(), new_peer())
    assert (event.is_set(), event.wait(0), event.wait(0.01), event.wait(-1)) == (False,) * 4
    for peer in (killed, stopped):
        peer("event = sa.attach('event', mode='r')")
        peer.begin("event.wait()")
        wait_until(lambda peer=peer: is_asleep(peer.pid))
    before = sum(psutil.Process(stopped.pid).num_ctx_switches())
    assert not event.wait(0.3) and sum(psutil.Process(stopped.pid).num_ctx_switches()) == before
    killed.kill()
    with frozen(stopped.pid):
        event.set()
        assert event.is_set() and event.wait()
        event.clear()
    assert stopped.result() is True and not event.is_set()


@pytest.mark.parametrize("method", START_METHODS)
def test_processes_meet_and_take_turns(method):
    arguments = sa.Barrier(4), sa.Semaphore(2), sa.zeros(2, int), 200
    processes = [multiprocessing.get_context(method).Process(target=workers.meet, args=arguments) for _ in range(2)]
    for process in processes:
        process.start()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: workers.meet(*arguments), range(2)))
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]


@pytest.mark.parametrize("when", ["in its wait", "after its wait"])
def test_a_barrier_is_broken_by_the_end_of_one_who_has_waited(new_peer, when):
    barrier, (victim, other) = sa.Barrier(3, name="barrier"), (new_peer(), new_peer())
    with ThreadPoolExecutor(1) as pool:
        victim.begin("sa.attach('barrier').wait()")
        if when == "after its wait":
            other.begin("sa.attach('barrier').wait()")
            assert {barrier.wait(), victim.result(), other.result()} == {0, 1, 2}
        waiting = pool.submit(barrier.wait)
        wait_until(lambda: barrier.n_waiting == 1 + (when == "in its wait"))
        victim.kill()
        assert type(waiting.exception(60)) is threading.BrokenBarrierError
    assert (barrier.broken, barrier.n_waiting) == (True, 0)
    barrier.reset()
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(barrier.wait, [60] * 3)) == {0, 1, 2} and not barrier.broken


def test_the_last_to_arrive_does_not_pass_with_a_dead_party(peer):
    barrier = sa.Barrier(2, name="barrier")
    peer.begin("sa.attach('barrier').wait()")
    wait_until(lambda: barrier.n_waiting)
    peer.kill()
    with pytest.raises(threading.BrokenBarrierError):
        barrier.wait()


@pytest.mark.parametrize("is_completed", [False, True])
def test_a_stopped_waiter_learns_how_its_own_round_ended(peer, is_completed):
    barrier = sa.Barrier(2, name="barrier")
    peer.begin("sa.attach('barrier').wait()")
    wait_until(lambda: barrier.n_waiting)
    with frozen(peer.pid), ThreadPoolExecutor(2) as pool:
        barrier.wait() if is_completed else barrier.reset()
        barrier.reset() if is_completed else list(pool.map(barrier.wait, [60] * 2))
    with contextlib.nullcontext() if is_completed else pytest.raises(Exception, match="BrokenBarrierError"):
        assert peer.result() == 0


@pytest.mark.parametrize("ending", ["kill", "exit"])
def test_a_permit_is_its_processs_until_that_ends(peer, ending):
    semaphore = sa.Semaphore(2, name="semaphore")
    peer("[sa.attach('semaphore').acquire() for _ in range(2)]; os.closerange(3, 999)")
    stop_daemon()
    assert (semaphore.get_value(), semaphore.acquire(False), semaphore.acquire(timeout=0.3)) == (0, False, False)
    with pytest.raises(ValueError, match="no permit"):
        semaphore.release()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(semaphore.acquire)
        getattr(peer, ending)()
        assert waiting.result(60)
    with contextlib.ExitStack() as stack:
        assert stack.enter_context(semaphore) and semaphore.get_value() == 0
    semaphore.release()
    assert semaphore.get_value() == 2


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_forked_child_has_none_of_its_parents_permits(fork):
    printed = python(f"""
        import contextlib, ctypes
        (semaphore := sa.Semaphore(2)).acquire()
        if not {fork}():
            with contextlib.suppress(ValueError):
                semaphore.release()
            print(semaphore.acquire(False), semaphore.acquire(False), flush=True)
            os._exit(0)
        os.wait()
        print(semaphore.get_value())
    """)
    assert printed.split() == ["True", "False", "1"]


def test_tasks_wait_without_blocking_the_loop(peer):
    event, barrier, semaphore, inside = sa.Event(), sa.Barrier(20), sa.Semaphore(3, name="semaphore"), []
    peer("sa.attach('semaphore').acquire(); sa.attach('semaphore').acquire(); sa.attach('semaphore').acquire()")

    async def work():
        await event.wait_async()
        async with semaphore:
            inside.append(semaphore.get_value())
            await asyncio.sleep(0)
        return await barrier.wait_async()

    async def main():
        tasks = asyncio.gather(*(work() for _ in range(20)))
        for wait in (event.wait_async(), semaphore.__aenter__()):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(wait, 0.01)
        event.set(), peer.kill()
        assert sorted(await tasks) == list(range(20))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(barrier.wait_async(), 0.01)

    asyncio.run(main())
    assert (len(inside), max(inside) < 3, semaphore.get_value(), barrier.broken) == (20, True, 3, True)


def test_green_threads_wait_for_each_other():
    pytest.importorskip("gevent")
    printed = python(
        """
        from gevent import monkey; monkey.patch_all()
        import gevent
        event, barrier, semaphore, d = sa.Event(), sa.Barrier(4), sa.Semaphore(), sa.Dict()
        def work():
            event.wait()
            with semaphore:
                gevent.sleep(0.001)
            return barrier.wait(), d.get_or_create("x", lambda: gevent.sleep(0.01) or os.urandom(4))
        jobs = [gevent.spawn(work) for _ in range(4)]
        gevent.sleep(0.01), event.set()
        print([len(set(each)) for each in zip(*(job.get() for job in jobs))])
    """,
        check=False,
    )
    assert printed == "[4, 1]"


def test_bad_arguments_and_copies_are_refused():
    for kind, count in [(sa.Semaphore, 0), (sa.Semaphore, -1), (sa.Semaphore, 1 << 40), (sa.Barrier, 0)]:
        with pytest.raises(ValueError, match="must be from 1 to"):
            kind(count)
    for each in (sa.Event(), sa.Barrier(1), sa.Semaphore()):
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.deepcopy(each)


# Ours have multiprocessing's arguments and no insides of `threading`. A permit is released only by who has acquired it.
NOT_FOR_US = {
    "EventTests": "test_at_fork_reinit test_repr test_reset_internal_locks",
    "BarrierTests": "test_action test_default_timeout test_repr test_constructor",
    "BoundedSemaphoreTests": "test_repr test_acquire_contended test_acquire_timeout test_multirelease",
}


@pytest.mark.parametrize("suite", NOT_FOR_US)
def test_cpythons_own_tests(suite):
    theirs = getattr(pytest.importorskip("test.lock_tests"), suite)
    ours = type(suite, (theirs,), {"eventtype": sa.Event, "semtype": sa.Semaphore, "barriertype": sa.Barrier})
    if suite == "BarrierTests":
        ours.barriertype = staticmethod(lambda parties, timeout=None: sa.Barrier(parties))
    names = set(unittest.defaultTestLoader.getTestCaseNames(ours)) - set(NOT_FOR_US[suite].split())
    unittest.TestSuite(map(ours, sorted(names))).run(result := unittest.TestResult())
    assert (result.errors, result.failures) == ([], []) and result.testsRun > 3
