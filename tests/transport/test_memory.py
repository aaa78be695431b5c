"""Streams take the memory and the time that their messages need, and no more."""

import itertools
import signal
import time

import numpy as np
import pytest

import shmarray as sa
from tests.support import MIB, entries, frozen, held, python, require_command, store_path, wait_until, wait_until_freed


def in_dev_shm():
    """With what the daemon keeps for reuse."""
    files = {(status := path.stat()).st_ino: status for path in store_path().glob("[sp]*/*") if path.exists()}
    return 512 * sum(status.st_blocks for status in files.values())


def sample(number):
    return {"image": np.full(4 * MIB, number, "u1"), "label": np.full(20_000, number, "u1"), "mask": np.ones(MIB // 64)}


class Samples:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return sample(index)


def from_a_queue():
    q = sa.Queue()
    for number in range(100):
        q.put(sample(number))
        yield q.get()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("source", ["queue", "data", "torch"])
def test_a_kept_array_keeps_only_its_own_memory(source, batch_size):
    if source == "torch":
        pytest.importorskip("torch")
    messages = (
        from_a_queue() if source == "queue" else getattr(sa, source).DataLoader(Samples(), batch_size, num_workers=1)
    )
    kept = [(message["label"], message["mask"]) for message in messages]
    wait_until(lambda: sa.stats().nbytes < 16 * MIB)
    assert [(int(label.max()), int(mask.sum())) for label, mask in kept] == [(n, MIB // 64) for n in range(100)]


def test_many_small_arrays_each_keep_only_their_own():
    (q := sa.Queue()).put([np.full(10_000, number) for number in range(300)])
    found = q.get()
    assert [array.mean() for array in found] == list(range(300))
    assert {len(array.base) for array in found} == {80_000}


def test_growing_messages_take_less_than_three_times_the_largest(peer):
    q, peak = sa.Queue(name="q"), 0
    peer("q = sa.attach('q')")
    for size in range(1, 65):
        q.put(np.ones(size * MIB, "u1"))
        peak = max(peak, in_dev_shm())
        assert peer("(last := q.get()).size") == size * MIB
    assert 64 * MIB < peak < 3 * 64 * MIB


def test_messages_of_two_sizes_take_turns_with_no_new_slot():
    q, ids = sa.Queue(), set()
    for size in (1, 9) * 10:
        q.put(np.ones(size * MIB, "u1"))
        ids.add(sa.info(q.get()).id)
    assert len(ids) == 2


@pytest.mark.parametrize("ending", ["del subscriber", "kill"])
def test_a_topics_backlog_goes_with_its_last_subscriber(peer, ending):
    topic = sa.Topic(name="topic")
    peer("subscriber = sa.attach('topic').subscribe()")
    for message in [np.ones(MIB, "u1"), sa.zeros(MIB, "u1")] * 10 + [bytes(10_000)] * 2000:
        topic.publish(message)
    topic.shutdown()
    assert in_dev_shm() > 30 * MIB
    peer.kill() if ending == "kill" else peer(ending)
    wait_until(lambda: in_dev_shm() < 5 * MIB)


@pytest.mark.parametrize(("size", "count"), [(MIB, 40), (4096, 10_000)])
def test_a_subscriber_that_has_left_keeps_nothing_that_the_others_read(size, count):
    topic = sa.Topic()
    staying, leaving = topic.subscribe(), topic.subscribe()
    for _ in range(count):
        topic.publish(np.ones(size, "u1"))
    topic.shutdown()
    # The daemon would free it too, but only just after the subscriber has left.
    with frozen(sa.stats().daemon_pid):
        del leaving
        assert sum(int(message[-1]) for message in staying) == count
        assert len(list(store_path().glob("holds/*/*/*"))) <= 1
    wait_until(lambda: in_dev_shm() < 5 * MIB)


@pytest.mark.parametrize("source", ["topic", "loader"])
def test_arrays_that_were_sent_on_do_not_stay_with_their_busy_writer(source):
    if source == "topic":
        subscriber = (topic := sa.Topic(1)).subscribe()
        frames = (topic.publish(np.ones(MIB, "u1")) or subscriber.get() for _ in itertools.count())
    else:
        frames = iter(sa.data.DataLoader([np.ones(MIB, "u1")], None, sampler=itertools.repeat(0), num_workers=1))
    for _ in range(60):
        (reply := sa.Queue()).put(next(frames))
        assert reply.get().all()
        assert sa.stats().nbytes < 30 * MIB


def test_nor_if_the_process_that_sent_them_on_is_killed(peer):
    topic = sa.Topic(name="topic")
    peer("subscriber, onward = sa.attach('topic').subscribe(), sa.Queue()")
    for _ in range(40):
        topic.publish(np.ones(MIB, "u1"))
        peer("onward.put(subscriber.get())")
    peer.kill()
    other = topic.subscribe()
    wait_until(lambda: topic.publish(np.ones(MIB, "u1")) or (other.get().all() and sa.stats().nbytes < 8 * MIB))


@pytest.mark.parametrize(
    "knot",
    [
        "q.put({'reply': q})",
        "q.put(other := sa.Queue()), other.put([q, sa.zeros(1)])",
        "q.put(sa.share({'reply': q, 'data': np.ones(3)})['data']), q.put(sa.share([q]))",
        "[q.put(ring := sa.Queue()) or ring.put(q) for _ in range(100)]",
        "(r := sa.Queue(name='r', keep=timedelta(seconds=1))).put(r)",
    ],
)
def test_streams_that_only_lie_in_each_other_are_freed(knot):
    python(f"q = sa.Queue(name='q'); {knot}")
    wait_until_freed()


def test_such_streams_stay_while_anything_can_reach_one(peer):
    peer("q, other = sa.Queue(name='q', keep=True), sa.Queue(); q.put(other), other.put(q), other.put(7)")
    peer("(garbage := sa.Queue(name='garbage')).put(garbage)")
    peer.kill()
    wait_until(lambda: entries("names") == ["=q"])
    other = sa.attach("q").get()
    sa.unlink("q")
    assert other.get().empty() and other.get() == 7


def test_dropping_a_stream_does_not_read_the_holds_of_the_others():
    """What the daemon lists has two entries for each stream, however long its backlog is."""
    shared, backlog = sa.zeros(1), sa.Queue()
    for _ in range(3000):
        backlog.put(shared)
    many = [sa.Queue() for _ in range(300)]
    for q in many:
        q.put(shared)
    assert len(entries("holds")) == 3 + 2 * 300
    del many, q
    wait_until(lambda: len(entries("holds")) == 3)
    assert 3000 < len(held()) < 3010


def test_containers_work_where_address_space_is_limited(tmp_path):
    made_without_limit = sa.Vector(int, name="theirs")
    made_without_limit.extend(range(MIB))
    limit = "sh", "-c", 'ulimit -v 4194304 && exec "$@"', "sh"
    printed = python(
        """
        import psutil
        before = psutil.Process().memory_info().vms
        many = [kind() for kind in (sa.Queue, sa.Topic, lambda: sa.Vector(int), lambda: sa.Vector(str)) * 50]
        many += [sa.data.cached([np.ones(3)], f"cache {n}") for n in range(50)]
        assert psutil.Process().memory_info().vms - before < 1 << 30
        q, topic, numbers, strings = many[:4]
        subscriber, first = topic.subscribe(), numbers.append(0) or numbers.array()
        cache = sa.data.cached([np.full(100_000, n) for n in range(40)], "rows")
        if not os.fork():
            for n in range(40):
                numbers.extend(np.full(200_000, n)), numbers.append(n), strings.append(str(n) * 100_000), cache[n]
            q.put(numbers[-5:]), topic.publish(np.ones(1 << 20))
            os._exit(0)
        assert os.wait()[1] == 0
        first[0] = 5
        print(numbers[0], numbers[-1], numbers.array()[-1], q.get()[0], strings[-1][-2:], cache[39][-1])
        print(int(subscriber.get().sum()), sa.attach("theirs")[-1], sa.is_shared(np.from_dlpack(numbers[-1:])))
        numbers.resize(1)
        """,
        wrapper=limit,
    )
    assert printed.split() == ["5", *["39"] * 5, str(MIB), str(MIB - 1), "True"]


def test_a_stopped_publisher_holds_up_no_other(peer):
    topic = sa.Topic(4, name="topic")
    subscriber = topic.subscribe()
    peer.begin("topic, shared = sa.attach('topic'), sa.zeros(1)\nwhile True: topic.publish(0), topic.publish(shared)")
    for number in range(1, 41):
        seen = subscriber.dropped
        wait_until(lambda seen=seen: subscriber.dropped > seen + 100)
        with frozen(peer.pid):
            topic.publish(-number, timeout=0)
            assert [subscriber.get_nowait() for _ in range(4)][-1] == -number


def test_a_signal_handler_may_put_in_the_middle_of_a_put():
    q, count, deadline = sa.Queue(), [0], time.monotonic() + 60

    def handler(*_):
        q.put(np.full(20_000, -1))
        count[0] += 1
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001 * (count[0] < 50))

    previous, sent = signal.signal(signal.SIGVTALRM, handler), 0
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
    while count[0] < 50 and time.monotonic() < deadline:
        q.put(np.full(20_000, sent))
        while (found := q.get())[0] < 0:
            assert (found == -1).all()
        assert (found == sent).all()
        sent += 1
    signal.signal(signal.SIGVTALRM, previous)
    assert count[0] == 50


def test_small_messages_overflow_like_all_else():
    setup = "mount -t tmpfs -o size=64m shm /dev/shm"
    require_command("unshare", "-Urm", "sh", "-c", setup)
    wrapper = ("env", "SHMARRAY_DIR=", "unshare", "-Urm", "sh", "-c", f'{setup} && exec "$@"', "sh")
    printed = python(
        """
        q = sa.Queue()
        for number in range(20_000):
            q.put(np.full(1000, number))
        print(sa.stats().nbytes >> 20 > 150, [q.get()[-1] for _ in range(20_000)] == list(range(20_000)))
        """,
        wrapper=wrapper,
    )
    assert printed == "True True"
