import ctypes.util
import dataclasses
import os
import pickle
from datetime import datetime, timezone

import ml_dtypes
import numpy as np
import pytest

import shmarray as sa
from tests.support import MIB, entries

NESTED = np.dtype([("id", ">u2"), ("at", [("x", "f4"), ("y", "f8", (2, 3))]), ("día", "M8[D]")], align=True)
DTYPES = [
    *"?bBhHiIlLefdgFDG",
    *(">i4", ">f8", ">c16", "S5", "U3", ">U2", "V7", "M8[ns]", "m8[25s]", "M8"),
    NESTED,
    np.dtype({"names": ["a", "b"], "formats": ["u1", "i4"], "offsets": [9, 0], "titles": ["A", None], "itemsize": 16}),
    np.dtype((np.record, [("a", "i4")])),
    np.dtype([("weight", ml_dtypes.bfloat16)]),
    np.dtype([]),
    np.dtype(ml_dtypes.bfloat16).newbyteorder(">"),
    *(getattr(ml_dtypes, name) for name in dir(ml_dtypes) if name.startswith(("bfloat", "float8"))),
]


def test_every_dtype_reaches_another_process_unchanged(peer):
    for index, dtype in enumerate(map(np.dtype, DTYPES)):
        source = np.ndarray((2, 3), dtype, np.random.default_rng(index).bytes(6 * dtype.itemsize + 1))
        twin = sa.share(source, name=str(index))
        assert type(twin) is np.ndarray
        assert (twin.dtype, twin.dtype.type, sa.info(twin).dtype) == (dtype, dtype.type, dtype)
        peer(f"a = sa.attach('{index}')")
        # Not by pickle: unpickling a big-endian bfloat16 makes every bfloat16 of this process big-endian.
        assert peer("repr(a.dtype), a.dtype.str, a.dtype.isalignedstruct") == (
            repr(dtype),
            dtype.str,
            dtype.isalignedstruct,
        )
        assert peer("a.tobytes()") == source.tobytes()


@pytest.mark.parametrize(
    ("spelling", "dtype", "shape"),
    [
        ("int", np.int_, (2,)),
        ("float", np.float64, (2,)),
        ("complex64", np.complex64, (2,)),
        ("bfloat16", ml_dtypes.bfloat16, (2,)),
        ("float8_e4m3fn", ml_dtypes.float8_e4m3fn, (2,)),
        ("float32x4", np.float32, (2, 4)),
        ("bfloat16x2", ml_dtypes.bfloat16, (2, 2)),
        ("complex64x2", np.complex64, (2, 2)),
        ("int8x1", np.int8, (2,)),
        (("i2", (3, 5)), np.int16, (2, 3, 5)),
        (str, "U1", (2,)),
    ],
)
def test_dtype_spellings(spelling, dtype, shape):
    array = sa.empty(2, spelling)
    assert (array.dtype, array.shape) == (np.dtype(dtype), shape)


def test_torch_dtypes_and_devices_are_understood():
    torch = pytest.importorskip("torch")
    assert sa.empty(1, torch.bfloat16, device=torch.device("cpu")).dtype == ml_dtypes.bfloat16
    assert sa.empty(1, torch.bool).dtype == bool
    assert sa.empty_like(torch.ones(2, 3, dtype=torch.float8_e5m2)).shape == (2, 3)
    with pytest.raises(TypeError, match="qint8"):
        sa.empty(1, torch.qint8)


@pytest.mark.parametrize("shape", [(), 0, (0, 5), (3, 0, 2), 7, (2, 3, 4), [np.int8(2), 2], (1,) * 32, 3 * MIB + 1])
@pytest.mark.parametrize("order", "CF")
def test_constructors_agree_with_numpy(shape, order):
    for ours, theirs in [
        (sa.zeros(shape, "i2", order=order), np.zeros(shape, "i2", order)),
        (sa.full(shape, 2.5, order=order), np.full(shape, 2.5, order=order)),
        (sa.full(shape, 2.5, "u1", order=order), np.full(shape, 2.5, "u1", order)),
    ]:
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.flags[order]
        assert ours.flags.writeable
        assert sa.is_shared(ours)


def test_full_broadcasts_and_takes_records():
    assert sa.full((2, 3), [1, 2, 3]).tolist() == [[1, 2, 3]] * 2
    assert sa.full(2, [[1, 2]]).tolist() == [1, 2]
    assert sa.full(2, (1, 2.5), "i4,f8").tolist() == [(1, 2.5)] * 2
    assert sa.full(1, [1, 2], "int8x2").tolist() == [[1, 2]]
    assert sa.full(2, "zeros").tolist() == ["zeros"] * 2


def test_empty_like_inherits_shape_dtype_and_order():
    like = sa.empty_like(np.ones((2, 3), "f4", order="F"))
    assert (like.shape, like.dtype, like.strides) == ((2, 3), "f4", (4, 8))
    assert sa.empty_like([[1, 2]], "u1").dtype == "u1"


CUBE = np.arange(120).reshape(4, 5, 6)


@pytest.mark.parametrize(
    "source",
    [CUBE, CUBE.T, CUBE[::-1, 1::2], CUBE.transpose(1, 0, 2), CUBE[:0], CUBE[1, 2, 3], np.broadcast_to(7, (3, 4))],
)
def test_share_copies_any_layout(source):
    twin = sa.share(source, name="x")
    np.testing.assert_array_equal(sa.attach("x"), source, strict=True)
    assert twin.flags.fnc == source.flags.fnc
    assert twin.flags.writeable
    assert not np.shares_memory(twin, source)


def test_info_describes_the_value():
    before = datetime.now(timezone.utc)
    array = sa.share(np.ones((2, 3), "f4", order="F"), name="x", dims=["row", "列"], version="v1")
    info = sa.info("x")
    assert info == sa.info(array[1:])
    assert before <= info.created <= datetime.now(timezone.utc)
    assert dataclasses.asdict(info) == {
        "id": entries("segments")[0],
        "file": None,
        "name": "x",
        "type": "numpy.ndarray",
        "shape": (2, 3),
        "dtype": "f4",
        "strides": (4, 8),
        "dims": ("row", "列"),
        "device": "cpu",
        "nbytes": 24,
        "private_nbytes": 0,
        "keep": False,
        "version": "v1",
        "created": info.created,
        "creator": os.getpid(),
        "holders": (os.getpid(),),
        "keys": None,
        "former_name": None,
        "length": None,
        "evicted": None,
    }
    assert pickle.loads(pickle.dumps(info)) == info
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.name = "y"


def test_empty_shared_creates_once_and_checks_on_attach():
    array = sa.empty_shared("x", (2, 3), "float32x4")
    assert np.shares_memory(array, sa.empty_shared("x", (2, 3, 4), "f4", "cpu", False))
    with pytest.raises(sa.ExistsError, match="'x'"):
        sa.empty_shared("x", 1, "u1")
    with pytest.raises(sa.MismatchError, match=r"float32 \(2, 3, 4\) on cpu, not float32 \(24,\)"):
        sa.empty_shared("x", 24, "f4", create=False)
    with pytest.raises(sa.MismatchError, match="not int32"):
        sa.empty_shared("x", (2, 3, 4), "i4", create=False)
    with pytest.raises(sa.WaitTimeoutError):
        sa.empty_shared("y", 1, "u1", create=False, timeout=0.01)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sa.empty(1, object), TypeError, "pointers"),
        (lambda: sa.empty(1, [("a", "i4"), ("b", "O")]), TypeError, "pointers"),
        (lambda: sa.share(np.array([None])), TypeError, "pointers"),
        (lambda: sa.full(1, None), TypeError, "pointers"),
        (lambda: sa.empty(1, "float33"), TypeError, "float33"),
        (lambda: sa.empty(1, "finfo"), TypeError, "finfo"),
        (lambda: sa.empty(-1), ValueError, "negative"),
        (lambda: sa.empty(1.5), TypeError, "integer"),
        (lambda: sa.empty("ab"), TypeError, "integer"),
        (lambda: sa.empty((1,) * 33), ValueError, "limit is 32"),
        (lambda: sa.empty((2**40, 2**40, 0)), ValueError, "too large"),
        (lambda: sa.empty(2**50, "u1"), sa.StoreFullError, "PiB"),
        (lambda: sa.empty(1, order="K"), ValueError, "order"),
        (lambda: sa.empty(1, device="tpu"), ValueError, "tpu"),
        (lambda: sa.empty(1, device=0), TypeError, "device"),
        (lambda: sa.empty((1, 1), dims=["a"]), ValueError, "1 names"),
        (lambda: sa.empty(1, dims=[1]), TypeError, "strings"),
        (lambda: sa.empty(1, keep=True), ValueError, "needs a name"),
        (lambda: sa.empty(1, name="x", keep=30), TypeError, "timedelta"),
        (lambda: sa.full(3, [1, 2]), ValueError, "cannot fill"),
        (lambda: sa.share(np.ones(1), version=1), TypeError, "version"),
        (lambda: sa.attach("x", mode="w"), ValueError, "mode"),
        (lambda: sa.attach("x", timeout=-1), ValueError, "timeout"),
        (lambda: sa.attach("x", timeout=float("nan")), ValueError, "timeout"),
        (lambda: sa.attach("x", timeout="1"), TypeError, "timeout"),
        (lambda: sa.info(np.ones(1)), ValueError, "in the store"),
    ],
)
def test_bad_arguments_name_their_cause_and_make_nothing(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert entries("segments") == []


def test_without_a_driver_a_gpu_is_refused_with_the_fix():
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a driver")
    assert sa.cuda.is_available() is False
    for attempt in (lambda: sa.zeros(1, device="cuda"), lambda: sa.pin(np.ones(1))):
        with pytest.raises(sa.CudaError, match="no NVIDIA driver|need cuda-bindings"):
            attempt()
    with pytest.warns(UserWarning, match="pin_memory is ignored"):
        assert len(list(sa.data.DataLoader([1, 2], pin_memory=True))) == 2


@pytest.mark.parametrize("dtype", [float, "?", ">i2", "U3", "m8[s]", "i1,f8"])
def test_ones_and_zeros_like_are_numpys(dtype):
    model = np.ones((2, 3), dtype, order="F")
    for ours, theirs in ((sa.ones((2, 3), dtype, order="F"), model), (sa.zeros_like(model), np.zeros_like(model))):
        assert (ours.dtype, ours.strides, ours.tolist()) == (theirs.dtype, theirs.strides, theirs.tolist())
