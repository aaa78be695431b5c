import multiprocessing
import pickle
import queue
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shmarray as sa
from tests.containers import workers
from tests.support import MIB, entries, frozen, held, python, wait_until

LARGE = 100_000


def test_every_subscriber_gets_one_read_only_copy_of_what_comes_after_it():
    topic, shared = sa.Topic(), sa.zeros(1)
    topic.publish("too early")
    one, two = topic.subscribe(), topic.subscribe()
    topic.publish([np.ones(LARGE), np.ones(1), shared])
    assert (topic.subscribers, one.qsize()) == (2, 1)
    first, second = one.get(), two.get_nowait()
    assert sa.info(first[0]).id == sa.info(second[0]).id and not any(array.flags.writeable for array in first)
    shared[0] = 5
    assert first[2][0] == 5 and len(held()) == 1
    with pytest.raises(queue.Empty):
        one.get(timeout=0.01)
    with pytest.raises(TypeError, match="call `subscribe` there"):
        pickle.dumps(one)


def test_a_write_through_torch_reaches_no_other_subscriber_and_no_later_message():
    torch = pytest.importorskip("torch")
    topic = sa.Topic(1, name="topic")
    subscriber = topic.subscribe()
    for number in range(12):
        topic.publish(torch.full((LARGE,), number) if number % 2 else np.full(LARGE, number))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensor = torch.as_tensor(subscriber.get())
        assert (tensor == number).all()
        tensor += 100
        del tensor
    assert sa.stats().segments <= 5
    topic.publish(torch.ones(LARGE))
    kept = subscriber.get()
    for _ in range(9):
        topic.publish(torch.zeros(LARGE))
    assert kept.sum() == LARGE


def test_by_default_no_message_is_dropped_and_no_publisher_waits():
    topic = sa.Topic()
    subscriber = topic.subscribe()
    for number in range(100):
        topic.publish(np.full(LARGE if number % 2 else 1, number), timeout=0)
    assert [subscriber.get_nowait()[0] for _ in range(100)] == list(range(100)) and subscriber.dropped == 0


def test_each_subscriber_drops_on_its_own():
    topic = sa.Topic(2)
    slow, quick = topic.subscribe(), topic.subscribe()
    for number in range(5):
        topic.publish(np.full(LARGE, number))
        assert quick.get()[0] == number
    topic.shutdown()
    assert (slow.qsize(), slow.dropped, quick.dropped) == (2, 3, 0)
    assert [array[-1] for array in slow] == [3, 4] and list(quick) == list(topic.subscribe()) == []
    with pytest.raises(sa.ShutDownError):
        topic.publish(1)


@pytest.mark.parametrize("when_full", ["wait", "drop"])
def test_several_publishers_and_subscribers(when_full):
    topic, results, context = sa.Topic(3, when_full=when_full), sa.Queue(), multiprocessing.get_context("spawn")
    listeners = [context.Process(target=workers.listen, args=(topic, results)) for _ in range(3)]
    for process in listeners:
        process.start()
    wait_until(lambda: topic.subscribers == 3)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda writer: [topic.publish(workers.message(writer, n)) for n in range(600)], range(2)))
    topic.shutdown()
    for found, dropped in (results.get(timeout=60) for _ in listeners):
        assert len(set(found)) + dropped == 1200 and (when_full == "drop" or not dropped)
        assert sorted(found, key=lambda pair: pair[0]) == sorted(found)
    for process in listeners:
        process.join()


@pytest.mark.parametrize("ending", ["del subscriber", "kill"])
def test_a_waiting_publisher_goes_on_when_the_slowest_subscriber_ends(peer, ending):
    topic = sa.Topic(1, name="topic", when_full="wait")
    peer("subscriber = sa.attach('topic').subscribe()")
    topic.publish(1)
    with pytest.raises(queue.Full):
        topic.publish(2, timeout=0.01)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(topic.publish, 2)
        peer.kill() if ending == "kill" else peer(ending)
        assert topic.subscribers == 0
        waiting.result(60)


def test_a_stopped_subscriber_holds_up_nobody_and_keeps_what_it_has(peer):
    topic = sa.Topic(2, name="topic")
    peer("subscriber = sa.attach('topic').subscribe()")
    topic.publish(np.full(MIB, 1, "u1"))
    peer("first = subscriber.get()")
    with frozen(peer.pid):
        for number in range(200):
            topic.publish(np.full(MIB, number, "u1"), timeout=0)
        assert sa.stats().nbytes < 8 * MIB
    assert peer("int(first.sum()), subscriber.dropped, int(subscriber.get()[0])") == (MIB, 198, 198)


def test_a_dropped_message_frees_the_shared_array_in_it():
    topic = sa.Topic(1)
    subscriber = topic.subscribe()
    topic.publish(sa.zeros(1, name="first"))
    assert sa.exists("first")
    topic.publish(None)
    wait_until(lambda: entries("names") == [])
    assert subscriber.get() is None


def test_subscriptions_are_limited_and_do_not_pass_to_a_forked_child():
    topic = sa.Topic(name="topic")
    subscribers = [topic.subscribe() for _ in range(256)]
    with pytest.raises(sa.StoreFullError, match="256 subscribers"):
        topic.subscribe()
    topic.publish(np.ones(LARGE))
    assert {subscriber.get().sum() for subscriber in subscribers} == {LARGE}
    subscribers.clear()
    printed = python("""
        subscriber = sa.attach("topic").subscribe()
        if not os.fork():
            try:
                subscriber.get()
            except ValueError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert "Call `subscribe` again" in printed and topic.subscribers == 0


def test_a_dead_subscriber_keeps_no_messages_even_with_no_limit():
    topic = sa.Topic(0)
    topic.subscribe()
    for _ in range(20):
        topic.publish(np.ones(LARGE))
    assert sa.stats().segments == 3


def test_a_subscriber_that_is_counted_gets_the_next_message():
    topic, counted = sa.Topic(), []

    def publish_once_it_counts(*_):
        if not counted and topic.subscribers:
            counted.append(topic.publish("first"))

    def first_message():
        counted.clear()
        sys.setprofile(publish_once_it_counts)
        subscriber = topic.subscribe()
        sys.setprofile(None)
        return subscriber.get_nowait()

    # It looks at every step of `subscribe`. The second subscriber takes over the cursor of the first.
    assert [first_message(), first_message()] == ["first"] * 2


def test_a_tensor_that_was_written_to_is_sent_on_as_it_is_now(peer):
    torch = pytest.importorskip("torch")
    topic, q, stored = sa.Topic(), sa.Queue(name="q"), sa.share(torch.zeros(LARGE), name="w")
    subscriber = topic.subscribe()
    topic.publish(torch.zeros(LARGE))
    for tensor in (subscriber.get(), sa.attach("w", mode="r")):
        tensor += 1
        q.put(tensor.numpy())
        assert peer("float(sa.attach('q').get().mean())") == pickle.loads(ForkingPickler.dumps(tensor)).mean() == 1
    assert not stored.any()
