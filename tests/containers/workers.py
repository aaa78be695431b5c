"""What the tests of streams run in other processes."""

import multiprocessing
import os
import random
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import shmarray as sa


def segment_files():
    return Path(os.environ["SHMARRAY_DIR"]).glob("*/segments/*")


def message(writer, number):
    return writer, number, np.full((0, 3, 900, 20_000)[number % 4], 1000 * writer + number)


def write(q, first, count):
    """From two threads."""
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda writer: [q.put(message(writer, n)) for n in range(count)], (first, first + 1)))


def checked(messages):
    found = []
    for writer, number, array in messages:
        assert np.array_equal(array, message(writer, number)[2])
        found.append((writer, number))
    return found


def read(q, results):
    """In two threads, each of which reports what it had."""
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(checked, (q, q)):
            results.put(found)


def listen(topic, results):
    subscriber = topic.subscribe()
    results.put((checked(subscriber), subscriber.dropped))


def pass_on(route, read_only):
    """Pass a received array of ones on, drop it, use the queue again and again, and give the mean at the far end."""
    warnings.filterwarnings("ignore", ".*use of fork")
    q, second, third, go = sa.Queue(), sa.Queue(), sa.Queue(), sa.Queue()
    put, get = q.put, q.get
    if read_only:
        put, get = (topic := sa.Topic()).publish, topic.subscribe().get
    put(np.ones(20_000))
    if route == "a killed relay":
        if read_only:
            q.put(get())
        if not (pid := os.fork()):
            second.put(q.get())
            os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(pid, 0)
        array, far_end = None, second.get
    else:
        array = get()
    if route == "fork":
        if not (pid := os.fork()):
            go.get()
            second.put(array.copy())
            os._exit(0)
        far_end = lambda: go.put(1) or (second.get(), os.waitpid(pid, 0))[0]  # noqa: E731
    elif route == "pipe":
        ours, theirs = multiprocessing.Pipe()
        ours.send(array)
        far_end = theirs.recv
    elif route == "share":
        far_end = sa.share([array]).pop
    elif route == "dlpack":
        second.put(np.from_dlpack(array))
        far_end = second.get
    elif route.endswith(("queue", "queues")):
        second.put(array[1:])
        if route == "two queues":
            third.put(second.get())
        far_end = [(third if route == "two queues" else second).get()].pop
    del array
    for _ in range(100):
        put(np.zeros(20_000))
        if route.endswith(("queue", "queues")):
            second.put(get()), third.put(second.get()), third.get()
        else:
            get()
    return float(far_end().mean())


def churn(d, seed):
    """Each value says how long it is and whose it is."""
    rng = random.Random(seed)
    for step in range(4000):
        key, size = rng.randrange(1 + step % 1500), rng.choice([1, 40, 400] * 20 + [20_000])
        if (how := rng.random()) < 0.4:
            d[key] = np.full(size, key + size)
        for owner, found in [(key, d.get(key) if how < 0.9 else d.pop(key, None))] if how > 0.001 else d.items():
            assert found is None or (found == owner + len(found)).all()


def compete(d, results):
    popped = sum(d.pop(key, 0) for key in range(5000))
    results.put((popped, [d.setdefault(str(key), os.getpid()) for key in range(5000)]))


def count_up(integers, floats):
    for _ in range(20_000):
        sa.atomic.add(integers, 0), sa.atomic.add(floats, (0, 1), 0.5)
        while sa.atomic.compare_exchange(integers, 1, seen := sa.atomic.load(integers, 1), seen + 1) != seen:
            pass
    for _ in range(200):
        sa.atomic.add_at(floats, [1, 1, -1] * 30, [1, 2])


def meet(barrier, semaphore, counts, rounds):
    for number in range(rounds):
        with semaphore:
            assert sa.atomic.add(counts, 0) < 2
            os.sched_yield()
            sa.atomic.add(counts, 0, -1)
        sa.atomic.add(counts, 1, 1 << barrier.wait())
        barrier.wait()
        assert counts[1] == 15 * (number + 1)
        barrier.wait()
