"""Each member of the array classes of DGL, GraphLearn, Arrow and Paddle, with a true expression that does its job."""

import contextlib

SET_UP = """
import io

import numpy as np
import scipy.sparse
import shmarray as sa

a = sa.share(np.arange(6, dtype="f4").reshape(2, 3), name="a", dims=("row", "column"))
b = sa.zeros((2, 3), "f4")
v = sa.Vector("int32")
v.extend([1, 2, 3])
s = sa.Vector(str)
m = sa.sparse.Matrix(scipy.sparse.eye_array(2, format="csr"))
"""

ON_THE_HOST = [
    # DGL: NDArray
    ("Empty", 'sa.empty((2, 3), "float32x4").shape == (2, 3, 4)'),
    ("EmptyShared", 'sa.empty_shared("a", (2, 3), "f4", "cpu", False)[1, 2] == 5'),
    ("GetSharedMem, Container::mem", 'sa.info(a).name == "a"'),
    ("Constructors, operator=, swap", '(c := a, a := None) and sa.info(c).name == "a" and sa.exists("a")'),
    ("defined, the null array", "[x is None for x in sa.share([None, sa.empty(0), a])] == [True, False, False]"),
    ("same_as", 'np.shares_memory(a, sa.attach("a"))'),
    (
        "reset, the destructor, IncRef, DecRef, deleter, manager_ctx, Internal",
        '(a := None) is None and not sa.exists("a")',
    ),
    ("use_count", "sa.use_count(a) == 1"),
    ("operator->, dl_tensor", '(a.shape, a.strides, a.dtype) == ((2, 3), (12, 4), "f4")'),
    ("Ptr", "a[1:].ctypes.data == a.ctypes.data + 12"),
    ("IsContiguous", "a.flags.c_contiguous"),
    ("GetSize, NumElements", "(a.nbytes, a.size) == (24, 6)"),
    ("CopyFrom, CopyTo(array), CopyFromTo", "sa.copy_into(b, a) is None and b[1, 2] == 5"),
    ("CopyTo(context), Clone", 'not np.shares_memory(c := sa.share(a, device="cpu", copy=True), a) and c[1, 2] == 5'),
    ("CreateView", 'sa.view(a, 2, "f4", offset=8).tolist() == [2, 3]'),
    ("FromVector, ToVector", "sa.is_shared(c := sa.share(np.array([1, 2]))) and c.tolist() == [1, 2]"),
    ("CreateFromRaw", 'not sa.is_shared(c := np.frombuffer(b"hi", "u1")) and sa.share(c).tobytes() == b"hi"'),
    ("DLPackConvert", "sa.is_shared(np.from_dlpack(a))"),
    (
        "Save, Load, SaveDGLArray, kDGLNDArrayMagic",
        'sa.save(f := io.BytesIO(), a, format="dgl") is None and sa.load(io.BytesIO(f.getvalue()))[1, 2] == 5',
    ),
    (
        "DGLDataTypeTraits, TypeCode2Str, String2DGLDataType, DGLDataType2String, <<, == and != on types",
        'str(sa.empty(0, "bfloat16").dtype) == "bfloat16"',
    ),
    ("DeviceTypeCode2Str, <<, == and != on contexts", 'sa.info(a).device == "cpu"'),
    ("+, -, *, unary -", "(-a + a * 2 - 1)[0].tolist() == [-1, 0, 1]"),
    ("/, %", "((-a - np.fmod(-a, 2)) // 2)[1].tolist() == [-1, -2, -2] and np.fmod(-a, 2)[1, 0] == -1"),
    (">, <, >=, <=, ==, !=", "(a > 1).astype(a.dtype)[0].tolist() == [0, 0, 1]"),
    ("operator<<", 'str(a[0]) == "[0. 1. 2.]"'),
    # DGL: sparse utilities
    ("FindAnyExistingFormat", '(m + sa.sparse.Matrix(scipy.sparse.eye_array(2, format="coo"))).formats == ("coo",)'),
    (
        "ElementwiseOpSanityCheck",
        '((m * m).dtype, (m - m).shape, (m - m).as_format("csr").nnz) == ("float64", (2, 2), 0)',
    ),
    ("DGLArrayToTorchTensor", "sa.torch.as_tensor(a).data_ptr() == a.ctypes.data"),
    ("TorchTensorToDGLArray", "np.shares_memory(sa.torch.as_array(sa.torch.as_tensor(a)), a)"),
    (
        "OptionalTorchTensorToDGLArray, DGLArrayToOptionalTorchTensor",
        "(c := sa.share([a, None]))[1] is None and np.shares_memory(c[0], a)",
    ),
    # GraphLearn: Tensor
    ("Constructors", 'len(sa.Vector("float64", capacity=100)) == 0'),
    ("Copy, operator=, Swap, the destructor", "(w := v).append(4) is None and len(v) == 4"),
    ("DType", '(v.dtype, s.dtype) == ("int32", str)'),
    ("Size", "len(v) == 3"),
    ("Resize", "v.resize(4) is None and list(v) == [1, 2, 3, 0]"),
    ("AddInt32, AddInt64, AddFloat, AddDouble", "v.append(7) is None and v[3] == 7"),
    ("The same, of a range", "v.extend(np.arange(2)) is None and len(v) == 5"),
    ("AddString, GetString", 's.append("é") is None and s[0] == "é"'),
    ("SetInt32, SetInt64, SetFloat, SetDouble", "v.__setitem__(0, 9) is None and v[0] == 9"),
    ("SetString", 's.resize(1) is None and s.__setitem__(0, "x") is None and s[0] == "x"'),
    ("GetInt32, GetInt64, GetFloat, GetDouble", "v[-1] == 3"),
    ("The same, for all elements", "v.array().tolist() == [1, 2, 3]"),
    ("GetString, for all", 's.extend(["x", "é"]) is None and list(s) == ["x", "é"]'),
    ("Map, ADD_TENSOR", 'sa.share({"ids": v, "tags": s})["ids"][0] == 1'),
    (
        "SwapWithProto",
        'sa.save(f := io.BytesIO(), v, format="graphlearn") is None '
        "and list(sa.load(io.BytesIO(f.getvalue()))) == [1, 2, 3]",
    ),
    # Arrow: Tensor, NumericTensor
    ("Constructors", "sa.view(a, (3, 2), strides=(4, 12))[2].tolist() == [2, 5]"),
    ("The same, with names", 'sa.info(sa.share(a.T, dims=("x", "y"))).dims == ("x", "y")'),
    ("is_tensor_supported", "sa.empty(1, bool).dtype == bool"),
    ("type, type_id", 'a.dtype == "float32"'),
    ("data, raw_data, raw_mutable_data", "a.data.nbytes == 24"),
    ("shape, strides, ndim, size", "(a.shape, a.strides, a.ndim, a.size) == ((2, 3), (12, 4), 2, 6)"),
    ("dim_names, dim_name", 'sa.info(a).dims[1] == "column"'),
    ("is_mutable", 'not sa.attach("a", mode="r").flags.writeable'),
    (
        "is_contiguous, is_row_major, is_column_major",
        "a.flags.forc and a.flags.c_contiguous and a.T.flags.f_contiguous",
    ),
    ("Equals", "a.dtype == b.dtype and not np.array_equal(a, b)"),
    ("CountNonZero", "np.count_nonzero(a) == 5"),
    ("Value, CalculateValueOffset", "a[1, 2] == 5 and np.dot((1, 2), a.strides) == 20"),
    # Paddle: Array
    ("Constructors", "sa.is_shared(c := sa.share(np.array([1, 2]))) and c.tolist() == [1, 2]"),
    ("Fill", "b.fill(2) is None and (b == sa.full((2, 3), 2)).all()"),
    ("Get, GetMutable", "not a.data.readonly"),
    ("operator[]", "a[0][1] == 1"),
    ("size, kSize", "a.size == 6"),
    ("==, !=", "np.array_equal(a, sa.share(a, copy=True)) and not np.array_equal(a, b)"),
    ("Array<T, 0>", "sa.is_shared(c := sa.empty(0)) and c.shape == (0,) and c.ctypes.data != 0"),
]

# `busy` is a stream whose work has not yet run.
WITH_A_GPU = [
    # DGL: NDArray
    ("PinnedEmpty", "sa.is_pinned(sa.pin(sa.empty(3)))"),
    ("PinMemory", "sa.is_pinned(c := sa.pin(sa.share(a, copy=True))) and c[1, 2] == 5 and not sa.is_pinned(a)"),
    ("PinMemory_, PinContainer, IsPinned, IsContainerPinned", "sa.pin(a) is a and sa.is_pinned(a)"),
    ("UnpinMemory_, UnpinContainer", "sa.unpin(sa.pin(a)) is None and not sa.is_pinned(a)"),
    ("RecordStream", 'sa.record_stream(sa.empty(3, name="c"), busy) is None and sa.exists("c")'),
    (
        "RecordedCopyFromTo, copies on a stream",
        'sa.copy_into(c := sa.zeros((2, 3), "f4", device="cuda"), a, stream=0) is None '
        'and sa.share(c, device="cpu")[1, 2] == 5',
    ),
]


def check_equivalents(rows, busy_stream=None):
    for member, example in rows:
        namespace = {}
        exec(SET_UP, namespace)
        with busy_stream() if "busy" in example else contextlib.nullcontext() as namespace["busy"]:
            assert eval(example, namespace), member
        namespace.clear()
