"""`Dict` beside other shared dicts, and the atomics and the three primitives beside multiprocessing's."""

import collections
import contextlib
import itertools
import multiprocessing
import pickle
import tempfile
import time

import diskcache
import lmdb
import numpy as np
import psutil
from UltraDict import UltraDict

import shmarray as sa
from benchmarks.harness import GIB, MIB, race, report, timed
from benchmarks.streams import CONTEXT, child, repeat

KEYS = 10_000


class Lmdb:
    """On tmpfs with no sync, and a transaction for each call, as a dict's user has."""

    def __init__(self, folder):
        self.environment = lmdb.open(folder, map_size=GIB, sync=False, metasync=False, writemap=True)

    def __setitem__(self, key, value):
        with self.environment.begin(write=True) as transaction:
            transaction.put(key.encode(), pickle.dumps(value, 5))

    def __getitem__(self, key):
        with self.environment.begin(buffers=True) as transaction:
            return pickle.loads(transaction.get(key.encode()))


def per_key(work, keys):
    return lambda: timed(lambda: work(keys))() / len(keys)


def setter(d, value):
    def work(keys):
        for key in keys:
            d[key] = value

    return work


def getter(d):
    def work(keys):
        for key in keys:
            d[key]

    return work


def beside_peers(title, value):
    keys = [f"key {number}" for number in np.random.default_rng(0).permutation(KEYS)]
    with contextlib.ExitStack() as stack:
        folders = [stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")) for _ in range(2)]
        ultra = UltraDict(buffer_size=64 * MIB, shared_lock=False)
        stack.callback(ultra.unlink)
        every = {
            "shmarray": sa.Dict(),
            "LMDB": Lmdb(folders[0]),
            "diskcache": diskcache.Cache(folders[1]),
            "UltraDict": ultra,
            "Manager": stack.enter_context(CONTEXT.Manager()).dict(),
        }
        some = {label: keys if label in ("shmarray", "LMDB") else keys[:1000] for label in every}
        report(f"set {title}", race({label: per_key(setter(d, value), some[label]) for label, d in every.items()}, 7))
        report(f"get {title}", race({label: per_key(getter(d), some[label]) for label, d in every.items()}, 7))


def large_value():
    d, array = sa.Dict({"x": np.ones(64 * MIB, np.uint8)}), sa.ones(64 * MIB, np.uint8, name="large", keep=True)
    del array
    found = race({"Dict": timed(lambda: d["x"], 200), "attach": timed(lambda: sa.attach("large"), 200)})
    sa.unlink("large")
    return found


def in_a_worker(results):
    sa.attach("small")["key"]
    before = psutil.Process().memory_full_info().uss
    kept = []
    seconds = timed(lambda: kept.append(sa.attach("vocabulary")))
    results["seconds"], results["bytes"] = seconds(), psutil.Process().memory_full_info().uss - before


def vocabulary(count=2_000_000):
    pairs = [(f"token{number}", number) for number in range(count)]
    report(
        "building from 2 million short keys",
        race({"Dict": timed(lambda: sa.Dict(pairs)), "dict": timed(lambda: dict(pairs))}, 3),
    )
    before, d = sa.stats().nbytes, sa.Dict(pairs, name="vocabulary")
    beyond = (sa.stats().nbytes - before - sum(len(key) + 8 for key, _ in pairs)) / count
    small, results = sa.Dict({"key": 1}, name="small"), sa.Dict()
    (worker := multiprocessing.get_context("spawn").Process(target=in_a_worker, args=(results,))).start()
    worker.join()
    print(f"  {beyond:.1f} bytes for each of {len(d):,} entries beyond its key and value")
    print(f"  a worker that has used a dict of {len(small)} attaches it in {results['seconds'] * 1e6:.0f} µs", end="")
    print(f" and {results['bytes'] / MIB:.2f} MiB")


def scaling():
    found, random = {}, np.random.default_rng(0)
    for count in (100_000, 1_000_000, 10_000_000):
        d, keys = sa.Dict(zip(range(count), itertools.repeat(1))), random.integers(count, size=20_000).tolist()
        found |= {f"get among {count:,}": per_key(getter(d), keys), f"set among {count:,}": per_key(setter(d, 2), keys)}
    return race(dict(sorted(found.items())), 5)


def beside_a_writer(readers=8):
    """In processor time, since there may be fewer cores than readers."""
    d, keys, seconds = sa.Dict(dict.fromkeys(range(KEYS), 1)), list(range(KEYS)) * 5, sa.Queue()
    stop = sa.Event()

    def read():
        start = time.process_time()
        getter(d)(keys)
        seconds.put((time.process_time() - start) / len(keys))

    def write():
        while not stop.is_set():
            setter(d, 2)(keys[:KEYS])
        seconds.put(None)

    def measure(writes):
        stop.clear()
        for start in [start_writer] * writes + starts:
            start()
        found = sum(seconds.get() for _ in starts) / readers
        stop.set()
        repeat(writes, seconds.get)()
        return found

    with contextlib.ExitStack() as stack:
        start_writer, *starts = (stack.enter_context(child(work)) for work in [write] + [read] * readers)
        return race({"alone": lambda: measure(0), "beside a writer": lambda: measure(1)}, 5)


def hit_rates(size=10_000, keys=100_000, length=1_000_000):
    print("\nhit rate, with room for a tenth of the keys")
    chances = np.arange(1, keys + 1) ** -0.9
    zipf = np.random.default_rng(0).choice(keys, length, p=chances / chances.sum())
    scans = zipf.copy()
    scans.reshape(10, -1)[:, : 2 * size] = keys + np.arange(20 * size).reshape(10, -1)
    for label, trace in {"Zipf 0.9": zipf, "with scans": scans}.items():
        d, exact, hits, exact_hits = sa.Dict(max_bytes=48 * size), collections.OrderedDict(), 0, 0
        for key in trace.tolist():
            hits, exact_hits = hits + (key in d), exact_hits + (key in exact)
            d.setdefault(key, 0)
            exact[key] = exact.pop(key, 0)
            if len(exact) > size:
                exact.popitem(False)
        print(f"  {label:12} Dict {hits / length:.1%}, exact LRU {exact_hits / length:.1%}")


def counters(count=20_000):
    array, value, add = sa.zeros(1, np.int64), CONTEXT.Value("q"), sa.atomic.add

    def ours():
        for _ in range(count):
            add(array, 0)

    def theirs():
        for _ in range(count):
            with value.get_lock():
                value.value += 1

    return race({"atomic.add": lambda: timed(ours)() / count, "multiprocessing.Value": lambda: timed(theirs)() / count})


def primitives(count=500):
    def semaphore(kind):
        def use():
            with made:
                pass

        made = kind.Semaphore(2)
        return timed(use, 20_000)

    def events(kind):
        there, back = kind.Event(), kind.Event()
        start = stack.enter_context(child(repeat(count, lambda: (there.wait(), there.clear(), back.set()))))
        return lambda: start() or timed(lambda: (there.set(), back.wait(), back.clear()), count)()

    def barrier(kind):
        made = kind.Barrier(2)
        start = stack.enter_context(child(repeat(count, made.wait)))
        return lambda: start() or timed(made.wait, count)()

    def flag(kind):
        made = kind.Event()
        return timed(lambda: (made.set(), made.is_set(), made.wait(), made.clear()), 5000)

    rows = {
        "a free Semaphore in `with`": semaphore,
        "set, is_set, wait and clear of an Event": flag,
        "a round trip through two Events": events,
        "a Barrier of two processes": barrier,
    }
    for title, make in rows.items():
        with contextlib.ExitStack() as stack:
            report(title, race({"shmarray": make(sa), "multiprocessing": make(CONTEXT)}, 7))


def run():
    beside_peers("an integer", 12345)
    beside_peers("a row of 384 float32", np.ones(384, np.float32))
    report("get of 64 MiB", large_value())
    vocabulary()
    report("random integer keys", scaling())
    report("a get in each of 8 readers", beside_a_writer())
    hit_rates()
    report("adding to a counter", counters())
    primitives()
