import copy
import os
import pickle
import random
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import shmarray as sa
from tests.support import MIB, kill_daemon, stop_daemon

STEPS = st.lists(st.tuples(st.sampled_from(["append", "extend", "resize", "set"]), st.integers(0, 700)), max_size=8)


@settings(max_examples=40)
@given(st.sampled_from([(int, 0, "i4"), (lambda n: "é" * n, "", str)]), STEPS)
def test_it_follows_a_list(kind, steps):
    make, zero, dtype = kind
    vector, model = sa.Vector(dtype), []
    for step, number in steps:
        if step == "resize":
            vector.resize(number)
            model = (model + [zero] * number)[:number]
        elif step == "set" and model:
            vector[-1 - number % len(model)] = model[-1 - number % len(model)] = make(number)
        elif step == "extend":
            vector.extend(map(make, range(number)))
            model.extend(map(make, range(number)))
        else:
            vector.append(make(number))
            model.append(make(number))
        assert (len(vector), list(vector), list(vector[::-2])) == (len(model), model, model[::-2])


def test_a_view_stays_valid_and_shared_as_another_process_grows_it(peer):
    vector = sa.Vector("float32x3", name="v")
    vector.append([1, 2, 3])
    early = vector.array()
    peer("v = sa.attach('v'); v.extend(np.ones((3 << 20, 3))); v[0] = [4, 5, 6]")
    assert (early.tolist(), len(vector), vector.array()[1:].all()) == ([[4, 5, 6]], 1 + 3 * MIB, True)
    assert (vector.dtype, vector[-1].tolist()) == (np.dtype(("f4", (3,))), [1, 1, 1])
    assert 36 * MIB < sa.info("v").nbytes <= sa.stats().nbytes < 60 * MIB
    used = sa.stats().nbytes
    kill_daemon()
    vector.append(early[0])
    assert sa.attach("v")[-1].tolist() == [4, 5, 6]
    assert abs(sa.stats().nbytes - used) < MIB
    peer.kill()
    del vector
    assert sa.exists("v")


def test_capacity_only_reserves_and_the_stores_own_is_honoured(monkeypatch):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "20MiB")
    vector = sa.Vector("u1", capacity=12 * MIB)
    assert (len(vector), sa.stats().nbytes > 12 * MIB) == (0, True)
    vector.resize(15 * MIB)
    with pytest.raises(sa.StoreFullError):
        vector.resize(21 * MIB)
    with pytest.raises(sa.StoreFullError, match="capacity"):
        vector.resize(1 << 45)
    assert len(vector) == 15 * MIB


@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [
        ("i4", 1.5, TypeError),
        ("i4", "1", TypeError),
        ("i4", None, TypeError),
        ("i4", 2**31, OverflowError),
        ("i8", 2**70, OverflowError),
        ("u8", -1, OverflowError),
        ("f4", 1j, TypeError),
        ("f4", [1.0], ValueError),
        ("bool", 2, TypeError),
        ("U2", "abc", TypeError),
        ("int8x2", 1, ValueError),
        ("int8x2", [1, 2, 3], ValueError),
        (str, b"x", TypeError),
    ],
)
def test_a_wrong_value_raises_and_changes_nothing(dtype, value, error):
    vector = sa.Vector(dtype)
    vector.resize(1)
    before = repr(list(vector))
    for change in (vector.append, lambda v: vector.extend([v]), lambda v: vector.__setitem__(0, v)):
        with pytest.raises(error):
            change(value)
    assert repr(list(vector)) == before


def test_right_values_of_other_types_are_taken():
    cases = [("u8", [1, 2**64 - 1]), ("f4", [1, True]), ("bfloat16", [0.5]), ("i4,f4", [(1, 2.0)]), ("U2", ["a"])]
    for dtype, values in cases:
        vector = sa.Vector(dtype)
        vector.extend(values)
        vector.extend(vector)
        assert vector.array().tolist() == values * 2


def test_a_wrong_index_or_mode_raises():
    vector = sa.Vector(str, name="v")
    vector.append("a")
    for index in (1, -2):
        with pytest.raises(IndexError):
            vector[index]
        with pytest.raises(IndexError):
            vector[index] = "b"
    for call in (vector.array, lambda: vector.extend("abc"), lambda: vector[0.0], lambda: sa.Vector(object)):
        with pytest.raises(TypeError):
            call()
    for mode in "rc":
        assert sa.attach("v", mode=mode)[0] == "a"
        with pytest.raises(ValueError, match="mode 'r\\+'"):
            sa.attach("v", mode=mode).append("b")


def test_a_tensor_map_is_shared_by_name_and_by_reference_and_copied_by_value(peer):
    tensors = sa.share({"ids": sa.Vector("i8"), "tags": sa.Vector(str)}, name="map")
    peer(f"sa.attach('map')['ids'].append(1); pickle.loads({bytes(ForkingPickler.dumps(tensors))})['tags'].append('a')")
    copies = [pickle.loads(pickle.dumps(tensors)), copy.deepcopy(tensors), sa.share(tensors, copy=True)]
    sa.ref(tensors["ids"]).get().append(2)
    assert [list(vector) for vector in tensors.values()] == [[1, 2], ["a"]]
    assert [[list(vector) for vector in each.values()] for each in copies] == [[[1], ["a"]]] * 3


def test_concurrent_appends_are_all_kept_whole(new_peer):
    vector, peers = sa.Vector(("i8", (64,)), name="v"), [new_peer() for _ in range(3)]
    for index, peer in enumerate(peers):
        peer("from concurrent.futures import ThreadPoolExecutor; v = sa.attach('v')")
        peer.begin(
            f"len(list(ThreadPoolExecutor(2).map(v.append, np.arange({index}, 3000, 3).repeat(64).reshape(-1, 64))))"
        )
    assert [peer.result() for peer in peers] == [1000] * 3
    assert np.array_equal(np.sort(vector.array(), axis=0), np.arange(3000).repeat(64).reshape(-1, 64))


@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [
        ([("a", "i1"), ("b", "S2")], (1.7, b"he"), TypeError),
        ([("a", "i1"), ("b", "S2")], (1, b"hello"), TypeError),
        ([("a", "i1"), ("b", "S2")], (300, b"he"), OverflowError),
        ("datetime64[ns]", np.datetime64("2500-01-01"), OverflowError),
    ],
)
def test_fields_and_times_are_never_changed_silently(dtype, value, error):
    with pytest.raises(error):
        sa.Vector(dtype).append(value)


@pytest.mark.parametrize("dtype", [bytes, "bytes", "S", np.bytes_])
def test_byte_strings_have_any_length(dtype, peer):
    values = [b"", b"\0\xff\0", b"x" * 100_000]
    vector = sa.Vector(dtype, name="v")
    vector.extend(values[:2])
    vector.append(bytearray(values[2]))
    assert vector.dtype is bytes and list(vector) == list(copy.deepcopy(vector)) == peer("sa.attach('v')[:]") == values
    with pytest.raises(TypeError, match="of bytes cannot hold str"):
        vector.append("text")


@pytest.mark.parametrize("dtype", ["U", np.str_, np.dtype(str)])
def test_a_string_dtype_with_no_length_means_any_length(dtype):
    vector = sa.Vector(dtype)
    vector.append("more than one")
    assert vector.dtype is str and vector[0] == "more than one"


def test_appending_plain_numbers_checks_them_as_extend_does_and_keeps_few_descriptors():
    before, vectors = len(os.listdir("/proc/self/fd")), [sa.Vector("i1") for _ in range(30)]
    for vector in vectors:
        vector.append(-128), vector.append(127)
    assert (list(vectors[0]), len(os.listdir("/proc/self/fd")) - before < 10) == ([-128, 127], True)
    for value, error in ((128, OverflowError), (1.5, TypeError)):
        with pytest.raises(error):
            vectors[0].append(value)
    (floats := sa.Vector("f4", name="floats")).append(0.1), floats.append(float("inf"))
    assert list(floats) == [np.float32(0.1), np.inf]
    with pytest.raises(ValueError, match="read-only"):
        sa.attach("floats", mode="r").append(1.0)


def used():
    return sa.stats().nbytes


@pytest.mark.parametrize("kind", ["the same size", "bytes", "growing", "cut and appended"])
def test_strings_take_memory_in_proportion_to_what_is_live(kind):
    vector = sa.Vector(bytes if kind == "bytes" else str)
    letter = b"x" if kind == "bytes" else "x"
    vector.extend([letter, letter * 2])
    for turn in range(3000):
        text = letter * (4 * turn if kind == "growing" else 6000)
        if kind == "cut and appended":
            vector.resize(1), vector.append(text)
        else:
            vector[1] = text
    assert (list(vector), used() < MIB) == ([letter, text], True)


@pytest.mark.parametrize("seed", range(3))
def test_strings_that_move_stay_with_their_elements(seed):
    rng, vector, model = random.Random(seed), sa.Vector(bytes), []
    for turn in range(1500):
        data, choice = rng.randbytes(rng.choice([0, 1, 9, 300, 300, 5000, 5000, 70_000])), rng.random()
        if choice < 0.02:
            vector.resize(size := rng.randrange(len(model) + 9))
            model = (model + [b""] * size)[:size]
        elif choice < 0.3 or not model:
            vector.append(data), model.append(data)
        else:
            index = rng.randrange(len(model))
            vector[index] = model[index] = data
        assert turn % 20 or list(vector) == model
    assert used() < 5 * sum(map(len, model)) + 2 * MIB


def test_a_store_that_is_mostly_live_strings_has_room_to_move_them(monkeypatch):
    monkeypatch.setenv("SHMARRAY_CAPACITY", "24MiB")
    vector = sa.Vector(str)
    vector.extend(f"{number:10000}" for number in range(900))
    for number in range(5000):
        vector[number * 7 % 900] = f"{number * 7 % 900:10000}"
    assert list(map(int, vector)) == list(range(900))


def at_each_step(read, change):
    """The results of `read`, when all of `change` happens at its first step, or at its second, and so on."""
    results, moment = [], 0

    def profile(*_):
        nonlocal steps
        if (steps := steps + 1) == moment:
            change()

    while True:
        steps, moment = 0, moment + 1
        results.append(read(lambda: sys.setprofile(profile)))
        if steps < moment:
            return results


@pytest.mark.parametrize("dtype", [str, int, ("i8", (2,))])
def test_a_reader_that_is_stopped_anywhere_gets_its_own_element_or_none(dtype):
    vector = sa.Vector(dtype, name="v")
    is_text = dtype is str

    def read(arm):
        vector.resize(0)
        vector.extend(["a" * 2 * MIB, "mine", "other"] if is_text else np.ones(300_000, dtype))
        reader = sa.attach("v", mode="r")
        try:
            arm()
            found = reader[1 if is_text else 299_999]
        except IndexError:
            return "cut off"
        finally:
            sys.setprofile(None)
        return found if is_text else int(np.min(found))

    def change():
        vector.__setitem__(0, "b" * 99) if is_text else vector.resize(1)

    assert set(at_each_step(read, change)) == ({"mine"} if is_text else {1, "cut off"})


def test_readers_see_no_torn_string_while_another_process_moves_them(peer):
    vector = sa.Vector(str, name="v")
    vector.extend([*"abcdefgh"])
    peer("v = sa.attach('v')")
    peer.begin("for n in range(8000): v[n * 5 % 8] = 'abcdefgh'[n * 5 % 8] * (1 + n * 977 % 30_000)\nv.append('i')")
    while len(vector) == 8:
        assert all(text and text == letter * len(text) for letter, text in zip("abcdefgh", vector, strict=False))
    peer.result()


@pytest.mark.parametrize("dtype", ["f8", "float32x2", "i4,f4", str])
def test_truncating_frees_all_but_the_capacity(dtype):
    vector = sa.Vector(dtype, capacity=MIB // 4)
    for _ in range(2):
        vector.resize(3 * MIB)
        if dtype is str:
            vector.extend(["x" * MIB] * 20)
        assert (repr(vector[5]), len(vector[:2]), used() > 24 * MIB) == (repr(vector[0]), 2, True)
        vector.resize(9)
        assert 2 * MIB < used() < 3 * MIB


VIEWS = {
    "its array": "sa.attach('v').array()",
    "read-only": "sa.attach('v', mode='r')[-9:]",
    "a row": "sa.attach('v')[-1]",
    "a buffer": "np.from_dlpack(sa.attach('v').array())",
}


@pytest.mark.parametrize("in_memory", [True, False])
def test_truncating_spares_what_any_process_views_until_it_lets_go(new_peer, in_memory, monkeypatch, tmp_path):
    if not in_memory:
        monkeypatch.setenv("SHMARRAY_DIR", str(tmp_path))
    vector, peer = sa.Vector("float32x2", name="v"), new_peer()
    vector.append([1, 1])
    early = vector.array()
    for way in VIEWS.values():
        vector.extend(np.ones((MIB, 2), "f4"))
        peer(f"view = {way}; assert sa.is_shared(view)")
        vector.resize(1)
        assert peer("view.all().item()")
        peer.kill() if way == VIEWS["a buffer"] else peer("del view")
        vector.resize(1)
        assert (used() < MIB, early.all()) == (True, True)
    del vector, early
    stop_daemon()


@pytest.mark.parametrize("mode", ["r+", "r"])
@pytest.mark.parametrize("way", ["sent", "stored", "queued"])
def test_truncating_spares_a_view_that_was_sent_or_stored(way, mode):
    vector, q = sa.Vector(int, name="v"), sa.Queue()
    vector.extend(np.ones(MIB, int))
    view = sa.attach("v", mode=mode).array()
    ways = {"sent": (ForkingPickler.dumps, pickle.loads), "stored": (lambda a: sa.share([a]), lambda stored: stored[0])}
    send, receive = ways.get(way, (q.put, lambda _: q.get()))
    message = send(view)
    del view
    vector.resize(0)
    assert receive(message).sum() == MIB


def test_a_vector_that_was_itself_sent_and_stored_still_frees():
    vector = pickle.loads(ForkingPickler.dumps(sa.share({"v": sa.Vector(int)})))["v"]
    vector.resize(MIB)
    vector.resize(0)
    assert used() < MIB


@pytest.mark.parametrize(("dtype", "value"), [("f4", 1e39), ("float32x2", [1.0, 1e39])])
def test_append_warns_of_a_float_that_overflows_as_extend_does(dtype, value):
    with pytest.warns(RuntimeWarning, match="overflow"):
        sa.Vector(dtype).append(value)
