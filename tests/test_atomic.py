import multiprocessing

import numpy as np
import pytest

import shmarray as sa
from shmarray import atomic
from tests.containers import workers

DTYPES = ["i4", "u4", "i8", "u8", "f4", "f8", np.longlong]


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_call_changes_one_element_and_returns_what_was_there(dtype):
    whole = sa.zeros((3, 4), dtype)
    a, at = whole[::-1, 1::2], (np.int8(0), -1)
    assert [atomic.store(a, at, 5), atomic.add(a, at), atomic.add(a, at, -2), atomic.exchange(a, at, 9)] == [
        None,
        5,
        6,
        4,
    ]
    assert [atomic.compare_exchange(a, at, 1, 2), atomic.compare_exchange(a, at, 9, 3), atomic.load(a, at)] == [9, 9, 3]
    assert (whole[2, 3], whole.sum(), atomic.load(whole[2, 3, ...], ())) == (3, 3, 3)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
def test_integers_wrap_but_a_value_must_fit(dtype):
    a, bounds = np.zeros(1, dtype), np.iinfo(dtype)
    atomic.store(a, 0, bounds.max)
    assert (atomic.add(a, 0), atomic.add(a, 0, -1), atomic.exchange(a, 0, bounds.min)) == (
        bounds.max,
        bounds.min,
        bounds.max,
    )
    for value, error in [(bounds.max + 1, OverflowError), (bounds.min - 1, OverflowError), (0.5, TypeError)]:
        with pytest.raises(error):
            atomic.store(a, 0, value)
    assert a[0] == bounds.min


def test_floats_are_compared_as_numbers():
    a = np.array([0.1, -0.0, np.nan, 0.1], "f4")
    for index, expected in enumerate([np.float32(0.1), 0.0, np.nan, 0.1]):
        atomic.compare_exchange(a, index, expected, 7)
    assert a[:2].tolist() == [7, 7] and np.isnan(a[2]) and a[3] < 1


@pytest.mark.parametrize(
    ("array", "index", "error", "cause"),
    [
        *(
            (np.zeros(1, dtype), 0, TypeError, "32 or 64 bits")
            for dtype in ("i2", "?", ">i8", "c8", "M8[s]", "O", "i4,i4")
        ),
        (np.zeros(9, "u1")[1:].view("i8"), 0, ValueError, "aligned"),
        (np.broadcast_to(np.zeros(1), 1), 0, ValueError, "read-only"),
        (np.ma.zeros(1), 0, TypeError, "plain"),
        ([0], 0, TypeError, "plain"),
        (np.zeros(2), 2, IndexError, "out of range"),
        (np.zeros(2), -3, IndexError, "out of range"),
        (np.zeros(2), 1 << 70, IndexError, "index"),
        (np.zeros(2), 0.0, TypeError, "integer"),
    ],
)
def test_what_cannot_be_atomic_is_refused(array, index, error, cause):
    for call in (lambda: atomic.add(array, index), lambda: atomic.add_at(array, [0, index], 1)):
        with pytest.raises(error, match=cause):
            call()
    assert not np.asarray(array).tobytes().strip(b"\0") or np.asarray(array).dtype == object


def test_an_index_names_one_element():
    for index in (0, (0, 0, 0)):
        with pytest.raises(IndexError, match="has 2 indices"):
            atomic.load(np.zeros((2, 2)), index)


def test_a_tuple_is_not_taken_for_rows():
    for call in (lambda *arguments: atomic.add_at(*arguments, 1), sa.take):
        with pytest.raises(TypeError, match="first axis only"):
            call(np.zeros((2, 2)), (np.arange(2), np.arange(2)))


def test_tensors_and_read_only_arrays():
    torch = pytest.importorskip("torch")
    tensor = sa.share(torch.zeros(2, 2), name="x")
    atomic.add(tensor.T, (0, 1), 2), atomic.add_at(tensor, torch.tensor([0, 0]), torch.ones(2))
    read_only = sa.attach("x", mode="r")
    assert tensor.tolist() == [[2, 2], [2, 0]] and atomic.load(read_only, (1, 0)) == 2
    with pytest.raises(ValueError, match="read-only"):
        atomic.add(read_only, (0, 0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5,), (5, 3), (5, 2, 3), (5, 0)])
def test_add_at_is_numpys(dtype, shape):
    random = np.random.default_rng(0)
    for indices in ([], 2, [-1, 4, 4], random.integers(-5, 5, (3, 2), "i1")):
        ours, theirs = np.zeros(shape[::-1], dtype).T, np.zeros(shape, dtype)
        for values in (3, random.integers(0, 9, np.shape(indices) + shape[1:]).astype(dtype)):
            atomic.add_at(ours, indices, values), np.add.at(theirs, np.asarray(indices, int), np.asarray(values, dtype))
        assert np.array_equal(ours, theirs)


def test_no_process_loses_an_addition():
    integers, floats = sa.zeros(2, "i4"), sa.zeros((2, 2), "f4")
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=workers.count_up, args=(integers, floats)) for _ in range(3)]
    for process in processes:
        process.start()
    workers.count_up(integers, floats)
    for process in processes:
        process.join()
    assert (integers.tolist(), floats.tolist()) == ([80_000] * 2, [[0, 40_000], [72_000, 144_000]])
