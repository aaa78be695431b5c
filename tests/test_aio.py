import asyncio
import functools
import threading

import numpy as np
import pytest

import shmarray as sa
from tests.support import FEW_DESCRIPTORS, frozen, kill_daemon, python, stop_daemon, turns, wait_until


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures), debug=True)

    return run


async def started(coroutine):
    """A task that has had time to reach its wait, with the loop running meanwhile."""
    task = asyncio.ensure_future(coroutine)
    assert not (await asyncio.wait([task], timeout=0.05))[0]
    return task


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


@in_a_loop
async def test_tasks_put_and_get_with_another_process(peer):
    there, back = sa.Queue(1, name="there"), sa.Queue(1, name="back")
    peer.begin("back = sa.attach('back'); [back.put(each) for each in sa.attach('there')]; back.shutdown()")

    async def write():
        await asyncio.gather(*(there.aput(np.full(100 * n, n)) for n in range(100)))
        there.shutdown()

    async def read():
        return [array.sum() async for array in back]

    _, *lists = await asyncio.gather(write(), read(), read())
    assert sorted(lists[0] + lists[1]) == [100 * n * n for n in range(100)]


@in_a_loop
async def test_cancelling_at_any_step_loses_and_adds_no_message():
    q, sent, received = sa.Queue(1), [], []
    for number in range(200):
        tasks = asyncio.ensure_future(q.aget()), asyncio.ensure_future(q.aput(number))
        for task, steps in zip(tasks, divmod(number % 25, 5), strict=True):
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait(tasks)
        received += [] if tasks[0].cancelled() else [tasks[0].result()]
        sent += [] if tasks[1].cancelled() else [number]
    q.shutdown()
    assert received + list(q) == sent and 0 < len(sent) < 200


@in_a_loop
async def test_a_topic_waits_without_blocking_the_loop(peer):
    topic = sa.Topic(1, name="topic", when_full="wait")
    peer("subscriber = sa.attach('topic').subscribe()")
    subscriber = topic.subscribe()
    reading = await started(subscriber.aget())
    await topic.apublish(1)
    publishing = await started(topic.apublish(2))
    peer.kill()
    await publishing
    assert (await reading, await anext(aiter(subscriber))) == (1, 2)


@in_a_loop
async def test_a_stream_that_is_never_empty_lets_other_tasks_run():
    q, turns = sa.Queue(), []
    for number in range(3):
        q.put(number)
    q.shutdown()

    async def read():
        turns.extend([number async for number in q])

    task = asyncio.ensure_future(read())
    await asyncio.sleep(0), await asyncio.sleep(0)
    assert not task.done() and (await task, turns) == (None, [0, 1, 2])


@in_a_loop
async def test_attach_waits_through_the_start_and_death_of_the_daemon():
    with pytest.raises(sa.NotFoundError):
        await sa.aio.attach("x")
    waits = [asyncio.ensure_future(sa.aio.attach("x", timeout=None, mode="r")) for _ in range(20)]
    with pytest.raises(sa.WaitTimeoutError):
        await sa.aio.attach("x", timeout=0.05)
    kill_daemon()
    await cancel(waits.pop())
    held = sa.share({"a": np.ones(1)}, name="x")
    assert [found["a"][0] for found in await asyncio.gather(*waits)] == [1] * 19
    newer = await started(sa.aio.attach("x", timeout=None, newer_than=held))
    held = sa.full(1, 2, name="x", replace=True)
    stop_daemon()
    assert (await newer)[0] == (await sa.aio.attach("x"))[0] == 2


@in_a_loop
async def test_a_stopped_daemon_does_not_block_the_loop():
    held = sa.zeros(1, name="x")
    with frozen(sa.stats().daemon_pid):
        assert np.shares_memory(await sa.aio.attach("x"), held)
        async with sa.aio.lock(held):
            await cancel(await started(sa.aio.lock(held).__aenter__()))
        building = await started(sa.aio.get_or_create("y", lambda: np.ones(100_000)))
    assert (await building)[0] == 1


@in_a_loop
async def test_a_lock_belongs_to_its_task(peer):
    counter = sa.zeros(1, name="counter")

    async def count(target):
        async with sa.aio.lock(target):
            before = counter[0]
            await asyncio.sleep(0)
            counter[0] = before + 1

    await asyncio.gather(*map(count, [counter, "counter"] * 10))
    assert counter[0] == 20
    async with sa.aio.lock("counter"):
        with pytest.raises(RuntimeError, match="this task already holds"):
            await count(counter)
        with pytest.raises(RuntimeError, match="one of its tasks"), sa.lock(counter):
            pass
        await cancel(await started(count(counter)))
        peer.begin_waiting("held = sa.lock('counter'); held.__enter__()")
    peer.result()
    with pytest.raises(sa.WaitTimeoutError):
        await sa.aio.lock(counter, timeout=0.01).__aenter__()
    waiting = await started(count("counter"))
    peer.kill()
    await waiting
    wait_until(lambda: not turns())


@in_a_loop
async def test_a_task_that_does_not_wait_is_refused_at_once_beside_one_that_does():
    async with sa.aio.lock("x"):
        waiting = await started(sa.aio.lock("x").__aenter__())
        for timeout in (0, 1e-6):
            with pytest.raises(sa.WaitTimeoutError):
                await asyncio.create_task(sa.aio.lock("x", timeout=timeout).__aenter__())
        await cancel(waiting)


@in_a_loop
async def test_tasks_get_a_lock_in_order_and_need_a_thread_only_to_start_the_daemon(monkeypatch):
    async def take(target, number):
        async with sa.aio.lock(target):
            order.append(number)
            await asyncio.sleep(0)

    order = []
    await asyncio.gather(*(take("x", number) for number in range(20)))
    array = sa.zeros(1, name="y")
    monkeypatch.delattr(threading.Thread, "start")
    for target in ("y", array):
        await asyncio.gather(*(take(target, number) for number in range(20)))
    assert order == [*range(20)] * 3


@pytest.mark.parametrize("kind", ["plain", "coroutine", "lambda"])
@in_a_loop
async def test_one_of_many_tasks_builds(kind):
    threads = []

    def plain():
        threads.append(threading.current_thread())
        return np.ones(1)

    async def coroutine():
        await asyncio.sleep(0.01)
        return plain()

    factory = {"plain": plain, "coroutine": coroutine, "lambda": lambda: coroutine()}[kind]
    found = await asyncio.gather(*(sa.aio.get_or_create("x", factory, version="1") for _ in range(10)))
    assert len({sa.info(each).id for each in found}) == 1
    assert [thread is threading.current_thread() for thread in threads] == [kind != "plain"]


@in_a_loop
async def test_a_cancelled_or_failed_builder_hands_over():
    builder = await started(sa.aio.get_or_create("x", asyncio.Event().wait))
    with pytest.raises(sa.WaitTimeoutError):
        await sa.aio.get_or_create("x", np.ones, timeout=0.01)
    failing = await started(sa.aio.get_or_create("x", lambda: 1 / 0))
    await cancel(builder)
    with pytest.raises(ZeroDivisionError):
        await failing
    for factory in (lambda: sa.get_or_create("x", int), lambda: sa.aio.get_or_create("x", int)):
        with pytest.raises(RuntimeError, match="asked for 'x'"):
            await sa.aio.get_or_create("x", factory)


@in_a_loop
async def test_a_thread_that_has_begun_to_build_finishes_for_the_others():
    begun, go = threading.Event(), threading.Event()
    builder = asyncio.ensure_future(sa.aio.get_or_create("x", lambda: (begun.set(), go.wait(), np.ones(1))[2]))
    await asyncio.to_thread(begun.wait)
    waiter = await started(sa.aio.get_or_create("x", lambda: 1 / 0))
    await cancel(builder)
    go.set()
    assert (await waiter)[0] == 1


@in_a_loop
async def test_a_call_that_is_cancelled_before_its_coroutine_starts_leaves_no_lock():
    begun, go = threading.Event(), threading.Event()
    builder = asyncio.ensure_future(sa.aio.get_or_create("x", lambda: (begun.set(), go.wait(), asyncio.sleep(0))[2]))
    await asyncio.to_thread(begun.wait)
    await cancel(builder)
    go.set()
    assert (await sa.aio.get_or_create("x", lambda: np.ones(1), timeout=60))[0] == 1


@in_a_loop
async def test_a_waiting_aput_has_taken_its_snapshot():
    q, message = sa.Queue(1), {"number": 0, "data": np.zeros(100_000)}
    q.put(None)
    waiting = await started(q.aput(message))
    message["number"] = message["data"][:] = 1
    assert (q.get(), await waiting) == (None, None)
    assert (found := q.get())["number"] == found["data"].sum() == 0


def test_thousands_of_tasks_wait_with_few_descriptors():
    code = """
        import asyncio

        async def count(counter):
            async with sa.aio.lock(counter):
                counter += 1

        async def main():
            waits = asyncio.gather(*(sa.aio.attach("x", timeout=60) for _ in range(1000)))
            await asyncio.gather(*(sa.aio.get_or_create("x", lambda: np.zeros(1)) for _ in range(1000)))
            found = await waits
            await asyncio.gather(*map(count, found))
            print(found[0][0])

        asyncio.run(main(), debug=False)
    """
    assert python(code, wrapper=FEW_DESCRIPTORS) == "1000.0"


@in_a_loop
async def test_a_blocking_call_that_would_stop_the_task_ahead_of_it_is_refused(peer):
    async def factory():
        return sa.get_or_create("x", int)

    with pytest.raises(RuntimeError, match="asked for 'x'"):
        await sa.aio.get_or_create("x", factory)
    peer("held = sa.lock('x'); held.__enter__()")
    waiting = await started(sa.aio.lock("x").__aenter__())
    with pytest.raises(RuntimeError, match="one of its tasks, already holds or awaits"), sa.lock("x"):
        pass
    await cancel(waiting)
