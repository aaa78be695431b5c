"""Each format in both directions, against its own library."""

import gzip
import io
import json
import os
import pickle
import threading
import zipfile

import ml_dtypes
import numpy as np
import pytest

import shmarray as sa
from tests.support import MIB, peak_growth, python

GRID = np.arange(24).reshape(2, 3, 4)
ORDINARY = {
    "plain": GRID.astype("f4"),
    "fortran": np.asfortranarray(GRID),
    "big-endian": GRID.astype(">i2"),
    "strided": GRID[:, ::-2],
    "größe/空": np.zeros((0, 3)),
    "file": np.array(1.5),
}
NUMPY_ONLY = {
    "structured": np.array([(1, [2, 3], "2020-01-01")], [("特徴", ">u2"), ("b", "f4", 2), ("c", "M8[D]")]),
    "wide": np.zeros(2, [(f"column {index}", "u1") for index in range(4000)]),
    "text": np.array(["a", "ßc"]),
    "bool": GRID > 5,
}
pytestmark = pytest.mark.filterwarnings("ignore:Stored array in format")


def saved(obj, format):
    sa.save(file := io.BytesIO(), obj, format=format)
    return file.getvalue()


def written(write, *arguments, **options):
    write(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def assert_same(found, expected, *, strict=True):
    if isinstance(expected, dict):
        assert sorted(found) == sorted(expected)
        for key in expected:
            assert_same(found[key], expected[key], strict=strict)
    else:
        assert (found.shape, found.dtype.name) == (expected.shape, expected.dtype.name)
        np.testing.assert_array_equal(found, expected, strict=strict)


@pytest.mark.parametrize("key", {**ORDINARY, **NUMPY_ONLY})
def test_npy_files_are_numpys(key, tmp_path):
    array = {**ORDINARY, **NUMPY_ONLY}[key]
    sa.save(path := tmp_path / "ñ 出.NPY", array)
    assert path.read_bytes() == written(np.save, array)
    loaded = sa.load(path.rename(tmp_path / "misnamed.safetensors"), name="x")
    assert_same(loaded, array)
    assert (loaded.flags.fnc, sa.info("x").shape, sa.stats().segments) == (array.flags.fnc, array.shape, 1)


def test_a_file_object_gives_its_arrays_of_each_version_in_turn():
    file = io.BytesIO()
    for major in (1, 2, 3):
        np.lib.format.write_array(file, GRID * major, (major, 0))
    file.seek(0)
    assert [sa.load(file).max() for _ in range(3)] == [23, 46, 69]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz_files_are_numpys(write):
    arrays = {**ORDINARY, **NUMPY_ONLY}
    assert_same(dict(np.load(io.BytesIO(saved(arrays, "npz")), max_header_size=MIB)), arrays)
    del arrays["file"]
    loaded = sa.load(io.BytesIO(written(write, **arrays)), name="x")
    assert_same(sa.attach("x"), arrays)
    assert (list(loaded), sa.is_shared(loaded)) == (list(arrays), True)


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "bsr_array", "dia_matrix"])
def test_sparse_matrices_are_scipys(kind):
    sparse = pytest.importorskip("scipy.sparse")
    matrix = getattr(sparse, kind)(np.triu(GRID.reshape(4, 6)))
    ours = sa.load(io.BytesIO(written(sparse.save_npz, matrix)))
    for found in (ours, sparse.load_npz(io.BytesIO(saved(ours, None)))):
        assert (type(found), found.toarray().tolist()) == (type(matrix), matrix.toarray().tolist())
    assert sa.is_shared(ours)


def test_only_what_scipy_wrote_is_a_matrix_and_its_indices_are_checked():
    pytest.importorskip("scipy")
    parts = {"data": np.ones(2), "indices": [0, 1], "indptr": [0, 1, 2], "shape": (2, 2), "format": "csr"}
    for other in ({"labels": GRID}, {"format": "NCHW"}):
        assert sa.load(io.BytesIO(written(np.savez, **parts | other))).keys() == (parts | other).keys()
    for bad in ({"indptr": [0, 10**8, 0]}, {"indices": [0.0, 1.0]}, {"indices": [0, 9]}):
        with pytest.raises(sa.FormatError, match="inconsistent"):
            sa.load(io.BytesIO(written(np.savez, **parts | bad)))


def test_safetensors_files_are_that_librarys(tmp_path):
    library = pytest.importorskip("safetensors.numpy")
    packed = {key: np.array(array, order="C") for key, array in ORDINARY.items()}
    sa.save(tmp_path / "x.safetensors", ORDINARY)
    assert_same(library.load_file(tmp_path / "x.safetensors"), ORDINARY, strict=False)
    assert_same(sa.load(io.BytesIO(library.save(packed, {"note": "é"}))), ORDINARY, strict=False)
    assert saved({}, "safetensors") == library.save({})


def test_safetensors_of_every_dtype_are_written_byte_for_byte_as_that_library_does():
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    kinds = "bool bfloat16 complex64 float16 float32 float64".split()  # noqa: SIM905
    kinds += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    kinds += [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
    shapes = {'é"\n': (2, 3), "scalar": (), "empty": (0, 2)}
    tensors = {
        key + kind: torch.ones(shape).to(getattr(torch, kind)) for kind in kinds for key, shape in shapes.items()
    }
    theirs = library.save(tensors, {"format": "pt"})
    assert saved(tensors, "safetensors") == theirs
    assert saved(sa.load(io.BytesIO(theirs), framework="torch"), "safetensors") == theirs


def test_a_damaged_safetensors_file_is_refused_whenever_that_library_refuses_it():
    library = pytest.importorskip("safetensors")
    data, random, refused = saved({"a": GRID, "b": GRID[:1]}, "safetensors"), np.random.default_rng(0), 0
    for _ in range(1500):
        (changed := bytearray(data))[random.integers(data.index(b"}}") + 2)] = random.choice(list(b'0123468-," }'))
        try:
            theirs = {key: tensor["data"] for key, tensor in library.deserialize(bytes(changed))}
        except library.SafetensorError:
            with pytest.raises(sa.FormatError):
                sa.load(io.BytesIO(changed), format="safetensors")
            refused += 1
        else:
            assert {key: array.tobytes() for key, array in sa.load(io.BytesIO(changed)).items()} == theirs
    assert 1000 < refused < 1500


def test_a_sharded_model_loads_as_tensors_of_every_width(tmp_path):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    kinds = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool)
    tensors = {str(kind): torch.tensor([0, 1, 1]).to(kind) for kind in kinds}
    homes = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for shard in set(homes.values()):
        library.save_file({key: tensors[key] for key in homes if homes[key] == shard}, tmp_path / shard)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}, indent=2))
    loaded = sa.load(index, framework="torch", name="model")
    for found in (sa.attach("model"), library.load(saved(loaded, "safetensors"))):
        assert {key: (t.dtype, t.tolist()) for key, t in found.items()} == {str(k): (k, [0, 1, 1]) for k in kinds}
    assert sa.load(index)["torch.bfloat16"].dtype == ml_dtypes.bfloat16
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(sa.FormatError, match="part-1.safetensors', it is missing"):
        sa.load(index)


def test_a_real_models_file_matches_the_librarys_reading(tmp_path):
    hub, library = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors.numpy")
    try:
        path = hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    theirs = library.load_file(path)
    sa.save(tmp_path / "again.safetensors", ours := sa.load(path))
    assert len(ours) > 100
    assert_same(ours, theirs)
    assert_same(library.load_file(tmp_path / "again.safetensors"), theirs)


@pytest.mark.parametrize("key", ORDINARY)
def test_arrow_tensors_are_pyarrows(key):
    pa, array = pytest.importorskip("pyarrow"), ORDINARY[key]
    dims = ["año", "b", "c"][: array.ndim]
    tensor = pa.ipc.read_tensor(pa.BufferReader(saved(sa.share(array, dims=dims), "arrow")))
    assert_same(tensor.to_numpy(), array, strict=False)
    assert tensor.dim_names == dims
    pa.ipc.write_tensor(tensor, sink := pa.BufferOutputStream())
    loaded = sa.load(io.BytesIO(sink.getvalue()))
    assert_same(loaded, array, strict=False)
    assert (sa.info(loaded).dims, loaded.flags.fnc) == (tuple(dims) or None, array.flags.fnc)


@pytest.mark.parametrize(
    ("value", "wire"),
    [
        (np.array([1, -1], "i4"), "1802 220b01ffffffffffffffffff01"),
        (np.array([300], "i8"), "1001 1801 2a02ac02"),
        (np.array([1], "f4"), "1002 1801 32040000803f"),
        (np.array([2], "f8"), "1003 1801 3a080000000000000040"),
        (["é", ""], "1004 1802 4202c3a9 4200"),
    ],
)
def test_tensor_values_are_as_protobuf_spells_them(value, wire):
    pytest.importorskip("google.protobuf")
    bare, named = bytes.fromhex(wire), b"\x0a\x03ids" + bytes.fromhex(wire)
    assert (saved(value, "graphlearn"), saved({"ids": value}, "graphlearn")) == (bare, named)
    for found in (sa.load(io.BytesIO(bare)), sa.load(io.BytesIO(named))["ids"]):
        assert (list(found), getattr(found, "dtype", None)) == (list(value), getattr(value, "dtype", None))


def test_streams_and_wrapped_files_load(tmp_path):
    os.mkfifo(fifo := tmp_path / "pipe")
    writer = threading.Thread(target=sa.save, args=(fifo, {"a": GRID}))
    writer.start()
    assert_same(sa.load(fifo), {"a": GRID})
    writer.join()
    with gzip.open(tmp_path / "a.gz", "wb") as file:
        sa.save(file, GRID)
    with gzip.open(tmp_path / "a.gz") as file:
        assert_same(sa.load(file), GRID)
    with gzip.open(io.BytesIO((tmp_path / "a.gz").read_bytes()[:-20])) as file, pytest.raises(sa.FormatError):
        sa.load(file)


def test_names_versions_and_byte_order_for_torch():
    torch, data = pytest.importorskip("torch"), written(np.save, GRID.astype(">f4"))
    first = sa.load(io.BytesIO(data), name="x", version="1")
    with pytest.raises(sa.ExistsError):
        sa.load(io.BytesIO(data), name="x")
    sa.load(io.BytesIO(data), name="x", version="2", replace=True, keep=True, framework="torch")
    assert (sa.info("x").version, sa.attach("x").dtype, sa.attach("x").tolist()) == ("2", torch.float32, first.tolist())
    sa.unlink("x")


def whole_files():
    return {
        **{format: saved(GRID, format) for format in ("npy", "dgl", "arrow")},
        **{format: saved({"a": GRID, "b": GRID}, format) for format in ("npz", "safetensors", "shmarray")},
        "graphlearn": saved({"a": GRID.ravel()}, "graphlearn"),
    }


def test_a_truncated_file_is_refused_before_anything_is_allocated():
    pytest.importorskip("pyarrow"), pytest.importorskip("google.protobuf")
    for data in whole_files().values():
        for size in range(len(data)):
            with pytest.raises(sa.FormatError):
                sa.load(io.BytesIO(data[:size]), name="x")
    assert sa.stats().daemon_pid is None


@pytest.mark.filterwarnings("ignore")
def test_a_changed_byte_is_never_worse_than_a_format_error():
    pytest.importorskip("pyarrow"), pytest.importorskip("google.protobuf")
    random, refused = np.random.default_rng(0), 0
    for data in whole_files().values():
        for _ in range(250):
            (changed := bytearray(data))[random.integers(len(data))] = random.integers(256)
            try:
                sa.load(io.BytesIO(changed))
            except sa.FormatError:
                refused += 1
    assert refused > 250


def test_foreign_files_are_named_and_never_unpickled(tmp_path):
    pytest.importorskip("pyarrow")
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("notes.txt", "some words in a file")
    huge = written(np.save, np.ones(10)).replace(b"(10,), }" + b" " * 12, b"(10000000000000,), }")
    for cause, data in [
        ("a pickle", pickle.dumps(GRID)),
        ("pickled Python objects", written(np.save, np.array([None]))),
        ("'a.npy', it holds pickled", written(np.savez, a=np.array([None]))),
        ("DGL graph", (0xDD2E4FF046B4A13F).to_bytes(8, "little") + bytes(99)),
        ("notes.txt", archive.getvalue()),
        ("no index", b'{"a": 1}'),
        ("empty", b""),
        ("begins with b'a,b", b"a,b\n1,2\n"),
        ("cut short", huge),
        ("begins with", b"\n\nhello all\n"),
        ("another archive", 2 * written(np.savez, a=GRID)),
    ]:
        (tmp_path / "x.npy").write_bytes(data)
        with pytest.raises(sa.FormatError, match=f"x.npy.*{cause}"):
            sa.load(tmp_path / "x.npy", name="x")
    assert sa.stats().daemon_pid is None


@pytest.mark.parametrize(
    ("extension", "obj", "cause"),
    [
        ("npy", {"a": GRID}, "one dense array"),
        ("npy", np.ones(1, ml_dtypes.bfloat16), "bfloat16"),
        ("npy", np.ma.masked_all(1), "mask"),
        ("npy", np.array([None]), "Python objects"),
        ("npz", GRID, "dict of arrays"),
        ("npz", {1: GRID}, "keys"),
        ("npz", {"a": {"b": GRID}}, "entry 'a'"),
        ("npz", {"a\0": GRID}, "key"),
        ("safetensors", {"a": np.array(["x"])}, "<U1"),
        ("dgl", {"a": GRID, "b": GRID > 1}, "uint8"),
        ("arrow", GRID > 1, "bool"),
        ("pb", GRID, "flat"),
        ("pb", np.ones(1, "u1"), "uint8"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_and_the_old_file_stays(tmp_path, extension, obj, cause):
    pytest.importorskip({"arrow": "pyarrow", "pb": "google.protobuf"}.get(extension, "numpy"))
    (path := tmp_path / f"old.{extension}").write_text("old")
    with pytest.raises(sa.FormatError, match=cause):
        sa.save(path, obj)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_bad_arguments_and_missing_extras_are_named(tmp_path):
    with pytest.raises(ValueError, match="extension '.h5'"):
        sa.save(tmp_path / "x.h5", GRID)
    with pytest.raises(ValueError, match="format must be"):
        sa.load(tmp_path, format="csv")
    with pytest.raises(TypeError, match="binary mode"):
        sa.load(io.StringIO())
    for module, format, extra in [("pyarrow", "arrow", "pyarrow"), ("google.protobuf", "graphlearn", "protobuf")]:
        code = f"sys.modules[{module!r}] = None\ntry: sa.save(os.devnull, np.ones(1), format={format!r})"
        assert f"`{extra}` extra" in python(f"{code}\nexcept ImportError as error: print(error)")


@pytest.mark.parametrize("extension", ["npy", "npz", "safetensors", "dgl", "arrow", "shmarray"])
def test_loading_takes_no_more_memory_than_the_data(tmp_path, extension):
    pytest.importorskip("pyarrow")
    array, is_dict = np.arange(16 * MIB), extension in ("npz", "safetensors")
    for name, value in {"small": array[:9], "large": array}.items():
        sa.save(tmp_path / f"{name}.{extension}", {"a": value} if is_dict else value)
    statement = f"loaded = sa.load('{tmp_path}/large.{extension}')" + "['a']" * is_dict
    resident, heap = peak_growth(
        f"sa.load('{tmp_path}/small.{extension}')", f"{statement}; assert loaded[-1] == {array[-1]}"
    )
    assert resident <= 1.1 * array.nbytes
    assert heap <= 0.1 * array.nbytes
