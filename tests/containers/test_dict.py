import asyncio
import collections
import copy
import enum
import multiprocessing
import os
import pickle
import random
import sys
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmarray as sa
from shmarray._core import core
from tests.containers import workers
from tests.support import MIB, START_METHODS, cli, frozen, held, kill_daemon, python, require_command, turns, wait_until

SIZES = pytest.mark.parametrize("size", [3, 100_000])


class Colour(str, enum.Enum):
    RED = "red"


def test_keys_of_each_kind_differ_and_come_back_plain():
    keys = ["1", b"1", 1, "", b"", -1, 1 << 63, -(1 << 63), -(1 << 200), "é\ud800", "x" * 65_535]
    d = sa.Dict(zip(keys, range(len(keys)), strict=True))
    assert dict(d) == dict(zip(keys, range(len(keys)), strict=True))
    alike = np.str_("1"), np.bytes_(b"1"), np.int8(1), True, np.uint64(1 << 63)
    assert [d[key] for key in alike] == [0, 1, 2, 2, 6]
    d[Colour.RED] = 5
    assert d["red"] == 5 and {type(key) for key in d} == {str, bytes, int}
    with pytest.raises(ValueError, match="at most 65535 bytes"):
        d["é" * 40_000] = 1


@pytest.mark.parametrize(
    "key", [1.0, None, (1,), bytearray(b"1"), np.float32(1), np.array(1), np.timedelta64(1, "s")], ids=repr
)
def test_any_other_key_is_refused(key):
    d = sa.Dict({1: 1})
    for call in (d.get, d.__contains__, d.__delitem__, d.setdefault, lambda key: d.get_or_create(key, int)):
        with pytest.raises(TypeError, match="a key of a Dict is a str, bytes or an int"):
            call(key)


VALUES = [
    None,
    True,
    0,
    -(1 << 63),
    1 << 64,
    -0.0,
    "é\ud800",
    "",
    b"",
    (1, [2]),
    np.float32(2),
    Colour.RED,
    bytearray(2),
]


@pytest.mark.parametrize("value", [*VALUES, "x" * MIB, b"x" * MIB, list(range(100_000))], ids=type)
def test_a_value_comes_back_as_it_was(value):
    assert repr(found := sa.Dict({0: value})[0]) == repr(value) and type(found) is type(value)


@SIZES
@pytest.mark.parametrize(
    "shape_it",
    [
        lambda a: a,
        lambda a: a[::-2],
        lambda a: a[:0],
        lambda a: a[1:2].reshape(()),
        lambda a: np.asfortranarray(np.stack([a, a])),
        lambda a: a.astype(">i2,U2"),
        lambda a: a.astype(np.clongdouble),
        lambda a: a.astype("M8[s]"),
        lambda a: np.ma.masked_less(a, 2),
    ],
)
def test_an_array_is_a_read_only_snapshot_that_outlives_its_key(size, shape_it):
    source, d = sa.share(np.arange(size)), sa.Dict()
    given, expected = shape_it(source), copy.deepcopy(shape_it(source))
    d["bare"], d["inside"] = given, {"array": given}
    source[:] = -1
    found = d["bare"], d["inside"]["array"]
    d.clear()
    d.update({number: np.zeros(size) for number in range(30)})
    for array in found:
        assert (type(array), array.dtype, array.tolist()) == (type(expected), expected.dtype, expected.tolist())
        assert array.flags.aligned and not array.flags.writeable and not sa.is_shared(array)


def test_a_large_array_is_not_copied_and_goes_with_its_last_view():
    d = sa.Dict({"x": np.ones(8 * MIB, "u1")})
    found = d["x"]
    assert np.shares_memory(found, d["x"])
    del d["x"]
    assert sa.stats().nbytes > 8 * MIB and found.sum() == 8 * MIB
    del found
    assert sa.stats().nbytes < MIB


@SIZES
def test_a_write_to_a_tensor_shows_only_in_that_result(size):
    torch = pytest.importorskip("torch")
    d = sa.Dict({"bare": torch.ones(size), "inside": [torch.nn.Parameter(torch.ones(size))]})
    found = [d["bare"], d["bare"], d["inside"][0].data, d["inside"][0].data]
    for factor, tensor in enumerate(found, 2):
        tensor.mul_(factor)
    assert [tensor.mean() for tensor in (*found, d["bare"], d["inside"][0])] == [2, 3, 4, 5, 1, 1]


def test_what_cannot_be_stored_leaves_the_old_value():
    d = sa.Dict({"key": 1}, max_bytes=MIB)
    with pytest.raises(TypeError, match=r"cannot store dict\['lock'\]"):
        d["key"] = {"lock": threading.Lock()}
    with pytest.raises(ValueError, match="max_bytes is 1048576"):
        d["key"] = np.zeros(MIB)
    assert d.get_or_create("large", lambda: np.zeros(MIB)).size == MIB and dict(d) == {"key": 1} and not d.evicted


def test_it_is_a_container(peer, tmp_path):
    d = sa.Dict({"a": np.arange(3), 1: np.ones(100_000)}, name="d", max_bytes=8 * MIB)
    stored, q = sa.share({"inner": d}, name="object"), sa.Queue(name="q")
    q.put(d)
    peer("sa.attach('d')[b'one'] = 1; sa.attach('object')['inner']['two'] = 2; sa.attach('q').get()['three'] = 3")
    assert (d[b"one"], stored["inner"]["two"], d["three"], d.max_bytes) == (1, 2, 3, 8 * MIB)
    sa.save(path := tmp_path / "d.shmarray", d)
    copies = sa.load(path, allow_pickle=True), pickle.loads(pickle.dumps(d)), copy.copy(d), sa.share(d, copy=True)
    d.clear()
    assert [(len(c), c["a"].tolist(), c[1].sum(), c.max_bytes) for c in copies] == [
        (5, [0, 1, 2], 100_000, 8 * MIB)
    ] * 4
    for mode in "rc":
        with pytest.raises(ValueError, match="attach it with mode 'r\\+'"):
            sa.attach("d", mode=mode)["x"] = 1


def test_info_and_ls_show_its_length_bytes_and_evictions():
    d = sa.Dict(name="cache", max_bytes=4800)
    d.update((number, number) for number in range(130))
    info = sa.info("cache")
    assert (
        (info.length, info.nbytes, info.evicted, info.keys)
        == (len(d), d.nbytes, d.evicted, None)
        == (100, 4800, 30, None)
    )
    assert "100 entries, 30 evicted" in cli("ls").stdout and sa.info(sa.share([d])).length is None


@pytest.mark.parametrize("seed", range(6))
def test_it_behaves_as_a_dict(seed):
    rng, d, model = random.Random(seed), sa.Dict(), {}
    for _ in range(8):
        keys, weights = rng.choice([5, 300, 3000]), [rng.random() for _ in range(7)]
        for operation in rng.choices("ssgdfpu", weights, k=2500):
            key = rng.choice([int, str, lambda n: b"%d" % n])(rng.randrange(keys))
            value = rng.choice([rng.random(), key, bytes(rng.choice([9] * 60 + [3000] * 20 + [200_000])), [key]])
            if operation == "s":
                d[key] = model[key] = value
            elif operation == "g":
                assert (d.get(key, "none"), key in d) == (model.get(key, "none"), key in model)
            elif operation == "d":
                assert d.pop(key, "none") == model.pop(key, "none")
            elif operation == "f":
                assert d.setdefault(key, value) == model.setdefault(key, value)
            elif operation == "p" and model:
                key, value = d.popitem()
                assert model.pop(key) == value
            elif operation == "u":
                d.update(pairs := {rng.randrange(keys): value for _ in range(3)}), model.update(pairs)
            assert len(d) == len(model)
        assert d == model and len(list(d)) == len(model)
    d.clear()
    assert (len(d), d.nbytes, d.evicted, list(d)) == (0, 0, 0, []) and sa.stats().nbytes < 8 * MIB


def test_cpythons_tests_of_the_mapping_protocol():
    tests = pytest.importorskip("test.mapping_tests")

    class Protocol(tests.BasicTestMappingProtocol):
        type2test = sa.Dict

        def _reference(self):
            return {"1": "2", "key1": "value1", "key2": (1, 2, 3)}

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Protocol).run(result)
    assert (result.errors, result.failures) == ([], []) and result.testsRun > 10


@pytest.mark.skipif(sys.hash_info.algorithm != "siphash13", reason="this Python has another hash")
def test_its_hash_is_siphash_with_a_secret_for_each_dict():
    texts = [bytes(range(length)) for length in range(1, 40)]
    theirs = python(f"print([hash(text) % (1 << 64) for text in {texts}])", wrapper=("env", "PYTHONHASHSEED=0"))
    assert str([core.keyed_hash(0, 0, text) for text in texts]) == theirs
    assert list(sa.Dict(dict.fromkeys(range(50)))) != list(sa.Dict(dict.fromkeys(range(50))))


def test_iteration_gives_each_steady_key_once_while_others_come_and_go():
    d, steady = sa.Dict(), [f"steady {number}" for number in range(2000)]
    d.update(dict.fromkeys(steady, 0))
    found = []
    for step, (key, _) in enumerate(d.items()):
        found.append(key)
        if step % 4000 == 0:
            d.update(dict.fromkeys(steady, step)), d.update(dict.fromkeys(range(30_000)))
        if step % 4000 == 3000:
            [d.pop(number) for number in range(30_000)]
    counts = collections.Counter(found)
    assert [counts[key] for key in steady] == [1] * 2000


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("max_bytes", [None, MIB])
def test_many_processes_and_threads_see_only_whole_values(method, max_bytes):
    d, context = sa.Dict(max_bytes=max_bytes), multiprocessing.get_context(method)
    processes = [context.Process(target=workers.churn, args=(d, seed)) for seed in range(3)]
    for process in processes:
        process.start()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(workers.churn, (d, d), (3, 4)))
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3 and len(d) == len(list(d))


def test_pop_and_setdefault_each_have_one_winner():
    d, results = sa.Dict(dict.fromkeys(range(5000), 1)), sa.Queue()
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=workers.compete, args=(d, results)) for _ in range(3)]
    for process in processes:
        process.start()
    popped, chosen = zip(*(results.get(timeout=60) for _ in processes), strict=True)
    for process in processes:
        process.join()
    assert sum(popped) == 5000 and chosen[0] == chosen[1] == chosen[2]


def test_lookups_and_small_writes_need_no_daemon_and_survive_its_death(peer):
    d = sa.Dict(name="d", keep=True)

    def work():
        for number in range(20_000):
            d[number % 50] = np.full(100, number)
            assert d[number % 50][0] == number

    work()
    with frozen(sa.stats().daemon_pid):
        work()
    d["large"] = np.ones(MIB)
    kill_daemon()
    assert peer("len(d := sa.attach('d')), int(d[49][0]), int(d['large'].sum())") == (51, 19_999, MIB)
    sa.unlink("d")


@pytest.mark.parametrize("sizes", [[8], [8, 100, 1500, 9000], [1500, 20_000, 100_000, 400_000]], ids=str)
def test_under_churn_its_memory_stays_near_max_bytes(sizes):
    rng, d, peak = random.Random(0), sa.Dict(max_bytes=(most := 8 * MIB)), 0
    for step in range(count := 8 * most * len(sizes) // (sum(sizes) + 50 * len(sizes))):
        key = int(rng.paretovariate(0.1)) % count
        if d.get(key) is None or step % 3 == 0:
            d[key] = bytes(rng.choice(sizes))
        if step % (count // 100) == 0:
            peak = max(peak, sa.stats().nbytes)
            assert d.nbytes <= most
    assert d.evicted and d.nbytes > 0.9 * most and peak < 1.25 * most


def test_its_index_shrinks_when_its_entries_grow():
    d, peak = sa.Dict(((number, 0) for number in range(180_000)), max_bytes=8 * MIB), 0
    for number in range(20_000):
        d[-number] = bytes(1000)
        peak = peak if number % 100 else max(peak, sa.stats().nbytes)
    assert peak < 1.25 * d.max_bytes


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


def test_a_value_that_cannot_be_read_is_not_popped():
    d = sa.Dict({"key": Unreadable()})
    for call in (lambda: d.pop("key"), d.popitem):
        with pytest.raises(ValueError, match="no number"):
            call()
    del d["key"]


def test_a_copy_of_a_subclass_is_its_own():
    class Counter(sa.Dict):
        pass

    (first := Counter({"n": 1})).label = "first"
    (second := copy.copy(first))["n"] = 2
    assert (first["n"], type(second), second.label) == (1, Counter, "first")


def test_an_entry_takes_few_bytes_and_gives_them_back(peer):
    d = sa.Dict(name="d")
    for count in (100_000, 140_000, 200_000):
        d.update((b"%08d" % number, number) for number in range(len(d), count))
        assert sa.stats().nbytes / count - 16 < 48
    d.update({number: np.zeros(2000) for number in range(2000)})
    peer("d = sa.attach('d'); list(d.values())")
    d.clear()
    assert sum(os.stat(path).st_blocks for path in workers.segment_files()) * 512 < 5 * MIB > sa.stats().nbytes
    assert len(held()) < 8


@pytest.mark.parametrize("has_scans", [False, True])
def test_it_hits_as_often_as_lru(has_scans):
    chances = np.arange(1, 20_001) ** -0.9
    trace = np.random.default_rng(0).choice(20_000, 100_000, p=chances / chances.sum())
    if has_scans:
        trace.reshape(10, -1)[:, :3000] = np.arange(30_000).reshape(10, -1) + 20_000
    d, exact, hits, exact_hits = sa.Dict(max_bytes=48 * 2000), collections.OrderedDict(), 0, 0
    for key in trace.tolist():
        hits, exact_hits = hits + (key in d), exact_hits + (key in exact)
        d.setdefault(key, 0)
        exact[key] = exact.pop(key, 0)
        if len(exact) > 2000:
            exact.popitem(False)
    assert len(d) == 2000 and hits > exact_hits - 1000


def test_a_full_store_refuses_a_write_and_loses_nothing(monkeypatch):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "8MiB")
    d = sa.Dict()
    with pytest.raises(sa.StoreFullError):
        while True:
            d[len(d)] = np.full(100, len(d))
    with pytest.raises(sa.StoreFullError):
        d[0] = np.ones(MIB)
    assert [d[key][0] for key in range(len(d))] == list(range(len(d))) and not d.evicted
    d.clear()
    d[0] = np.ones(MIB // 2)


def test_one_caller_runs_the_factory_and_other_keys_do_not_wait(new_peer):
    d, maker = sa.Dict(name="d"), new_peer()
    maker.begin("sa.attach('d').get_or_create('slow', signal.pause)")
    wait_until(turns)
    assert d.get_or_create("quick", lambda: d.get_or_create(b"slow", lambda: 1) + 1) == 2
    for timeout in (0, 0.01):
        with pytest.raises(sa.WaitTimeoutError, match="still making"):
            d.get_or_create("slow", int, timeout=timeout)
    calls = []

    def factory():
        if len(calls.append(1) or calls) == 1:
            raise OSError("the first fails")
        return np.arange(3)

    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(d.get_or_create, np.str_("slow"), factory) for _ in range(4)]
        wait_until(lambda: turns() == 5)
        maker.kill()
    found = [wait.result() for wait in waits if wait.exception() is None]
    assert len(calls) == 2 and [(array.tolist(), array.flags.writeable) for array in found] == [([0, 1, 2], False)] * 3
    with pytest.raises(RuntimeError, match="already holds"):
        d.get_or_create(1, lambda: d.get_or_create(np.int8(1), int))


def test_tasks_share_one_factory_and_a_cancelled_one_still_stores():
    d, calls, started, go = sa.Dict(), [], threading.Event(), threading.Event()

    async def coroutine():
        calls.append(await asyncio.sleep(0))
        return "made"

    async def main():
        assert await asyncio.gather(*(d.aget_or_create(0, coroutine) for _ in range(50))) == ["made"] * 50
        assert await d.aget_or_create(1, lambda: coroutine()) == "made"
        task = asyncio.create_task(d.aget_or_create(2, lambda: started.set() or go.wait()))
        await asyncio.to_thread(started.wait)
        task.cancel()
        await asyncio.wait([task])
        go.set()
        return await d.aget_or_create(2, coroutine)

    assert (asyncio.run(main()), len(calls)) == (True, 2)


def test_it_works_in_a_small_dev_shm_with_little_address_space():
    setup = "mount -t tmpfs -o size=64m shm /dev/shm && ulimit -v 4194304"
    require_command("unshare", "-Urm", "sh", "-c", setup)
    wrapper = ("env", "SHMARRAY_DIR=", "unshare", "-Urm", "sh", "-c", f'{setup} && exec "$@"', "sh")
    printed = python(
        """
        d = sa.Dict((n, np.full(200 if n % 5000 else 1 << 20, n)) for n in range(60_000))
        others = [kind() for kind in (sa.Dict, sa.Event, sa.Semaphore, lambda: sa.Barrier(1)) * 20]
        if not os.fork():
            with others[-2]:
                others[-3].set(), others[-1].wait()
            os._exit(any(d[n][-1] != n for n in range(60_000)))
        print(others[-3].wait(), os.wait()[1], d.nbytes >> 20 > 150)
        """,
        wrapper=wrapper,
    )
    assert printed == "True 0 True"
