"""What was put is what arrives, at every size, whoever writes to what afterwards."""

import asyncio
import pickle
import queue
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shmarray as sa
from tests.support import python

SIZES = pytest.mark.parametrize("size", [3, 100_000])


def through_queue(obj):
    (q := sa.Queue()).put(obj)
    return q.get()


def through_topic(obj):
    subscriber = (topic := sa.Topic()).subscribe()
    topic.publish(obj)
    return subscriber.get()


def through_pipe(obj):
    return pickle.loads(ForkingPickler.dumps(obj))


def as_loan(array):
    loan = (q := sa.Queue()).loan(array.shape, array.dtype)
    loan[:] = array
    q.put([loan, np.ones(100_000)])
    return q.get()[0]


def as_batch(array):
    (batch,) = sa.data.DataLoader([array], num_workers=1)
    return batch[0]


@SIZES
@pytest.mark.parametrize("receive", [through_queue, as_loan, as_batch])
def test_a_received_array_is_passed_on_as_a_private_one_is(size, receive):
    received = receive(np.zeros(size))
    routes = through_queue, through_topic, through_pipe, sa.share
    views = received, received[1:], np.from_dlpack(received)
    passed = [route(view) for route in routes for view in views] + [route([received])[0] for route in routes]
    received[:] = 7
    assert not any(array.any() for array in passed)
    with pytest.raises(ValueError, match="`share` it first"):
        sa.ref(received)


@SIZES
def test_a_received_tensor_is_passed_on_as_a_snapshot(size):
    torch = pytest.importorskip("torch")
    received = [through_queue(torch.zeros(size)), through_queue(torch.nn.Parameter(torch.zeros(size)))]
    passed = [route(tensor) for route in (through_queue, through_topic, sa.share) for tensor in received]
    for tensor in received:
        tensor.data += 7
    assert not any(tensor.any() for tensor in passed)


@SIZES
def test_what_was_received_read_only_stays_so(size):
    received = through_topic(np.arange(size))
    for passed in (through_queue(through_queue(received)), through_queue({"part": received[1:]})["part"]):
        assert not passed.flags.writeable and passed[-1] == size - 1
    assert through_queue(np.frombuffer(bytes(8 * size))).flags.writeable


def test_a_large_read_only_array_is_passed_on_with_no_copy():
    received = through_topic(np.ones(100_000))
    assert sa.info(through_queue(through_topic(received))).id == sa.info(received).id


@SIZES
@pytest.mark.parametrize("is_async", [False, True])
def test_copy_takes_a_snapshot_of_what_would_go_by_reference(size, is_async):
    q, topic, shared, log = sa.Queue(), sa.Topic(), sa.zeros(size), sa.Vector(int)
    subscriber, loan = topic.subscribe(), q.loan(size)
    loan[:] = 0
    for obj in (shared, loan, {"arrays": [shared, loan], "log": log, "reply": q}):
        if is_async:
            asyncio.run(q.aput(obj, copy=True)), asyncio.run(topic.apublish(obj, copy=True))
        else:
            q.put(obj, copy=True), topic.publish(obj, copy=True)
    shared[:] = loan[:] = 7
    log.append(7)
    for reader in (q, subscriber):
        one, other, whole = reader.get(), reader.get(), reader.get()
        assert not np.any([one, other, *whole["arrays"]]) and len(whole["log"]) == 0
    whole["reply"].put("the same queue")
    assert q.get_nowait() == "the same queue"


@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: a[1:], lambda a: {"frame": a, "large": np.ones(100_000)}])
def test_a_loan_is_read_only_once_it_has_been_put(wrap):
    q = sa.Queue(1)
    q.put("in the way")
    message = wrap(loan := q.loan(3))
    with pytest.raises(queue.Full):
        q.put_nowait(message)
    loan[:] = 1
    q.get(), q.put(message)
    with pytest.raises(ValueError, match="read-only"):
        loan[:] = 2
    q.get()


def test_no_reader_can_write_to_a_loan_that_another_has():
    q, topic = sa.Queue(), sa.Topic()
    subscriber, (published, queued) = topic.subscribe(), (topic.loan(3), q.loan(3))
    published[:] = queued[:] = 1
    topic.publish(published), q.put(published), q.put(queued), topic.publish(queued)
    assert not q.get().flags.writeable
    q.get()[:] = 2
    assert [subscriber.get().tolist() for _ in range(2)] == [[1, 1, 1]] * 2


def test_another_process_can_fill_a_loan(peer):
    q = sa.Queue()
    loan = q.loan(3)
    peer(f"import pickle; pickle.loads({bytes(ForkingPickler.dumps(loan))})[:] = 4")
    q.put(loan)
    assert q.get().tolist() == [4, 4, 4]


@SIZES
@pytest.mark.parametrize("make", [lambda tensor: tensor, sa.share, through_topic], ids=["private", "shared", "passed"])
def test_a_write_to_a_topics_tensor_shows_in_no_other(size, make):
    torch = pytest.importorskip("torch")
    topic, sent = sa.Topic(), make(torch.ones(size))
    subscribers = topic.subscribe(), topic.subscribe()
    topic.publish(sent), topic.publish({"again": sent})
    received = [subscriber.get() for subscriber in subscribers] + [each.get()["again"] for each in subscribers]
    for factor, tensor in enumerate(received, 2):
        tensor.mul_(factor)
    assert [tensor.mean() for tensor in (sent, *received)] == [1, 2, 3, 4, 5]


FORK_IN_C = """
    import ctypes
    def in_child(work):
        if not (pid := ctypes.PyDLL(None).fork()):
            work()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    q = sa.Queue()
    q.put(np.zeros(100_000))
"""


@pytest.mark.parametrize("put", ["q.put(np.full(100_000, n))", "(a := q.loan(100_000)).fill(n) or q.put(a)"])
def test_children_that_c_code_forks_share_no_slot(put):
    ending = f"""
    q.get()
    for n in (1, 2):
        in_child(lambda: {put})
    q.put(np.full(100_000, 3))
    print([int(q.get().mean()) for _ in range(3)])
    """
    assert python(FORK_IN_C + ending) == "[1, 2, 3]"


def test_such_a_child_does_not_give_back_what_its_parent_has_received():
    ending = """
    held = [q.get()]
    in_child(held.clear)
    q.put(np.ones(100_000))
    print(held[0].max())
    """
    assert python(FORK_IN_C + ending) == "0.0"


def test_such_a_child_does_not_wait_for_a_thread_of_its_parent():
    ending = """
    import threading
    from shmarray._os import process
    (thread := threading.Thread(target=(holding := process.guard()).__enter__)).start(), thread.join()
    in_child(lambda: q.put(np.ones(100_000)))
    print(q.qsize(), flush=True)
    os._exit(0)
    """
    assert python(FORK_IN_C + ending) == "2"
