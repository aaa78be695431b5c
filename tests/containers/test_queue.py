import copy
import multiprocessing
import os
import pickle
import queue
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given, settings, strategies as st

import shmarray as sa
from tests.containers import workers
from tests.support import (
    MIB,
    START_METHODS,
    frozen,
    held,
    is_asleep,
    kill_daemon,
    python,
    stop_daemon,
    wait_until,
    with_fault_points,
)

LARGE = 100_000
FREES_WHILE_ASLEEP = pytest.mark.skipif(
    "t" in sys.abiflags, reason="without the GIL, a slot is freed only when the thread that made it runs again"
)


def through(obj):
    (q := sa.Queue()).put(obj)
    return q.get_nowait()


@pytest.mark.parametrize("length", [0, 3, LARGE])
@pytest.mark.parametrize(
    "shape_it",
    [
        lambda a: a,
        lambda a: a[::-2],
        lambda a: np.asfortranarray(np.stack([a, a])),
        lambda a: np.broadcast_to(a, (2, len(a))),
        lambda a: a.astype(">i2,U2"),
        lambda a: a.astype("M8[s]"),
        lambda a: np.ma.masked_less(a, 2),
        lambda a: a.astype(object),
    ],
)
def test_an_array_arrives_as_a_snapshot_of_the_same_type(length, shape_it):
    source = np.arange(length)
    sent, expected = shape_it(source), copy.deepcopy(shape_it(source))
    (q := sa.Queue()).put({"one": sent, "again": sent})
    source[:] = -1
    found = q.get()
    assert found["one"] is found["again"] and found["one"].flags.writeable and found["one"].flags.aligned
    assert (type(found["one"]), found["one"].dtype, found["one"].tolist()) == (
        type(sent),
        sent.dtype,
        expected.tolist(),
    )


@pytest.mark.parametrize("obj", [None, b"", "text", np.float32(1), b"x" * 5 * MIB, list(range(LARGE))], ids=type)
def test_anything_that_pickles_is_a_message(obj):
    assert (found := through(obj)) == obj and type(found) is type(obj)


def test_tensors_and_frames_arrive_as_they_were():
    torch, pandas = pytest.importorskip("torch"), pytest.importorskip("pandas")
    images = torch.rand(4, 3, 64, 64).to(memory_format=torch.channels_last)
    tensors = [images, images[0, 0, 0], images.bfloat16(), torch.nn.Parameter(images), torch.eye(3).to_sparse()]
    frame = pandas.DataFrame({"n": np.arange(LARGE), "word": "a"})
    found, found_frame = through((tensors, frame))
    assert found_frame.equals(frame) and found[0].stride() == images.stride() and found[3].requires_grad
    assert all(
        type(a) is type(b) and torch.equal(a.to_dense(), b.to_dense()) for a, b in zip(found, tensors, strict=True)
    )
    shared = sa.share(torch.nn.Parameter(images))
    assert through(shared).data_ptr() == shared.data_ptr() == through(shared.detach()[0]).data_ptr()


def test_a_connection_is_a_message_as_in_multiprocessing():
    printed = python("""
        import multiprocessing
        ours, theirs = multiprocessing.Pipe()
        (q := sa.Queue()).put([theirs])
        q.get()[0].send("hello")
        print(ours.recv())
    """)
    assert printed == "hello"


def test_what_is_in_the_store_goes_by_reference_and_is_freed_after_its_last_view(peer):
    q = sa.Queue(name="q")
    peer("q, a = sa.attach('q'), sa.zeros(4, name='a'); q.put(a[1:]); q.put({'a': a, 'log': sa.Vector(int), 'q': q})")
    peer.kill()
    q.get()[0] = 7
    found = q.get()
    found["log"].append(1)
    found["q"].put("inner")
    assert (found["a"].tolist(), sa.info(found["a"]).name, q.get()) == ([0, 7, 0, 0], "a", "inner")
    del found
    assert sa.names() == ["q"] and sa.stats().segments == 2


def test_a_message_that_cannot_be_pickled_is_refused_by_put():
    q = sa.Queue(1)
    with pytest.raises(TypeError, match=r"cannot send dict\['lock'\]"):
        q.put({"data": np.zeros(LARGE), "lock": threading.Lock()})
    assert q.empty()


def test_it_has_the_methods_of_multiprocessings():
    q = sa.Queue(2)
    for get in (q.get_nowait, lambda: q.get(False, 100), lambda: q.get(timeout=0.01), lambda: q.get(timeout=-1)):
        with pytest.raises(queue.Empty):
            get()
    q.put(1), q.put_nowait(np.zeros(LARGE))
    assert (q.qsize(), q.empty(), q.full(), sa.Queue(-1).full()) == (2, False, True, False)
    for obj in (3, np.zeros(LARGE)):
        started = time.monotonic()
        with pytest.raises(queue.Full):
            q.put(obj, timeout=0.05)
        assert time.monotonic() - started >= 0.05
    other = sa.ref(q).get()
    q.close(), q.join_thread(), q.cancel_join_thread()
    with pytest.raises(ValueError, match="is closed"):
        q.get()
    assert other.get() == 1
    for make_copy in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="Queue cannot be copied"):
            make_copy(other)
    with pytest.raises(ValueError, match="when_full"):
        sa.Queue(when_full="block")


def test_it_is_a_container_in_every_mode(peer):
    q = sa.get_or_create("q", sa.Queue)
    stored = sa.share({"inbox": q}, name="object")
    peer("sa.attach('q', mode='r').put(1); sa.attach('object', mode='c')['inbox'].put(2)")
    assert [stored["inbox"].get(), q.get()] == [1, 2]


@settings(max_examples=40)
@given(
    st.integers(0, 3), st.booleans(), st.lists(st.none() | st.sampled_from([0, 9, 5000, 16_000, 140_000]), max_size=80)
)
def test_it_behaves_as_a_list(maxsize, drops, steps):
    q, model, dropped = sa.Queue(maxsize, when_full="drop" if drops else "wait"), [], 0
    for number, size in enumerate(steps):
        if size is None and model:
            assert np.array_equal(q.get_nowait(), model.pop(0))
        elif size is not None and (drops or not q.full()):
            model.append(np.full(size, number, "u1"))
            q.put_nowait(model[-1])
            if len(model) > maxsize > 0:
                dropped += len([model.pop(0)])
        assert (q.qsize(), q.dropped) == (len(model), dropped)


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("maxsize", [0, 2])
def test_many_writers_and_readers_lose_repeat_and_reorder_nothing(method, maxsize):
    context, work, results = multiprocessing.get_context(method), sa.Queue(maxsize), sa.Queue()
    writers = [context.Process(target=workers.write, args=(work, 2 * n, 300)) for n in range(2)]
    readers = [context.Process(target=workers.read, args=(work, results)) for _ in range(2)]
    for process in (*writers, *readers):
        process.start()
    for process in writers:
        process.join()
    work.shutdown()
    lists = [results.get(timeout=60) for _ in range(4)]
    for process in readers:
        process.join()
    assert sorted(pair for found in lists for pair in found) == [(w, n) for w in range(4) for n in range(300)]
    assert all(sorted(found, key=lambda pair: pair[0]) == sorted(found) for found in lists)


def test_a_dropping_queue_accounts_for_every_message_under_load():
    q, results = sa.Queue(2, when_full="drop"), sa.Queue()
    (reader := multiprocessing.get_context("spawn").Process(target=workers.read, args=(q, results))).start()
    q.put(workers.message(9, 0))
    wait_until(q.empty)
    workers.write(q, 0, 1500)
    q.shutdown()
    assert len(results.get(timeout=60)) + len(results.get(timeout=60)) + q.dropped == 3001
    reader.join()


def test_shutdown_ends_every_wait_after_the_last_message(peer):
    empty, full = sa.Queue(name="empty"), sa.Queue(1, name="full")
    full.put(1)
    with ThreadPoolExecutor(2) as pool:
        waits = pool.submit(empty.get), pool.submit(full.put, 2)
        peer("sa.attach('empty').shutdown(); sa.attach('full').shutdown()")
        assert [type(wait.exception()) for wait in waits] == [sa.ShutDownError] * 2
    assert list(full) == [1]
    with pytest.raises(getattr(queue, "ShutDown", EOFError)) as caught:
        full.get_nowait()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), sa.Error)


def test_messages_outlive_their_sender_and_the_daemon_and_go_with_the_queue(peer):
    peer(f"q = sa.Queue(name='q', keep=True); [q.put((np.full({LARGE}, n), sa.full(1, n))) for n in range(4)]")
    peer.kill()
    kill_daemon()
    assert [(int(copied[-1]), int(shared[0])) for copied, shared in (sa.attach("q").get() for _ in "ab")] == [
        (0, 0),
        (1, 1),
    ]
    kept = sa.attach("q").get()[0]
    sa.unlink("q")
    wait_until(lambda: sa.stats().segments == 1)
    assert (kept == 2).all()


def test_a_reader_that_keeps_everything_stalls_nobody_and_sees_no_change():
    q, kept = sa.Queue(1), []
    for number in range(200):
        q.put_nowait(np.full(20_000, number))
        kept.append(q.get()[10:])
    assert [(part.min(), part.max()) for part in kept] == [(n, n) for n in range(200)]


@pytest.mark.parametrize("route", ["fork", "pipe", "share", "dlpack", "queue", "two queues", "a killed relay"])
@pytest.mark.parametrize("read_only", [False, True])
def test_a_received_array_is_not_overwritten_wherever_it_goes(route, read_only):
    if route == "dlpack" and read_only and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("this NumPy exports no read-only array through DLPack")
    assert python(f"from tests.containers import workers; print(workers.pass_on({route!r}, {read_only}))") == "1.0"


def test_a_loan_is_sent_without_a_copy_and_is_not_lent_twice():
    q, other = sa.Queue(), sa.Queue()
    loans = q.loan((2, 3), "float32x2"), q.loan(LARGE), q.loan(LARGE)
    for number, loan in enumerate(loans):
        loan[:] = number + 1
    addresses = [loan.ctypes.data for loan in loans]
    q.put({"first": loans[0], "row": loans[0][1], "small": np.ones(2)})
    q.put([loans[1], np.ones(LARGE)])
    other.put(loans[2])
    del loans, loan
    for _ in range(20):
        q.loan((2, 3, 2), "f4")[:] = q.loan(LARGE)[:] = 0
    one, (two, _), three = q.get(), q.get(), other.get()
    assert one["first"].shape == (2, 3, 2) and np.shares_memory(one["row"], one["first"])
    assert [(each.ctypes.data, each.mean()) for each in (one["first"], two, three)] == list(
        zip(addresses, (1, 2, 3), strict=True)
    )


def test_an_array_that_goes_round_for_ever_keeps_no_more_memory():
    q = sa.Queue()
    token = q.loan(LARGE)
    token[:] = 0
    for _ in range(300):
        q.put(token)
        token = q.get()
        token += 1
    assert (token == 300).all() and sa.stats().segments < 8


@pytest.mark.parametrize("step", range(2))
def test_a_reader_that_is_killed_before_it_rings_leaves_nobody_asleep(new_peer, step):
    q, killed, reader, writer = sa.Queue(1, name="q"), with_fault_points(new_peer()), new_peer(), new_peer()
    for each in (killed, reader, writer):
        each("q = sa.attach('q')")
    reader.begin("list(q)[-1]")
    wait_until(lambda: is_asleep(reader.pid))
    with frozen(reader.pid):
        writer.begin("[q.put(number) for number in range(5)] and q.shutdown()")
        wait_until(lambda: q.full() and is_asleep(writer.pid))
        killed.begin(f"points.arm({step}, 9); q.get()")
        assert killed.process.wait() == -9
    wait_until(lambda: q.empty() and not is_asleep(writer.pid), seconds=10)
    assert (writer.result(), reader.result()) == (None, 4)


@pytest.mark.parametrize("step", range(3))
def test_a_writer_that_is_killed_before_it_rings_leaves_nobody_asleep(new_peer, step):
    q, killed, reader, writer = sa.Queue(1, name="q"), with_fault_points(new_peer()), new_peer(), new_peer()
    for each in (killed, reader, writer):
        each("q = sa.attach('q')")
    q.put(0)
    writer.begin("[q.put(number) for number in range(5)] and q.shutdown()")
    wait_until(lambda: is_asleep(writer.pid))
    with frozen(writer.pid):
        reader.begin("list(q)[-1]")
        wait_until(lambda: q.empty() and is_asleep(reader.pid))
        killed.begin(f"points.arm({step}, 9); q.put(9)")
        assert killed.process.wait() == -9
    wait_until(lambda: not is_asleep(writer.pid) and q.empty(), seconds=10)
    assert (writer.result(), reader.result()) == (None, 4)


@FREES_WHILE_ASLEEP
def test_steady_use_makes_no_request_and_waiting_uses_no_time(peer):
    there, back = sa.Queue(2, name="there"), sa.Queue(2, name="back")
    peer("there, back, held = sa.attach('there'), sa.attach('back'), sa.zeros(1, name='held')")
    peer.begin("[back.put(each) for each in there][:0]")

    def trips(count):
        for _ in range(count):
            for obj in (1, np.ones(512), np.ones(LARGE), there.loan(2 * LARGE), sa.attach("held")):
                there.put(obj)
                back.get()

    # How many slots a pipeline needs depends on who runs when, so it is asked for more than it can need.
    spare = [there.loan(size) for size in (LARGE, 2 * LARGE) * 8]
    for _ in range(4):
        trips(20)
    del spare
    with frozen(sa.stats().daemon_pid):
        trips(200)
    process = psutil.Process(peer.pid)
    threads = wait_until(lambda: sa.stats().nbytes < MIB // 2 and process.num_threads())
    before = process.num_ctx_switches()
    with pytest.raises(queue.Empty):
        back.get(timeout=0.5)
    assert sum(process.num_ctx_switches()) - sum(before) <= 1 and process.num_threads() <= threads
    there.shutdown()
    assert peer.result() == []


@FREES_WHILE_ASLEEP
def test_memory_follows_the_traffic_back_down(peer):
    q = sa.Queue(name="q")
    peer("q = sa.attach('q'); [q.put(np.ones(size, 'u1')) for size in [1 << 20] * 40 + [10_000] * 4000]")
    assert sa.stats().nbytes > 80 * MIB
    assert sum(q.get().size for _ in range(4040)) == 40 * MIB + 40_000_000
    wait_until(lambda: sa.stats().nbytes < 5 * MIB, seconds=20)
    assert sum(os.stat(path).st_blocks for path in workers.segment_files()) * 512 < 5 * MIB
    q.put(np.arange(1000))
    assert q.get()[-1] == 999


def test_a_full_store_refuses_a_message_and_the_queue_is_still_good(monkeypatch, new_peer):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "32MiB")
    q, peer = sa.Queue(name="q"), new_peer()
    peer("q = sa.attach('q')")
    q.put(np.ones(20 * MIB, "u1"))
    with pytest.raises(sa.StoreFullError):
        q.put(np.ones(20 * MIB, "u1"))
    assert peer("int(q.get().sum())") == 20 * MIB
    # The reader still has the first slot mapped.
    q.put(np.ones(25 * MIB, "u1"))
    count = 0
    with pytest.raises(sa.StoreFullError):
        while True:
            q.put(np.full(1000, count))
            count += 1
    assert q.get().sum() == 25 * MIB and [q.get()[-1] for _ in range(count)] == list(range(count))


def test_the_ring_is_resized_under_its_readers():
    q, rng, sent = sa.Queue(), random.Random(0), 0
    with ThreadPoolExecutor(2) as pool:
        for _ in range(3):
            for _ in range(count := rng.randrange(1500, 3000)):
                q.put((sent, bytes([sent % 256]) * rng.randrange(8000)))
                sent += 1
            readers = [pool.submit(lambda n=n: [q.get() for _ in range(n)]) for n in (count // 2, count - count // 2)]
            found = sorted(pair for reader in readers for pair in reader.result())
            assert [n for n, data in found if set(data) <= {n % 256}] == list(range(sent - count, sent))


def test_ctrl_c_ends_a_wait_and_a_handler_may_shut_down():
    printed = python("""
        q = sa.Queue()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            q.get()
        except KeyboardInterrupt:
            signal.signal(signal.SIGALRM, lambda *_: q.shutdown())
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            print(list(q))
    """)
    assert printed == "[]"


def test_it_works_after_its_descriptors_are_closed_and_with_no_daemon():
    q = sa.Queue(name="q")
    python(f"q = sa.attach('q'); q.put(1); os.closerange(4, 999); os.open('/', 0); q.put(np.ones({LARGE}))")
    stop_daemon()
    assert q.get() == 1 and q.get().sum() == LARGE and len(held()) == 1
