import pickle
import sys
import types
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler

import ml_dtypes
import numpy as np
import pytest

import shmarray as sa
from tests.pickling.samples import CASES, Producer, describe
from tests.support import MIB, ROOT, entries, kill_daemon, program, python, wait_until_freed


def test_objects_of_the_real_libraries_are_shared_without_a_copy(peer):
    peer(f"sys.path.append({str(ROOT)!r}); from tests.pickling.samples import *")
    for name, (make, arrays) in CASES.items():
        original = make()
        twin = sa.share(original, name=name)
        assert describe(twin) == describe(original)
        assert (sa.is_shared(twin), sa.is_shared(original), sa.info(twin).name) == (True, False, name)
        assert all(map(sa.is_shared, arrays(twin))), name
        for way in (f"sa.attach({name!r})", f"pickle.loads({bytes(ForkingPickler.dumps(twin))})"):
            peer(f"obj = {way}; arrays = CASES[{name!r}][1](obj)")
            assert peer("describe(obj), all(map(sa.is_shared, arrays))") == (describe(original), True), name
        first_byte = arrays(twin)[0]
        address = sa.ref(first_byte)
        assert peer(f"np.shares_memory(pickle.loads({pickle.dumps(address)}).get(), arrays[0])"), name
        peer("del obj, arrays")
        del twin, first_byte
        assert not sa.exists(name)


def test_a_write_in_one_process_is_read_in_another(peer):
    twin = sa.share({"m": np.ma.array([1, 2], mask=[0, 1]), "b": np.zeros(1, ml_dtypes.bfloat16)}, name="x")
    peer("d = sa.attach('x'); d['m'][1] = 5; d['m'][0] = np.ma.masked; d['b'][0] = 1.5")
    assert (twin["m"].tolist(), twin["b"][0]) == ([None, 5], 1.5)


def test_memmaps_and_dlpack_producers_come_back_as_plain_arrays(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    for source in (np.load(tmp_path / "a.npy", mmap_mode="r"), Producer(np.arange(3))):
        for twin in (sa.share(source), sa.share([source])[0]):
            assert (type(twin), twin.tolist(), sa.is_shared(twin)) == (np.ndarray, [0, 1, 2], True)


def test_an_array_met_twice_stays_one_and_each_is_aligned():
    array = np.ones(3, "u1")
    cycle = [array, array, np.ones(5, "u1")]
    cycle.append(cycle)
    twin = sa.share(cycle, name="x")
    assert twin[0] is twin[1]
    assert twin[3] is twin
    assert [each.ctypes.data % 64 for each in twin[:3]] == [0, 0, 0]
    info = sa.info("x")
    assert (info.type, info.nbytes, info.shape, info.dtype, info.strides) == ("builtins.list", 8, None, None, None)
    twin.clear()


def test_modes_apply_to_every_array():
    twin = sa.share({"own": np.zeros(2), "referred": sa.zeros(2)}, name="x")
    assert not any(array.flags.writeable for array in sa.attach("x", mode="r").values())
    for array in sa.attach("x", mode="c").values():
        array += 1
    assert not any(array.any() for array in twin.values())


def test_arrays_in_the_store_are_referred_to_and_outlive_their_creator(peer):
    peer("big = sa.full(1 << 20, 3.0); sa.share({'big': big, 'tail': big[-2:], 'new': np.ones(1)}, name='x') and None")
    assert sa.stats().nbytes < 8 * MIB + 32768
    tail = sa.attach("x")["tail"]
    peer.kill()
    kill_daemon()
    assert sa.attach("x")["big"][-1] == 3
    assert sa.info(tail).name == "x"
    again = sa.share([tail], name="y")
    del tail
    assert sa.names() == ["y"]
    assert again[0].tolist() == [3, 3]
    del again
    wait_until_freed()


def test_a_name_lives_while_its_sharer_has_any_view_of_its_arrays():
    filled = sa.zeros(4)
    sa.share({"a": filled}, name="x")
    view = filled[1:]
    del filled
    assert sa.exists("x")
    del view
    assert not sa.exists("x")


def test_republishing_around_a_long_lived_array_does_not_pile_up():
    steady = sa.zeros(1)
    for step in range(30):
        sa.share({"steady": steady, "step": np.full(1, step)}, name="x", replace=True)
    assert (sa.stats().segments, sa.attach("x")["step"][0]) == (3, 29)


def test_copy_makes_an_independent_value():
    twin = sa.share([np.zeros(1)])
    assert np.shares_memory(sa.share(twin)[0], twin[0])
    assert not np.shares_memory(sa.share(twin, copy=True)[0], twin[0])


class Copier:
    def __init__(self, array):
        self.array = array

    def __setstate__(self, state):
        self.array = state["array"].copy()


def test_what_cannot_be_shared_is_counted_and_warned_of():
    with pytest.warns(sa.PrivateCopyWarning, match="SharedList") as caught:
        twin = sa.share([np.ones(1), [f"{i:040}" for i in range(50_000)]])
    assert caught[0].filename == __file__
    assert 2_000_000 < sa.info(twin).private_nbytes < 2_500_000
    with pytest.warns(sa.PrivateCopyWarning, match="copy when unpickled"):
        twin = sa.share([np.ones(1), Copier(np.ones(MIB))])
    assert 8 * MIB < sa.info(twin).private_nbytes < 8 * MIB + 1000
    assert not sa.is_shared(twin)
    assert sa.info(sa.share({"a": np.ones(MIB)})).private_nbytes < 100


def test_an_object_that_nothing_would_hold_needs_a_keep():
    for obj, reason in (({"a": 1}, "has no array"), (Copier(np.ones(1)), "copies its arrays")):
        with pytest.raises(ValueError, match=f"{reason}.*keep"):
            sa.share(obj, name="x")
    assert sa.get_or_create("x", lambda: {"a": 1}, keep=True) == sa.attach("x") == {"a": 1}
    assert not sa.is_shared(sa.attach("x"))
    sa.unlink("x")


def test_what_cannot_be_pickled_leaves_nothing():
    with pytest.raises(TypeError, match="generator"):
        sa.share([np.ones(1), (_ for _ in ())], name="x")
    with pytest.raises(ValueError, match="dims"):
        sa.share([np.ones(1)], dims="a")
    assert (entries("segments"), sa.is_shared(sys)) == ([], False)


def test_looking_never_unpickles(peer):
    peer("import __main__; __main__.Only = Only = type('Only', (), {'__module__': '__main__'})")
    peer("held = sa.share([Only(), np.ones(2)], name='x')")
    assert (sa.names(), sa.info("x").nbytes) == (["x"], 16)
    with pytest.raises(AttributeError, match="Only"):
        sa.attach("x")


def test_a_ref_to_a_whole_value_is_small_and_one_to_a_part_gives_that_part():
    twin = sa.share({"inner": {str(i): np.full(1, i) for i in range(500)}, "note": "x" * 5000})
    whole, part = sa.ref(twin), sa.ref(twin["inner"], keep=timedelta(seconds=0.01))
    assert len(pickle.dumps(whole)) < 400
    assert list(whole.get()) == ["inner", "note"]
    assert np.shares_memory(part.get()["499"], twin["inner"]["499"])
    twin["note"] = "changed"
    assert sa.ref(twin).get()["note"] == "changed"


def test_many_small_arrays_are_one_mapping_and_one_ticket():
    twin = sa.share([np.full(3, i) for i in range(5000)], name="x")
    message = ForkingPickler.dumps(twin)
    assert (len(entries("segments")), len(entries("holds"))) == (1, 1)
    assert [array[2] for array in pickle.loads(message)] == list(range(5000))
    assert len({id(array.base) for array in sa.attach("x", mode="c")}) == 1


@pytest.mark.parametrize("first", ["joblib", "shmarray"])
def test_joblib_passes_references_both_ways(first):
    assert program("with_joblib.py", first) == "by reference"


def test_joblib_copies_as_ever_if_its_internals_have_moved():
    printed = python(
        """
        import joblib
        from joblib.externals.loky.backend import reduction
        del reduction.get_loky_pickler
        a = sa.full(3, 2)
        print(joblib.Parallel(2)(joblib.delayed(f)(a) for f in (sum, sa.is_shared)) == [6, False])
    """,
        check=False,
    )
    assert printed == "True"


def test_a_missing_extra_is_named():
    printed = python("""
        sys.modules["torch"] = sys.modules["scipy"] = None
        assert sa.share([np.ones(1)])[0][0] == 1
        for name in ("torch", "sparse"):
            try:
                getattr(sa, name)
            except ImportError as error:
                print(error)
    """)
    assert ".[torch]" in printed
    assert ".[scipy]" in printed


def test_what_cannot_be_pickled_is_named():
    class Local:
        pass

    holder = types.SimpleNamespace(rows=np.zeros(1), steps=[len, lambda row: row])
    for obj, path in (({"set": holder}, r"dict\['set'\]\.steps\[1\]"), ([np.zeros(1), Local()], r"list\[1\]")):
        with pytest.raises((pickle.PicklingError, AttributeError), match=f"cannot share {path}: .*top level"):
            sa.share(obj)


def test_masking_an_element_is_shared_although_there_was_no_mask():
    shared = sa.share(np.ma.array([1, 2]), name="x")
    sa.attach("x")[0] = np.ma.masked
    assert shared.tolist() == [None, 2]


@pytest.mark.parametrize("size", [4, 100_000])
def test_views_overlap_in_the_store_at_every_size(size):
    whole, part = sa.share([(array := np.zeros(size)), array[:2]])
    part[:] = 1
    assert whole.sum() == 2


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_dtype_keeps_its_metadata(size):
    labels = np.dtype("i1", metadata={"enum": {"cat": 0, "dog": 1}})
    (q := sa.Queue()).put(np.zeros(size, "i1")), q.get(), q.put(np.zeros(size, labels))
    held = sa.zeros(size, [("label", labels)], name="records")
    found = q.get(), sa.attach("records")["label"], pickle.loads(ForkingPickler.dumps(held["label"]))
    assert [array.dtype.metadata for array in found] == [labels.metadata] * 3
    odd = np.zeros(size, np.dtype("i1", metadata={"vlen": str}))
    with pytest.raises(TypeError, match="metadata"):
        sa.share(odd)
    assert sa.share([odd[:4], held])[0].dtype.metadata == {"vlen": str}
