import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from hypothesis import given, strategies as st

import shmarray as sa
from tests.support import peak_growth, python

TEXT = st.text(st.characters(), max_size=8) | st.sampled_from(["\udc80", "\0", "🙂"])
ITEMS = st.lists(TEXT | st.binary(max_size=4) | st.none() | st.tuples(TEXT, st.integers()), max_size=8)


@given(ITEMS, st.slices(10), st.slices(4))
def test_it_reads_as_the_list_does(items, outer, inner):
    shared = sa.SharedList(iter(items))
    assert (list(shared), len(shared), list(reversed(shared))) == (items, len(items), items[::-1])
    assert [shared[np.int64(i)] for i in range(-len(items), len(items))] == items * 2
    assert list(shared[outer][inner]) == items[outer][inner]
    assert shared == items
    for index in (len(items), -len(items) - 1, 2**70):
        with pytest.raises(IndexError):
            shared[index]


def test_it_is_immutable_and_checks_its_index():
    shared = sa.SharedList(["a", np.ones(2)])
    for index in ("a", 1.0, (0, 0), None, ...):
        with pytest.raises(TypeError):
            shared[index]
    with pytest.raises(TypeError):
        shared[0] = "b"
    with pytest.raises(ValueError, match="read-only"):
        shared[1][0] = 2


def test_ragged_arrays_come_back_as_views_that_hold_the_list(peer):
    items = [np.arange(n, dtype="i2").reshape(-1, 1) for n in range(4)] + [{"tokens": np.arange(9)[::2], "label": 1}]
    shared = sa.SharedList(items, name="x")
    assert repr(list(shared)) == repr(items)
    assert np.shares_memory(shared[3], shared[3])
    assert shared[-1]["tokens"].ctypes.data % 64 == 0
    peer("row = sa.attach('x')[3]")
    del shared
    assert (sa.exists("x"), peer("row.tolist(), sa.is_shared(row)")) == (True, ([[0], [1], [2]], True))


def test_it_travels_by_name_by_reference_inside_an_object_and_by_value(peer):
    items = [f"{i:0100}" for i in range(200_000)]
    shared = sa.SharedList(items, name="x")
    assert sa.info("x").type == "shmarray.SharedList"
    assert sa.info("x").nbytes > 20_000_000
    before = sa.stats().nbytes
    outer = sa.share({"paths": shared}, name="outer")
    message = bytes(ForkingPickler.dumps(shared[::-1]))
    assert (len(message) < 2000, sa.stats().nbytes - before < 10_000, sa.is_shared(outer)) == (True, True, True)
    peer(f"a, b, c = sa.attach('x', mode='r'), sa.attach('outer')['paths'], pickle.loads({message})")
    assert peer("a[5], b[100_000], c[0]") == (items[5], items[100_000], items[-1])
    by_value = pickle.loads(pickle.dumps(shared))
    assert (by_value == items, sa.is_shared(by_value)) == (True, False)


def test_a_taken_name_or_a_failing_iterable_loses_and_leaves_nothing():
    held, items = sa.SharedList([], name="x"), iter("ab")
    with pytest.raises(sa.ExistsError):
        sa.SharedList(items, name="x")
    assert list(items) == ["a", "b"]
    with pytest.raises(ZeroDivisionError):
        sa.SharedList((bytes(1 << 20) * (1 // (20 - i) + 1) for i in range(30)), name="y")
    assert (sa.names(), sa.stats().segments, len(held)) == (["x"], 1, 0)


def test_building_does_not_hold_it_twice():
    resident, heap = peak_growth("sa.SharedList([])", "shared = sa.SharedList(f'{i:02000}' for i in range(100_000))")
    assert resident < 1.35 * 2e8
    assert heap < 0.35 * 2e8


def test_reading_dirties_no_page():
    dirtied = python("""
        import psutil, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        shared = sa.SharedList(f"{i:02000}" for i in range(100_000))
        if not os.fork():
            private = lambda: sum(m.anonymous for m in psutil.Process().memory_maps())
            before = private()
            assert sum(map(len, shared)) == 2e8
            print(private() - before, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert int(dirtied) < 2 << 20


def test_a_write_to_a_tensor_does_not_reach_the_next_read():
    torch = pytest.importorskip("torch")
    items = sa.SharedList([torch.ones(3), {"x": torch.ones(3)}])
    held = items[0], items[1]
    assert [(items[0].mul_(2)[0], items[1]["x"].mul_(2)[0]) for _ in held] == [(2, 2), (2, 2)]


def test_the_pickle_of_a_slice_has_only_its_items():
    pickled = pickle.dumps(sa.SharedList(map(str, range(100_000)))[5:7])
    assert (len(pickled) < 1000, pickle.loads(pickled)) == (True, ["5", "6"])
